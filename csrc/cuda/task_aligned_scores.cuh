// A block's share of the dense pass over the scores, which both directions of the task-aligned loss make.
#pragma once

#include "core/losses/task_aligned_terms.h"
#include "cuda/device.cuh"

namespace yolo {

// A thread has the same scores whether or not they move 16 bytes at a time, so alignment never changes a sum.
template <class T>
struct ScoreTile {
  using Real = RealOf<T>;
  static constexpr int kPacks = 4, kPackSize = Pack<T>::kSize;

  int image, first, step;

  static int per_image(const ScorePlane& plane, int threads) {
    return ceil_div(plane.size, threads * kPacks * kPackSize);
  }

  YC_DEVICE ScoreTile(int tile, int tiles_per_image)
      : image(tile / tiles_per_image),
        first((tile % tiles_per_image * kPacks * int(blockDim.x) + thread_index()) * kPackSize),
        step(int(blockDim.x) * kPackSize) {}

  // Calls `visit(index, terms)` for each of the thread's packs, with `term(score) * class weight`, and 0 past the end.
  template <class Term, class Visit>
  YC_DEVICE void for_each_pack(const ScorePlane& plane, const Real* class_weights, const Term& term,
                               const Visit& visit) const {
    Pack<T> logits[kPacks];
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) logits[pack] = load(plane, first + pack * step);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int index = first + pack * step;
      if (index >= plane.size) return;
      Real terms[kPackSize];
#pragma unroll
      for (int at = 0; at < kPackSize; ++at) terms[at] = term(widen(logits[pack].value[at]));
      if (class_weights || index + kPackSize > plane.size) {
#pragma unroll
        for (int at = 0; at < kPackSize; ++at) {
          terms[at] *= index + at >= plane.size ? 0 : class_weights ? class_weights[plane.label(index + at)] : 1;
        }
      }
      visit(index, terms);
    }
  }

  YC_DEVICE void store(const ScorePlane& plane, int index, const Real* values) const {
    Pack<T> pack;
#pragma unroll
    for (int at = 0; at < kPackSize; ++at) pack.value[at] = narrow<T>(values[at]);
    if (is_packed(plane, index)) return store_pack(plane.at<T>(image, index), pack);
#pragma unroll
    for (int at = 0; at < kPackSize; ++at) {
      if (index + at < plane.size) *plane.at<T>(image, index + at) = pack.value[at];
    }
  }

 private:
  YC_DEVICE bool is_packed(const ScorePlane& plane, int index) const {
    return plane.contiguous && index + kPackSize <= plane.size && misalignment(plane.at<T>(image, 0)) == 0;
  }

  YC_DEVICE Pack<T> load(const ScorePlane& plane, int index) const {
    if (is_packed(plane, index)) return load_pack<Pack<T>>(plane.at<T>(image, index));
    Pack<T> pack = {};
#pragma unroll
    for (int at = 0; at < kPackSize; ++at) {
      if (index + at < plane.size) pack.value[at] = *plane.at<T>(image, index + at);
    }
    return pack;
  }
};

}  // namespace yolo
