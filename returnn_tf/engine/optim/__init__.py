"""From losses to new parameters: gradients, optimizers, loss scaling and learning rates."""
