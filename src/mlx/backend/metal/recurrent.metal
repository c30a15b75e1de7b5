// The body of the kernel in recurrent.rs. One threadgroup takes one row of the batch in one direction
// through all of its steps, and each thread takes every so many hidden units.

const int RNN = 0;
const int GRU = 1;
const int GRU_RESET_LAST = 2;
const int LSTM = 3;
const int GATES = CELL == RNN ? 1 : (CELL == LSTM ? 4 : 3);
// These gates depend on the hidden state as it is. A GRU's third depends on it after the reset.
const int DIRECT_GATES = CELL == GRU ? 2 : GATES;

threadgroup float hidden[MOST_HIDDEN];
threadgroup float next_hidden[MOST_HIDDEN];
// An LSTM's cell state, or a GRU's hidden state after the reset.
threadgroup float extra[MOST_HIDDEN];

const int directions = projected_shape[0];
const int steps = projected_shape[1];
const int batch = projected_shape[2];
const int width = projected_shape[3];
const int size = width / GATES;

const int lane = thread_position_in_threadgroup.x;
const int lanes = threads_per_threadgroup.x;
const int row = threadgroup_position_in_grid.y;
const int direction = threadgroup_position_in_grid.z;
const int length = lengths[row];
const bool is_backward = (direction == 0 ? FIRST_IS_BACKWARD : LAST_IS_BACKWARD) != 0;
const int state_start = (direction * batch + row) * size;
const int weights_start = direction * size * width;

for (int unit = lane; unit < size; unit += lanes) {
  hidden[unit] = first_hidden[state_start + unit];
  extra[unit] = first_cell[state_start + unit];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int taken = 0; taken < length; taken++) {
  const int time = is_backward ? length - 1 - taken : taken;
  const int input_start = ((direction * steps + time) * batch + row) * width;

  for (int unit = lane; unit < size; unit += lanes) {
    float recurred[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    for (int from = 0; from < size; from++) {
      for (int gate = 0; gate < DIRECT_GATES; gate++) {
        recurred[gate] += hidden[from] * weights[weights_start + from * width + gate * size + unit];
      }
    }
    float sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    float opened[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    for (int gate = 0; gate < DIRECT_GATES; gate++) {
      if (CELL == GRU_RESET_LAST) {
        recurred[gate] += bias[direction * width + gate * size + unit];
      }
      sums[gate] = recurred[gate] + projected[input_start + gate * size + unit];
      opened[gate] = 1.0f / (1.0f + metal::precise::exp(-sums[gate]));
    }

    if (CELL == RNN) {
      next_hidden[unit] = metal::precise::tanh(sums[0]);
    } else if (CELL == LSTM) {
      extra[unit] = opened[2] * extra[unit] + opened[0] * metal::precise::tanh(sums[3]);
      next_hidden[unit] = opened[1] * metal::precise::tanh(extra[unit]);
    } else if (CELL == GRU_RESET_LAST) {
      const float input = projected[input_start + 2 * size + unit];
      const float fresh = metal::precise::tanh(opened[1] * recurred[2] + input);
      next_hidden[unit] = (hidden[unit] - fresh) * opened[0] + fresh;
    } else {
      // The update gate waits here until every unit has been reset.
      next_hidden[unit] = opened[0];
      extra[unit] = opened[1] * hidden[unit];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int unit = lane; unit < size; unit += lanes) {
    float result = next_hidden[unit];
    if (CELL == GRU) {
      float recurred = 0.0f;
      for (int from = 0; from < size; from++) {
        recurred += extra[from] * weights[weights_start + from * width + 2 * size + unit];
      }
      const float fresh = metal::precise::tanh(recurred + projected[input_start + 2 * size + unit]);
      result = (hidden[unit] - fresh) * result + fresh;
    }
    hidden[unit] = result;
    history[((time * directions + direction) * batch + row) * size + unit] = result;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

for (int unit = lane; unit < size; unit += lanes) {
  for (int time = length; time < steps; time++) {
    history[((time * directions + direction) * batch + row) * size + unit] = 0.0f;
  }
  // A row without steps ends in zeros, not in its initial state.
  last_hidden[state_start + unit] = length > 0 ? hidden[unit] : 0.0f;
  last_cell[state_start + unit] = length > 0 ? extra[unit] : 0.0f;
}
