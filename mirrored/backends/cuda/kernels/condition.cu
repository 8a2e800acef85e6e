// Tells a graph's conditional node whether its loop goes on, or which of its branches runs.

extern "C" __device__ void cudaGraphSetConditional(uint64 handle, uint32 value);  // the driver supplies it

struct Args { uint64 handle; const int32* selector; };

KERNEL set_condition(const Args a, char*) { cudaGraphSetConditional(a.handle, *a.selector); }
