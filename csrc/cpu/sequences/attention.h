// The attention kernel, with dropout on its weights.
//
// Lanes are queries, so the softmax and the masks need nothing across lanes, and keys and values
// are read where they lie. A few vectors of queries go from their scores to their outputs at once.
#pragma once

#include <omp.h>

#include <cstdlib>

#include "../math.h"
#include "../sequences.h"
#include "../transpose.h"
#include "panel.h"

namespace mcdrop::cpu {
namespace {

constexpr int kQueryVectors = 3;

// Some queries of one head, in `Vectors` vectors. Spare lanes repeat the last query.
template <int Vectors>
class Queries {
 public:
  Queries(const Attention& job, int64_t sample, int64_t row, int64_t head, Range queries)
      : job_(job), sample_(sample), row_(row), head_(head), queries_(queries) {}

  // Both buffers are [line][Vectors]. `weights` has a line for each key, and `spare` one for each
  // key or unit, whichever are more.
  void attend(Floats* weights, Floats* spare) const {
    Floats totals[Vectors];
    if (job_.query.data) {
      score(weights, spare);
      exponentiate(weights, totals);
    } else {
      read(job_.bias, job_.keys, weights);
      for (Floats& total : totals) total = splat(1.0f);
    }
    drop(weights, totals);
    multiply_panel<Vectors>({start(job_.value), 1, job_.value.strides[3]}, job_.value_width,
                            weights, job_.keys, spare);
    write(spare);
  }

 private:
  template <class Element>
  MCDROP_INLINE Element* start(const Strided<Element, 4>& tensor, int query = 0) const {
    return tensor.at(sample_, row_, head_, query);
  }

  // The queries' first `count` elements, as lines.
  template <class Element>
  MCDROP_INLINE void read(const Strided<Element, 4>& tensor, int count, Floats* to) const {
    for (int vector = 0; vector < Vectors; ++vector) {
      const int first = queries_.first + vector * kLanes;
      const Rows rows = strided_rows(start(tensor, first), tensor.strides[3] * sizeof(Element),
                                     queries_.last - first);
      transpose(rows, count, to + vector, Vectors);
    }
  }

  void score(Floats* scores, Floats* spare) const {
    read(job_.query, job_.key_width, spare);
    for (int i = 0; i < job_.key_width * Vectors; ++i) spare[i] *= job_.scale;
    multiply_panel<Vectors>({start(job_.key), job_.key.strides[3], 1}, job_.keys, spare,
                            job_.key_width, scores);
    if (!job_.bias.data) return;
    read(job_.bias, job_.keys, spare);
    for (int i = 0; i < job_.keys * Vectors; ++i) scores[i] += spare[i];
  }

  // The softmax's numerators, and their sums. A score that is NaN may
  // be passed over by the maximum, but not by the sum.
  void exponentiate(Floats* scores, Floats* totals) const {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int vector = 0; vector < Vectors; ++vector) {
      Floats* own = scores + vector;
      Floats largest = own[0];
      for (int key = 1; key < job_.keys; ++key) {
        largest = own[key * Vectors] > largest ? own[key * Vectors] : largest;
      }
      totals[vector] = sum_of(job_.keys, [&](int key) {
        return own[key * Vectors] = Math::exp(own[key * Vectors] - largest);
      });
    }
  }

  // Also divides by the totals. A dropped weight is multiplied by zero, so NaN stays, as in torch.
  void drop(Floats* weights, const Floats* totals) const {
    [[maybe_unused]] const FlushSubnormals flush;
    Floats places[2 * Vectors];
    read(job_.places, 2, places);
    for (int vector = 0; vector < Vectors; ++vector) {
      const Identity<Words> who{splat(uint32_t(sample_)), Words(places[vector]),
                                Words(places[Vectors + vector])};
      const Words factor = Words(job_.dropout.scale() / totals[vector]);
      for (int word = 0; word * kWordUnits < job_.keys; ++word) {
        Words keep = job_.dropout.draw<Math>(who, job_.keys, word);
        const int last = least(job_.keys, (word + 1) * kWordUnits);
        for (int key = word * kWordUnits; key < last; ++key, keep >>= 1) {
          weights[key * Vectors + vector] *= Floats(factor & -(keep & 1));
        }
      }
    }
  }

  void write(const Floats* outputs) const {
    for (int vector = 0; vector < Vectors; ++vector) {
      const int first = queries_.first + vector * kLanes;
      for (int unit = 0; unit < job_.value_width; unit += kLanes) {
        const int units = least(kLanes, job_.value_width - unit);
        Floats rows[kLanes];
        transpose(strided_rows(outputs + unit * Vectors + vector, Vectors * sizeof(Floats), units),
                  kLanes, rows, 1);
        for (int i = 0; i < least(kLanes, queries_.last - first); ++i) {
          store(start(job_.output, first + i) + unit, rows[i], units);
        }
      }
    }
  }

  const Attention& job_;
  int64_t sample_, row_, head_;
  Range queries_;
};

Outcome run_attention(const Attention& job, const Options& options) {
  constexpr int64_t kWorthThread = 1 << 16;  // vector operations
  const int vectors = ceil_div(job.queries, kLanes), parts = ceil_div(vectors, kQueryVectors);
  const int64_t heads = job.samples * job.rows * job.heads;
  const int64_t work = heads * vectors * job.keys * (job.key_width + job.value_width + 30);
  const int threads =
      int(greatest<int64_t>(1, least<int64_t>(options.threads, work / kWorthThread)));
  const int spare_lines = greatest(job.keys, greatest(job.key_width, job.value_width));
  const int64_t own_vectors = round_up<int64_t>(int64_t(job.keys + spare_lines) * kQueryVectors, 8);
  Floats* memory = static_cast<Floats*>(aligned_alloc(128, threads * own_vectors * sizeof(Floats)));
  if (!memory) return Outcome::out_of_memory;
#pragma omp parallel for num_threads(threads) schedule(guided) if (threads > 1)
  for (int64_t item = 0; item < heads * parts; ++item) {
    Floats* weights = memory + omp_get_thread_num() * own_vectors;
    const int64_t head = item / parts, row = head / job.heads;
    const Range part = share(vectors, parts, int(item % parts));
    const Range queries{part.first * kLanes, least(part.last * kLanes, job.queries)};
    with_constant<kQueryVectors>(part.size(), [&](auto count) {
      Queries<count>(job, row / job.rows, row % job.rows, head % job.heads, queries)
          .attend(weights, weights + int64_t(job.keys) * kQueryVectors);
    });
  }
  free(memory);
  return Outcome::done;
}

}  // namespace
}  // namespace mcdrop::cpu
