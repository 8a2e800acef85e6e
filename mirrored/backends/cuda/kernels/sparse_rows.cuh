// Lets a generated kernel read a row-sparse table as if it were a pointer to a dense one.

template <class T> struct SparseElement;

template <class T> struct SparseRows {
  const T* rows;
  const int32* row_map;  // where each row of the table is among `rows`
  int64 width, last_row;

  INLINE SparseElement<T> operator+(uint32 offset) const { return {*this, offset}; }
};

template <class T> struct SparseElement {
  SparseRows<T> table;
  uint32 offset;

  INLINE const T* address(uint32 further = 0) const {
    const uint32 width = table.width, row = (offset + further) / width, column = offset + further - row * width;
    // A kernel's last vector may reach past the end.
    return table.rows + ((uint32)table.row_map[min(row, (uint32)table.last_row)] * width + column);
  }
};

template <int N, class T, class I> INLINE Pack<T, N> fetch(SparseElement<T> from, I stride) {
  Pack<T, N> pack;
  UNROLL for (int v = 0; v < N; ++v) pack.items[v] = *from.address(v * stride);
  return pack;
}

template <int N, class T> INLINE Pack<T, N> fetch(SparseElement<T> from) {
  return from.table.width % N ? fetch<N>(from, 1) : fetch<N>(from.address());
}

template <class T> INLINE void prefetch(SparseElement<T>) {}  // finding its address would take a load
