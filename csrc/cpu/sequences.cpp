// The recurrence and attention kernels. Built once per instruction set, with MCDROP_SEQUENCES as
// the name of their entries.
#include "sequences.h"

#include "sequences/attention.h"
#include "sequences/recurrence.h"

namespace mcdrop::cpu {

const Sequences MCDROP_SEQUENCES{run_recurrence, run_attention};

}  // namespace mcdrop::cpu
