// The C entry points: they pick the kernels' instances and launch them on the caller's stream, with
// programmatic dependent launch (PDL) where the GPU has it. Nothing here allocates or synchronises.
#include "kernels.cuh"

namespace semkernel {
namespace {

using Kernel = void (*)(Problem, Plan);

template <typename T>
Kernel pick_scan(const Plan& plan) {
  return plan.loads_per_lane == 1 ? scan_kernel<T, 1> : scan_kernel<T, kLoadsInFlight>;
}

template <typename T>
Kernel pick_select(const Problem& problem, const Plan& plan) {
  return plan.every_token || problem.k <= kSmallK ? select_kernel<T, kSmallK>
                                                  : select_kernel<T, kMaxK>;
}

template <typename E, typename Load>
Kernel pick_product(const Problem& problem) {
  return problem.shares_weights ? dots_kernel<E, Load> : fused_vote_kernel<E, Load>;
}

// The kernel that reads the embeddings.
template <typename E>
Kernel pick_product(const Problem& problem) {
  const bool aligned = reinterpret_cast<uintptr_t>(problem.embeddings) % 16 == 0 &&
                       problem.embeddings_stride % Packet<E>::kSize == 0 &&
                       problem.dim % Packet<E>::kSize == 0;
  return aligned ? pick_product<E, Packet<E>>(problem) : pick_product<E, Single<E>>(problem);
}

cudaError_t launch_all(Problem problem, const Plan& plan, bool use_pdl, cudaStream_t stream) {
  // Grids are flat: only their first axis may pass 65,535.
  cudaError_t error = cudaSuccess;
  const auto launch = [&](Kernel kernel, int64_t n_warps, int threads) {
    if (n_warps > UINT_MAX) error = cudaErrorInvalidConfiguration;
    if (error != cudaSuccess) return;
    cudaLaunchAttribute pdl{};
    pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    pdl.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(ceil_div(n_warps, threads / kWarp));
    config.blockDim = dim3(threads);
    config.stream = stream;
    config.attrs = &pdl;
    config.numAttrs = use_pdl;
    error = cudaLaunchKernelEx(&config, kernel, problem, plan);
  };

  with_type(problem.logits_dtype, [&]<typename T>(T) {
    launch(pick_scan<T>(plan), problem.batch * plan.scan_warps, kScanThreads);
    launch(pick_select<T>(problem, plan), problem.batch * kSelectWarps, kSelectThreads);
  });
  if (plan.vote_in_select) return error;

  Kernel vote = table_vote_kernel;
  if (problem.embeddings) {
    const Kernel product = with_type(problem.embeddings_dtype,
                                     [&]<typename E>(E) { return pick_product<E>(problem); });
    if (problem.shares_weights) {
      launch(product, plan.table_warps, kVoteThreads);
      launch(table_kernel, plan.table_warps, kVoteThreads);
      // From here on this is the prepared form.
      problem.log_peak = plan.log_peak;
      problem.tile_index = plan.tile_index;
      problem.tiles = plan.tiles;
      problem.stored_tiles = plan.stored_tiles;
    } else {
      vote = product;
    }
  }
  launch(vote, problem.batch * plan.n_parts * plan.label_blocks, kVoteThreads);
  return error;
}

}  // namespace

SEMKERNEL_EXPORT int64_t semkernel_scratch_bytes(const Problem* problem, int multiprocessors) {
  return make_plan(*problem, multiprocessors, nullptr).scratch_bytes;
}

// Returns null, or why a launch failed.
SEMKERNEL_EXPORT const char* semkernel_launch(const Problem* problem, int multiprocessors,
                                              bool use_pdl, void* scratch, cudaStream_t stream) {
  const Plan plan = make_plan(*problem, multiprocessors, scratch);
  const cudaError_t error = launch_all(*problem, plan, use_pdl, stream);
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // reported here, so that it does not surface in torch's next call
  return cudaGetErrorString(error);
}

}  // namespace semkernel
