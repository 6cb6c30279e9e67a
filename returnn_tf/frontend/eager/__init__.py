"""The back end that runs each primitive at once, on TensorFlow, for steps whose Python code reads values."""
