// The whole operator on a CPU. Each instruction set's file includes this after defining
// `kVectorBytes`, `kRegisters`, `load` for the half types and `lanes_above`.
#pragma once

#include "fused.h"
#include "prepared.h"

namespace semkernel::SEMKERNEL_ISA {

Status solve(const Problem& problem, const ThreadPool& pool) {
  bool ids_in_range = true;
  for (int64_t i = 0; i < problem.n_labels * problem.ids_per_label; ++i) {
    ids_in_range &= 0 <= problem.label_ids[i] && problem.label_ids[i] < problem.vocab;
  }
  if (!problem.embeddings)
    return ids_in_range ? solve_prepared(problem, pool) : Status::kBadLabelId;
  if (!ids_in_range || !solve_fused(problem, pool)) {
    std::fill_n(problem.probs, problem.batch * problem.n_labels, kNaN);
    if (problem.totals) std::fill_n(problem.totals, 2 * problem.batch, kNaN);
  }
  return Status::kDone;
}

}  // namespace semkernel::SEMKERNEL_ISA
