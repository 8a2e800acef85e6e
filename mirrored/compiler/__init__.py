"""From a traced step to a program. `pipeline.py` has the order of the passes."""
