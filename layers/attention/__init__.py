"""Attention and positional encodings."""
