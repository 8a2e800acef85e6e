"""What the passes do with loops and branches."""
