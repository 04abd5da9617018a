// One call of the operator. `Problem` is mirrored in semkernel/backends/native.py.
// By "the default sizes" the kernels' comments mean V 151,936, d 2,048, k 50 and 28 labels.
#pragma once

#include <cstdint>

#define SEMKERNEL_EXPORT extern "C" __attribute__((visibility("default")))

namespace semkernel {

// Labels in a tile of the weight table: one for each lane of a warp, and 128 bytes.
constexpr int kLabelTile = 32;

enum class Dtype : int64_t { kFloat32, kFloat16, kBFloat16 };

struct Problem {
  // The same for every call of one shape.
  int64_t batch;
  int64_t vocab;
  int64_t k;  // in 1..vocab
  int64_t n_labels;
  int64_t ids_per_label;  // 0 in the prepared form, if the labels have no tokens
  Dtype logits_dtype;
  int64_t with_totals;
  int64_t stored_tiles;  // the prepared form's; 0 in the fused form
  Dtype embeddings_dtype;
  int64_t dim;  // the fused form's; 0 in the prepared form
  double tau;
  int64_t shares_weights;  // on a GPU: whether each distinct token's are computed once
  // It multiplies differences of logits, since a logit itself might overflow. Selection ignores it.
  float inverse_temperature;
  float reach;  // a token further below the largest logit never votes

  const void* logits;        // [batch, vocab]
  int64_t logits_stride;     // between rows, in elements
  float* probs;              // [batch, n_labels]
  float* totals;             // [batch, 2]: log_total and logsumexp; null unless `with_totals`
  const int64_t* label_ids;  // [n_labels, ids_per_label], padded with repeats

  // The prepared form: w(v, l) = exp(log_peak[v]) * tiles[tile_index[v, l / 32], l % 32].
  const float* log_peak;
  const int32_t* tile_index;
  const float* tiles;

  // The fused form.
  const void* embeddings;  // [vocab, dim]; null in the prepared form
  int64_t embeddings_stride;
};

// Storage types. `kInfinity` is the bit pattern of +inf; larger magnitudes are NaN.
struct Float32 {
  using Bits = int32_t;
  static constexpr Bits kInfinity = 0x7f800000;
  Bits bits;
};
struct Float16 {
  using Bits = int16_t;
  static constexpr Bits kInfinity = 0x7c00;
  Bits bits;
};
struct BFloat16 {
  using Bits = int16_t;
  static constexpr Bits kInfinity = 0x7f80;
  Bits bits;
};

// Calls `body` with a value of the storage type that `dtype` names.
template <typename Body>
auto with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) return body(Float32{});
  if (dtype == Dtype::kFloat16) return body(Float16{});
  return body(BFloat16{});
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace semkernel
