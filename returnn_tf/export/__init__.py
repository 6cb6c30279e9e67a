"""Trained models for other programs: SavedModels, ONNX files and graphs for RASR. See docs/internals/exports.md."""
