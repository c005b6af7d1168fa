// The classes of one matched anchor, spread over a warp.
#pragma once

#include "core/losses/loss_state.h"
#include "cuda/device.cuh"

namespace yolo {

// Calls `visit(class, term)` for every 32nd class of the anchor whose chain starts at `entry`.
template <class Recipe, class Visit>
YC_DEVICE void for_each_class_of_lane(const Recipe& recipe, Place at, int entry, const Visit& visit) {
  const auto logits = recipe.heads.logits(at);
  for (int own = lane_index(); own < recipe.heads.classes; own += kWarp) {
    const auto logit = logits[kFirstClass + own];
    int hits = 0, labels = 0;
    recipe.for_each_label(entry, [&](int label) { hits += label == own, ++labels; });
    visit(own, recipe.class_term(logit, hits, labels));
  }
}

}  // namespace yolo
