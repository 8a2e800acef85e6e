"""The checks on every traced step: that no tensor is too large, and that what the step stores is finite."""
