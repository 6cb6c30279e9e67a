"""Error rates and BLEU of hypotheses, for `returnn-tf score`. Nothing here imports TensorFlow."""
