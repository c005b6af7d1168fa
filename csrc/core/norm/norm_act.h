// Batch norm, an activation f and a residual on a [rows, channels] matrix, which is what channels_last memory is.
//
// Forward:  z = (x − mean) scale + bias, with scale = weight / sqrt(variance + ε);  y = f(z) + residual.
// Backward: g = upstream f'(z), with z recomputed from x. Then
//   d bias = Σg,  d weight = Σg(x − mean) / sqrt(variance + ε),
//   dx = scale (g − Σg / rows − (x − mean) Σg(x − mean) / (rows (variance + ε))), or scale g with frozen statistics.
//
// Each pass reduces every channel's rows to a few numbers: short runs first, then the runs, in a fixed order.
#pragma once

#include "core/common/indexing.h"
#include "core/norm/activations.h"

namespace yolo {

struct Matrix {
  int64_t rows;
  int channels;

  explicit Matrix(const Tensor& input) : rows(input.size[0] * input.size[2] * input.size[3]), channels(input.size[1]) {}
};

// Of some of a channel's values. Merging these never subtracts two large sums (Chan, Golub and LeVeque, 1979), so
// float32 is enough. `mean` is relative to the channel's first value, which keeps its low bits where all are large.
template <class Real>
struct alignas(16) Moments {
  Real count, mean, squared_deviations;

  // From the sums of a run's distances to a nearby value, which lies `offset` from the channel's first.
  YC_INLINE static Moments of_run(Real count, Real offset, Real distances, Real squares) {
    const Real shift = distances / count;
    return {count, offset + shift, at_least(squares - shift * distances, Real(0))};
  }

  YC_INLINE void operator+=(const Moments& other) {
    const Real step = other.mean - mean, share = other.count / greater(count + other.count, Real(1));
    squared_deviations += other.squared_deviations + step * (step * (share * count));
    mean += step * share;
    count += other.count;
  }
};

// Σg and Σg(x − mean).
template <class Real>
struct alignas(2 * sizeof(Real)) GradientSums {
  Real plain, weighted;

  YC_INLINE void operator+=(const GradientSums& other) { plain += other.plain, weighted += other.weighted; }
};

struct StatisticsOutput {
  Matrix matrix;
  AnyArray input, mean, variance, running_mean, running_variance;
  const int64_t* earlier_batches;  // read only for a cumulative average
  double momentum;

  explicit StatisticsOutput(const BatchNormActCall& call)
      : matrix(call.forward.norm.input),
        input(call.forward.norm.input.array()),
        mean(call.forward.norm.mean),
        variance(call.forward.norm.variance),
        running_mean(call.running_mean),
        running_variance(call.running_variance),
        earlier_batches(call.momentum ? nullptr : call.batches_tracked.as<int64_t>()),
        momentum(call.momentum.value_or(0)) {}

  template <class Real>
  YC_INLINE void finish(int channel, const Moments<Real>& moments) const {
    const Real batch_mean = input.get<Real>(channel) + moments.mean;
    mean.set(channel, batch_mean);
    variance.set(channel, moments.squared_deviations / Real(matrix.rows));
    if (!running_mean.data) return;
    const Real share = earlier_batches ? 1 / Real(*earlier_batches + 1) : Real(momentum);
    const Real unbiased = moments.squared_deviations / Real(matrix.rows - 1);
    running_mean.set(channel, (1 - share) * running_mean.get<Real>(channel) + share * batch_mean);
    running_variance.set(channel, (1 - share) * running_variance.get<Real>(channel) + share * unbiased);
  }
};

// What batch statistics take out of the input's gradient.
template <class Real>
struct Correction {
  Real constant, linear;
};

template <class Real>
struct Affine {
  Real mean, scale, bias;

  // Not fused, so that forward and backward put z on the same side of zero.
  YC_INLINE Real normalise(Real x) const { return rounded_product(x - mean, scale) + bias; }

  YC_INLINE Real input_gradient(Correction<Real> correction, Real x, Real g) const {
    return scale * (g - correction.constant - (x - mean) * correction.linear);
  }
};

template <class Real>
struct Normalisation {
  Matrix matrix;
  AnyArray mean, variance, weight, bias;
  Real epsilon;

  explicit Normalisation(const NormInputs& norm)
      : matrix(norm.input),
        mean(norm.mean),
        variance(norm.variance),
        weight(norm.weight),
        bias(norm.bias),
        epsilon(Real(norm.epsilon)) {}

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
      : norm(call.norm),
        batch_statistics(call.batch_statistics),
        weight_grad(call.weight_grad),
        bias_grad(call.bias_grad),
        corrections(scratch) {}

  template <class Sum>
  YC_INLINE void finish(int channel, const GradientSums<Sum>& sums) const {
    const Sum inverse = norm.inverse_deviation(channel), rows = Sum(norm.matrix.rows);
    if (weight_grad.data) weight_grad.set(channel, sums.weighted * inverse);
    if (bias_grad.data) bias_grad.set(channel, sums.plain);
    corrections[channel] = {};
    if (batch_statistics)
      corrections[channel] = {Real(sums.plain / rows), Real(sums.weighted * inverse * inverse / rows)};
  }
};

}  // namespace yolo
