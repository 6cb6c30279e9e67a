"""`jit_compile`: the training step with XLA."""
