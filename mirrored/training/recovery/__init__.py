"""Backing up a fit, and resuming it."""
