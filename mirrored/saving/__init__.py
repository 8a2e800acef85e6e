"""Model files, in terms of configs and arrays."""
