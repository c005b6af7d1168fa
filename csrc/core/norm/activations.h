// The activations that follow a norm, with their derivatives.
#pragma once

#include "calls/norm_act.h"
#include "core/common/arithmetic.h"

namespace yolo {

template <class Real>
struct LeakyRelu {
  Real negative_slope;

  YC_INLINE Real value(Real z) const { return z > 0 ? z : z * negative_slope; }
  YC_INLINE Real backward(Real z, Real upstream) const { return z > 0 ? upstream : upstream * negative_slope; }
};

// exp(z) for z up to 40, in half the instructions. The error grows with |z|, but there the gate is flat.
YC_INLINE double gate_exponential(double z) { return exp(z); }

YC_INLINE float gate_exponential(float z) {
#ifdef __CUDA_ARCH__
  return __expf(z);
#else
  // 2^(n + f), with a minimax polynomial for |f| ≤ 1/2. The bound keeps later products from becoming subnormal.
  constexpr float kRounder = 0x1.8p23f + 127;
  const float power = at_least(z, -60.0f) * 1.44269504f, shifted = power + kRounder;
  const float f = power - (shifted - kRounder), f2 = f * f;
  const float series =
      (1 + f * 0.693147004f) + f2 * ((0.240222424f + f * 0.0555073395f) + f2 * (0.00967151765f + f * 0.00132647355f));
  return series * bit_cast<float>(bit_cast<uint32_t>(shifted) << 23);
#endif
}

// SiLU and Mish are both z n / (n + 2), with n = e (k e + 2) and e = exp(z): k = 0 gives σ(z), and k = 1 gives
// tanh(softplus(z)). So one kernel serves both, with one exponential and one reciprocal for each element.
// The derivative is n / (n + 2) + 2 z n' / (n + 2)², with n' = 2 e (k e + 1).
template <class Real>
struct SelfGated {
  // From here on the gate is 1 even in float64, and e² still fits float32.
  static constexpr Real kSaturated = 40;

  Real k;

  YC_INLINE Real value(Real z) const {
    const Real e = gate_exponential(at_most(z, kSaturated)), n = e * (k * e + 2);
    return z * (n * reciprocal(n + 2));
  }

  YC_INLINE Real backward(Real z, Real upstream) const {
    const Real bounded = at_most(z, kSaturated), e = gate_exponential(bounded);
    const Real n = e * (k * e + 2), inverse = reciprocal(n + 2);
    return upstream * inverse * (n + bounded * (4 * e * (k * e + 1) * inverse));
  }
};

template <class Real, class Visit>
void visit_activation(Activation activation, const Visit& visit) {
  if (activation.kind == ActivationKind::kLeaky) return visit(LeakyRelu<Real>{Real(activation.negative_slope)});
  visit(SelfGated<Real>{Real(activation.kind == ActivationKind::kMish)});
}

}  // namespace yolo
