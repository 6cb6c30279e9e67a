"""Corpora in memory, in NumPy's text files, and in Hugging Face's format."""
