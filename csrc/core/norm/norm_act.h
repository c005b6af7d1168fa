// Batch norm, leaky ReLU and a residual on a [rows, channels] matrix, which is what channels_last memory is.
//
// Forward:  z = (x − mean) scale + bias, with scale = weight / sqrt(variance + ε);  y = leaky(z) + residual.
// Backward: g = upstream leaky'(z), with z recomputed from x. Then
//   d bias = Σg,  d weight = Σg(x − mean) / sqrt(variance + ε),
//   dx = scale (g − Σg / rows − (x − mean) Σg(x − mean) / (rows (variance + ε))), or scale g with frozen statistics.
//
// Both passes reduce to two sums per channel. Short runs are summed in the working type, and the runs in double.
#pragma once

#include "calls/norm_act.h"
#include "core/common/arithmetic.h"
#include "core/common/indexing.h"

namespace yolo {

struct Matrix {
  int64_t rows;
  int channels;

  explicit Matrix(const Tensor& input) : rows(input.size[0] * input.size[2] * input.size[3]), channels(input.size[1]) {}
};

struct Sums {
  double first, second;

  YC_INLINE void operator+=(Sums other) { first += other.first, second += other.second; }
};

// Squares are taken of distances from a nearby value, so that a large mean cannot swamp a small variance. This moves
// the sums of `count` distances and of their squares from that value to the channel's common `pivot`.
YC_INLINE Sums rebase(Sums sums, double count, double nearby, double pivot) {
  const double step = nearby - pivot;
  return {sums.first + count * step, sums.second + step * (2 * sums.first + count * step)};
}

struct StatisticsOutput {
  Matrix matrix;
  AnyArray input, mean, variance, running_mean, running_variance;
  int64_t* batches_tracked;
  double momentum;  // negative for a cumulative average

  explicit StatisticsOutput(const StatisticsCall& call)
      : matrix(call.input),
        input(call.input.array()),
        mean{call.mean.data, call.input.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32},
        variance{call.variance.data, mean.dtype},
        running_mean(call.running_mean.array()),
        running_variance(call.running_variance.array()),
        batches_tracked(call.batches_tracked.as<int64_t>()),
        momentum(call.momentum.value_or(-1)) {}

  // `sums` are about the channel's first value, and `batches_tracked` counts this batch already.
  YC_INLINE void finish(int channel, Sums sums) const {
    const double rows = double(matrix.rows), shift = sums.first / rows;
    const double batch_mean = input.get<double>(channel) + shift;
    const double batch_variance = at_least(sums.second / rows - shift * shift, 0.0);
    mean.set(channel, batch_mean);
    variance.set(channel, batch_variance);
    if (!running_mean.data) return;
    const double share = momentum < 0 ? 1.0 / double(*batches_tracked) : momentum;
    const double unbiased = batch_variance * rows / (rows - 1);
    running_mean.set(channel, (1 - share) * running_mean.get<double>(channel) + share * batch_mean);
    running_variance.set(channel, (1 - share) * running_variance.get<double>(channel) + share * unbiased);
  }
};

template <class Real>
struct Affine {
  Real mean, scale, bias;

  YC_INLINE Real normalise(Real x) const { return rounded_product(x - mean, scale) + bias; }

  YC_INLINE Real activate(Real x, Real negative_slope) const {
    const Real z = normalise(x);
    return z > 0 ? z : z * negative_slope;
  }

  YC_INLINE Real gate(Real x, Real upstream, Real negative_slope) const {
    return normalise(x) > 0 ? upstream : upstream * negative_slope;
  }
};

// What batch statistics take out of the input's gradient.
template <class Real>
struct Correction {
  Real constant, linear;
};

template <class Real>
YC_INLINE Real input_gradient(Affine<Real> affine, Correction<Real> correction, Real x, Real gated) {
  return affine.scale * (gated - correction.constant - (x - affine.mean) * correction.linear);
}

template <class Real>
struct Normalisation {
  Matrix matrix;
  AnyArray mean, variance, weight, bias;
  Real epsilon, negative_slope;

  explicit Normalisation(const NormActCall& call)
      : matrix(call.input),
        mean(call.mean.array()),
        variance(call.variance.array()),
        weight(call.weight.array()),
        bias(call.bias.array()),
        epsilon(Real(call.epsilon)),
        negative_slope(Real(call.negative_slope)) {}

  YC_INLINE Real inverse_deviation(int channel) const {
    return variance.data ? 1 / sqrt(variance.get<Real>(channel) + epsilon) : 1;
  }

  YC_INLINE Affine<Real> operator[](int channel) const {
    return {mean.get_or(channel, Real(0)), weight.get_or(channel, Real(1)) * inverse_deviation(channel),
            bias.get_or(channel, Real(0))};
  }
};

template <class Real>
struct GradientOutput {
  Normalisation<Real> norm;
  bool batch_statistics;
  AnyArray weight_grad, bias_grad;
  Correction<Real>* corrections;  // [channels]

  GradientOutput(const NormActGradientCall& call, Correction<Real>* scratch)
      : norm(call.forward),
        batch_statistics(call.batch_statistics),
        weight_grad(call.weight_grad.array()),
        bias_grad(call.bias_grad.array()),
        corrections(scratch) {}

  // `sums` are Σg and Σg(x − mean).
  YC_INLINE void finish(int channel, Sums sums) const {
    const double inverse = norm.inverse_deviation(channel), rows = double(norm.matrix.rows);
    if (weight_grad.data) weight_grad.set(channel, sums.second * inverse);
    if (bias_grad.data) bias_grad.set(channel, sums.first);
    corrections[channel] = {};
    if (batch_statistics)
      corrections[channel] = {Real(sums.first / rows), Real(sums.second * inverse * inverse / rows)};
  }
};

}  // namespace yolo
