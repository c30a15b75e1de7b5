// The body of the second kernel in quantize.rs. Each thread joins the few ranges, and quantizes its
// share of `x`.

float low = 0.0f;
float high = 0.0f;
for (int part = 0; part < ranges_shape[0]; part++) {
  low = ranges[2 * part] < low || metal::isnan(ranges[2 * part]) ? ranges[2 * part] : low;
  high = ranges[2 * part + 1] > high ? ranges[2 * part + 1] : high;
}
const float step = high == low ? 1.0f : (high - low) / 255.0f;
const float exact_zero = -(low / step);
const float middle = metal::rint(exact_zero > 0.0f ? (exact_zero < 255.0f ? exact_zero : 255.0f) : 0.0f);

const uint count = x_shape[0];
for (uint at = thread_position_in_grid.x; at < count; at += threads_per_grid.x) {
  const float moved = metal::rint(x[at] / step) + middle;
  // NaN becomes the least value, as on the CPU provider.
  codes[at] = uint8_t(moved > 0.0f ? (moved < 255.0f ? moved : 255.0f) : 0.0f);
}
if (thread_position_in_grid.x == 0) {
  scale[0] = step;
  zero[0] = uint8_t(middle);
}
