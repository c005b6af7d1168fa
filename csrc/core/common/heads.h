// Raw heads as strided [B, A, gh, gw, 5+C] views, read in place.
//
// A "row" numbers the anchors of one image as decode does: by head, anchor, line and column.
// A "slot" numbers those of the whole batch: image * rows + row.
#pragma once

#include <climits>
#include <stdexcept>

#include "calls/heads.h"
#include "core/common/arithmetic.h"
#include "core/common/indexing.h"

namespace yolo {

constexpr int kObjectness = 4, kFirstClass = 5;

struct Cell {
  int anchor, line, column;
};

template <class Real>
struct Size {
  Real w, h;
};

template <class T>
struct HeadView {
  T* data;
  int64_t image_stride, anchor_stride, line_stride, column_stride, channel_stride;

  HeadView() = default;

  HeadView(const Tensor& tensor, int channels) : data(static_cast<T*>(tensor.data)) {
    const int64_t* stride = tensor.stride;
    image_stride = stride[0];
    channel_stride = tensor.dims == 5 ? stride[4] : stride[1];
    anchor_stride = tensor.dims == 5 ? stride[1] : stride[1] * channels;
    line_stride = stride[2];
    column_stride = stride[3];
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
};

template <class T>
YC_INLINE Channels<T> channels_at(const HeadView<T>& view, int image, Cell cell) {
  return {view.data + view.offset(image, cell), view.channel_stride};
}

template <class T>
struct Head {
  HeadView<T> view;
  int anchors, height, rows, first_row, first_anchor;
  Divisor cells, width;
  RealOf<T> stride, scale_xy;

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
struct Heads {
  using Real = RealOf<T>;

  Head<T> head[kMaxHeads];
  int count, batch, classes;
  Divisor rows;
  bool square;
  Table<Size<Real>, 16> anchor_sizes;

  // `sizes` must outlive this object.
  template <class Backend>
  Heads(const Backend& backend, const Spec& spec, const Tensors& tensors, std::vector<Size<Real>>& sizes)
      : head{}, count(int(tensors.size())), batch(int(tensors[0].size[0])), classes(spec.classes), square(spec.square) {
    int64_t first_row = 0;
    for (int index = 0; index < count; ++index) {
      const int64_t anchors = spec.anchors[index].size(), height = tensors[index].size[2];
      const int64_t width = tensors[index].size[3], own_rows = anchors * height * width;
      if ((first_row + own_rows) * std::max<int64_t>(tensors[0].size[0], 1) > INT_MAX - 4096) {
        throw std::invalid_argument("heads hold more than the limit of 2,147,479,551 anchors in one batch");
      }
      head[index] = {HeadView<T>(tensors[index], channels()),
                     int(anchors),
                     int(height),
                     int(own_rows),
                     int(first_row),
                     int(sizes.size()),
                     Divisor(height * width),
                     Divisor(width),
                     Real(spec.strides[index]),
                     Real(spec.scale_xy[index])};
      for (const auto& size : spec.anchors[index]) sizes.push_back({Real(size[0]), Real(size[1])});
      first_row += own_rows;
    }
    rows = Divisor(first_row);
    anchor_sizes = {backend, sizes};
  }

  YC_INLINE int channels() const { return kFirstClass + classes; }
  YC_INLINE Size<Real> anchor(const Head<T>& of, Cell cell) const {
    return anchor_sizes[of.first_anchor + cell.anchor];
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

// Calls `visit` with the Heads of the tensors' type.
template <class Backend, class Visit>
void visit_heads(const Backend& backend, const Spec& spec, const Tensors& tensors, const Visit& visit) {
  visit_dtype(tensors[0].dtype, [&](auto type) {
    using T = decltype(type);
    std::vector<Size<RealOf<T>>> sizes;
    visit(Heads<T>(backend, spec, tensors, sizes));
  });
}

template <class T>
struct HeadGradients {
  HeadView<T> view[kMaxHeads] = {};

  HeadGradients(const Heads<T>& heads, const Tensors& tensors) {
    for (size_t index = 0; index < tensors.size(); ++index) view[index] = {tensors[index], heads.channels()};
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
  Tiling(const Heads<T>& heads, int tile_size) : size(tile_size) {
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
