// Reorders each row of a matrix of type T by a permutation of its own, or by that permutation's inverse.

struct Args {
  const T* from;
  const int32* order;
  T* to;
  int64 elements, size, inverse;
};

KERNEL permute(const Args a, char*) {
  const int64 here = thread_index();
  if (here >= a.elements) return;
  int64 row = here;
  const int64 there = here - peel(row, a.size) + a.order[here];
  a.to[a.inverse ? there : here] = a.from[a.inverse ? here : there];
}
