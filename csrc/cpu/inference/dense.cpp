// Convolutions as one matrix product of pixels by channels.
//
// A 1 x 1 convolution reads its input as it lies, and a task is a run of pixels. With a larger window, a task is a row.
#include <cstring>

#include "cpu/inference/vectors.h"

namespace yolo {
namespace {

constexpr int64_t kMinTaskPixels = 32;  // each task reads all the weights

// Writes the pixels of the output from `first_pixel` on, one for each of the rows.
void convolve(const PackedConvolution& packed, Rows rows, const float* residual, const Activations& output,
              int64_t first_pixel) {
  with_simd(output.channels, [&](auto simd) {
    using S = decltype(simd);
    const Epilogue epilogue = packed.epilogue(residual, output);
    const int filters = output.channels;
    const int64_t panel = rows.depth * S::lanes;
    for (int first = 0; first < S::vectors(filters); first += Product::kPanels) {
      const Product product = {rows, packed.weights.get() + first * panel, panel, Product::kPanels * panel};
      product.compute<S>(S::vectors(filters) - first, [=](int pixel, int vector, const auto& sum) {
        epilogue.store<S>(sum, (first_pixel + pixel) * filters, S::first_channel(first + vector, filters));
      });
    }
  });
}

// Writes the padded input under one row of windows as [x, y, channel], in which each window's values lie together.
void gather_strip(const Activations& input, int64_t image, int y, Window window, float* strip) {
  const int64_t channels = input.channels, column = window.size * channels;
  const int width = input.width, before = window.padding / 2;
  std::fill_n(strip, (width + window.padding) * column, 0.0f);
  const Taps rows(window, y, input.height);
  for (int row = rows.begin; row < rows.end; ++row) {
    const float* from = input.data + input.offset(image, rows.origin + row, 0);
    float* to = strip + before * column + row * channels;
    const auto copy = [&](auto count) {
      for (int x = 0; x < width; ++x) memcpy(to + x * column, from + x * count, count * sizeof(float));
    };
    channels == 3 ? copy(std::integral_constant<int, 3>()) : copy(channels);
  }
}

}  // namespace

InferenceLayer pointwise_conv(const Convolution& conv) {
  const auto packed = PackedConvolution::of(conv, 1);
  const int64_t span = kMinTaskPixels * ceil_div(kTaskWork, kMinTaskPixels * conv.depth * conv.filters);
  const auto run = [=](const Cpu& cpu, const Activations& input, const float* residual, const Activations& output) {
    parallel_for(cpu, ceil_div(input.pixels(), span), 1, [&](int64_t task) {
      const int count = int(at_most(span, input.pixels() - task * span)), depth = input.channels;
      convolve(packed, {input.data + task * span * depth, count, depth, depth}, residual, output, task * span);
    });
  };
  return {{1, 1, 0}, conv.filters, run};
}

InferenceLayer direct_conv(const Convolution& conv, Window window) {
  const auto packed = PackedConvolution::of(conv, window.size);
  const auto run = [=](const Cpu& cpu, const Activations& input, const float* residual, const Activations& output) {
    const int column = window.size * input.channels;
    parallel_for(cpu, int64_t{output.batch} * output.height, 1, [&](int64_t row) {
      const Floats strip = borrow_floats(int64_t{input.width + window.padding} * column);
      gather_strip(input, row / output.height, int(row % output.height), window, strip.get());
      const Rows windows = {strip.get(), output.width, window.size * column, window.stride * column};
      convolve(packed, windows, residual, output, row * output.width);
    });
  };
  return {window, conv.filters, run};
}

}  // namespace yolo
