// Batch norm + leaky ReLU + residual on channels_last activations.
//
// Inner loops run over a "band" of several rows, with the parameters repeated to match: the layers with the most rows
// have too few channels to fill a loop.
#include "core/norm/norm_act.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace yolo {
namespace {

constexpr int kBandsPerTask = 128;

struct Bands {
  int channels, width;
  int64_t elements, tasks;

  explicit Bands(Matrix matrix)
      : channels(matrix.channels),
        width(channels * ceil_div(256, at_least(channels, 1))),
        elements(matrix.rows * channels),
        tasks(elements ? ceil_div(elements, int64_t{width} * kBandsPerTask) : 0) {}

  int64_t begin(int64_t task) const { return task * width * kBandsPerTask; }

  // Calls `visit(offset, length)` for each band of a task.
  template <class Visit>
  YC_INLINE void walk(int64_t task, const Visit& visit) const {
    for (int64_t offset = begin(task), end = at_most(begin(task + 1), elements); offset < end; offset += width) {
      visit(offset, int(at_most<int64_t>(end - offset, width)));
    }
  }

  template <class Real, class Value>
  std::vector<Real> repeat(const Value& value_of_channel) const {
    std::vector<Real> values(width);
    for (int at = 0; at < width; ++at) values[at] = at < channels ? value_of_channel(at) : values[at - channels];
    return values;
  }

  // Runs `sum_task(task, sums of its channels)` for each task, and adds the tasks up in order.
  template <class Output, class SumTask>
  void reduce(const Cpu& cpu, const Output& output, const SumTask& sum_task) const {
    std::vector<Sums> sums((tasks + 1) * channels);
    parallel_for(cpu, tasks, 1, [&](int64_t task) { sum_task(task, sums.data() + (task + 1) * channels); });
    for (int64_t task = 1; task <= tasks; ++task) {
      for (int channel = 0; channel < channels; ++channel) sums[channel] += sums[task * channels + channel];
    }
    for (int channel = 0; channel < channels; ++channel) output.finish(channel, sums[channel]);
  }
};

template <class Real>
struct BandAffine {
  std::vector<Real> mean, scale, bias;

  BandAffine(const Bands& bands, const Normalisation<Real>& norm)
      : mean(bands.repeat<Real>([&](int channel) { return norm[channel].mean; })),
        scale(bands.repeat<Real>([&](int channel) { return norm[channel].scale; })),
        bias(bands.repeat<Real>([&](int channel) { return norm[channel].bias; })) {}

  YC_INLINE Affine<Real> operator[](int at) const { return {mean[at], scale[at], bias[at]}; }
};

template <class T, class Real = RealOf<T>>
void sum_moments(const Cpu& cpu, const StatisticsOutput& output, const T* input) {
  const Bands bands(output.matrix);
  bands.reduce(cpu, output, [&](int64_t task, Sums* sums) {
    std::vector<Real> first(bands.width), second(bands.width);
    const auto nearby = bands.repeat<Real>([&](int channel) { return widen(input[bands.begin(task) + channel]); });
    int64_t elements = 0;
    vectorised<Real>([&] {
      bands.walk(task, [&](int64_t offset, int length) {
        elements += length;
        YC_SIMD for (int at = 0; at < length; ++at) {
          const Real distance = widen(input[offset + at]) - nearby[at];
          first[at] += distance, second[at] += distance * distance;
        }
      });
    });
    for (int channel = 0; channel < bands.channels; ++channel) {
      Sums own = {};
      for (int at = channel; at < bands.width; at += bands.channels) own += {first[at], second[at]};
      sums[channel] = rebase(own, double(elements / bands.channels), nearby[channel], widen(input[channel]));
    }
  });
}

template <class T, class Real = RealOf<T>>
void write_output(const Cpu& cpu, const Normalisation<Real>& norm, const T* input, const T* residual, T* output) {
  const Bands bands(norm.matrix);
  const BandAffine<Real> affine(bands, norm);
  const std::vector<T> nothing(bands.width);
  if (output != input) prefer_huge_pages(output, bands.elements * sizeof(T));
  parallel_for(cpu, bands.tasks, 1, [&](int64_t task) {
    vectorised<Real>([&] {
      bands.walk(task, [&](int64_t offset, int length) {
        const T* added = residual ? residual + offset : nothing.data();
        const Real slope = norm.negative_slope;
        YC_SIMD for (int at = 0; at < length; ++at) {
          output[offset + at] = narrow<T>(affine[at].activate(widen(input[offset + at]), slope) + widen(added[at]));
        }
      });
    });
  });
}

template <class T, class Real = RealOf<T>>
void backward(const Cpu& cpu, const NormActGradientCall& call, const T* input, const T* upstream, T* input_grad) {
  const Bands bands(Matrix(call.forward.input));
  std::vector<Correction<Real>> corrections(bands.channels);
  const GradientOutput<Real> output(call, corrections.data());
  const BandAffine<Real> affine(bands, output.norm);

  bands.reduce(cpu, output, [&](int64_t task, Sums* sums) {
    std::vector<Real> first(bands.width), second(bands.width);
    vectorised<Real>([&] {
      bands.walk(task, [&](int64_t offset, int length) {
        const Real slope = output.norm.negative_slope;
        YC_SIMD for (int at = 0; at < length; ++at) {
          const Real x = widen(input[offset + at]), gated = affine[at].gate(x, widen(upstream[offset + at]), slope);
          first[at] += gated, second[at] += gated * (x - affine[at].mean);
        }
      });
    });
    for (int at = 0; at < bands.width; at += bands.channels) {
      for (int channel = 0; channel < bands.channels; ++channel) {
        sums[channel] += {first[at + channel], second[at + channel]};
      }
    }
  });

  prefer_huge_pages(input_grad, bands.elements * sizeof(T));
  const auto constant = bands.repeat<Real>([&](int channel) { return corrections[channel].constant; });
  const auto linear = bands.repeat<Real>([&](int channel) { return corrections[channel].linear; });
  parallel_for(cpu, bands.tasks, 1, [&](int64_t task) {
    vectorised<Real>([&] {
      bands.walk(task, [&](int64_t offset, int length) {
        const Real slope = output.norm.negative_slope;
        YC_SIMD for (int at = 0; at < length; ++at) {
          const Real x = widen(input[offset + at]), gated = affine[at].gate(x, widen(upstream[offset + at]), slope);
          input_grad[offset + at] = narrow<T>(input_gradient(affine[at], {constant[at], linear[at]}, x, gated));
        }
      });
    });
  });
}

}  // namespace

void batch_statistics(const Cpu& cpu, const StatisticsCall& call) {
  const StatisticsOutput output(call);
  if (output.batches_tracked) ++*output.batches_tracked;
  visit_dtype(call.input.dtype,
              [&](auto type) { sum_moments(cpu, output, static_cast<const decltype(type)*>(call.input.data)); });
}

void norm_act(const Cpu& cpu, const NormActCall& call) {
  visit_dtype(call.input.dtype, [&](auto type) {
    using T = decltype(type);
    write_output(cpu, Normalisation<RealOf<T>>(call), static_cast<const T*>(call.input.data), call.residual.as<T>(),
                 call.output.as<T>());
  });
}

void norm_act_backward(const Cpu& cpu, const NormActGradientCall& call) {
  visit_dtype(call.forward.input.dtype, [&](auto type) {
    using T = decltype(type);
    backward(cpu, call, static_cast<const T*>(call.forward.input.data), call.forward.output.as<T>(),
             call.input_grad.as<T>());
  });
}

}  // namespace yolo
