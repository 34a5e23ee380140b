// The one-pass kernels. Built once per instruction set, with MCDROP_PASSES as the name of their
// entries.
#include "passes.h"

#include "passes/groups.h"
#include "passes/masks.h"
#include "passes/pooling.h"
#include "passes/steps.h"
#include "passes/summary.h"

namespace mcdrop::cpu {

const Passes MCDROP_PASSES{draw_masks, run_steps, summarise, normalise_groups, max_pool};

}  // namespace mcdrop::cpu
