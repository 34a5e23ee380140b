// The one-pass kernels outside Python, for other targets and sanitizers. It runs ragged jobs on
// buffers of exactly their size, and prints each one's largest difference from plain loops.
#define MCDROP_PASSES baseline_passes
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "chunk_request.h"
#include "cpu/passes.cpp"
#include "pooling_request.h"
#include "stage_request.h"

using namespace mcdrop;
using namespace mcdrop::cpu;

const uint64_t kSeed = 9;
constexpr double kRate = 0.3;
std::mt19937 generator(0);
double worst;

int up_to(int most) { return 1 + int(generator() % most); }

std::vector<float> normal(int64_t count) {
  std::vector<float> values(count);
  for (float& x : values) x = std::normal_distribution<float>()(generator);
  return values;
}

template <class Vector>
Address address_of(const Vector& values) {
  return Address(values.data());
}

void compare(double got, double expected) {
  const double error = std::abs(got - expected);
  if (std::isnan(error) || error > worst) worst = error;
}

bool is_kept(uint32_t sample, uint32_t row, int width, int unit) {
  const Identity<Words> who{splat(sample), splat(row), Words{}};
  const Words word = keep_bits<Math>(kSeed, make_site(2, kRate), who, width, unit / 32, ~Words{});
  return word[0] >> unit % 32 & 1;
}

void check_masks_and_steps() {
  const int samples = up_to(4), rows = up_to(30), width = 4 + up_to(70), size = rows * width;
  std::vector<uint8_t> keep(samples * size);
  baseline_passes.draw_masks(make_mask_job(kRate, {0, 2, 0}, 0, {samples, 1, rows, 1, width}, true,
                                           Address(&kSeed), address_of(keep)),
                             3);
  const auto x = normal(size), addend = normal(samples * size), weight = normal(width);
  std::vector<float> y(samples * size);
  const Job job =
      make_job("float32", width, {{"dropout", kRate, 2}, {"add", 1, 0}, {"layer_norm", 0.1, 0}},
               rows, 1, "identity", samples, false, 0);
  const std::vector<Address> addresses{
      Address(&kSeed), address_of(x), address_of(addend), address_of(weight), 0, 0, 0,
      address_of(y)};
  baseline_passes.run_steps(
      make_stage(job, addresses, 0, {width, 0}, {0, rows, 0, samples}, 0, 0, true), 3);
  for (int line = 0; line < samples * rows; ++line) {
    std::vector<double> sums(width);
    double mean = 0, variance = 0;
    for (int unit = 0, at = line * width; unit < width; ++unit, ++at) {
      compare(keep[at], is_kept(line / rows, line % rows, width, unit));
      sums[unit] = x[at % size] * keep[at] * job.chain.steps[0].value + addend[at];
      mean += sums[unit] / width;
    }
    for (const double sum : sums) variance += (sum - mean) * (sum - mean) / width;
    for (int unit = 0; unit < width; ++unit) {
      compare(y[line * width + unit],
              (sums[unit] - mean) / std::sqrt(variance + 0.1) * weight[unit]);
    }
  }
}

// The samples come in two chunks.
void check_summary(int inner, bool classes_last) {
  const int samples = 1 + up_to(5), outer = up_to(20), classes = 1 + up_to(60);
  const int points = outer * inner, size = points * classes;
  const AxesRequest strides{size, classes * inner, classes_last ? 1 : inner,
                            classes_last ? classes : 1};
  const auto logits = normal(samples * size);
  std::vector<std::vector<float>> fields;
  std::vector<Address> addresses;
  for (int i = 0; i < 6; ++i)
    addresses.push_back(address_of(fields.emplace_back(i < 4 ? size : points)));
  for (const int first : {0, 1}) {
    const AxesRequest sizes{first ? samples - 1 : 1, outer, classes, inner};
    baseline_passes.summarise(make_chunk(Address(&logits[first * size]), "float32", "softmax",
                                         "logits", sizes, strides, first, samples, 1, addresses),
                              3);
  }
  for (int point = 0; point < points; ++point) {
    const int start = point / inner * classes * inner;
    std::vector<double> means(classes), squares(classes);
    double entropy = 0, own_entropy = 0;
    for (int sample = 0; sample < samples; ++sample) {
      const float* own = &logits[sample * size + start + point % inner * strides[3]];
      double total = 0;
      for (int i = 0; i < classes; ++i) total += std::exp(double(own[i * strides[2]]));
      for (int i = 0; i < classes; ++i) {
        const double p = std::exp(double(own[i * strides[2]])) / total;
        means[i] += p / samples, squares[i] += p * p / samples;
        own_entropy -= p * std::log(p) / samples;
      }
    }
    for (int i = 0, at = start + point % inner; i < classes; ++i, at += inner) {
      compare(fields[0][at], means[i]);
      compare(fields[1][at], std::sqrt(squares[i] - means[i] * means[i]));
      entropy -= means[i] * std::log(means[i]);
    }
    compare(fields[4][point], entropy);
    compare(fields[5][point], entropy - own_entropy);
  }
}

// Windows of 2 by 2, and then a ReLU.
void check_pooling() {
  const int height = up_to(4), width = up_to(9), channels = up_to(40), line = 2 * width * channels;
  const auto x = normal(2 * height * line);
  std::vector<float> y(height * width * channels);
  baseline_passes.max_pool(
      make_pooling(
          {{{1, 1, 1, 1, 0, 1}, {2 * height, height, 2, 2, 0, 1}, {2 * width, width, 2, 2, 0, 1}}},
          1, channels, true, address_of(x), address_of(y)),
      3);
  for (int at = 0; at < int(y.size()); ++at) {
    const int pixel = at / channels;
    const float* corner =
        &x[pixel / width * 2 * line + pixel % width * 2 * channels + at % channels];
    compare(y[at],
            std::max({0.0f, corner[0], corner[channels], corner[line], corner[line + channels]}));
  }
}

int main() {
  for (int round = 0; round < 24; ++round) {
    worst = 0;
    check_masks_and_steps();
    check_summary(round % 3 ? up_to(40) : 1, round % 2);
    check_pooling();
    printf("%g\n", worst);
  }
}
