// The CPU kernel. Built once per instruction set, with MCDROP_KERNEL as the name of its entries.
#include "kernel.h"

#include <omp.h>

#include <cstdlib>

#include "mixing.h"
#include "planner.h"
#include "products/list.h"
#include "schedule.h"
#include "stage.h"
#include "statistics.h"
#include "workspace.h"

namespace mcdrop::cpu {
namespace {

// Takes one tile from its inputs to its moments.
template <class AwaitTurn>
void run_tile(const Worker& worker, AwaitTurn await_turn) {
  const Chain& chain = worker.job.chain;
  const Activations* buffers = worker.shared.buffers;
  const auto input_of = [&](int next, int width, Span steps) {
    return Target{buffers[next % 2], width, steps,
                  next < chain.layer_count && may_skip_zeros(worker.plan, chain, next)};
  };
  identify_instances(worker);
  if (!worker.plan.shares_input) expand_inputs(worker, input_of(0, chain.inputs, chain.entry));
  for (int index = 0; index < chain.layer_count; ++index) {
    const Layer& layer = chain.layers[index];
    const Target target = input_of(index + 1, layer.outputs, layer.after);
    if (!layer.is_linear()) {
      mix(worker, layer, buffers[index % 2], target);
    } else {
      const Activations& from = buffers[index % 2];
      product_for_tile(worker, index, from).multiply(worker, layer, from, target);
    }
  }
  reduce(worker, buffers[chain.layer_count % 2], buffers[(chain.layer_count + 1) % 2], await_turn);
}

// The most that any layer's product takes.
Scratch measure_scratch(const Chain& chain, const Plan& plan) {
  Scratch most;
  for (int i = 0; i < chain.layer_count; ++i) {
    if (!plan.products[i] || !plan.products[i]->reserve) continue;
    Scratch scratch;
    plan.products[i]->reserve(scratch, plan, chain.layers[i]);
    most.team.bytes = greatest(most.team.bytes, scratch.team.bytes);
    most.own.bytes = greatest(most.own.bytes, scratch.own.bytes);
  }
  return most;
}

template <class Memory, class... Sizes>
int64_t bytes_of(const Sizes&... sizes) {
  Arena arena{nullptr};
  Memory(arena, sizes...);
  return arena.bytes;
}

// Calls body(worker, await_turn) for each tile of a part of the job. `part` is the job with fewer
// points and samples, which start at `first_point` and `first_sample`.
template <class Body>
Outcome each_tile(const Job& job, const Job& part, int64_t first_point, int first_sample,
                  const Options& options, Body body) {
  const Plan plan = make_plan(part, options.threads, options.product);
  const Scratch scratch = measure_scratch(job.chain, plan);
  const int64_t tile_bytes = bytes_of<TileMemory>(job, plan, scratch.team.bytes);
  const int64_t thread_bytes = bytes_of<ThreadMemory>(plan, scratch.own.bytes);
  const int teams = plan.threads / plan.team;
  char* memory =
      static_cast<char*>(aligned_alloc(128, teams * tile_bytes + plan.threads * thread_bytes));
  if (!memory) return Outcome::out_of_memory;

  Schedule schedule(part, plan, options.is_interrupted);
  const auto work = [&](int thread) {
    Arena shared{memory + thread / plan.team * tile_bytes};
    Arena own{memory + teams * tile_bytes + thread * thread_bytes};
    Worker worker{job,
                  plan,
                  RoundKeys(*job.seed),
                  {plan.team},
                  {shared, job, plan, scratch.team.bytes},
                  {own, plan, scratch.own.bytes},
                  {}};
    schedule.run(thread, [&](int64_t block, int round, auto await_turn) {
      worker.tile = plan.tiling.tile(part, block, round);
      worker.tile.first_point += first_point;
      worker.tile.first_sample += first_sample;
      body(worker, await_turn);
    });
  };
  if (plan.threads == 1) {
    work(0);
  } else {
#pragma omp parallel num_threads(plan.threads)
    work(omp_get_thread_num());
  }
  free(memory);
  return schedule.was_interrupted() ? Outcome::interrupted : Outcome::done;
}

Outcome run(const Job& job, const Options& options) {
  return each_tile(job, job, 0, 0, options,
                   [](const Worker& worker, auto await_turn) { run_tile(worker, await_turn); });
}

// The library route's moments kernel. It cuts the stage's tile into ones that fit a cache.
Outcome run_moments(const Stage& stage, const Options& options) {
  Job part = stage.job;
  part.points = stage.tile.points;
  part.samples = stage.tile.samples;
  return each_tile(stage.job, part, stage.tile.first_point, stage.tile.first_sample, options,
                   [&](const Worker& worker, auto await_turn) {
                     const Activations* buffers = worker.shared.buffers;
                     read_logits(worker, stage, buffers[0]);
                     reduce(worker, buffers[0], buffers[1], await_turn);
                   });
}

// What is computed once for each point: the number of its layers, and the step that ends it.
struct Prefix {
  int layers, step;

  bool is_empty() const { return layers == 0 && step == 0; }
};

bool ends_prefix(const Chain& chain, const Step& step) {
  return step.is_dropout() || step.kind == StepKind::fork ||
         (step.kind == StepKind::add && chain.addends[step.addend].sampled);
}

Prefix find_prefix(const Chain& chain) {
  if (chain.sampled_input) return {0, 0};
  for (int layers = 0; layers <= chain.layer_count; ++layers) {
    const Span span = layers ? chain.layers[layers - 1].after : chain.entry;
    for (int step = span.first; step < span.last; ++step) {
      if (ends_prefix(chain, chain.steps[step])) return {layers, step};
    }
  }
  return {0, 0};
}

// Cuts two copies of a job at the end of the prefix, which has one sample.
void split(Prefix prefix, Job& once, Job& sampled) {
  const auto [layers, step] = prefix;
  once.chain.layer_count = layers;
  Span& cut = layers ? once.chain.layers[layers - 1].after : once.chain.entry;
  sampled.chain.entry = {step, cut.last};
  cut.last = step;
  sampled.chain.inputs = once.chain.outputs();
  sampled.chain.layer_count -= layers;
  for (int i = 0; i < sampled.chain.layer_count; ++i) {
    sampled.chain.layers[i] = once.chain.layers[layers + i];
  }
  once.chain.fork_width = 0;
  once.samples = 1;
  once.output = Output::identity;
  once.results = {};
  sampled.input_dtype = Dtype::float32;
}

Outcome run_job(const Job& job, const Options& options) {
  const Prefix prefix = find_prefix(job.chain);
  if (prefix.is_empty()) return run(job, options);
  Job once = job, sampled = job;
  split(prefix, once, sampled);

  float* features = static_cast<float*>(malloc(job.points * sampled.chain.inputs * sizeof(float)));
  once.results.draws = features;
  sampled.input = features;
  Outcome outcome = features
                        ? run(once, {options.threads, kCheapestProduct, options.is_interrupted})
                        : Outcome::out_of_memory;
  if (outcome == Outcome::done) outcome = run(sampled, options);
  free(features);
  return outcome;
}

const char* product_name(int index) { return kProducts[index]->name; }

int list_products(const Job& job, int threads, const char** names) {
  int count = 0;
  const auto list = [&](const Job& half) {
    const Plan plan = make_plan(half, threads, kCheapestProduct);
    for (const Product* product : plan.products) {
      if (product) names[count++] = product->name;
    }
  };
  Job once = job, sampled = job;
  if (const Prefix prefix = find_prefix(job.chain); !prefix.is_empty()) {
    split(prefix, once, sampled);
    list(once);
  }
  list(sampled);
  return count;
}

}  // namespace

const Kernel MCDROP_KERNEL{run_job, list_products, product_name, kProductCount, run_moments};

}  // namespace mcdrop::cpu
