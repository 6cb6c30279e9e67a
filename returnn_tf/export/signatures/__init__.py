"""The functions that SavedModels and ONNX files offer, each with the model's own answer to check it against."""
