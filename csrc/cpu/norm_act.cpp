// Batch norm + activation + residual on channels_last activations.
//
// Inner loops run over a "band" of several rows, with the parameters repeated to match: the layers with the most rows
// have too few channels to fill a loop. A task's sums are in the working type, and tasks are merged in double.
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
        width(channels * int(clamp<int64_t>(matrix.rows, 1, ceil_div(256, at_least(channels, 1))))),
        elements(matrix.rows * channels),
        tasks(elements ? ceil_div(elements, int64_t{width} * kBandsPerTask) : 0) {}

  int64_t begin(int64_t task) const { return task * width * kBandsPerTask; }

  // Calls `visit(offset, length, the slice's values)` for each band of a task. An absent slice gives zeros.
  template <class T, class Visit>
  void walk(int64_t task, ChannelSlice slice, const Visit& visit) const {
    const T* sliced = slice.values.as<T>();
    const bool in_place = sliced && slice.pitch == channels;
    std::vector<T> gathered(in_place ? 0 : width);
    vectorised<RealOf<T>>([&] {
      for (int64_t offset = begin(task), end = at_most(begin(task + 1), elements); offset < end; offset += width) {
        const int length = int(at_most<int64_t>(end - offset, width));
        if (sliced && !in_place) {
          const T* row = sliced + offset / channels * slice.pitch;
          for (int at = 0; at < length; at += channels, row += slice.pitch) std::copy_n(row, channels, &gathered[at]);
        }
        visit(offset, length, in_place ? sliced + offset : gathered.data());
      }
    });
  }

  template <class Real, class Value>
  std::vector<Real> repeat(const Value& value_of_channel) const {
    std::vector<Real> values(width);
    for (int channel = 0; channel < channels; ++channel) values[channel] = value_of_channel(channel);
    for (int at = channels; at < width; at += channels) std::copy_n(values.data(), channels, &values[at]);
    return values;
  }

  template <class Real>
  double sum_of_channel(const std::vector<Real>& band, int channel) const {
    double sum = 0;
    for (int at = channel; at < width; at += channels) sum += band[at];
    return sum;
  }

  // Runs `sum_task(task, partial results of its channels)` for each task, and merges the tasks in order.
  template <class Partial, class Output, class SumTask>
  void reduce(const Cpu& cpu, const Output& output, const SumTask& sum_task) const {
    std::vector<Partial> partials(at_least<int64_t>(tasks, 1) * channels);
    parallel_for(cpu, tasks, 1, [&](int64_t task) { sum_task(task, partials.data() + task * channels); });
    for (int64_t task = 1; task < tasks; ++task) {
      for (int channel = 0; channel < channels; ++channel) partials[channel] += partials[task * channels + channel];
    }
    for (int channel = 0; channel < channels; ++channel) output.finish(channel, partials[channel]);
  }
};

template <class Real>
struct BandAffine {
  int64_t width;
  std::vector<Real> values;  // a band of means, one of scales and one of biases

  BandAffine(const Bands& bands, const Normalisation<Real>& norm) : width(bands.width), values(3 * width) {
    for (int channel = 0; channel < bands.channels; ++channel) {
      const Affine<Real> affine = norm[channel];
      for (int at = channel; at < width; at += bands.channels) {
        values[at] = affine.mean, values[width + at] = affine.scale, values[2 * width + at] = affine.bias;
      }
    }
  }

  YC_INLINE Affine<Real> operator[](int at) const {
    const Real* band = values.data();
    return {band[at], (band + width)[at], (band + width + width)[at]};
  }
};

template <class T, class Real = RealOf<T>>
void sum_moments(const Cpu& cpu, const StatisticsOutput& output) {
  const T* input = static_cast<const T*>(output.input.data);
  const Bands bands(output.matrix);
  bands.reduce<Moments<double>>(cpu, output, [&](int64_t task, Moments<double>* moments) {
    std::vector<Real> distances(bands.width), squares(bands.width);
    // The mean of the first band, because a single value could be an outlier, as the corner of an image often is.
    const int64_t begin = bands.begin(task),
                  rows = at_most<int64_t>(bands.width, bands.elements - begin) / bands.channels;
    const auto nearby = bands.repeat<Real>([&](int channel) {
      double sum = 0;
      for (int64_t row = 0; row < rows; ++row) sum += widen(input[begin + row * bands.channels + channel]);
      return Real(sum / double(rows));
    });
    int64_t elements = 0;
    bands.walk<T>(task, {}, [&](int64_t offset, int length, const T*) {
      elements += length;
      YC_SIMD for (int at = 0; at < length; ++at) {
        const Real distance = widen(input[offset + at]) - nearby[at];
        distances[at] += distance, squares[at] += distance * distance;
      }
    });
    for (int channel = 0; channel < bands.channels; ++channel) {
      moments[channel] =
          Moments<double>::of_run(double(elements / bands.channels), double{nearby[channel]} - widen(input[channel]),
                                  bands.sum_of_channel(distances, channel), bands.sum_of_channel(squares, channel));
    }
  });
}

template <class T, class Function, class Real = RealOf<T>>
void write_output(const Cpu& cpu, const NormActCall& call, Function function) {
  const T* input = static_cast<const T*>(call.norm.input.data);
  T* output = call.output.as<T>();
  const Normalisation<Real> norm(call.norm);
  const Bands bands(norm.matrix);
  const BandAffine<Real> affine(bands, norm);
  if (output != input) prefer_huge_pages(output, bands.elements * sizeof(T));
  parallel_for(cpu, bands.tasks, 1, [&](int64_t task) {
    bands.walk<T>(task, call.residual, [&](int64_t offset, int length, const T* added) {
      const Function activation = function;  // a local, which the stores cannot alias
      YC_SIMD for (int at = 0; at < length; ++at) {
        const Real z = affine[at].normalise(widen(input[offset + at]));
        output[offset + at] = narrow<T>(activation.value(z) + widen(added[at]));
      }
    });
  });
}

template <class T, class Function, class Real = RealOf<T>>
void backward(const Cpu& cpu, const NormActGradientCall& call, Function function) {
  const T* input = static_cast<const T*>(call.norm.input.data);
  T* input_grad = call.input_grad.as<T>();
  const Bands bands(Matrix(call.norm.input));
  std::vector<Correction<Real>> corrections(bands.channels);
  const GradientOutput<Real> output(call, corrections.data());
  const BandAffine<Real> affine(bands, output.norm);

  // Where it costs an exponential and loses no bits, g waits in the result for the second pass.
  constexpr bool kKeepsGated = std::is_same_v<T, Real> && std::is_same_v<Function, SelfGated<Real>>;
  prefer_huge_pages(input_grad, bands.elements * sizeof(T));

  bands.reduce<GradientSums<double>>(cpu, output, [&](int64_t task, GradientSums<double>* sums) {
    std::vector<Real> plain(bands.width), weighted(bands.width);
    bands.walk<T>(task, call.upstream, [&](int64_t offset, int length, const T* upstream) {
      const Function activation = function;
      YC_SIMD for (int at = 0; at < length; ++at) {
        const Real x = widen(input[offset + at]), g = activation.backward(affine[at].normalise(x), widen(upstream[at]));
        plain[at] += g, weighted[at] += g * (x - affine[at].mean);
        if constexpr (kKeepsGated) input_grad[offset + at] = g;
      }
    });
    for (int channel = 0; channel < bands.channels; ++channel) {
      sums[channel] = {bands.sum_of_channel(plain, channel), bands.sum_of_channel(weighted, channel)};
    }
  });

  const ChannelSlice source = kKeepsGated ? ChannelSlice{call.input_grad, bands.channels} : call.upstream;
  const auto constant = bands.repeat<Real>([&](int channel) { return corrections[channel].constant; });
  const auto linear = bands.repeat<Real>([&](int channel) { return corrections[channel].linear; });
  parallel_for(cpu, bands.tasks, 1, [&](int64_t task) {
    bands.walk<T>(task, source, [&](int64_t offset, int length, const T* values) {
      const Function activation = function;
      YC_SIMD for (int at = 0; at < length; ++at) {
        const Real x = widen(input[offset + at]), value = widen(values[at]);
        const Real g = kKeepsGated ? value : activation.backward(affine[at].normalise(x), value);
        input_grad[offset + at] = narrow<T>(affine[at].input_gradient({constant[at], linear[at]}, x, g));
      }
    });
  });
}

// Calls `visit` with the storage type and the activation.
template <class Visit>
void visit_variant(const NormInputs& norm, const Visit& visit) {
  visit_dtype(norm.input.dtype, [&](auto type) {
    visit_activation<RealOf<decltype(type)>>(norm.activation, [&](auto activation) { visit(type, activation); });
  });
}

}  // namespace

void batch_norm_act(const Cpu& cpu, const BatchNormActCall& call) {
  const StatisticsOutput output(call);
  visit_dtype(output.input.dtype, [&](auto type) { sum_moments<decltype(type)>(cpu, output); });
  if (call.batches_tracked.data) ++*call.batches_tracked.as<int64_t>();
  norm_act(cpu, call.forward);
}

void norm_act(const Cpu& cpu, const NormActCall& call) {
  visit_variant(call.norm, [&](auto type, auto activation) { write_output<decltype(type)>(cpu, call, activation); });
}

void norm_act_backward(const Cpu& cpu, const NormActGradientCall& call) {
  visit_variant(call.norm, [&](auto type, auto activation) { backward<decltype(type)>(cpu, call, activation); });
}

}  // namespace yolo
