// The steps kernel: takes a stage's rows through its steps as they lie, with units as lanes.
//
// A thread draws the masks of a *batch* of instances, and then takes it a span at a time. A span
// stays in L1 between steps, so memory is read by the first step and written by the last.
#pragma once

#include "../../stage.h"
#include "../transpose.h"
#include "odometer.h"
#include "spans.h"
#include "threads.h"
#include "words.h"

namespace mcdrop::cpu {
namespace {

// To whole vectors of `to`.
inline void read_floats(Dtype dtype, const void* from, int64_t first, int count, float* to) {
  with_element(dtype, [&](auto element) {
    using Element = decltype(element);
    const char* start = static_cast<const char*>(from) + first * sizeof(Element);
    int at = 0;
    for (; at + kLanes <= count; at += kLanes) {
      store(to + at, load_elements<Element>(start + at * sizeof(Element), kLanes));
    }
    if (at == count) return;
    if (at == 0) return store(to, load_elements<Element>(start, count));
    at = count - kLanes;  // the last vector overlaps the one before it
    store(to + at, load_elements<Element>(start + at * sizeof(Element), kLanes));
  });
}

// One thread's work on a stage. Instances are numbered in the order of the output's rows.
class Stepper {
 public:
  // With a null base, the arena only measures what this needs.
  Stepper(const Stage& stage, Arena& arena)
      : stage_(stage),
        chain_(stage.job.chain),
        width_(stage.width()),
        words_(ceil_div(width_, kWordUnits)) {
    constexpr int kSpanFloats = 1024;
    const int fitting = greatest(1, kSpanFloats / width_), instances = stage.tile.instances();
    // A multiple of 16 rows ends with a whole vector.
    span_rows_ = least(instances, fitting >= 16 ? fitting / 16 * 16 : fitting);
    batch_rows_ = span_rows_ * greatest(1, kBatchWords / (span_rows_ * words_));
    const int floats = span_rows_ * width_ + kLanes;
    values_ = arena.take<float>(floats);
    addend_ = arena.take<float>(chain_.addend_count ? floats : 0);
    remembered_ = arena.take<float>(chain_.fork_width ? floats : 0);
    bias_ = arena.take<float>(stage.bias ? floats : 0);
    packed_ = arena.take<uint32_t>(span_rows_ * words_ + 2);
    steps_ = (chain_.layer_count ? chain_.layers[chain_.layer_count - 1].after : chain_.entry).last;
    for (int i = 0; i < steps_; ++i) {
      const Step& step = chain_.steps[i];
      if (step.is_dropout()) masks_[i] = arena.take<Words>(ceil_div(batch_rows_ * words_, kLanes));
      if (step.kind != StepKind::affine) continue;
      scalings_[step.affine] = {arena.take<float>(floats), arena.take<float>(floats),
                                arena.take<float>(floats)};
    }
  }

  void run(int first, int last) const {
    fill_tables();
    for (int batch = first; batch < last; batch += batch_rows_) {
      const int rows = least(batch_rows_, last - batch);
      for (int i = 0; i < steps_; ++i) {
        if (chain_.steps[i].is_dropout()) draw(chain_.steps[i].site, batch, rows, masks_[i]);
      }
      for (int row = 0; row < rows; row += span_rows_) {
        take_span(batch + row, least(span_rows_, rows - row), row);
      }
    }
  }

 private:
  // Copies the first row to the other rows of a span.
  void repeat_row(float* table) const {
    const int count = span_rows_ * width_;
    for (int filled = width_; filled < count; filled *= 2) {
      __builtin_memcpy(table + filled, table, least(filled, count - filled) * sizeof(float));
    }
    store(table + count, Floats{});
  }

  // The bias and each affine get an entry for each value of a span.
  void fill_tables() const {
    if (stage_.bias) {
      read_floats(chain_.dtype, stage_.bias, 0, width_, bias_);
      repeat_row(bias_);
    }
    for (int i = 0; i < steps_; ++i) {
      const Step& step = chain_.steps[i];
      if (step.kind != StepKind::affine) continue;
      const Scaling<float*>& tables = scalings_[step.affine];
      for (int unit = 0; unit < width_; unit += kLanes) {
        const auto [centre, scale, shift] =
            scaling_of<Math>(chain_.affines[step.affine], step.value,
                             [&](const float* array) { return load(array + unit, width_ - unit); });
        store(tables.centre + unit, centre);
        store(tables.scale + unit, scale);
        store(tables.shift + unit, shift);
      }
      repeat_row(tables.centre), repeat_row(tables.scale), repeat_row(tables.shift);
    }
  }

  __attribute__((flatten)) void draw(Site site, int first, int rows, Words* keep) const {
    const Job& job = stage_.job;
    const Tile& tile = stage_.tile;
    const bool by_samples = stage_.samples_first;
    const int64_t all_rows = job.points / job.positions;
    const int64_t start = tile.first_point * (by_samples ? 1 : tile.samples) + first;
    const int64_t orders[2][4] = {{words_, tile.samples, job.positions, all_rows},
                                  {words_, job.positions, all_rows, tile.samples}};
    Odometer<4> at(orders[by_samples], start * words_);
    const uint32_t words = words_, last_bits = unit_bits(width_, words_ - 1);
    const uint32_t first_sample = job.sample_offset + tile.first_sample;
    const uint32_t* const row_indices = job.row_indices;
    const uint32_t first_row = job.row_offset, own_rows = job.shared_masks ? 0 : ~0u;
    draw_words(*job.seed, site.threshold, rows * words_, keep, [&] {
      const Words word = at[0], sample = by_samples ? at[3] : at[1];
      const Words position = by_samples ? at[1] : at[2];
      const Words row = row_in_batch<Words>(row_indices, by_samples ? at[2] : at[3]);
      at.advance();
      return Wanted{{position * words + word, sample + first_sample, (row + first_row) & own_rows,
                     splat(site.index)},
                    word == words - 1 ? splat(last_bits) : ~Words{}};
    });
  }

  // An operand's rows for those instances: in place if they are a span of floats, or in `buffer`.
  // The tile starts at element `start`.
  const float* read(const void* operand, int64_t start, Strides strides, int first, int rows,
                    float* buffer) const {
    const Tile& tile = stage_.tile;
    const bool by_samples = stage_.samples_first;
    const int inner = by_samples ? tile.points : tile.samples;
    const int64_t outer_stride = by_samples ? strides.sample : strides.point;
    const int64_t inner_stride = by_samples ? strides.point : strides.sample;
    const bool is_dense = inner_stride == width_ || inner == 1;
    const bool is_all_dense = is_dense && outer_stride == int64_t(inner) * width_;
    int outer = first / inner, index = first % inner;
    for (int row = 0; row < rows;) {
      const int run = is_all_dense ? rows : is_dense ? least(rows - row, inner - index) : 1;
      const int64_t at = start + outer * outer_stride + index * inner_stride;
      if (run == rows && chain_.dtype == Dtype::float32) {
        return static_cast<const float*>(operand) + at;
      }
      read_floats(chain_.dtype, operand, at, run * width_, buffer + row * width_);
      row += run, index += run;
      if (index == inner) index = 0, ++outer;
    }
    return buffer;
  }

  const float* read_addend(const Addend& addend, int first, int rows) const {
    const Job& job = stage_.job;
    const int64_t row =
        job.row_of(addend.sampled, stage_.tile.first_point, stage_.tile.first_sample);
    return read(addend.values, row * width_, {width_, job.row_of(addend.sampled, 0, 1) * width_},
                first, rows, addend_);
  }

  // A bit for each value of a span that starts `in_batch` rows into its batch.
  const uint32_t* mask_of(int step, int in_batch, int rows) const {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(masks_[step]) + in_batch * words_;
    if (width_ % kWordUnits == 0) return words;
    pack_masks(words, rows, width_, packed_);
    return packed_;
  }

  void take_span(int first, int rows, int in_batch) const {
    const int count = rows * width_;
    float* const output =
        chain_.dtype == Dtype::float32 ? stage_.output_row<float>(first) : nullptr;
    const float* from = read(stage_.job.input, 0, stage_.strides, first, rows, values_);
    if (stage_.bias) {
      float* to = output && steps_ == 0 ? output : values_;
      add_span(from, bias_, to, count);
      from = to;
    }
    for (int i = 0, layer = 0; i < steps_; ++i) {
      if (layer < chain_.layer_count && chain_.layers[layer].after.first == i) {
        normalise_span(from, chain_.layers[layer++].epsilon, values_, rows, width_);
        from = values_;
      }
      const Step& step = chain_.steps[i];
      float* to = output && i + 1 == steps_ ? output : values_;
      switch (step.kind) {
        case StepKind::activation:
          activate_span(from, step, to, count);
          break;
        case StepKind::dropout:
          drop_span(from, mask_of(i, in_batch, rows), step.value, to, count);
          break;
        case StepKind::affine:
          scale_span(from, scalings_[step.affine], to, count);
          break;
        case StepKind::add:
          add_span(from, read_addend(chain_.addends[step.addend], first, rows), to, count);
          break;
        case StepKind::join:
          add_span(from, remembered_, to, count);
          break;
        case StepKind::fork:
          __builtin_memcpy(remembered_, from, count * sizeof(float));
          continue;
      }
      from = to;
    }
    if (from != output) write(from, first, count);
  }

  void write(const float* from, int first, int count) const {
    with_element(chain_.dtype, [&](auto element) {
      auto* to = stage_.output_row<decltype(element)>(first);
      int at = 0;
      for (; at + kLanes <= count; at += kLanes) store_elements(to + at, load(from + at), kLanes);
      if (at < count) store_elements(to + at, load(from + at, count - at), count - at);
    });
  }

  const Stage& stage_;
  const Chain& chain_;
  int width_, words_;  // of a row
  int steps_, span_rows_, batch_rows_;
  float *values_, *addend_, *remembered_, *bias_;  // a span each
  Scaling<float*> scalings_[kMaxLayers];           // by affine
  Words* masks_[kMaxSteps];                        // by step: a batch's words
  uint32_t* packed_;
};

bool run_steps(const Stage& stage, int threads) {
  constexpr int kValuesWorthAThread = 1 << 15;
  return in_parallel_with_memory(
      stage.tile.instances(), ceil_div(kValuesWorthAThread, stage.width()), threads,
      [&](Arena& arena) { return Stepper(stage, arena); },
      [](const Stepper& stepper, int64_t first, int64_t last) {
        stepper.run(int(first), int(last));
      });
}

}  // namespace
}  // namespace mcdrop::cpu
