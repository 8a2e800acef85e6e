"""The GPU back end: generated kernels, cuBLASLt and cuDNN, replayed as one CUDA graph."""
