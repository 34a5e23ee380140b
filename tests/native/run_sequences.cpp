// The recurrence and attention kernels outside Python, for other targets and sanitizers. It runs
// ragged jobs on buffers of exactly their size, and prints each one's largest difference from plain
// loops in double.
#define MCDROP_SEQUENCES baseline_sequences
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/sequences.cpp"

using namespace mcdrop;
using namespace mcdrop::cpu;

const Options kOptions{3, kCheapestProduct, [] { return false; }};
std::mt19937 generator(0);

int up_to(int most) { return 1 + int(generator() % most); }

std::vector<float> normal(int64_t count, float scale = 1) {
  std::vector<float> values(count);
  for (float& x : values) x = std::normal_distribution<float>(0, scale)(generator);
  return values;
}

double dot(const float* a, const double* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

constexpr Dropout kDropout{{2, kDrawLevels / 4}, 9, 0, 0, false};

double mask_factor(uint32_t sample, const uint32_t* place, int width, int unit) {
  const Identity<Words> who{splat(sample), splat(place[0]), splat(place[1])};
  const Words word =
      keep_bits<Math>(kDropout.seed, kDropout.site, who, width, unit / kWordUnits, ~Words{});
  return (word[0] >> unit % kWordUnits & 1) / 0.75;
}

std::vector<uint32_t> random_places(int count) {
  std::vector<uint32_t> places(2 * count);
  for (uint32_t& place : places) place = up_to(100);
  return places;
}

// A result that is NaN makes the error NaN for good.
void compare(double& error, double got, double expected) {
  if (!(std::abs(got - expected) <= error) && error == error) error = std::abs(got - expected);
}

double recurrence_error(Cell cell, int form, int samples, int width) {
  const int steps = up_to(4), gates = cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1;
  const bool takes_products = form == 0, drops = form == 1;
  const int sums = gates * width, inputs = takes_products ? sums : up_to(40);
  const auto places = random_places(steps);
  const auto x = normal(samples * steps * inputs), bias = normal(sums),
             initial = normal(samples * width);
  const auto of_input = normal(sums * inputs, 0.1f), of_hidden = normal(sums * width, 0.05f);
  std::vector<float> output(samples * steps * width), hidden(samples * width),
      cells(samples * width);
  Recurrence job{};
  job.cell = cell, job.reverse = up_to(2) == 1;
  job.samples = samples, job.rows = 1, job.steps = steps, job.inputs = inputs, job.width = width;
  job.input = {x.data(), {drops ? 0 : steps * inputs, 0, inputs}};
  if (drops) job.places = {places.data(), {0, 2}}, job.dropout = kDropout;
  job.weight_ih = takes_products ? nullptr : of_input.data();
  job.weight_hh = of_hidden.data(), job.bias_hh = bias.data();
  job.initial[0] = job.initial[1] = {initial.data(), {width, 0}};
  job.final[0] = {hidden.data(), {width, 0}}, job.final[1] = {cells.data(), {width, 0}};
  job.output = {output.data(), {steps * width, 0, width}};
  if (baseline_sequences.recur(job, kOptions) != Outcome::done) return NAN;

  double error = 0;
  for (int sample = 0; sample < samples; ++sample) {
    std::vector<double> h(initial.begin() + sample * width, initial.begin() + (sample + 1) * width);
    std::vector<double> c = h, a(sums), b(sums);
    for (int turn = 0; turn < steps; ++turn) {
      const int step = job.reverse ? steps - 1 - turn : turn;
      std::vector<double> in(job.input.at(sample, 0, step), job.input.at(sample, 0, step + 1));
      for (int i = 0; drops && i < inputs; ++i)
        in[i] *= mask_factor(sample, &places[2 * step], inputs, i);
      for (int i = 0; i < sums; ++i) {
        a[i] = takes_products ? in[i] : dot(&of_input[i * inputs], in.data(), inputs);
        b[i] = dot(&of_hidden[i * width], h.data(), width) + bias[i];
      }
      for (int i = 0; i < width; ++i) {
        const auto sum = [&](int gate) { return a[gate * width + i] + b[gate * width + i]; };
        const auto open = [&](int gate) { return 1 / (1 + std::exp(-sum(gate))); };
        if (cell == Cell::lstm) {
          c[i] = open(1) * c[i] + open(0) * std::tanh(sum(2));
          h[i] = open(3) * std::tanh(c[i]);
        } else if (cell == Cell::gru) {
          const double fresh = std::tanh(a[2 * width + i] + open(0) * b[2 * width + i]);
          h[i] = (1 - open(1)) * fresh + open(1) * h[i];
        } else {
          h[i] = cell == Cell::rnn_tanh ? std::tanh(sum(0)) : std::max(sum(0), 0.0);
        }
        compare(error, job.output.at(sample, 0, step)[i], h[i]);
      }
    }
    for (int i = 0; i < width; ++i) {
      compare(error, hidden[sample * width + i], h[i]);
      if (cell == Cell::lstm) compare(error, cells[sample * width + i], c[i]);
    }
  }
  return error;
}

double attention_error() {
  const int queries = up_to(70), keys = up_to(70), width = up_to(20), units = up_to(35);
  const auto query = normal(queries * width), key = normal(keys * width);
  const auto bias = normal(queries * keys), value = normal(keys * units);
  std::vector<float> output(queries * units);
  const auto places = random_places(queries);
  Attention job{};
  job.samples = job.rows = job.heads = 1;
  job.queries = queries, job.keys = keys, job.key_width = width, job.value_width = units;
  job.scale = 0.25f, job.dropout = kDropout;
  job.query = {query.data(), {0, 0, 0, width}}, job.key = {key.data(), {0, 0, 0, width}};
  job.bias = {bias.data(), {0, 0, 0, keys}}, job.value = {value.data(), {0, 0, 0, units}};
  job.output = {output.data(), {0, 0, 0, units}}, job.places = {places.data(), {0, 0, 0, 2}};
  if (baseline_sequences.attend(job, kOptions) != Outcome::done) return NAN;

  double error = 0;
  for (int q = 0; q < queries; ++q) {
    const std::vector<double> own(job.query.at(0, 0, 0, q), job.query.at(0, 0, 0, q + 1));
    std::vector<double> sums(units);
    double total = 0;
    for (int k = 0; k < keys; ++k) {
      const double weight =
          std::exp(dot(&key[k * width], own.data(), width) / 4 + bias[q * keys + k]);
      const double factor = mask_factor(0, &places[2 * q], keys, k);
      for (int i = 0; i < units; ++i) sums[i] += factor * weight * value[k * units + i];
      total += weight;
    }
    for (int i = 0; i < units; ++i) compare(error, output[q * units + i], sums[i] / total);
  }
  return error;
}

int main() {
  for (const Cell cell : {Cell::lstm, Cell::gru, Cell::rnn_tanh, Cell::rnn_relu}) {
    for (int i = 0; i < 6; ++i) printf("%g\n", recurrence_error(cell, i % 3, up_to(60), up_to(40)));
  }
  printf("%g\n", recurrence_error(Cell::lstm, 1, 11, 203));  // the threads split its units
  for (int i = 0; i < 20; ++i) printf("%g\n", attention_error());
}
