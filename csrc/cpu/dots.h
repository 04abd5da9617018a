// The dot products of some tokens' embeddings with the labels', and the squared norms of both.
//
// Bytes: each token's row of d elements is gathered from memory once. The labels' rows stay in
// cache. At 28 labels and more the arithmetic takes longer than the gather, which hides behind it.
//
// This is a gather fused into a matrix product. Rows are read where they lie and nothing is packed:
// the microkernel keeps a tile of sums in registers, with the lanes splitting the columns.
#pragma once

#include "select.h"

namespace semkernel::SEMKERNEL_ISA {

// 6 x 4 sums, six token vectors and a label vector fill 32 registers, and 3 x 4 fill 16.
constexpr int kTokenBlock = kRegisters == 32 ? 6 : 3;
constexpr int kLabelBlock = 4;
// Float sums stop after this many columns and go on in double, since longer ones miss the accuracy.
// It also keeps a block of tokens in L1 while the labels stream past.
constexpr int64_t kChunk = 64 * kLanes;
// A task's tokens and labels, which together stay in L2.
constexpr int64_t kTokenPanel = 48, kLabelPanel = 32;

class Dots {
 public:
  // Few tokens give few tasks, so then d is split too, as in a split-K matrix product.
  Dots(const Problem& problem, const ThreadPool& pool, std::span<const int32_t> tokens,
       std::span<const int32_t> labels)
      : problem_(problem), tokens_(tokens), labels_(labels) {
    const int64_t n_chunks = ceil_div(problem.dim, kChunk), n_tokens = tokens.size();
    const int64_t label_panels = ceil_div(labels.size(), kLabelPanel);
    const int64_t work = n_tokens * problem.dim * ceil_div(labels.size(), kLabelBlock);
    const int64_t n_threads = pool.threads_for(work), n_blocks = ceil_div(n_tokens, kTokenBlock);
    const int64_t whole_tasks = ceil_div(n_tokens, kTokenPanel) * label_panels;
    n_splits_ = whole_tasks < 2 * n_threads ? std::min(n_chunks, n_threads) : 1;
    // Panels of even sizes, and a like number for each thread.
    const int64_t side_by_side = ceil_div(n_threads, n_splits_ * label_panels);
    const int64_t n_panels =
        std::min(n_blocks, ceil_div(n_tokens, kTokenPanel * side_by_side) * side_by_side);

    // The last row and column hold the squares.
    stride_ = ceil_div(labels.size(), kLabelBlock) * kLabelBlock + 1;
    split_size_ = (n_tokens + 1) * stride_;
    sums_ = scratch_.reserve(n_splits_ * split_size_);

    const int64_t n_tasks = n_panels * label_panels * n_splits_;
    pool.for_each(n_tasks, ceil_div(work, n_tasks), [&](int64_t task) {
      const int64_t split = task % n_splits_, panel = task / n_splits_ / label_panels;
      const int64_t first_label = task / n_splits_ % label_panels * kLabelPanel;
      const Range rows = share(n_tokens, kTokenBlock, panel, n_panels);
      const Range entries{first_label, std::min<int64_t>(first_label + kLabelPanel, labels.size())};
      const Range columns = share(problem.dim, kChunk, split, n_splits_);
      with_type(problem.embeddings_dtype, [&]<typename E>(E) {
        multiply<E>(rows, entries, columns, sums_ + split * split_size_);
      });
    });
    for (int64_t split = 1; split < n_splits_; ++split) {
      for (int64_t i = 0; i < split_size_ - 1; ++i) sums_[i] += sums_[split * split_size_ + i];
    }
  }

  const double* of_token(int64_t token) const { return sums_ + token * stride_; }
  double token_squares(int64_t token) const { return of_token(token)[stride_ - 1]; }
  double label_squares(int64_t label) const { return of_token(tokens_.size())[label]; }

 private:
  struct Range {
    int64_t first, end;
  };

  // The `part`-th of `n_parts` ranges that cover `size` in whole units.
  static Range share(int64_t size, int64_t unit, int64_t part, int64_t n_parts) {
    const int64_t n_units = ceil_div(size, unit);
    return {n_units * part / n_parts * unit, std::min(n_units * (part + 1) / n_parts * unit, size)};
  }

  // A block that runs past the end of its list repeats the last row.
  template <typename E, int kCount>
  void find_rows(std::span<const int32_t> ids, size_t first, const E* (&rows)[kCount]) const {
    for (int i = 0; i < kCount; ++i) {
      const int64_t id = ids[std::min(first + i, ids.size() - 1)];
      rows[i] = static_cast<const E*>(problem_.embeddings) + id * problem_.embeddings_stride;
    }
  }

  template <typename E>
  void multiply(Range rows, Range entries, Range columns, double* sums) const {
    const int64_t n_entries = ceil_div(entries.end - entries.first, kLabelBlock) * kLabelBlock;
    const E *tokens[kTokenBlock], *next_tokens[kTokenBlock], *labels[kLabelBlock];
    double label_squares[kLabelPanel] = {};
    for (int64_t row = rows.first; row < rows.end; row += kTokenBlock) {
      find_rows(tokens_, row, tokens);
      find_rows(tokens_, row + kTokenBlock, next_tokens);
      double dots[kLabelPanel * kTokenBlock] = {}, token_squares[kTokenBlock] = {};
      for (int64_t start = columns.first; start < columns.end; start += kChunk) {
        const Range chunk{start, std::min(start + kChunk, columns.end)};
        for (int64_t entry = 0; entry < n_entries; entry += kLabelBlock) {
          find_rows(labels_, entries.first + entry, labels);
          const E* ahead = next_tokens[entry / kLabelBlock % kTokenBlock];
          add_dots(tokens, labels, ahead, chunk, dots + entry * kTokenBlock);
          if (row == 0) add_squares(labels, chunk, label_squares + entry);
        }
        if (entries.first == 0) add_squares(tokens, chunk, token_squares);
      }
      for (int64_t t = 0; t < std::min<int64_t>(kTokenBlock, rows.end - row); ++t) {
        double* target = sums + (row + t) * stride_;
        for (int64_t e = 0; e < n_entries; ++e)
          target[entries.first + e] = dots[e * kTokenBlock + t];
        if (entries.first == 0) target[stride_ - 1] = token_squares[t];
      }
    }
    if (rows.first > 0) return;
    std::copy_n(label_squares, n_entries, sums + tokens_.size() * stride_ + entries.first);
  }

  // The microkernel: 24 multiply-adds for 10 loads. It also prefetches a row of the next block.
  template <typename E>
  [[gnu::noinline]] static void add_dots(const E* (&tokens)[kTokenBlock],
                                         const E* (&labels)[kLabelBlock], const E* ahead,
                                         Range chunk, double* dots) {
    sweep<E, kLabelBlock * kTokenBlock>(chunk, dots,
                                        [&](Floats* sums, int64_t column, auto load_from) {
                                          __builtin_prefetch(ahead + column, 0, 2);
                                          Floats x[kTokenBlock];
#pragma GCC unroll 8
                                          for (int t = 0; t < kTokenBlock; ++t)
                                            x[t] = load_from(tokens[t] + column);
#pragma GCC unroll 8
                                          for (int l = 0; l < kLabelBlock; ++l) {
                                            const Floats y = load_from(labels[l] + column);
#pragma GCC unroll 8
                                            for (int t = 0; t < kTokenBlock; ++t)
                                              sums[l * kTokenBlock + t] += x[t] * y;
                                          }
                                        });
  }

  template <typename E, int kCount>
  static void add_squares(const E* (&rows)[kCount], Range chunk, double* squares) {
    sweep<E, kCount>(chunk, squares, [&](Floats* sums, int64_t column, auto load_from) {
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) {
        const Floats x = load_from(rows[i] + column);
        sums[i] += x * x;
      }
    });
  }

  // Has `step` add to kCount vectors along a chunk, and adds the sum of each to `totals`.
  template <typename E, int kCount, typename Step>
  SEMKERNEL_INLINE static void sweep(Range chunk, double* totals, Step step) {
    constexpr int kPadded = ceil_div(kCount, kLanes) * kLanes;
    Floats sums[kPadded] = {};
    const int64_t n_left = (chunk.end - chunk.first) % kLanes, end = chunk.end - n_left;
    if (n_left > 0) {
      step(sums, end, [&](const E* x) {
        E padded[kLanes] = {};
        std::copy_n(x, n_left, padded);
        return load(padded);
      });
    }
    for (int64_t column = chunk.first; column < end; column += kLanes) {
      // Without `&`, GCC adds a conversion to a function pointer, and warns of its vector ABI.
      step(sums, column, [&](const E* x) { return load(x); });
    }
    float reduced[kPadded];
#pragma GCC unroll 8
    for (int i = 0; i < kPadded; i += kLanes) store(reduced + i, reduce_each<Sum>(sums + i));
    for (int i = 0; i < kCount; ++i) totals[i] += reduced[i];
  }

  const Problem& problem_;
  std::span<const int32_t> tokens_, labels_;
  int64_t n_splits_, stride_, split_size_;
  Scratch<double> scratch_;
  double* sums_;  // [n_splits, tokens + 1, stride]
};

}  // namespace semkernel::SEMKERNEL_ISA
