// Small copies and memsets. A copy engine starts later than a kernel, and may have large copies queued already.

struct Args { char* target; const char* source; int64 count; };

// Either end may be pinned host memory.
KERNEL copy_words(const Args a, char*) {
  const int64 i = thread_index();
  if (i < a.count) ((uint32*)a.target)[i] = ((const volatile uint32*)a.source)[i];
}

KERNEL zero_bytes(const Args a, char*) {
  const int64 i = thread_index();
  if (i < a.count) a.target[i] = 0;
}
