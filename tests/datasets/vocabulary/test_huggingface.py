import pytest

from returnn_tf.base import UserError
from returnn_tf.datasets.vocabulary import HuggingFaceTokenizer

transformers = pytest.importorskip("transformers")


@pytest.fixture
def folder(tmp_path):
    import tokenizers

    ids = {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4, "ab": 5}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("a", "b")], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(tmp_path)
    return tmp_path


def test_ids_texts_and_special_labels(folder):
    options = {"text_preprocessing": str.lower, "map_bos_to_eos": True, "add_special_tokens": ["<blank>"]}
    vocab = HuggingFaceTokenizer(huggingface_repo_dir=folder, **options)
    assert vocab.get_seq("ABA<blank>") == [5, 3, 6]
    assert vocab.get_seq_words([5, 3, 2]) == "aba"
    assert (vocab.num_labels, vocab.bos_label_id, vocab.unknown_label) == (7, 2, "<unk>")


def test_dropout_leaves_the_callers_tokenizer_alone(folder):
    plain = HuggingFaceTokenizer(huggingface_repo_dir=folder)
    assert HuggingFaceTokenizer(tokenizer=plain.tokenizer, bpe_dropout=1.0).get_seq("ab") == [3, 4]
    assert plain.get_seq("ab") == [5]


def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(UserError, match="cannot load a tokenizer"):
        HuggingFaceTokenizer(huggingface_repo_dir=tmp_path)
