"""Turning collectives into instructions, for replicas in one process and for workers alike."""
