// Sigmoid cross-entropy with a focal factor. With p = σ(t), q = 1 − p and target y:
//   entropy = −positive_weight y log p − (1 − y) log q     d/dt = (1 − y) p − positive_weight y q
//   miss    = y q + (1 − y) p                              d/dt = (1 − 2y) p q
//   loss    = alpha(y) miss^γ entropy
// For y of 0 or 1, miss is |y − p|.
#pragma once

#include "core/common/arithmetic.h"

namespace yolo {

template <class Real>
YC_INLINE Term<Real> cross_entropy(const Logistic<Real>& p, Real target, Real positive_weight = 1) {
  const Real positive = positive_weight * target, negative = 1 - target;
  return {positive * p.softplus_negated + negative * p.softplus, negative * p.probability - positive * p.complement};
}

template <class Real>
struct Focal {
  Real gamma, positive_alpha, negative_alpha, positive_weight;

  YC_INLINE bool focuses() const { return gamma != 0; }

  YC_INLINE Term<Real> operator()(const Logistic<Real>& p, Real target) const { return (*this)(p, target, focuses()); }

  // A loop that branches does not vectorise, so it passes `focuses()` as a constant.
  YC_INLINE Term<Real> operator()(const Logistic<Real>& p, Real target, bool focused) const {
    const Term<Real> entropy = cross_entropy(p, target, positive_weight);
    const Real alpha = target * positive_alpha + (1 - target) * negative_alpha;
    // As with any other γ, an infinite logit gives a NaN slope, which makes GradScaler skip the step.
    if (!focused) return {alpha * entropy.value, alpha * (entropy.slope + 0 * entropy.value)};
    // The floor keeps the logarithm and the quotient finite, where the entropy is zero anyway.
    constexpr Real kFloor = std::is_same_v<Real, float> ? Real(1e-37) : Real(1e-300);
    const Real miss = target * p.complement + (1 - target) * p.probability + kFloor;
    const Real log_focus_slope = gamma * (1 - 2 * target) * p.probability * p.complement * reciprocal(miss);
    const Real factor = alpha * focus_of(miss);
    return {factor * entropy.value, factor * (entropy.slope + log_focus_slope * entropy.value)};
  }

  YC_INLINE Real focus_of(Real miss) const {
#ifdef __CUDA_ARCH__
    if (gamma == 2) return miss * miss;
#endif
    return choose(gamma == 2, miss * miss, power(miss, gamma));
  }
};

}  // namespace yolo
