// Decode, forward and backward. A tile's logits are gathered in the order of the decoded rows, one flat loop applies
// the sigmoid to all of them, and the four box channels are then overwritten.
#include <memory>

#include "calls/heads.h"
#include "cpu/tile.h"

namespace yolo {
namespace {

constexpr int kTileElements = 8192;  // stays in L1 between the transpose and the sigmoid

// Copies a tile between a head and `staged`, [rows, channels], along the head's axis that is closer in memory.
template <bool kToHead, class T>
YC_INLINE void transfer(const Head<T>& head, const HeadView<T>& view, Tile tile, int channels, T* staged) {
  const auto copy = [](T* in_head, int64_t head_stride, T* in_stage, int64_t stage_stride, int count) {
    kToHead ? copy_strided(in_head, head_stride, in_stage, stage_stride, count)
            : copy_strided(in_stage, stage_stride, in_head, head_stride, count);
  };
  for_each_run(head, view, tile, [&](int position, Cell cell, int length) {
    T *in_head = view.data + view.offset(tile.image, cell), *in_stage = staged + int64_t{position} * channels;
    if (view.channel_stride == 1 && view.column_stride == channels) {
      copy(in_head, 1, in_stage, 1, length * channels);
    } else if (view.column_stride == 1 && length >= kTransposeRun &&
               channels >= (kToHead ? kTransposeRun : kTransposeLines)) {
      kToHead ? transpose(in_head, view.channel_stride, in_stage, channels, length, channels)
              : transpose(in_stage, channels, in_head, view.channel_stride, channels, length);
    } else if (view.channel_stride <= view.column_stride && channels >= 16) {
      for (int row = 0; row < length; ++row) {
        copy(in_head + row * view.column_stride, view.channel_stride, in_stage + row * channels, 1, channels);
      }
    } else {
      for (int channel = 0; channel < channels; ++channel) {
        copy(in_head + channel * view.channel_stride, view.column_stride, in_stage + channel, channels, length);
      }
    }
  });
}

// The four box channels of each row of a tile or, with kSlopes, their derivatives.
template <bool kSlopes, class Real>
struct BoxColumns {
  Real x[kTileRows], y[kTileRows], w[kTileRows], h[kTileRows];

  template <class T>
  YC_INLINE BoxColumns(const Heads<T>& heads, Tile tile) {
    const TileBoxes<Real> boxes(heads, tile);
    for (int row = 0; row < tile.count; ++row) {
      const Box<Real> box = kSlopes ? boxes[row].slope : boxes[row].box;
      x[row] = box.x, y[row] = box.y, w[row] = box.w, h[row] = box.h;
    }
  }

  YC_INLINE Box<Real> operator[](int row) const { return {x[row], y[row], w[row], h[row]}; }
};

// Calls `visit(tile, its decoded rows, its logits in the same order)` for each tile.
template <class T, class Visit>
void for_each_tile(const Cpu& cpu, const Heads<T>& heads, RealOf<T>* rows, const Visit& visit) {
  const int channels = heads.channels;
  const Tiling tiling(heads, clamp(kTileElements / channels / 32 * 32, 32, kTileRows));
  parallel_for(cpu, tiling.total, 4, [&](int64_t index) {
    const Tile tile = tiling[int(index)];
    const Head<T>& head = heads.head[tile.head];
    const int64_t slot = heads.slot(tile.image, head.first_row + tile.first);
    const std::unique_ptr<T[]> staged(new T[size_t(tile.count) * channels]);
    vectorised<RealOf<T>>([&] {
      transfer<false>(head, head.view, tile, channels, staged.get());
      visit(tile, rows + slot * channels, staged.get());
    });
  });
}

template <class T, class Real = RealOf<T>>
void forward(const Cpu& cpu, const Heads<T>& heads, Buffer all_rows) {
  const int channels = heads.channels;
  prefer_huge_pages(all_rows.data, sizeof(Real) * heads.batch * heads.rows.value * channels);
  for_each_tile(cpu, heads, all_rows.as<Real>(), [&](Tile tile, Real* rows, const T* staged) {
    const BoxColumns<false, Real> boxes(heads, tile);
    const int elements = tile.count * channels;
    YC_SIMD for (int index = 0; index < elements; ++index) rows[index] = sigmoid(widen(staged[index]));
    for (int row = 0; row < tile.count; ++row) set_box_channels(Channels<Real>{rows + row * channels, 1}, boxes[row]);
  });
}

template <class T, class Real = RealOf<T>>
void backward(const Cpu& cpu, const Heads<T>& heads, Buffer all_upstream, const Tensors& tensors) {
  const HeadGradients<T> grads(heads, tensors);
  const int channels = heads.channels;
  for (int head = 0; head < heads.count; ++head) {
    prefer_huge_pages(grads.view[head].data, sizeof(T) * heads.batch * heads.head[head].rows * channels);
  }
  for_each_tile(cpu, heads, all_upstream.as<Real>(), [&](Tile tile, Real* upstream, T* staged) {
    const BoxColumns<true, Real> slopes(heads, tile);
    const int elements = tile.count * channels;
    YC_SIMD for (int index = 0; index < elements; ++index) {
      staged[index] = narrow<T>(upstream[index] * sigmoid_term(widen(staged[index])).slope);
    }
    for (int row = 0; row < tile.count; ++row) {
      const Box<Real> box = box_channels(Channels<Real>{upstream + row * channels, 1});
      set_box_channels(Channels<T>{staged + row * channels, 1}, box * slopes[row]);
    }
    transfer<true>(heads.head[tile.head], grads.view[tile.head], tile, channels, staged);
  });
}

}  // namespace

void decode(const Cpu& cpu, const Spec& spec, const Tensors& tensors, Buffer rows) {
  visit_heads(cpu, spec, tensors, [&](const auto& heads) { forward(cpu, heads, rows); });
}

void decode_backward(const Cpu& cpu, const Spec& spec, const Tensors& tensors, Buffer upstream, const Tensors& grads) {
  visit_heads(cpu, spec, tensors, [&](const auto& heads) { backward(cpu, heads, upstream, grads); });
}

}  // namespace yolo
