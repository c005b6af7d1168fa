// A 1 x 1 convolution: a matrix product of pixels by channels. A task is a run of pixels.
#include "cpu/inference_vectors.h"

namespace yolo {
namespace {

constexpr int64_t kMinTaskPixels = 32;  // each task reads all the weights

template <class S>
YC_INLINE void convolve(const float* weights, const Epilogue epilogue, const Activations& input, int filters,
                        int64_t first_pixel, int pixels) {
  const int64_t panel = input.channels * S::lanes;
  for (int first = 0; first < S::vectors(filters); first += Product::kPanels) {
    const Product product = {input.data + first_pixel * input.channels,
                             pixels,
                             input.channels,
                             weights + first * panel,
                             panel,
                             Product::kPanels * panel};
    product.compute<S>(S::vectors(filters) - first, [&](int pixel, int vector, const auto& sum) {
      epilogue.store<S>(sum, (first_pixel + pixel) * filters, S::first_channel(first + vector, filters));
    });
  }
}

}  // namespace

InferenceLayer pointwise_conv(const Convolution& conv) {
  const int64_t span = kMinTaskPixels * ceil_div(kTaskWork, kMinTaskPixels * conv.depth * conv.filters);
  const auto run = [span, packed = PackedConvolution::of(conv)](const Cpu& cpu, const Activations& input,
                                                                const float* residual, const Activations& output) {
    parallel_for(cpu, ceil_div(input.pixels(), span), 1, [&](int64_t task) {
      with_simd(output.channels, [&](auto simd) {
        convolve<decltype(simd)>(packed.weights.get(), packed.epilogue(residual, output), input, output.channels,
                                 task * span, int(at_most(span, input.pixels() - task * span)));
      });
    });
  };
  return {{1, 1, 0}, conv.filters, run};
}

}  // namespace yolo
