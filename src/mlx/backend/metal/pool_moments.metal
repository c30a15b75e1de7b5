// The body of the second kernel in moments.rs. A thread pools the parts of one column. All but the last
// part have the same number of rows.

const uint column = thread_position_in_grid.x;
const uint entry = thread_position_in_grid.z;
const uint parts = part_means_shape[1];
const uint columns = part_means_shape[2];
if (column >= columns) {
  return;
}
const uint count = rows[0];
const uint share = (count + parts - 1) / parts;

float mean = 0.0f;
float variance = 0.0f;
for (int pass = 0; pass < 2; pass++) {
  for (uint part = 0; part < parts; part++) {
    const uint at = (entry * parts + part) * columns + column;
    const float weight = float(part + 1 < parts ? share : count - part * share) / float(count);
    if (pass == 0) {
      mean += weight * part_means[at];
    } else {
      variance += weight * (part_variances[at] + (part_means[at] - mean) * (part_means[at] - mean));
    }
  }
}
means[entry * columns + column] = mean;
variances[entry * columns + column] = variance;
