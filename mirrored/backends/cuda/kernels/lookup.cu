// Row lookups in a stack of tables of type T. Each thread copies V elements.

struct Args {
  const Pack<T, V>* from;
  const int32* indices;
  Pack<T, V>* to;
  int64 tables, size, lookups, width;  // tables are (size, width), and each gives (lookups, width)
  int64 indices_stride;                // 0 if the tables share their indices
};

KERNEL gather(const Args a, char*) {
  int64 table = thread_index();
  const int vector = peel(table, a.width / V), lookup = peel(table, a.lookups);
  if (table >= a.tables) return;
  const int64 row = table * a.size + clip(a.indices[table * a.indices_stride + lookup], a.size);
  a.to[thread_index()] = a.from[row * (a.width / V) + vector];
}
