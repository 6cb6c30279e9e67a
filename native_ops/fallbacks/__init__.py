"""Each native op once more, in stock TensorFlow ops: the same results and errors, on any device and float type."""
