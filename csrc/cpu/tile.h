// Strided head memory to and from plain arrays, over which the maths vectorises.
#pragma once

#include "core/common/decode.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace yolo {

constexpr int kTileRows = 256;

// Calls `visit(position in the tile, first cell, length)` for each run of the tile's rows.
// The rows of a run are evenly spaced in memory.
template <class T, class Visit>
YC_INLINE void for_each_run(const Head<T>& head, const HeadView<T>& view, Tile tile, const Visit& visit) {
  const Divisor& period = view.line_stride == head.width.value * view.column_stride ? head.cells : head.width;
  for (int position = 0; position < tile.count;) {
    const int row = tile.first + position,
              length = at_most(period.value - period.remainder(row), tile.count - position);
    visit(position, head.cell(row), length);
    position += length;
  }
}

template <class T>
YC_INLINE void read_channel(const Head<T>& head, Tile tile, int channel, RealOf<T>* out) {
  const auto gather = [&](T* to) {
    for_each_run(head, head.view, tile, [&](int position, Cell cell, int length) {
      const T* first = head.view.data + head.view.offset(tile.image, cell) + channel * head.view.channel_stride;
      copy_strided(to + position, 1, first, head.view.column_stride, length);
    });
  };
  if constexpr (std::is_same_v<T, RealOf<T>>) {
    gather(out);
  } else {
    T stored[kTileRows];
    gather(stored);
    YC_SIMD for (int index = 0; index < tile.count; ++index) out[index] = widen(stored[index]);
  }
}

// The class channels of one anchor, or any other span of its channels.
template <class T>
YC_INLINE void read_channels(Channels<T> channels, int first, int count, T* stored) {
  copy_strided(stored, 1, channels.data + first * channels.stride, channels.stride, count);
}

// The inputs of decode for each row of a tile.
template <class Real>
struct TileBoxes {
  Real logit[4][kTileRows], anchor_w[kTileRows], anchor_h[kTileRows];
  int first;
  Divisor cells, width;
  Decoder<Real> decoder;

  template <class T>
  YC_INLINE TileBoxes(const Heads<T>& heads, Tile tile) : first(tile.first), decoder(decoder_of(heads, tile.head)) {
    const Head<T>& head = heads.head[tile.head];
    cells = head.cells, width = head.width;
    for (int channel = 0; channel < 4; ++channel) read_channel(head, tile, channel, logit[channel]);
    for_each_run(head, head.view, tile, [&](int position, Cell cell, int length) {
      std::fill_n(anchor_w + position, length, heads.anchor(tile.head, cell.anchor).w);
      std::fill_n(anchor_h + position, length, heads.anchor(tile.head, cell.anchor).h);
    });
  }

  YC_INLINE Decoded<Real> operator[](int index) const {
    const int position = cells.remainder(first + index);
    return decoder({logit[0][index], logit[1][index], logit[2][index], logit[3][index]},
                   {anchor_w[index], anchor_h[index]}, width.remainder(position), width.quotient(position));
  }
};

}  // namespace yolo
