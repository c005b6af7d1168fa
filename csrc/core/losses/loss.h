// The steps of a loss that are the same for every recipe and back end.
#pragma once

#include "core/losses/best_anchor_recipe.h"
#include "core/losses/ratio_recipe.h"

namespace yolo {

// Each calls `visit` with the call's recipe, for the heads' type.
template <class Backend, class Visit>
void visit_recipe(const Backend& backend, const YoloLossCall& call, const Visit& visit) {
  visit_heads(backend, call.spec, call.heads, [&](const auto& heads) { visit(BestAnchorRecipe(heads, call)); });
}

template <class Visit>
void visit_recipe(const RatioLossCall& call, const Visit& visit) {
  visit_heads(call.heads, {call.classes, true}, [&](const auto& heads) { visit(RatioRecipe(heads, call)); });
}

// An ignored anchor is weighted by zero rather than left out, so that its NaN still shows.
template <class Real>
YC_INLINE Term<Real> background_term(const Focal<Real>& focal, Real logit, bool ignored) {
  const Term<Real> term = focal(Logistic<Real>(logit), 0);
  const Real weight = ignored ? 0 : 1;
  return {weight * term.value, weight * term.slope};
}

template <class Real>
struct MatchedLoss {
  Real box, objectness;
};

// The box and objectness losses of the slot at `at`, whose chain starts at `entry`. Saves the objectness slope.
template <class Recipe, class Real = typename Recipe::Real>
YC_INLINE MatchedLoss<Real> matched_loss(const Recipe& recipe, Place at, int slot, int entry) {
  const Real logit = recipe.heads.logits(at)[kObjectness];
  const MatchedBox<Real> box = recipe.matched_box(at, entry);
  const Term<Real> objectness = recipe.objectness(Logistic<Real>(logit), box.objectness_target);
  recipe.state.objectness_slope[slot] = objectness.slope;
  return {box.loss, objectness.value};
}

}  // namespace yolo
