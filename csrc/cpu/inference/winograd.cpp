// A 3 x 3 convolution by Winograd's F(2 x 2, 3 x 3), after Lavin and Gray, "Fast Algorithms for Convolutional Neural
// Networks": 16 multiplications for each 2 x 2 tile of the output, in place of 36.
//
// With a 4 x 4 patch d of the input and a filter g, the tile is A'[(G g G') * (B'd B)]A, where * is elementwise. Summed
// over the input channels, each of its 16 elements is a matrix product of tiles by channels. The transforms only add
// and halve, so the result is about as accurate as the plain sum. A task is a block of tiles and a share of the
// filters.
#include "cpu/inference/vectors.h"

namespace yolo {
namespace {

constexpr int kTaps = 16;
constexpr int kSumsPitch = kTaps + 1;  // in vectors; a power of two would crowd a few cache sets
constexpr int kBlockTiles = 64;

// G, B' and A' along one axis.
constexpr auto kFilterTransform = [](const auto* g, int from, auto* u, int to) {
  u[0] = g[0];
  u[to] = (g[0] + g[2 * from] + g[from]) * 0.5f;
  u[2 * to] = (g[0] + g[2 * from] - g[from]) * 0.5f;
  u[3 * to] = g[2 * from];
};
constexpr auto kInputTransform = [](const auto* d, int from, auto* v, int to) {
  v[0] = d[0] - d[2 * from];
  v[to] = d[from] + d[2 * from];
  v[2 * to] = d[2 * from] - d[from];
  v[3 * to] = d[from] - d[3 * from];
};
constexpr auto kOutputTransform = [](const auto* m, int from, auto* y, int to) {
  y[0] = m[0] + m[from] + m[2 * from];
  y[to] = m[from] - m[2 * from] - m[3 * from];
};

// Applies a transform down the columns of a square and then along its rows.
template <int kFrom, int kTo, class Vector, class Transform>
YC_INLINE void transform_square(const Vector* from, Vector* to, const Transform& transform) {
  Vector columns[kTo * kFrom];
  YC_UNROLL for (int x = 0; x < kFrom; ++x) transform(from + x, kFrom, columns + x, kFrom);
  YC_UNROLL for (int y = 0; y < kTo; ++y) transform(columns + y * kFrom, 1, to + y * kTo, 1);
}

struct Tile {
  int64_t image;
  int y, x;  // of its top left pixel
};

struct Block {
  Activations input, output;
  int count;
  Tile tiles[kBlockTiles];

  Block(const Activations& input, const Activations& output, int64_t begin, int64_t end)
      : input(input), output(output), count(int(end - begin)) {
    const int down = ceil_div(input.height, 2), across = ceil_div(input.width, 2);
    for (int64_t at = begin; at < end; ++at) {
      tiles[at - begin] = {at / across / down, int(at / across % down) * 2, int(at % across) * 2};
    }
  }

  // Between the taps of the transformed input. The extra vector keeps them out of each other's cache sets.
  int64_t pitch() const { return int64_t{count} * input.channels + kMaxLanes; }

  // Writes [tap, tile, channel].
  template <class S>
  YC_INLINE void transform_input(const float* zeros, float* patches) const {
    const int channels = input.channels;
    const int64_t tap_pitch = pitch();
    for (int index = 0; index < count; ++index) {
      const float* pixels[kTaps];
      for (int tap = 0; tap < kTaps; ++tap) {
        const int y = tiles[index].y - 1 + tap / 4, x = tiles[index].x - 1 + tap % 4;
        const bool is_inside = 0 <= y && y < input.height && 0 <= x && x < input.width;
        pixels[tap] = is_inside ? input.data + input.offset(tiles[index].image, y, x) : zeros;
      }
      for (int vector = 0; vector < S::vectors(channels); ++vector) {
        const int channel = S::first_channel(vector, channels);
        typename S::Vector patch[kTaps], transformed[kTaps];
        YC_UNROLL for (int tap = 0; tap < kTaps; ++tap) patch[tap] = S::at(pixels[tap] + channel);
        transform_square<4, 4>(patch, transformed, kInputTransform);
        float* to = patches + index * channels + channel;
        YC_UNROLL for (int tap = 0; tap < kTaps; ++tap) S::at(to + tap * tap_pitch) = transformed[tap];
      }
    }
  }

  // The output for up to Product::kPanels vectors of filters. `sums` is room for [tile, panel, tap, lane].
  template <class S>
  YC_INLINE void convolve(const float* patches, const float* weights, int first_vector, const Epilogue epilogue,
                          float* sums) const {
    const int panels = at_most(S::vectors(output.channels) - first_vector, Product::kPanels);
    const int64_t panel = input.channels * S::lanes;
    const auto sums_of = [=](int tile, int vector) {
      return sums + (tile * Product::kPanels + vector) * kSumsPitch * S::lanes;
    };
    for (int tap = 0; tap < kTaps; ++tap) {
      const float* own = weights + (first_vector * kTaps + tap) * panel;
      const Rows rows = {patches + tap * pitch(), count, input.channels, input.channels};
      const Product product = {rows, own, kTaps * panel, panel};
      product.compute<S>(
          panels, [&](int tile, int vector, const auto& sum) { S::at(sums_of(tile, vector) + tap * S::lanes) = sum; });
    }
    for (int index = 0; index < count; ++index) {
      const auto [image, y, x] = tiles[index];
      for (int vector = 0; vector < panels; ++vector) {
        typename S::Vector taps[kTaps], pixels[4];
        YC_UNROLL for (int tap = 0; tap < kTaps; ++tap) taps[tap] = S::at(sums_of(index, vector) + tap * S::lanes);
        transform_square<4, 2>(taps, pixels, kOutputTransform);
        const int channel = S::first_channel(first_vector + vector, output.channels);
        YC_UNROLL for (int at = 0; at < 4; ++at) {
          if (y + at / 2 < output.height && x + at % 2 < output.width) {
            epilogue.store<S>(pixels[at], output.offset(image, y + at / 2, x + at % 2), channel);
          }
        }
      }
    }
  }
};

void run_winograd(const PackedConvolution& packed, const Cpu& cpu, const Activations& input, const float* residual,
                  const Activations& output) {
  const int64_t tiles = int64_t{input.batch} * ceil_div(input.height, 2) * ceil_div(input.width, 2);
  if (tiles == 0) return;
  const int64_t span = 8 * ceil_div(ceil_div(tiles, ceil_div(tiles, kBlockTiles)), 8), blocks = ceil_div(tiles, span);
  // With few blocks, threads share the filters of each. All transform its input, which is little beside the products.
  // Vectors that overlap must not go to two threads.
  const bool is_shared = blocks < 4 * cpu.threads && output.channels % kMaxLanes == 0;
  const int shares = is_shared ? at_most(cpu.threads, ceil_div(output.channels, Product::kPanels * kMaxLanes)) : 1;
  const std::vector<float> zeros(input.channels);
  parallel_for(cpu, blocks * shares, 1, [&](int64_t task) {
    const Block block(input, output, task / shares * span, at_most((task / shares + 1) * span, tiles));
    const Floats patches = borrow_floats(kTaps * block.pitch());
    const Floats sums = borrow_floats(kBlockTiles * Product::kPanels * kSumsPitch * kMaxLanes);
    with_simd(input.channels, [&](auto simd) { block.transform_input<decltype(simd)>(zeros.data(), patches.get()); });
    with_simd(output.channels, [&](auto simd) {
      for (int first = task % shares * Product::kPanels; first < simd.vectors(output.channels);
           first += shares * Product::kPanels) {
        block.convolve<decltype(simd)>(patches.get(), packed.weights.get(), first, packed.epilogue(residual, output),
                                       sums.get());
      }
    });
  });
}

}  // namespace

InferenceLayer winograd_conv(const Convolution& conv) {
  const auto packed = PackedConvolution::of<9, kTaps>(
      conv, [](const auto* own, auto* transformed) { transform_square<3, 4>(own, transformed, kFilterTransform); });
  return {{3, 1, 2}, conv.filters, [packed](const auto&... arguments) { run_winograd(packed, arguments...); }};
}

}  // namespace yolo
