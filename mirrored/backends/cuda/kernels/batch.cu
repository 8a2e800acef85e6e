// Assembles a batch from the rows of up to TRANSFERS arrays, one for each blockIdx.y.

struct Transfer { const char* source; char* target; int64 row_bytes, unit; };
struct Args { const int64* index; int64 start, count; Transfer transfers[TRANSFERS]; };

template <class Unit> INLINE void copy_rows(const Args& a, const Transfer& transfer) {
  const int64 width = transfer.row_bytes / sizeof(Unit);
  for (int64 i = thread_index(); i < a.count * width; i += (int64)gridDim.x * blockDim.x) {
    int64 row = i;
    const int column = peel(row, width);
    row = a.index ? a.index[a.start + row] : a.start + row;
    ((Unit*)transfer.target)[i] = ((const Unit*)transfer.source)[row * width + column];
  }
}

KERNEL gather_batch(const Args a, char*) {
  const Transfer transfer = a.transfers[blockIdx.y];
  if (transfer.unit == 16) copy_rows<uint4>(a, transfer);
  else if (transfer.unit == 4) copy_rows<uint32>(a, transfer);
  else copy_rows<uint8>(a, transfer);
}
