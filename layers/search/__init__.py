"""Beam search: choices, decisions, and n-gram language models."""
