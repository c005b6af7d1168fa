// The matched anchors: a lane takes the box of each, and then the lane's warp takes its classes.
#pragma once

#include "core/losses/loss_state.h"
#include "cuda/device.cuh"

namespace yolo {

// Blocks of 256 threads that keep the largest GPUs busy. Work is spread thin up to here, and packed beyond.
constexpr int kFullGrid = 512;

// A warp for each entry while they are few, and at least a lane. Never none.
inline int count_chain_blocks(int entries, int threads) {
  return at_least(clamp(ceil_div(entries, threads / kWarp), 1, kFullGrid), ceil_div(entries, threads));
}

struct Chain {
  int entry, slot;  // kNone for a lane without a chain
};

// Neighbouring entries go to different warps, because they tend to match or miss together.
template <class Recipe>
YC_DEVICE Chain chain_of_lane(const Recipe& recipe, int warp, int warps) {
  const int entry = lane_index() * warps + warp;
  if (entry >= recipe.entries || !recipe.state.starts_chain(entry)) return {kNone, kNone};
  return {entry, recipe.state.entry_slot[entry]};
}

// Calls `visit(place, class, term)` for every 32nd class of each chain that a lane of the warp has.
template <class Recipe, class Visit>
YC_DEVICE void for_each_class_of_lane(const Recipe& recipe, Chain own, const Visit& visit) {
  constexpr int kInFlight = 3;  // COCO's classes in one round trip
  const int classes = recipe.heads.classes;
  for (unsigned lanes = warp_vote(own.entry != kNone); lanes; lanes &= lanes - 1) {
    const int entry = warp_read(own.entry, __ffs(lanes) - 1);
    const Place at = recipe.heads.place(warp_read(own.slot, __ffs(lanes) - 1));
    const auto channels = recipe.heads.logits(at);
    for (int first = lane_index(); first < classes; first += kInFlight * kWarp) {
      typename Recipe::Real logit[kInFlight];
      int hits[kInFlight] = {}, labels = 0;
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        logit[step] = channels[kFirstClass + at_most(first + step * kWarp, classes - 1)];
      }
      recipe.for_each_label(entry, [&](int label) {
#pragma unroll
        for (int step = 0; step < kInFlight; ++step) hits[step] += label == first + step * kWarp;
        ++labels;
      });
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        const int label = first + step * kWarp;
        if (label < classes)
          visit(at, label, recipe.class_term(logit[step], hits[step], labels, recipe.focuses_on_classes()));
      }
    }
  }
}

}  // namespace yolo
