"""Layers that rearrange, cut, pad and index axes."""
