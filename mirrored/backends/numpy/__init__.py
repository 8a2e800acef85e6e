"""The CPU back end, which is also the reference for the CUDA one."""
