"""Checkpoints: their files, loading parameters from them, resuming, and cleaning up."""
