"""Layers that work frame by frame, make values or pass them on."""
