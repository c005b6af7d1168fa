// A dense head gradient seen as flat memory: zero but for the objectness channel.
//
// In any dense layout, element (outer * channels + channel) * inner + i belongs to the anchor of rank outer * inner +
// i, where `inner` is the channel stride and ranks number the anchors in memory order. So a chunk of memory can be
// zeroed with wide stores and then, while it is in cache, receive the objectness values of a run of ranks.
#pragma once

#include "core/common/heads.h"

namespace yolo {

template <class T>
struct FlatHead {
  T* data;
  int64_t elements, period;
  Divisor inner;
  int first_row;
  Divisor extent[4];  // of image, anchor, line and column, fastest in memory first
  int slot_stride[4];

  YC_INLINE int ranks_before(int64_t element) const {
    const int64_t outer = element / period, past_start = element - outer * period - int64_t{kObjectness} * inner.value;
    return int(outer * inner.value + clamp<int64_t>(past_start, 0, inner.value));
  }

  YC_INLINE int64_t objectness_element(int rank) const {
    return inner.quotient(rank) * period + int64_t{kObjectness} * inner.value + inner.remainder(rank);
  }

  YC_INLINE int slot(int rank) const {
    int result = first_row;
    for (int axis = 0; axis < 3; ++axis) {
      result += extent[axis].remainder(rank) * slot_stride[axis];
      rank = extent[axis].quotient(rank);
    }
    return result + rank * slot_stride[3];
  }
};

struct Chunk {
  int head;
  int64_t begin, end;
};

template <class T>
struct FlatGradients {
  static constexpr int kChunkElements = 32768 / sizeof(T);

  FlatHead<T> head[kMaxHeads] = {};
  int first_chunk[kMaxHeads + 1], chunks = 0;

  FlatGradients(const Heads<T>& heads, const HeadGradients<T>& grads) {
    for (int index = 0; index < kMaxHeads; ++index) {
      if (index < heads.count) head[index] = flatten(heads, heads.head[index], grads.view[index]);
      first_chunk[index] = chunks;
      chunks += int(ceil_div(head[index].elements, kChunkElements));
    }
    first_chunk[kMaxHeads] = chunks;
  }

  YC_INLINE Chunk operator[](int chunk) const {
    int index = 0;
    while (chunk >= first_chunk[index + 1]) ++index;
    const int64_t begin = int64_t{chunk - first_chunk[index]} * kChunkElements;
    return {index, begin, at_most(begin + kChunkElements, head[index].elements)};
  }

 private:
  static FlatHead<T> flatten(const Heads<T>& heads, const Head<T>& shape, const HeadView<T>& view) {
    struct Axis {
      int64_t stride;
      int extent, slot_stride;
    };
    Axis axes[4] = {{view.image_stride, heads.batch, heads.rows.value},
                    {view.anchor_stride, shape.anchors, shape.cells.value},
                    {view.line_stride, shape.height, shape.width.value},
                    {view.column_stride, shape.width.value, 1}};
    // An axis of extent one may land anywhere: it adds nothing to a slot.
    std::sort(axes, axes + 4, [](const Axis& a, const Axis& b) { return a.stride < b.stride; });
    FlatHead<T> flat = {view.data,
                        int64_t{heads.batch} * shape.rows * heads.channels,
                        view.channel_stride * heads.channels,
                        Divisor(view.channel_stride),
                        shape.first_row,
                        {},
                        {}};
    for (int axis = 0; axis < 4; ++axis) {
      flat.extent[axis] = Divisor(axes[axis].extent);
      flat.slot_stride[axis] = axes[axis].slot_stride;
    }
    return flat;
  }
};

}  // namespace yolo
