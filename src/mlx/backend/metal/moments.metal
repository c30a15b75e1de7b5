// The body of the first kernel in moments.rs. `x` is [batch, rows, columns]. A threadgroup takes WIDTH
// columns of one part of the rows, and finds their means and then their variances.

constexpr int DEPTH = LANES / WIDTH;
threadgroup float totals[LANES];

const uint lane = thread_position_in_threadgroup.x;
const uint rows = x_shape[1];
const uint columns = x_shape[2];
const uint parts = threadgroups_per_grid.y;
const uint part = threadgroup_position_in_grid.y;
const uint entry = threadgroup_position_in_grid.z;
const uint column = threadgroup_position_in_grid.x * WIDTH + lane % WIDTH;
const uint share = (rows + parts - 1) / parts;
const uint first = part * share;
const uint end = first + share < rows ? first + share : rows;
// Threads past the last column read nothing, but still meet the barriers.
const uint own_end = column < columns ? end : 0;

float results[2] = {0.0f, 0.0f};
for (int pass = 0; pass < 2; pass++) {
  const float center = results[0] / float(end - first);
  float total = 0.0f;
  for (uint row = first + lane / WIDTH; row < own_end; row += DEPTH) {
    const float value = x[(entry * rows + row) * columns + column];
    total += pass == 0 ? value : (value - center) * (value - center);
  }
  totals[lane] = total;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int other = 0; other < DEPTH; other++) {
    results[pass] += totals[other * WIDTH + lane % WIDTH];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

if (lane < WIDTH && column < columns) {
  const uint at = (entry * parts + part) * columns + column;
  means[at] = results[0] / float(end - first);
  variances[at] = results[1] / float(end - first);
}
