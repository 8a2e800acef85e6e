// Adds up the partial sums that another kernel has left in the scratch memory, with shape (parts, size).

struct Args { T* total; int64 parts, size; };

// Threads along x have an element each, and those along y share its parts.
KERNEL __launch_bounds__(512) sum_parts(const Args a, char* scratch) {
  const int64 element = thread_index();
  const Wide<T>* parts = (const Wide<T>*)(scratch + COUNTER_BYTES) + element;
  Wide<T> sum[1] = {};
  if (element < a.size)
    for (int64 part = threadIdx.y; part < a.parts; part += blockDim.y) sum[0] += parts[part * a.size];
  reduce_column<Sum>(sum);
  if (element < a.size && threadIdx.y == 0) a.total[element] = narrow<T>(sum[0]);
}
