"""Runs the native ops on a GPU, if asked to and if they pass a check. See docs/internals/gpu.md."""
