// The recurrence kernel: one direction of an LSTM, GRU or plain RNN layer.
//
// Lanes are hidden units. A *slice* is a few units with all their gates, whose weights are packed
// side by side. A *block* of instances goes through all steps, a slice at a time, so its states and
// its gates' sums never leave the cache.
#pragma once

#include <omp.h>

#include <cstdlib>

#include "../math.h"
#include "../sequences.h"
#include "../transpose.h"
#include "panel.h"
#include "subsets.h"

namespace mcdrop::cpu {
namespace {

// The most in a block. One that shares tables of subsets is as large as it can be.
constexpr int kBlockInstances = 128, kDenseBlockInstances = 48;

// Far below zero it stays at e^-88, which is too small to show in a state.
MCDROP_INLINE Floats gate(Floats x) { return 1.0f / (1.0f + Math::exp(-x)); }

template <Cell kCell>
class RecurrentLayer {
  static constexpr int kGates = kCell == Cell::lstm ? 4 : kCell == Cell::gru ? 3 : 1;
  static constexpr int kUnitVectors = kGates == 1 ? 2 : 1;
  static constexpr int kVectors = kGates * kUnitVectors, kSliceUnits = kUnitVectors * kLanes;
  static constexpr int kStates = kCell == Cell::lstm ? 2 : 1;

 public:
  RecurrentLayer(const Recurrence& job, int threads)
      : job_(job),
        slices_(ceil_div(job.width, kSliceUnits)),
        inputs_(job.weight_ih ? job.inputs : 0),
        // An odd number of cache lines, so that a block's rows spread over all sets of the cache.
        row_floats_((ceil_div(slices_ * kSliceUnits + (has_dropout() ? 0 : inputs_), 16) | 1) * 16),
        instances_(job.samples * job.rows) {
    // In vector operations. Less work would not repay a thread's start, or its share of a barrier.
    constexpr int64_t kWorthThread = 1 << 16, kWorthBarrier = 1 << 15;
    const int64_t step_work = instances_ * slices_ * kVectors * (job.width + inputs_ + 30);
    threads_ =
        int(greatest<int64_t>(1, least<int64_t>(threads, step_work * job.steps / kWorthThread)));
    const int most = has_dropout() ? kBlockInstances : kDenseBlockInstances;
    // A thread with few instances would wait for the weights, so they split the units instead.
    const bool together = instances_ < threads_ * (most / 2) && slices_ >= threads_ &&
                          step_work >= threads_ * kWorthBarrier;
    team_ = together ? threads_ : 1;
    const int64_t teams = threads_ / team_;
    // The instances of a block with dropout are samples of one row.
    group_ = has_dropout() ? job.samples : instances_;
    const int64_t groups = instances_ / group_;
    const int64_t parts = round_up(ceil_div<int64_t>(group_, most), ceil_div(teams, groups));
    blocks_ = groups * least(group_, parts);
  }

  // Ctrl-C is noticed between blocks, unless a team takes them, which means that they are few.
  Outcome run(bool (*is_interrupted)()) {
    Arena sizes{nullptr};
    Arena own_sizes{nullptr};
    allocate(sizes);
    Own{own_sizes, *this};
    char* memory = static_cast<char*>(aligned_alloc(128, sizes.bytes + threads_ * own_sizes.bytes));
    if (!memory) return Outcome::out_of_memory;
    Arena arena{memory};
    allocate(arena);
    constexpr double kSecondsBetweenChecks = 0.1;
    double checked = omp_get_wtime();
    bool stops = false;
#pragma omp parallel num_threads(threads_) if (threads_ > 1)
    {
      Arena mine{memory + sizes.bytes + omp_get_thread_num() * own_sizes.bytes};
      Arena first{memory + sizes.bytes};
      Own own(mine, *this);
      Team{threads_}.each_small(slices_, [&](int slice) { pack(slice); });
      if (team_ > 1) {
        own.states = Own(first, *this).states;
        for (int64_t block = 0; block < blocks_; ++block) run_block(own, block);
      } else {
#pragma omp for schedule(dynamic) nowait
        for (int64_t block = 0; block < blocks_; ++block) {
          if (__atomic_load_n(&stops, __ATOMIC_RELAXED)) continue;
          run_block(own, block);
          if (omp_get_thread_num() == 0 && omp_get_wtime() > checked + kSecondsBetweenChecks) {
            __atomic_store_n(&stops, is_interrupted(), __ATOMIC_RELAXED);
            checked = omp_get_wtime();
          }
        }
      }
    }
    free(memory);
    return stops ? Outcome::interrupted : Outcome::done;
  }

 private:
  // A block's states. A team shares those of its first thread.
  struct States {
    // [instance][row_floats_]: the hidden state, and then the step's input if it has weights. A
    // step reads one of these and writes the other.
    float* hidden[2];
    Floats* cells;       // [slice][instance]
    uint32_t* masks[2];  // [word][instance], in turns like `hidden`
  };

  struct Own {
    States states;
    Floats *input_sums, *hidden_sums;  // [instance][kVectors]

    Own(Arena& arena, const RecurrentLayer& layer)
        : states{{arena.take<float>(int64_t(kBlockInstances) * layer.row_floats_),
                  arena.take<float>(int64_t(kBlockInstances) * layer.row_floats_)},
                 arena.take<Floats>(int64_t(kBlockInstances) * layer.slices_),
                 {arena.take<uint32_t>(layer.mask_words() * kBlockInstances),
                  arena.take<uint32_t>(layer.mask_words() * kBlockInstances)}},
          input_sums(arena.take<Floats>(kBlockInstances * kVectors)),
          hidden_sums(arena.take<Floats>(kBlockInstances * kVectors)) {}
  };

  struct Block {
    int size;
    int64_t samples[kBlockInstances], rows[kBlockInstances];
    const float* inputs[kBlockInstances];  // at step 0
    float* outputs[kBlockInstances];
  };

  bool has_dropout() const { return job_.places.data != nullptr; }
  int mask_words() const { return has_dropout() ? ceil_div(inputs_, kWordUnits) : 0; }

  // A slice's weights are [term][kVectors]: those of the hidden state, of the input, and two
  // biases.
  int64_t slice_vectors() const { return int64_t(job_.width + inputs_ + 2) * kVectors; }
  void allocate(Arena& arena) { packed_ = arena.take<Floats>(slices_ * slice_vectors()); }

  // Where one vector of a slice's gates lies in torch's order, and how many of its lanes are units.
  MCDROP_INLINE Range gate_units(int slice, int vector) const {
    const int unit = least(slice * kSliceUnits + vector % kUnitVectors * kLanes, job_.width);
    const int first = vector / kUnitVectors * job_.width + unit;
    return {first, first + least(kLanes, job_.width - unit)};
  }

  void pack(int slice) {
    for (int vector = 0; vector < kVectors; ++vector) {
      Range units = gate_units(slice, vector);
      if (units.size() == 0) units = {0, 1};  // no result comes from these lanes
      Floats* to = packed_ + slice * slice_vectors() + vector;
      const auto append = [&](const float* matrix, int64_t terms) {
        if (terms == 0) return;
        const float* first = matrix + units.first * terms;
        transpose(Dtype::float32, strided_rows(first, terms * sizeof(float), units.size()),
                  int(terms), to, kVectors);
        to += terms * kVectors;
      };
      append(job_.weight_hh, job_.width);
      append(job_.weight_ih, inputs_);
      const auto append_bias = [&](const float* bias) {
        *to = Floats{};
        if (bias) read_elements(Dtype::float32, bias, units.first, units.size(), to);
        to += kVectors;
      };
      append_bias(job_.bias_hh);
      append_bias(job_.bias_ih);
    }
  }

  int64_t step_at(int64_t turn) const { return job_.reverse ? job_.steps - 1 - turn : turn; }

  void run_block(const Own& own, int64_t index) const {
    const int64_t parts = blocks_ / (instances_ / group_), part = index % parts;
    const int64_t size = group_ / parts, longer = group_ % parts;
    const int64_t first = index / parts * group_ + part * size + least(part, longer);
    Block block;
    block.size = int(size + (part < longer));
    for (int i = 0; i < block.size; ++i) {
      const int64_t sample = (first + i) % job_.samples, row = (first + i) / job_.samples;
      block.samples[i] = sample, block.rows[i] = row;
      block.inputs[i] = job_.input.at(sample, row);
      block.outputs[i] = job_.output.data ? job_.output.at(sample, row) : nullptr;
    }
    const Team team{team_};
    team.each_small(block.size, [&](int i) { start(own.states, block, i); });
    team.each_small(slices_, [&](int slice) { prepare_input(own.states, block, 0, slice); });
    for (int64_t turn = 0; turn < job_.steps; ++turn) {
      // The barrier that ends this keeps a thread from reading a state that is half written.
      team.each_small(slices_, [&](int slice) { step(own, block, turn, slice); });
    }
    team.each_small(block.size, [&](int i) { finish(own.states, block, i); });
  }

  // One slice's share of copying a turn's inputs, or of drawing their masks.
  void prepare_input(const States& states, const Block& block, int64_t turn, int slice) const {
    if (has_dropout()) {
      const uint32_t* place = job_.places.at(block.rows[0], step_at(turn));
      const int vectors = ceil_div(block.size, kLanes);
      const Range items = share(mask_words() * vectors, slices_, slice);
      for (int item = items.first; item < items.last; ++item) {
        const int word = item / vectors, first = item % vectors * kLanes;
        const Identity<Words> who{lane_numbers(EachLane{}) + uint32_t(block.samples[first]),
                                  splat(place[0]), splat(place[1])};
        const Words keep = job_.dropout.draw<Math>(who, inputs_, word);
        __builtin_memcpy(states.masks[turn % 2] + word * kBlockInstances + first, &keep,
                         sizeof keep);
      }
    } else if (inputs_) {
      const Range part = share(block.size, slices_, slice);
      for (int i = part.first; i < part.last; ++i) {
        float* to = states.hidden[turn % 2] + int64_t(i) * row_floats_ + slices_ * kSliceUnits;
        __builtin_memcpy(to, block.inputs[i] + step_at(turn) * job_.input.strides[2],
                         inputs_ * sizeof(float));
      }
    }
  }

  // Calls body(state, unit, units, place) for each vector of an instance's states before a turn.
  template <class Body>
  void each_state(const States& states, int64_t turn, int i, Body body) const {
    for (int unit = 0; unit < slices_ * kSliceUnits; unit += kLanes) {
      const int first = least(unit, job_.width), units = job_.width - first;
      float* hidden = states.hidden[turn % 2] + int64_t(i) * row_floats_ + unit;
      body(0, first, units, *reinterpret_cast<Floats*>(hidden));
      if (kStates > 1) body(1, first, units, states.cells[unit / kLanes * kBlockInstances + i]);
    }
  }

  void start(const States& states, const Block& block, int i) const {
    each_state(states, 0, i, [&](int state, int unit, int units, Floats& place) {
      const auto& from = job_.initial[state];
      place = from.data ? load(from.at(block.samples[i], block.rows[i]) + unit, units) : Floats{};
    });
  }

  void finish(const States& states, const Block& block, int i) const {
    each_state(states, job_.steps, i, [&](int state, int unit, int units, Floats& place) {
      store(job_.final[state].at(block.samples[i], block.rows[i]) + unit, place, units);
    });
  }

  void step(const Own& own, const Block& block, int64_t turn, int slice) const {
    const Floats* weights = packed_ + slice * slice_vectors();
    const float* before = own.states.hidden[turn % 2];
    float* after = own.states.hidden[1 - turn % 2] + slice * kSliceUnits;
    const Floats* input_weights = weights + int64_t(job_.width) * kVectors;
    if (has_dropout()) {
      multiply_subsets<kVectors>(job_.input.at(0, block.rows[0], step_at(turn)),
                                 job_.dropout.scale(), own.states.masks[turn % 2], kBlockInstances,
                                 block.size, input_weights, inputs_, own.input_sums);
    } else if (inputs_) {
      multiply_panel<kVectors>({before + slices_ * kSliceUnits, row_floats_, 1}, block.size,
                               input_weights, inputs_, own.input_sums);
    } else {
      read_products(block, turn, slice, own.input_sums);
    }
    multiply_panel<kVectors>({before, row_floats_, 1}, block.size, weights, job_.width,
                             own.hidden_sums);
    apply_gates(own, block.size, weights + slice_vectors() - 2 * kVectors,
                before + slice * kSliceUnits, own.states.cells + slice * kBlockInstances, after);
    if (job_.output.data) {
      const int64_t offset = step_at(turn) * job_.output.strides[2];
      for (int vector = 0; vector < kUnitVectors; ++vector) {
        const Range units = gate_units(slice, vector);
        for (int i = 0; i < block.size; ++i) {
          store(block.outputs[i] + offset + units.first,
                load(after + int64_t(i) * row_floats_ + vector * kLanes), units.size());
        }
      }
    }
    if (turn + 1 < job_.steps) prepare_input(own.states, block, turn + 1, slice);
  }

  void read_products(const Block& block, int64_t turn, int slice, Floats* to) const {
    const int64_t offset = step_at(turn) * job_.input.strides[2];
    const int64_t ahead = step_at(least(turn + 1, job_.steps - 1)) * job_.input.strides[2] - offset;
    for (int vector = 0; vector < kVectors; ++vector) {
      const Range units = gate_units(slice, vector);
      for (int i = 0; i < block.size; ++i) {
        const float* from = block.inputs[i] + offset + units.first;
        to[i * kVectors + vector] = load(from, units.size());
        __builtin_prefetch(from + ahead, 0, 2);
      }
    }
  }

  // Each pass over the instances has short chains of operations, so that the processor overlaps
  // them.
  void apply_gates(const Own& own, int count, const Floats* biases, const float* before,
                   Floats* cells, float* after) const {
    Floats* const sums = own.hidden_sums;
    const Floats* const input_sums = own.input_sums;
    const int64_t stride = row_floats_;
    const auto of_hidden = [&](int i, int v) { return sums[i * kVectors + v] + biases[v]; };
    const auto of_input = [&](int i, int v) {
      return input_sums[i * kVectors + v] + biases[kVectors + v];
    };
    const auto total = [&](int i, int v) { return of_hidden(i, v) + of_input(i, v); };
    if constexpr (kCell == Cell::lstm) {
      for (int i = 0; i < count; ++i) {
        cells[i] =
            multiply_add(gate(total(i, 1)), cells[i], gate(total(i, 0)) * Math::tanh(total(i, 2)));
      }
      for (int i = 0; i < count; ++i) {
        store(after + i * stride, gate(total(i, 3)) * Math::tanh(cells[i]));
      }
    } else if constexpr (kCell == Cell::gru) {
      for (int i = 0; i < count; ++i) {
        sums[i * kVectors] = multiply_add(gate(total(i, 0)), of_hidden(i, 2), of_input(i, 2));
      }
      for (int i = 0; i < count; ++i) {
        const Floats fresh = Math::tanh(sums[i * kVectors]);
        store(after + i * stride,
              multiply_add(load(before + i * stride) - fresh, gate(total(i, 1)), fresh));
      }
    } else {
      for (int i = 0; i < count; ++i) {
        for (int vector = 0; vector < kVectors; ++vector) {
          const Floats x = total(i, vector), zero{};
          store(after + i * stride + vector * kLanes, kCell == Cell::rnn_tanh ? Math::tanh(x)
                                                      : x <= zero             ? zero
                                                                              : x);
        }
      }
    }
  }

  const Recurrence& job_;
  int slices_, inputs_, row_floats_, threads_, team_;
  int64_t instances_, group_, blocks_;
  Floats* packed_ = nullptr;
};

Outcome run_recurrence(const Recurrence& job, const Options& options) {
  switch (job.cell) {
    case Cell::lstm:
      return RecurrentLayer<Cell::lstm>(job, options.threads).run(options.is_interrupted);
    case Cell::gru:
      return RecurrentLayer<Cell::gru>(job, options.threads).run(options.is_interrupted);
    case Cell::rnn_tanh:
      return RecurrentLayer<Cell::rnn_tanh>(job, options.threads).run(options.is_interrupted);
    default:
      return RecurrentLayer<Cell::rnn_relu>(job, options.threads).run(options.is_interrupted);
  }
}

}  // namespace
}  // namespace mcdrop::cpu
