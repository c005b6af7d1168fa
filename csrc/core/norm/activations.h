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

// The GPU's fast version takes a quarter of the instructions. Its error grows with |z|, but there the gate is flat.
template <class Real>
YC_INLINE Real gate_exponential(Real z) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) return __expf(z);
#endif
  return exponential(z);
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
