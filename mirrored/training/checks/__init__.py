"""What is checked in every traced step: the sizes of its tensors, and that what it stores is finite."""
