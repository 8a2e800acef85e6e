"""The training loop, and feeding it."""
