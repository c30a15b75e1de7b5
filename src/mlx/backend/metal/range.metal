// The body of the first kernel in quantize.rs. Each threadgroup finds the range of its share of `x`.
// The range always holds zero, and a NaN makes its low end NaN.

threadgroup float lows[LANES];
threadgroup float highs[LANES];

const uint lane = thread_position_in_threadgroup.x;
const uint count = x_shape[0];
float low = 0.0f;
float high = 0.0f;
for (uint at = thread_position_in_grid.x; at < count; at += threads_per_grid.x) {
  low = x[at] < low || metal::isnan(x[at]) ? x[at] : low;
  high = x[at] > high ? x[at] : high;
}
lows[lane] = low;
highs[lane] = high;
threadgroup_barrier(mem_flags::mem_threadgroup);

if (lane == 0) {
  for (int other = 1; other < LANES; other++) {
    low = lows[other] < low || metal::isnan(lows[other]) ? lows[other] : low;
    high = highs[other] > high ? highs[other] : high;
  }
  ranges[2 * threadgroup_position_in_grid.x] = low;
  ranges[2 * threadgroup_position_in_grid.x + 1] = high;
}
