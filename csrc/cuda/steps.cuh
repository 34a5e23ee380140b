// Dropout, activations, affines and residuals, on 32 mask words for each warp at a time.
#pragma once

#include "../activations.h"
#include "../affine.h"
#include "../philox.h"
#include "elements.cuh"

namespace mcdrop::cuda {

struct Context {
  const Job& job;
  const Tile& tile;
  // The values at the last fork. Where it is null, there is no code for residual steps or a
  // sampled input.
  const Sheet* remembered = nullptr;
  Dtype dtype{};  // the chain's, as a constant of the kernel

  MCDROP_DEVICE int sample_of(int point, int instance) const {
    return tile.first_sample + instance - point * tile.samples;
  }

  MCDROP_DEVICE Identity<uint32_t> identity(int point, int instance) const {
    return job.identity(tile.first_point + point, sample_of(point, instance));
  }

  MCDROP_DEVICE int64_t row_of(bool sampled, int point, int instance) const {
    return job.row_of(sampled, tile.first_point + point, sample_of(point, instance));
  }

  template <class Element>
  MCDROP_DEVICE const Element* input_of(int point, int instance) const {
    return static_cast<const Element*>(job.input) +
           row_of(remembered && job.chain.sampled_input, point, instance) * job.chain.inputs;
  }

  template <class Element>
  MCDROP_DEVICE Run load_input(int point, int instance, int unit) const {
    return load_run(input_of<Element>(point, instance), unit, job.chain.inputs);
  }
};

// Four units of one instance. Both indices count from the start of the tile.
struct Place {
  int point, instance, unit;
};

// A word of one instance, with the mask of the first dropout that it meets.
struct Word {
  int point, instance, index;
  uint32_t keep;
};

constexpr int kShareUnits = 2 * kRunUnits;

// The two runs of a word that a lane takes through the steps together.
struct Share {
  Word word;
  int starts[2];  // within the word
  float values[kShareUnits];

  MCDROP_DEVICE Place place(int run) const {
    return {word.point, word.instance, word.index * kWordUnits + starts[run]};
  }
  MCDROP_DEVICE int unit(int i) const { return place(i / kRunUnits).unit + i % kRunUnits; }

  MCDROP_DEVICE void fill(const Run& first, const Run& second) {
    MCDROP_UNROLL
    for (int i = 0; i < kRunUnits; ++i) {
      values[i] = first.at[i];
      values[kRunUnits + i] = second.at[i];
    }
  }

  // From consecutive elements that start on a chunk.
  template <class Element>
  MCDROP_DEVICE void fill(const Element* from) {
    if constexpr (sizeof(Element) == 4) {
      fill(load_run(from), load_run(from + kRunUnits));
    } else {
      const auto pairs = load(reinterpret_cast<const Vector<uint32_t, kShareUnits / 2>*>(from));
      MCDROP_UNROLL
      for (int i = 0; i < kShareUnits; ++i) {
        values[i] = widen(Element{uint16_t(pairs.at[i / 2] >> i % 2 * 16)});
      }
    }
  }

  MCDROP_DEVICE Run run(int index) const {
    const float* own = values + index * kRunUnits;
    return {{own[0], own[1], own[2], own[3]}};
  }

  MCDROP_DEVICE void add(int index, const Run& run) {
    MCDROP_UNROLL
    for (int i = 0; i < kRunUnits; ++i) values[index * kRunUnits + i] += run.at[i];
  }

  MCDROP_DEVICE void drop(uint32_t keep, float rescale) {
    const uint32_t bits[2] = {keep >> starts[0], keep >> starts[1]};
    MCDROP_UNROLL
    for (int i = 0; i < kShareUnits; ++i) {
      // A product and not a choice, so that NaN survives being dropped, as it does in torch.
      values[i] *= bits[i / kRunUnits] >> i % kRunUnits & 1 ? rescale : 0.0f;
    }
  }

  MCDROP_DEVICE void clear_past(int width) {
    MCDROP_UNROLL
    for (int i = 0; i < kShareUnits; ++i) values[i] = unit(i) < width ? values[i] : 0.0f;
  }
};

// The steps between two layers, on instances of `width` units.
class Steps {
 public:
  MCDROP_DEVICE Steps(const Context& context, Span span, int width)
      : context_(context), span_(span), width_(width), drawn_(span.first) {
    while (drawn_ < span.last && !step(drawn_).is_dropout()) ++drawn_;
  }

  // A negative instance names no word.
  MCDROP_DEVICE Word draw(int instance, int index) const {
    Word word{greatest(instance, 0) / context_.tile.samples, instance, index, 0};
    if (drawn_ < span_.last && instance >= 0) {
      word.keep = keep_of(step(drawn_), word, unit_bits(width_, index));
    }
    return word;
  }

  // Calls body(change), where change(share) applies the steps. A lone dropout, and ReLU with
  // dropout, are what nearly all heads have, and interpreting them would cost more than their work.
  template <class Body>
  MCDROP_DEVICE void specialise(Body body) const {
    const int before = drawn_ + 1 == span_.last ? drawn_ - span_.first : -1;
    if (before == 0) {
      body([rescale = step(drawn_).value](Share& share) { share.drop(share.word.keep, rescale); });
    } else if (before == 1 && step(span_.first).kind == StepKind::activation &&
               step(span_.first).activation == Activation::relu) {
      body([rescale = step(drawn_).value](Share& share) {
        activate<Math, kShareUnits>(Activation::relu, 0, share.values);
        share.drop(share.word.keep, rescale);
      });
    } else {
      body([&](Share& share) { interpret(share); });
    }
  }

 private:
  MCDROP_DEVICE const Step& step(int index) const { return context_.job.chain.steps[index]; }

  MCDROP_DEVICE uint32_t keep_of(const Step& dropout, const Word& word, uint32_t wanted) const {
    return keep_bits<Math>(load(context_.job.seed), dropout.site,
                           context_.identity(word.point, word.instance), width_, word.index,
                           wanted);
  }

  // A join is taken by the thread of its fork, or after a barrier that follows the fork.
  MCDROP_DEVICE void apply_residual(const Step& own, Share& share) const {
    MCDROP_UNROLL
    for (int run = 0; run < 2; ++run) {
      const Place place = share.place(run);
      if (own.kind == StepKind::add) {
        share.add(run, load_addend(context_.job.chain.addends[own.addend], place));
        continue;
      }
      float* remembered = context_.remembered->at(place.instance, place.unit);
      if (own.kind == StepKind::fork) {
        store_run<float>(remembered, share.run(run));
      } else {
        share.add(run, load_run(remembered));
      }
    }
  }

  MCDROP_DEVICE Run load_addend(const Addend& addend, Place place) const {
    const int64_t start = context_.row_of(addend.sampled, place.point, place.instance) * width_;
    const auto read = [&](auto element) {
      return load_run(static_cast<const decltype(element)*>(addend.values) + start, place.unit,
                      width_);
    };
    const Dtype dtype = context_.dtype;
    return dtype == Dtype::float32    ? read(float{})
           : dtype == Dtype::bfloat16 ? read(Bfloat16{})
                                      : read(Float16{});
  }

  MCDROP_DEVICE void interpret(Share& share) const {
    for (int index = span_.first; index < span_.last; ++index) {
      const Step& own = step(index);
      if (own.kind == StepKind::activation) {
        activate<Math, kShareUnits>(own.activation, own.value, share.values);
      } else if (own.kind == StepKind::affine) {
        MCDROP_UNROLL
        for (int i = 0; i < kShareUnits; ++i) {
          const int unit = least(share.unit(i), width_ - 1);
          share.values[i] =
              scaled(share.values[i],
                     scaling_of<Math>(context_.job.chain.affines[own.affine], own.value,
                                      [&](const float* array) { return load(array + unit); }));
        }
      } else if (context_.remembered && !own.is_dropout()) {
        apply_residual(own, share);
      } else {
        // A second dropout between two layers is rare, and each share draws its own bits of it.
        const uint32_t wanted = 15u << share.starts[0] | 15u << share.starts[1];
        share.drop(index == drawn_ ? share.word.keep : keep_of(own, share.word, wanted), own.value);
      }
    }
  }

  const Context& context_;
  Span span_;
  int width_;
  int drawn_;  // the first dropout, or span_.last
};

// Takes the word that each lane names from read(place), through the steps, to write(place, run). A
// lane with a negative instance names none. Units past `width` become zero.
//
// Each lane draws the mask of its own word, so no mask is drawn twice. Four lanes then share the
// values of a word, which keeps their accesses to global memory side by side.
template <class Read, class Write>
MCDROP_DEVICE void apply_steps(const Context& context, Span span, int width, int own_instance,
                               int own_word, Read read, Write write) {
  const Steps steps(context, span, width);
  const Word own = steps.draw(own_instance, own_word);
  constexpr int kSharers = kWordUnits / kShareUnits;
  // Odd words take their halves in the other order, so that neighbours use different banks.
  const int near = lane_index() % (2 * kSharers) * kRunUnits, far = near ^ (kWordUnits / 2);
  MCDROP_UNROLL_BY(1)
  for (int first = 0; first < kWarpLanes; first += kWarpLanes / kSharers) {
    const int owner = first + lane_index() / kSharers;
    Share share{{int(shuffle(own.point, owner)), int(shuffle(own.instance, owner)),
                 int(shuffle(own.index, owner)), shuffle(own.keep, owner)},
                {near, far},
                {}};
    if (share.word.instance < 0) continue;
    share.fill(read(share.place(0)), read(share.place(1)));
    steps.specialise([&](auto change) { change(share); });
    if (share.word.index >= width / kWordUnits) share.clear_past(width);
    write(share.place(0), share.run(0));
    write(share.place(1), share.run(1));
  }
}

// The same for all the words of a tile, shared among a team.
template <class Team, class Read, class Write>
MCDROP_DEVICE void apply_steps_to_tile(const Context& context, Span steps, int width, Read read,
                                       Write write) {
  const int words = ceil_div(width, kWordUnits), count = context.tile.instances() * words;
  each_lane<Team>(count, [&](int item) {
    apply_steps(context, steps, width, item < count ? item / words : -1, item % words, read, write);
  });
}

MCDROP_DEVICE void write_masks(const MaskJob& job) {
  const int64_t count = job.count(), words = job.words();
  for (int64_t item = int64_t(block_index()) * kThreads + thread_index(); item < count;
       item += int64_t(block_count()) * kThreads) {
    const int64_t point = item / words, row = point / job.positions, site = row / job.rows;
    const int64_t word = item % words;
    const auto counter = job.counter<uint32_t>(site / job.sites, site % job.sites, row % job.rows,
                                               point % job.positions, word);
    const uint32_t keep =
        keep_bits_at<Math>(load(job.seed), job.site.threshold, counter, job.wanted<uint32_t>(word));
    if (!job.unpacked) {
      store(static_cast<uint32_t*>(job.masks) + item, keep);
      continue;
    }
    uint8_t* to = static_cast<uint8_t*>(job.masks) + point * job.width + word * kWordUnits;
    const int units = word == words - 1 ? job.last_units() : kWordUnits;
    for (int unit = 0; unit < units; ++unit) store(to + unit, uint8_t(keep >> unit & 1));
  }
}

}  // namespace mcdrop::cuda
