// Where the channels of a model's heads lie: strided [B, A, gh, gw, channels] views, read in place. What the channels
// mean is in heads.h.
//
// A "row" numbers the anchors of one image as decode does: by head, anchor, line and column.
// A "slot" numbers those of the whole batch: image * rows + row.
#pragma once

#include <climits>
#include <stdexcept>

#include "calls/backend.h"
#include "core/common/arithmetic.h"
#include "core/common/indexing.h"

namespace yolo {

// Python checks its arguments in full, but a traced graph replays an operator alone, perhaps on other tensors.
inline void expect_as_traced(bool holds) {
  if (!holds) throw std::invalid_argument("the heads or targets differ in shape or dtype from those that were traced");
}

struct Cell {
  int anchor, line, column;
};

// [B, A, gh, gw, channels] from the same, from [B, A * channels, gh, gw], or from [B, N, channels] as one line of N.
inline Tensor by_anchor(const Tensor& tensor, int channels) {
  if (tensor.dims != 3 && tensor.dims != 4) return tensor;
  const int64_t *size = tensor.size, *stride = tensor.stride;
  if (tensor.dims == 3) {
    return {tensor.data, tensor.dtype, 5, {size[0], 1, 1, size[1], size[2]}, {stride[0], 0, 0, stride[1], stride[2]}};
  }
  expect_as_traced(size[1] % channels == 0);
  return {tensor.data,
          tensor.dtype,
          5,
          {size[0], size[1] / channels, size[2], size[3], channels},
          {stride[0], stride[1] * channels, stride[2], stride[3], stride[1]}};
}

template <class T>
struct HeadView {
  T* data;
  int64_t image_stride, anchor_stride, line_stride, column_stride, channel_stride;

  static HeadView of(const Tensor& tensor, int channels) {
    const Tensor split = by_anchor(tensor, channels);
    const int64_t* stride = split.stride;
    return {static_cast<T*>(split.data), stride[0], stride[1], stride[2], stride[3], stride[4]};
  }

  YC_INLINE int64_t offset(int image, Cell cell) const {
    return image * image_stride + cell.anchor * anchor_stride + cell.line * line_stride + cell.column * column_stride;
  }
};

// The channels of one anchor.
template <class T>
struct Channels {
  T* data;
  int64_t stride;

  YC_INLINE RealOf<T> operator[](int channel) const { return widen(data[channel * stride]); }
  YC_INLINE void set(int channel, RealOf<T> value) const { data[channel * stride] = narrow<T>(value); }

  // The first channels as they are stored. Converting one would wait for it to arrive.
  template <int kCount>
  YC_INLINE void read(T (&stored)[kCount]) const {
    for (int channel = 0; channel < kCount; ++channel) stored[channel] = data[channel * stride];
  }
};

template <class T>
YC_INLINE Channels<T> channels_at(const HeadView<T>& view, int image, Cell cell) {
  return {view.data + view.offset(image, cell), view.channel_stride};
}

template <class T>
struct Head {
  HeadView<T> view;
  int anchors, height, rows, first_row;
  Divisor cells, width;

  // `row` counts from this head's first.
  YC_INLINE Cell cell(int row) const {
    const int anchor = cells.quotient(row), position = row - anchor * cells.value, line = width.quotient(position);
    return {anchor, line, position - line * width.value};
  }

  // Counts from the image's first.
  YC_INLINE int row(Cell cell) const {
    return first_row + cell.anchor * cells.value + cell.line * width.value + cell.column;
  }
};

struct Place {
  int image, head;
  Cell cell;
};

template <class T>
struct HeadLayout {
  Head<T> head[kMaxHeads] = {};
  int count, batch, channels;
  Divisor rows;

  // Each tensor has one of the shapes that `by_anchor` takes. Decoded rows may have further channels, such as masks.
  HeadLayout(const Tensors& tensors, int channel_count)
      : count(int(tensors.size())), batch(int(tensors[0].size[0])), channels(channel_count) {
    int64_t first_row = 0;
    for (int index = 0; index < count; ++index) {
      const Tensor split = by_anchor(tensors[index], channels);
      const bool has_channels = tensors[index].dims == 3 ? split.size[4] >= channels : split.size[4] == channels;
      expect_as_traced(has_channels && split.dtype == tensors[0].dtype && split.size[0] == tensors[0].size[0]);
      const int64_t anchors = split.size[1], height = split.size[2], width = split.size[3];
      const int64_t own_rows = anchors * height * width;
      if ((first_row + own_rows) * std::max<int64_t>(split.size[0], 1) > INT_MAX - 4096) {
        throw std::invalid_argument("heads hold more than the limit of 2,147,479,551 anchors in one batch");
      }
      head[index] = {HeadView<T>::of(split, channels), int(anchors),  int(height), int(own_rows), int(first_row),
                     Divisor(height * width),          Divisor(width)};
      first_row += own_rows;
    }
    rows = Divisor(first_row);
  }

  YC_INLINE int slot(int image, int row) const { return image * rows.value + row; }

  YC_INLINE Place place(int image, int row) const {
    int index = 0;
    while (index + 1 < count && row >= head[index + 1].first_row) ++index;
    return {image, index, head[index].cell(row - head[index].first_row)};
  }

  YC_INLINE Place place(int slot) const { return place(rows.quotient(slot), rows.remainder(slot)); }
  YC_INLINE Channels<T> logits(Place at) const { return channels_at(head[at.head].view, at.image, at.cell); }
};

template <class T>
struct HeadGradients {
  HeadView<T> view[kMaxHeads] = {};

  HeadGradients(const HeadLayout<T>& heads, const Tensors& tensors) {
    for (size_t index = 0; index < tensors.size(); ++index)
      view[index] = HeadView<T>::of(tensors[index], heads.channels);
  }
};

// Consecutive rows of one head of one image. `first` counts from the head's first row.
struct Tile {
  int head, image, first, count;
};

// Cuts all heads of a batch into tiles, numbered by head and then by image.
struct Tiling {
  int size, total = 0, first_tile[kMaxHeads + 1], head_rows[kMaxHeads] = {};
  Divisor per_image[kMaxHeads];

  template <class T>
  Tiling(const HeadLayout<T>& heads, int tile_size) : size(tile_size) {
    for (int head = 0; head < kMaxHeads; ++head) {
      head_rows[head] = heads.head[head].rows;
      per_image[head] = Divisor(ceil_div(head_rows[head], size));
      first_tile[head] = total;
      total += ceil_div(head_rows[head], size) * heads.batch;
    }
    first_tile[kMaxHeads] = total;
  }

  YC_INLINE Tile operator[](int index) const {
    int head = 0;
    while (index >= first_tile[head + 1]) ++head;
    const int local = index - first_tile[head], first = per_image[head].remainder(local) * size;
    return {head, per_image[head].quotient(local), first, at_most(head_rows[head] - first, size)};
  }
};

}  // namespace yolo
