"""What a run shows of itself: scores, progress, TensorBoard, profiles and summaries."""
