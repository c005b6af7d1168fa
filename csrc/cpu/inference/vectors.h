// Vectors of channels, and the matrix product, for the inference layers.
//
// These layers stand in for oneDNN's and, like them, fuse multiplies and adds: their last bits depend on the processor.
// They do not depend on the batch or on the number of threads.
#pragma once

#include "calls/inference.h"
#include "core/common/arithmetic.h"
#include "core/common/indexing.h"
#include "cpu/inference/memory.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

#define YC_UNROLL _Pragma("GCC unroll 32")

namespace yolo {

// A task should be at least this many multiply-adds, or handing it to another thread costs more than it saves.
constexpr int64_t kTaskWork = 100'000;

constexpr int kMaxLanes = 16;

template <int kLanes, int kRegisters>
struct Simd {
  typedef float Vector __attribute__((vector_size(4 * kLanes)));
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  static constexpr int lanes = kLanes, registers = kRegisters;

  static YC_INLINE const Unaligned& at(const float* data) { return *reinterpret_cast<const Unaligned*>(data); }
  static YC_INLINE Unaligned& at(float* data) { return *reinterpret_cast<Unaligned*>(data); }

  static YC_INLINE int vectors(int channels) { return ceil_div(channels, kLanes); }
  // The last vector overlaps the one before it, so that none needs a mask.
  static YC_INLINE int first_channel(int vector, int channels) { return at_most(vector * kLanes, channels - kLanes); }
};

// Calls `body(Simd)` with the widest vector that the processor has and `channels` fill.
template <class Body>
void with_simd(int channels, const Body& body) {
  vectorised_with_width([&](auto widest) {
    constexpr int kRegisters = widest == 16 ? 32 : 16;
    if constexpr (widest >= 16) {
      if (channels >= 16) return body(Simd<16, kRegisters>());
    }
    if constexpr (widest >= 8) {
      if (channels >= 8) return body(Simd<8, kRegisters>());
    }
    body(Simd<kMinChannels, kRegisters>());
  });
}

// The taps of a window along one axis that lie inside the input.
struct Taps {
  int origin, begin, end;

  YC_INLINE Taps(const Window& window, int position, int length)
      : origin(position * window.stride - window.padding / 2),
        begin(at_least(-origin, 0)),
        end(at_most(length - origin, window.size)) {}
};

// What follows a convolution's sum.
struct Epilogue {
  const float* bias;
  float slope;
  const float* residual;
  float* output;

  template <class S>
  YC_INLINE void store(const typename S::Vector& sum, int64_t pixel_offset, int channel) const {
    typename S::Vector value = sum + S::at(bias + channel);
    value = value < 0 ? value * slope : value;
    if (residual) value += S::at(residual + pixel_offset + channel);
    S::at(output + pixel_offset + channel) = value;
  }
};

// Turns [lanes, length] into [length, lanes].
YC_INLINE void interleave(float* to, const float* from, int lanes, int length) {
  if (length >= kTransposeRun) return transpose(to, lanes, from, length, lanes, length);
  for (int lane = 0; lane < lanes; ++lane) copy_strided(to + lane, lanes, from + lane * length, 1, length);
}

// A convolution's parameters, with the weights as [vector of filters, tap, input, lane].
struct PackedConvolution {
  Floats weights;
  std::vector<float> bias;
  float slope;

  // `transform(own, packed)` turns the kTaps weights between one input and one filter into kPackedTaps.
  template <int kTaps, int kPackedTaps, class Transform>
  static PackedConvolution of(const Convolution& conv, const Transform& transform) {
    PackedConvolution result = {nullptr, {conv.bias, conv.bias + conv.filters}, conv.slope};
    with_simd(conv.filters, [&](auto simd) {
      using S = decltype(simd);
      const int64_t depth = conv.depth, panel = depth * S::lanes;
      result.weights = allocate_floats(S::vectors(conv.filters) * kPackedTaps * panel);
      const Floats by_lane = allocate_floats(kTaps * panel);
      for (int vector = 0; vector < S::vectors(conv.filters); ++vector) {
        const float* filters = conv.weights + S::first_channel(vector, conv.filters) * kTaps * depth;
        interleave(by_lane.get(), filters, S::lanes, kTaps * conv.depth);
        for (int input = 0; input < depth; ++input) {
          typename S::Vector own[kTaps], packed[kPackedTaps];
          for (int tap = 0; tap < kTaps; ++tap) own[tap] = S::at(by_lane.get() + tap * panel + input * S::lanes);
          transform(own, packed);
          float* to = result.weights.get() + vector * kPackedTaps * panel + input * S::lanes;
          for (int tap = 0; tap < kPackedTaps; ++tap) S::at(to + tap * panel) = packed[tap];
        }
      }
    });
    return result;
  }

  // Only rearranges the weights of a window of `size`, with its taps among the inputs.
  static PackedConvolution of(Convolution conv, int size) {
    conv.depth *= size * size;
    return of<1, 1>(conv, [](const auto* own, auto* packed) { *packed = *own; });
  }

  Epilogue epilogue(const float* residual, const Activations& output) const {
    return {bias.data(), slope, residual, output.data};
  }
};

// `count` runs of `depth` values, which start `pitch` apart.
struct Rows {
  const float* data;
  int count, depth, pitch;
};

// Rows times panels of [depth, lanes] weights.
struct Product {
  static constexpr int kPanels = 3;  // at a time

  Rows rows;
  const float* panel;
  int64_t panel_pitch, next_panel;  // from a panel to its neighbour, and to the one that takes its place next time

  // Calls `store(row, panel, sum)` for every row and the first `panels` panels, up to kPanels.
  template <class S, class Store>
  YC_INLINE void compute(int panels, const Store& store) const {
    constexpr int kRows = S::registers / (kPanels + 1);
    if (panels == 1) return tiles<S, 8, 1>(store);
    panels == 2 ? tiles<S, kRows, 2>(store) : tiles<S, kRows, kPanels>(store);
  }

  // A tile of sums stays in registers while the depth passes. The last tile repeats the last row.
  template <class S, int kRows, int kVectors, class Store>
  YC_INLINE void tiles(const Store& store) const {
    const int count = rows.count, depth = rows.depth;
    for (int first = 0; first < count; first += kRows) {
      const float* row[kRows];
      YC_UNROLL for (int r = 0; r < kRows; ++r) row[r] =
          rows.data + int64_t{at_most(first + r, count - 1)} * rows.pitch;
      // Large weights come from memory. Each tile asks for one of the next panels, which spreads the traffic out.
      const int64_t ahead = next_panel + first / kRows % kVectors * panel_pitch;
      typename S::Vector sums[kRows][kVectors] = {};
      const float* weights = panel;
      for (int64_t k = 0; k < depth; ++k, weights += S::lanes) {
        if constexpr (kVectors > 1) __builtin_prefetch(weights + ahead, 0, 2);
        typename S::Vector columns[kVectors];
        YC_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = S::at(weights + v * panel_pitch);
        YC_UNROLL for (int r = 0; r < kRows; ++r) {
          YC_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += row[r][k] * columns[v];
        }
      }
      YC_UNROLL for (int r = 0; r < kRows; ++r) {
        YC_UNROLL for (int v = 0; v < kVectors; ++v) store(at_most(first + r, count - 1), v, sums[r][v]);
      }
    }
  }
};

}  // namespace yolo
