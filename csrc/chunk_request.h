// Turns a caller's description of a chunk into a Chunk, refusing what the kernel cannot index.
#pragma once

#include <array>

#include "chunk.h"
#include "request.h"

namespace mcdrop {

// In the order of the enumeration.
constexpr std::string_view kFormNames[] = {"logits", "probabilities", "logarithms"};

// The fields of a ChunkAxes, in order.
using AxesRequest = std::array<int64_t, 4>;

// `results` are the six fields of a prediction (the first four for identity), or the draws alone.
inline Chunk make_chunk(Address values, std::string_view dtype, std::string_view output,
                        std::string_view form, AxesRequest sizes, AxesRequest strides,
                        int64_t first_sample, int64_t samples, double margin,
                        const std::vector<Address>& results) {
  Chunk chunk{reinterpret_cast<const void*>(values),
              Dtype(index_of("dtype", dtype, kDtypeNames)),
              Output(index_of("output", output, kOutputNames)),
              Form(index_of("form", form, kFormNames)),
              {sizes[0], sizes[1], sizes[2], sizes[3]},
              {strides[0], strides[1], strides[2], strides[3]},
              first_sample,
              samples,
              float(margin),
              {}};
  require_within("samples", samples, 1, kMaxSamples);
  require_within("a chunk's first sample", first_sample, 0, samples - 1);
  require_within("a chunk's samples", chunk.sizes.samples, 1, samples - first_sample);
  require_within("the number of classes", chunk.sizes.classes, 1, kMaxWidth);
  for (const int64_t size : sizes) require_within("a chunk's size", size, 1, INT64_MAX);
  const auto result = [&](size_t index) {
    return index < results.size() ? reinterpret_cast<float*>(results[index]) : nullptr;
  };
  if (results.size() == 1) {
    chunk.results.draws = result(0);
    return chunk;
  }
  const int fields = chunk.output == Output::identity ? 4 : 6;
  require_within("the number of results", results.size(), fields, fields);
  chunk.results = {result(0), result(1), result(2), result(3), result(4), result(5), nullptr};
  return chunk;
}

}  // namespace mcdrop
