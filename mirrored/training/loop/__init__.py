"""Running a compiled step over batches and epochs."""
