// Moves runs of four elements between memory and float registers.
#pragma once

#include "threads.cuh"

namespace mcdrop::cuda {

template <class T, int Count>
struct alignas(Count * sizeof(T)) Vector {
  T at[Count];
};

constexpr int kRunUnits = 4;
using Run = Vector<float, kRunUnits>;
using Pair = Vector<float, 2>;

MCDROP_DEVICE float widen(float value) { return value; }
MCDROP_DEVICE float widen(Bfloat16 value) { return float_of(uint32_t(value.bits) << 16); }

template <class Element>
MCDROP_DEVICE Element narrowed(float value) {
  if constexpr (sizeof(Element) == 4) {
    return value;
  } else {
    return {uint16_t(pack(value, value, Element{}))};
  }
}

template <class Element>
MCDROP_DEVICE float load_element(const void* from, int64_t index) {
  return widen(load(static_cast<const Element*>(from) + index));
}

MCDROP_DEVICE Run load_run(const float* aligned) {
  return load(reinterpret_cast<const Run*>(aligned));
}

// From a row of the caller's, which may start anywhere. Zeros past its `width`.
template <class Element>
MCDROP_DEVICE Run load_run(const Element* row, int unit, int width) {
  using Packed = Vector<Element, kRunUnits>;
  Run run;
  if (unit + kRunUnits <= width && reinterpret_cast<uintptr_t>(row) % sizeof(Packed) == 0) {
    const Packed packed = load(reinterpret_cast<const Packed*>(row + unit));
    MCDROP_UNROLL
    for (int i = 0; i < kRunUnits; ++i) run.at[i] = widen(packed.at[i]);
  } else {
    MCDROP_UNROLL
    for (int i = 0; i < kRunUnits; ++i) {
      run.at[i] = unit + i < width ? load_element<Element>(row, unit + i) : 0.0f;
    }
  }
  return run;
}

template <class Element>
MCDROP_DEVICE void store_run(void* aligned, const Run& run) {
  if constexpr (sizeof(Element) == 4) {
    store(static_cast<Run*>(aligned), run);
  } else {
    store(static_cast<Vector<uint32_t, 2>*>(aligned),
          {{pack(run.at[0], run.at[1], Element{}), pack(run.at[2], run.at[3], Element{})}});
  }
}

// Copies a layer's weights into `rows` padded rows. Those past its outputs are zero.
template <class Element, class Team>
MCDROP_DEVICE void copy_weights(const Layer& layer, Matrix to, int rows) {
  const int runs = round_up(layer.inputs, kWordUnits) / kRunUnits;
  // A warp takes rows enough to keep four loads a lane in flight, even when they are short.
  const int together = ceil_div(4 * kWarpLanes, runs);
  for (int first = Team::warp() * together; first < rows; first += Team::warps() * together) {
    const int count = least(together, rows - first) * runs;
    MCDROP_UNROLL_BY(4)
    for (int item = lane_index(); item < count; item += kWarpLanes) {
      const int row = first + item / runs, unit = item % runs * kRunUnits;
      const Element* from = static_cast<const Element*>(layer.weight) + int64_t(row) * layer.inputs;
      store_run<Element>(to.at(row, unit * sizeof(Element)),
                         load_run(from, unit, row < layer.outputs ? layer.inputs : 0));
    }
  }
}

}  // namespace mcdrop::cuda
