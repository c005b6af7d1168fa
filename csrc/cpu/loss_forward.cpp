// The forward pass of a loss. Each task writes its own sums, so the result does not depend on the thread count.
#include <utility>

#include "cpu/chain.h"

namespace yolo {
namespace {

template <class Recipe>
void match_targets(const Recipe& recipe) {
  const auto& state = recipe.state;
  memset(state.bad_row, 0xff, state.link_bytes());
  const auto exchange_max = [](int* at, int entry) { return std::exchange(*at, std::max(*at, entry)); };
  std::vector<int> used;
  for (int target = 0; target < recipe.targets.count; ++target) {
    const Verdict verdict = recipe.judge(target);
    if (verdict == Verdict::kBad) *state.bad_row = target;
    if (verdict == Verdict::kUse) used.push_back(target);
  }
  // Entries go in rising order, so each insertion is at the start of its chain.
  for (int choice = 0; choice < recipe.entries_per_row; ++choice) {
    for (const int target : used) {
      const int row = recipe.match(target, choice);
      if (row == kNone) continue;
      const int image = recipe.targets.image(target);
      state.link(choice * recipe.targets.count + target, recipe.heads.slot(image, row), exchange_max);
      if constexpr (Recipe::kHasIgnoreMask) {
        int* range = state.row_range + int64_t{2} * image;
        range[0] = range[0] == kNone ? target : std::min(range[0], target);
        range[1] = std::max(range[1], target);
      }
      if constexpr (Recipe::kCountsMatches) ++state.head_matches[recipe.head_of(choice)];
    }
  }
}

// The predicted boxes of a tile.
template <class Real>
struct Predicted {
  Real x1[kTileRows], y1[kTileRows], x2[kTileRows], y2[kTileRows], area[kTileRows];

  template <class T>
  YC_INLINE void decode(const Heads<T>& heads, Tile tile) {
    const TileBoxes<Real> boxes(heads, tile);
    for (int row = 0; row < tile.count; ++row) {
      const Corners<Real> box = corners_of(boxes[row].box);
      x1[row] = box.x1, y1[row] = box.y1, x2[row] = box.x2, y2[row] = box.y2, area[row] = area_of(box);
    }
  }
};

// The heights, in pixels, between which the predictions of a tile have their centres, and a cell more for rounding.
template <class Real>
struct CentreBand {
  Real top, bottom;

  template <class T>
  YC_INLINE CentreBand(const Heads<T>& heads, Tile tile) {
    const Head<T>& head = heads.head[tile.head];
    const Cell first = head.cell(tile.first), last = head.cell(tile.first + tile.count - 1);
    const bool wraps = first.anchor != last.anchor;
    const HeadScale<Real>& scale = heads.scale[tile.head];
    const Real margin = (scale.scale_xy + 1) / 2;
    top = (Real(wraps ? 0 : first.line) - margin) * scale.stride;
    bottom = (Real(wraps ? head.height : last.line + 1) + margin) * scale.stride;
  }

  // An IoU of t needs heights h and h' that overlap by t max(h, h'). Their centres are then at most h' (1 − t) apart
  // where h ≤ h', and h' (1 − t) / 2t where h is larger.
  YC_INLINE bool may_reach(Corners<Real> truth, Real threshold) const {
    const Real centre = (truth.y1 + truth.y2) / 2, distance = greater(top - centre, centre - bottom);
    return !(distance * lesser(2 * threshold, Real(1)) > (truth.y2 - truth.y1) * (1 - threshold));
  }
};

template <class Recipe, class Real = typename Recipe::Real>
YC_INLINE void mark_ignored(const Recipe& recipe, Tile tile, int* ignored) {
  const int* range = recipe.state.row_range + int64_t{2} * tile.image;
  const Real threshold = recipe.ignore_threshold;
  const CentreBand<Real> band(recipe.heads, tile);
  Predicted<Real> predicted;
  bool decoded = false;
  for (int target = at_least(range[0], 0); target <= range[1]; ++target) {
    if (!recipe.masks(target, tile)) continue;
    const Corners<Real> truth = recipe.corners_in_pixels(target);
    if (!band.may_reach(truth, threshold)) continue;
    if (!std::exchange(decoded, true)) predicted.decode(recipe.heads, tile);
    const Real area = area_of(truth);
    for (int row = 0; row < tile.count; ++row) {
      const Corners<Real> box = {predicted.x1[row], predicted.y1[row], predicted.x2[row], predicted.y2[row]};
      ignored[row] |= iou_reaches(box, predicted.area[row], truth, area, threshold);
    }
  }
}

struct TaskSums {
  double box = 0, objectness = 0, classes = 0;
};

// Calls `loop(focal)`. In the copies for the usual values the compiler knows γ, and drops the power.
template <class Real, class Loop>
YC_INLINE void specialised_on_gamma(Focal<Real> focal, const Loop& loop) {
  const auto with_gamma = [&](Real gamma) {
    loop(Focal<Real>{gamma, focal.positive_alpha, focal.negative_alpha, focal.positive_weight});
  };
  focal.gamma == 2 ? with_gamma(2) : focal.focuses() ? loop(focal) : with_gamma(0);
}

// Treats every anchor of the tile as background, and sums those that are.
template <class Recipe, class Real = typename Recipe::Real>
YC_INLINE double background_loss(const Recipe& recipe, Tile tile, int first_slot) {
  int ignored[kTileRows] = {};
  if constexpr (Recipe::kHasIgnoreMask) mark_ignored(recipe, tile, ignored);
  Real values[kTileRows];
  read_channel(recipe.heads.head[tile.head], tile, kObjectness, values);
  const int* chains = recipe.state.last_entry + first_slot;
  Real* slopes = recipe.state.objectness_slope + first_slot;
  specialised_on_gamma(recipe.objectness, [&](const Focal<Real> focal) {
    for (int row = 0; row < tile.count; ++row) {
      const Term<Real> term = background_term(focal, values[row], ignored[row]);
      slopes[row] = term.slope;
      values[row] = chains[row] == kNone ? term.value : 0;
    }
  });
  return sum_of(values, tile.count);
}

template <class Recipe, class Real = typename Recipe::Real>
TaskSums tile_loss(const Recipe& recipe, Tile tile) {
  const int first_slot = recipe.heads.slot(tile.image, recipe.heads.head[tile.head].first_row + tile.first);
  TaskSums sums;
  const int* chains = recipe.state.last_entry;
  int matched = 0;
  vectorised<Real>([&] {
    sums.objectness = background_loss(recipe, tile, first_slot);
    matched = tile.count - int(std::count(chains + first_slot, chains + first_slot + tile.count, kNone));
  });
  for (int slot = first_slot; matched > 0; ++slot) {
    if (chains[slot] == kNone) continue;
    --matched;
    const MatchedLoss<Real> loss = matched_loss(recipe, recipe.heads.place(slot), slot, chains[slot]);
    sums.box += loss.box, sums.objectness += loss.objectness;
  }
  return sums;
}

template <class Recipe, class Real = typename Recipe::Real>
TaskSums class_loss(const Recipe& recipe, int task) {
  TaskSums sums;
  vectorised<Real>([&] {
    for_each_chain<false>(recipe, task, [&](Place at, int, const Real* terms) {
      sums.classes += sum_of(terms, recipe.heads.classes) * recipe.class_scale(at.head);
    });
  });
  return sums;
}

template <class Recipe>
void forward(const Cpu& cpu, const Recipe& recipe, const LossResults<typename Recipe::Real>& results) {
  match_targets(recipe);
  const Tiling tiling(recipe.heads, kTileRows);
  std::vector<TaskSums> sums(tiling.total + ceil_div(recipe.entries, kEntriesPerTask));
  parallel_for(cpu, sums.size(), 8, [&](int64_t task) {
    sums[task] =
        task < tiling.total ? tile_loss(recipe, tiling[int(task)]) : class_loss(recipe, int(task - tiling.total));
  });

  double box = 0, classes = 0, objectness[kMaxHeads] = {};
  for (const TaskSums& task : sums) box += task.box, classes += task.classes;
  for (int head = 0; head < kMaxHeads; ++head) {
    for (int tile = tiling.first_tile[head]; tile < tiling.first_tile[head + 1]; ++tile) {
      objectness[head] += sums[tile].objectness;
    }
  }
  results.write(recipe, box, objectness, classes, *recipe.state.bad_row != kNone);
}

}  // namespace

void yolo_loss(const Cpu& cpu, const YoloLossCall& call, const LossParts& results) {
  visit_recipe(cpu, call, [&](const auto& recipe) { forward(cpu, recipe, {results, {}}); });
}

void ratio_loss(const Cpu& cpu, const RatioLossCall& call, Buffer total, Buffer report) {
  visit_recipe(call, [&](const auto& recipe) { forward(cpu, recipe, {{total, {}, {}, {}}, report}); });
}

int64_t first_bad_target(const Tensor& rows, int batch, int classes) {
  expect_as_traced(rows.dims == 2 && rows.size[1] == 6 &&
                   (rows.dtype == DType::kFloat32 || rows.dtype == DType::kFloat64));
  const auto search = [&](auto real) -> int64_t {
    const Targets<decltype(real)> targets = {static_cast<const decltype(real)*>(rows.data), int(rows.size[0])};
    for (int row = 0; row < targets.count; ++row) {
      if (targets.judge(row, batch, classes) == Verdict::kBad) return row;
    }
    return -1;
  };
  return rows.dtype == DType::kFloat64 ? search(double{}) : search(float{});
}

}  // namespace yolo
