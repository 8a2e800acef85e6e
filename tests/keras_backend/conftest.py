import os

# A process has one back end, and the other tests want JAX's. test_backend.py runs these in a process of their own.
collect_ignore = [] if os.environ.get("KERAS_BACKEND") == "mirrored" else ["inside"]
