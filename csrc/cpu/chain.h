// The classes of matched anchors, for a run of entries.
#pragma once

#include "core/losses/loss.h"
#include "cpu/tile.h"

namespace yolo {

constexpr int kEntriesPerTask = 256;
constexpr int kChainsAhead = 2;  // matched anchors lie far apart, where the hardware does not prefetch

// Calls `visit(place, entry, terms)` for each of a task's entries that starts a chain. `terms` holds the value of each
// class's loss or, with kSlopes, its slope.
template <bool kSlopes, class Recipe, class Visit>
YC_INLINE void for_each_chain(const Recipe& shared_recipe, int task, const Visit& visit) {
  using Real = typename Recipe::Real;
  const Recipe recipe = shared_recipe;  // a local copy, which the stores below cannot alias
  const int classes = recipe.heads.classes;
  std::vector<typename Recipe::Scalar> stored(classes);
  std::vector<Real> terms(classes);
  std::vector<int> hits(classes);
  int starts[kEntriesPerTask], count = 0;
  for (int entry = task * kEntriesPerTask; entry < at_most((task + 1) * kEntriesPerTask, recipe.entries); ++entry) {
    if (recipe.state.starts_chain(entry)) starts[count++] = entry;
  }
  const auto place_of = [&](int chain) { return recipe.heads.place(recipe.state.entry_slot[starts[chain]]); };
  for (int chain = 0; chain < count; ++chain) {
    if (chain + kChainsAhead < count) {
      const auto ahead = recipe.heads.logits(place_of(chain + kChainsAhead));
      if (ahead.stride == 1) prefetch(ahead.data, recipe.heads.channels);
    }
    const int entry = starts[chain];
    const Place at = place_of(chain);
    read_channels(recipe.heads.logits(at), kFirstClass, classes, stored.data());
    int labels = 0;
    recipe.for_each_label(entry, [&](int label) { ++hits[label], ++labels; });
    const auto pick = [](Term<Real> term) { return kSlopes ? term.slope : term.value; };
    const bool focuses = recipe.focuses_on_classes();
    const auto take_as_misses = [&](auto focused) {
      for (int label = 0; label < classes; ++label) {
        terms[label] = pick(recipe.class_term(widen(stored[label]), 0, labels, focused));
      }
    };
    focuses ? take_as_misses(std::true_type()) : take_as_misses(std::false_type());
    recipe.for_each_label(entry, [&](int label) {
      if (hits[label]) terms[label] = pick(recipe.class_term(widen(stored[label]), hits[label], labels, focuses));
      hits[label] = 0;
    });
    visit(at, entry, terms.data());
  }
}

}  // namespace yolo
