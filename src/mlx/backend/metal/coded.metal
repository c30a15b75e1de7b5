// The body of the kernel in coded.rs. A threadgroup takes one row of x and several rows of the weights,
// and the threads that share a row of the weights take turns at runs of its bytes.

const int SHARERS = LANES / ROWS;
const int RUN = 8;

threadgroup float values[256 * PER_BYTE];
threadgroup float sums[LANES];

const int rows = bytes_shape[0];
const int width = bytes_shape[1];
const int columns = x_shape[1];
const int blocks = scales_shape[1];

const int lane = thread_position_in_threadgroup.x;
const int row = threadgroup_position_in_grid.x * ROWS + lane / SHARERS;
const int token = threadgroup_position_in_grid.y;

for (int entry = lane; entry < 256 * PER_BYTE; entry += LANES) {
  values[entry] = table[entry];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

float sum = 0.0f;
if (row < rows) {
  for (int start = lane % SHARERS * RUN; start < width; start += SHARERS * RUN) {
    for (int at = start; at < start + RUN && at < width; at++) {
      const int code = bytes[row * width + at];
      for (int part = 0; part < PER_BYTE; part++) {
        const int column = at * PER_BYTE + part;
        const float weight = values[code * PER_BYTE + part] * scales[row * blocks + column / BLOCK];
        sum += weight * x[token * columns + column];
      }
    }
  }
}
sums[lane] = sum;
threadgroup_barrier(mem_flags::mem_threadgroup);

if (row < rows && lane % SHARERS == 0) {
  for (int other = 1; other < SHARERS; other++) {
    sum += sums[lane + other];
  }
  y[token * rows + row] = sum;
}
