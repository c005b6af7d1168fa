// Layers that slide a window over each channel by itself: depthwise convolution and max pooling.
//
// A task is some rows of the output. Where the window lies wholly inside a row, several pixels go together.
#include <cmath>

#include "cpu/inference/vectors.h"

namespace yolo {
namespace {

constexpr int kTilePixels = 8;

struct Depthwise {
  static constexpr float kStart = 0;
  const float* weights;
  Epilogue epilogue;

  template <class S>
  YC_INLINE void take(typename S::Vector& sum, const float* input, int weight) const {
    sum += S::at(input) * S::at(weights + weight * S::lanes);
  }
  template <class S>
  YC_INLINE void store(const typename S::Vector& sum, int64_t pixel_offset, int channel) const {
    epilogue.store<S>(sum, pixel_offset, channel);
  }
};

struct Maximum {
  static constexpr float kStart = -INFINITY;
  float* output;

  template <class S>
  YC_INLINE void take(typename S::Vector& highest, const float* input, int) const {
    const typename S::Vector value = S::at(input);
    highest = (value > highest ? value : highest) + value * 0;  // the product lets no NaN go unnoticed
  }
  template <class S>
  YC_INLINE void store(const typename S::Vector& highest, int64_t pixel_offset, int channel) const {
    S::at(output + pixel_offset + channel) = highest;
  }
};

template <class Layer>
struct Slide {
  Layer layer;
  Activations input, output;
  Window window;

  template <class S, int kPixels>
  YC_INLINE void tile(int64_t image, int y, int x) const {
    const int64_t channels = input.channels, step = window.stride * channels, offset = output.offset(image, y, x);
    const Taps rows(window, y, input.height), columns(window, x, input.width);
    for (int vector = 0; vector < S::vectors(channels); ++vector) {
      const int channel = S::first_channel(vector, channels);
      typename S::Vector values[kPixels];
      YC_UNROLL for (int p = 0; p < kPixels; ++p) values[p] = typename S::Vector{} + Layer::kStart;
      for (int row = rows.begin; row < rows.end; ++row) {
        const float* source =
            input.data + input.offset(image, rows.origin + row, columns.origin + columns.begin) + channel;
        for (int column = columns.begin; column < columns.end; ++column, source += channels) {
          const int weight = (vector * window.size + row) * window.size + column;
          YC_UNROLL for (int p = 0; p < kPixels; ++p) layer.template take<S>(values[p], source + p * step, weight);
        }
      }
      YC_UNROLL for (int p = 0; p < kPixels; ++p) layer.template store<S>(values[p], offset + p * channels, channel);
    }
  }

  template <class S>
  YC_INLINE void row(int64_t image, int y) const {
    const int before = window.padding / 2, room = input.width + before - window.size;
    const int inner_begin = ceil_div(before, window.stride), inner_end = room < 0 ? 0 : room / window.stride + 1;
    for (int x = 0; x < output.width;) {
      if (inner_begin <= x && x + kTilePixels <= inner_end) {
        tile<S, kTilePixels>(image, y, x);
        x += kTilePixels;
      } else if (inner_begin <= x && x + 2 <= inner_end) {
        tile<S, 2>(image, y, x);
        x += 2;
      } else {
        tile<S, 1>(image, y, x++);
      }
    }
  }

  void run(const Cpu& cpu) const {
    const int64_t rows = int64_t{output.batch} * output.height;
    const int64_t span = ceil_div(kTaskWork / 2, output.offset(0, 1, 0) * window.size * window.size);
    parallel_for(cpu, ceil_div(rows, span), 1, [&](int64_t task) {
      with_simd(output.channels, [&](auto simd) {
        const Slide own = *this;  // no store can change a local copy, so it stays in registers
        for (int64_t index = task * span; index < at_most((task + 1) * span, rows); ++index) {
          own.row<decltype(simd)>(index / output.height, int(index % output.height));
        }
      });
    });
  }
};

}  // namespace

InferenceLayer depthwise_conv(const Convolution& conv, Window window) {
  const auto packed = PackedConvolution::of(conv, window.size);
  const auto run = [=](const Cpu& cpu, const Activations& input, const float* residual, const Activations& output) {
    Slide<Depthwise>{{packed.weights.get(), packed.epilogue(residual, output)}, input, output, window}.run(cpu);
  };
  return {window, conv.filters, run};
}

InferenceLayer max_pool(int channels, Window window) {
  const auto run = [=](const Cpu& cpu, const Activations& input, const float*, const Activations& output) {
    Slide<Maximum>{{output.data}, input, output, window}.run(cpu);
  };
  return {window, channels, run};
}

}  // namespace yolo
