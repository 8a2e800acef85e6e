// Writes a block, which may be any view, into a dense tensor. One thread takes one element.

struct Dimension { int64 size, room, source_stride, target_stride; const int32* start; };
struct Args { T* target; const T* source; int64 count; Dimension dimensions[RANK]; };

KERNEL update_slice(const Args a, char*) {
  int64 index = thread_index(), from = 0, to = 0;
  if (index >= a.count) return;
  UNROLL for (int axis = RANK - 1; axis >= 0; --axis) {
    const Dimension d = a.dimensions[axis];
    const int place = peel(index, d.size);
    from += place * d.source_stride;
    to += (place + (d.start ? clip(*d.start, d.room + 1) : 0)) * d.target_stride;
  }
  a.target[to] = a.source[from];
}
