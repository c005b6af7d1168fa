// The forward pass of a loss: a memset and two launches for all heads.
//
// 1. match_targets, a thread per entry: checks the row, finds its slot and joins that slot's chain.
// 2. sum_losses. Its first blocks give a warp to each chain, for the class loss. The others take a tile of anchors
//    each, four to a thread, with the image's boxes in shared memory for the ignore mask. The last block to finish adds
//    up the blocks' sums, in an order that does not depend on which block that is.
// Bytes: 5 channels an anchor are read, and 8 bytes of state written; all channels only where a target matched.
#include "core/losses/loss.h"
#include "cuda/chain.cuh"

namespace yolo {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp, kAnchorsPerThread = 4;

template <class Real>
struct LossStorage {
  alignas(16) Corners<Real> boxes[kThreads];
  Real areas[kThreads];
  int box_count;
  Real warp_sums[kWarps][kParts];
  double totals[kMaxHeads + 2];
};

template <class Recipe>
__global__ void __launch_bounds__(kThreads, 2)
    match_targets(const __grid_constant__ Recipe recipe, int blocks_per_choice) {
  const auto& state = recipe.state;
  const int choice = blockIdx.x / blocks_per_choice,
            target = blockIdx.x % blocks_per_choice * kThreads + thread_index();
  const Verdict verdict = target < recipe.targets.count ? recipe.judge(target) : Verdict::kSkip;
  if (verdict == Verdict::kBad) atomicMax(state.bad_row, target);
  const int row = verdict == Verdict::kUse ? recipe.match(target, choice) : kNone;
  if (row != kNone) {
    const int image = recipe.targets.image(target);
    state.link(choice * recipe.targets.count + target, recipe.heads.slot(image, row),
               [](int* at, int entry) { return atomicMax(at, entry); });
    if constexpr (Recipe::kHasIgnoreMask) {
      int* range = state.row_range + int64_t{2} * image;
      atomicMin(reinterpret_cast<unsigned*>(range), unsigned(target));  // kNone is the largest unsigned
      atomicMax(range + 1, target);
    }
  }
  if constexpr (Recipe::kCountsMatches) {
    const int matches = __syncthreads_count(row != kNone);
    if (thread_index() == 0) atomicAdd(state.head_matches + recipe.head_of(choice), matches);
  }
}

template <class Recipe, class Real = typename Recipe::Real>
YC_DEVICE Real class_loss(const Recipe& recipe, int entry) {
  if (entry >= recipe.entries || !recipe.state.starts_chain(entry)) return 0;
  const Place at = recipe.heads.place(recipe.state.entry_slot[entry]);
  Real sum = 0;
  for_each_class_of_lane(recipe, at, entry, [&](int, Term<Real> term) { sum += term.value; });
  return sum * recipe.class_scale(at.head);
}

// Returns a bit for each of the thread's anchors whose prediction overlaps one of the image's boxes enough.
template <class Recipe, class Real = typename Recipe::Real>
YC_DEVICE unsigned ignore_mask(const Recipe& recipe, Tile tile, const int (&rows)[kAnchorsPerThread]) {
  auto& storage = shared<LossStorage<Real>>();
  const int* range = recipe.state.row_range + int64_t{2} * tile.image;
  const int first = range[0], last = range[1];
  if (last == kNone) return 0;

  Corners<Real> predicted[kAnchorsPerThread];
  Real area[kAnchorsPerThread];
#pragma unroll
  for (int own = 0; own < kAnchorsPerThread; ++own) {
    const Place at = {tile.image, tile.head, recipe.heads.head[tile.head].cell(rows[own])};
    predicted[own] = corners_of(decode_box(recipe.heads, at).box);
    area[own] = area_of(predicted[own]);
  }

  unsigned ignored = 0;
  for (int base = first; base <= last; base += kThreads) {
    if (thread_index() == 0) storage.box_count = 0;
    __syncthreads();
    const int target = base + thread_index();
    if (target <= last && recipe.masks(target, tile)) {
      const int position = atomicAdd(&storage.box_count, 1);
      storage.boxes[position] = recipe.corners_in_pixels(target);
      storage.areas[position] = area_of(storage.boxes[position]);
    }
    __syncthreads();
    for (int box = 0, count = storage.box_count; box < count; ++box) {
      const Corners<Real> truth = storage.boxes[box];
#pragma unroll
      for (int own = 0; own < kAnchorsPerThread; ++own) {
        if (iou_reaches(predicted[own], area[own], truth, storage.areas[box], recipe.ignore_threshold)) {
          ignored |= 1u << own;
        }
      }
    }
    __syncthreads();
  }
  return ignored;
}

template <class Recipe, class Real = typename Recipe::Real>
YC_DEVICE MatchedLoss<Real> tile_loss(const Recipe& recipe, Tile tile) {
  const auto& head = recipe.heads.head[tile.head];
  const int first_slot = recipe.heads.slot(tile.image, head.first_row);
  int rows[kAnchorsPerThread], chain[kAnchorsPerThread];
  Real logit[kAnchorsPerThread];
#pragma unroll
  for (int own = 0; own < kAnchorsPerThread; ++own) {
    // Threads past the end repeat the last row, so that no load waits behind a branch.
    rows[own] = tile.first + at_most(own * kThreads + thread_index(), tile.count - 1);
    logit[own] = channels_at(head.view, tile.image, head.cell(rows[own]))[kObjectness];
    chain[own] = recipe.state.last_entry[first_slot + rows[own]];
  }
  unsigned ignored = 0, matched = 0;
  if constexpr (Recipe::kHasIgnoreMask) ignored = ignore_mask(recipe, tile, rows);

  MatchedLoss<Real> sum = {};
#pragma unroll
  for (int own = 0; own < kAnchorsPerThread; ++own) {
    if (own * kThreads + thread_index() >= tile.count) continue;
    if (chain[own] == kNone) {
      const Term<Real> term = background_term(recipe.objectness, logit[own], ignored >> own & 1);
      recipe.state.objectness_slope[first_slot + rows[own]] = term.slope;
      sum.objectness += term.value;
    } else {
      matched |= 1u << own;
    }
  }
  for (; matched; matched &= matched - 1) {
    const int row = tile.first + (__ffs(matched) - 1) * kThreads + thread_index();
    const MatchedLoss<Real> loss = matched_loss(recipe, first_slot + row);
    sum = {sum.box + loss.box, sum.objectness + loss.objectness};
  }
  return sum;
}

// A warp for each total: the objectness of each head, then box, then classes.
template <class Recipe, class Real = typename Recipe::Real>
YC_DEVICE void finish(const Recipe& recipe, const Tiling& tiling, int class_blocks, const Real* block_sums,
                      const LossResults<Real>& results) {
  double* totals = shared<LossStorage<Real>>().totals;
  const int total = warp_index();
  if (total < kMaxHeads + 2) {
    const Part part = total < kMaxHeads ? kObjectnessPart : total == kMaxHeads ? kBoxPart : kClassPart;
    const int begin = part == kClassPart ? 0 : class_blocks + (part == kBoxPart ? 0 : tiling.first_tile[total]);
    const int end = class_blocks + (part == kClassPart ? 0
                                    : part == kBoxPart ? tiling.total
                                                       : tiling.first_tile[total + 1]);
    double sum = 0;
#pragma unroll 8
    for (int block = begin + lane_index(); block < end; block += kWarp) {
      sum += read_fresh(block_sums + int64_t{part} * gridDim.x + block);
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) totals[total] = sum;
  }
  __syncthreads();
  if (thread_index() == 0) results.write(recipe, totals[kMaxHeads], totals, totals[kMaxHeads + 1]);
}

template <class Recipe, class Real = typename Recipe::Real>
__global__ void __launch_bounds__(kThreads, sizeof(Real) == 4 ? 4 : 1)
    sum_losses(const __grid_constant__ Recipe recipe, const __grid_constant__ Tiling tiling, int class_blocks,
               Real* block_sums, const __grid_constant__ LossResults<Real> results) {
  auto& storage = shared<LossStorage<Real>>();
  const int block = blockIdx.x;
  Real sums[kParts] = {};
  if (block < class_blocks) {
    sums[kClassPart] = class_loss(recipe, block * kWarps + warp_index());
  } else {
    const MatchedLoss<Real> loss = tile_loss(recipe, tiling[block - class_blocks]);
    sums[kBoxPart] = loss.box, sums[kObjectnessPart] = loss.objectness;
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const Real sum = warp_sum(sums[part]);
    if (lane_index() == 0) storage.warp_sums[warp_index()][part] = sum;
  }
  __syncthreads();

  bool last_block = false;
  if (thread_index() == 0) {
    for (int part = 0; part < kParts; ++part) {
      Real sum = 0;
      for (int warp = 0; warp < kWarps; ++warp) sum += storage.warp_sums[warp][part];
      block_sums[int64_t{part} * gridDim.x + block] = sum;
    }
    __threadfence();  // the sums must be visible before the count
    last_block = atomicAdd(recipe.state.blocks_done, 1) == int(gridDim.x) - 2;
    __threadfence();
  }
  if (__syncthreads_or(last_block)) finish(recipe, tiling, class_blocks, block_sums, results);
}

template <class Recipe>
void launch_forward(const Gpu& gpu, const Recipe& recipe, const LossResults<typename Recipe::Real>& results) {
  const Tiling tiling(recipe.heads, kThreads * kAnchorsPerThread);
  const int blocks_per_choice = ceil_div(recipe.targets.count, kThreads);
  const int class_blocks = at_least(ceil_div(recipe.entries, kWarps), 1);  // an empty batch needs its results too
  const int blocks = class_blocks + tiling.total;
  typename Recipe::Real* block_sums;
  Workspace().reserve(block_sums, int64_t{blocks} * kParts).allocate(gpu);

  fill_bytes(gpu, recipe.state.bad_row, 0xff, recipe.state.link_bytes());
  launch(gpu, match_targets<Recipe>, blocks_per_choice * recipe.entries_per_row, kThreads, recipe, blocks_per_choice);
  launch(gpu, sum_losses<Recipe>, blocks, kThreads, recipe, tiling, class_blocks, block_sums, results);
}

}  // namespace

void yolo_loss(const Gpu& gpu, const YoloLossCall& call, const LossParts& results) {
  visit_recipe(gpu, call, [&](const auto& recipe) { launch_forward(gpu, recipe, {results, {}}); });
}

void ratio_loss(const Gpu& gpu, const RatioLossCall& call, Buffer total, Buffer report) {
  visit_recipe(call, [&](const auto& recipe) { launch_forward(gpu, recipe, {{total, {}, {}, {}}, report}); });
}

}  // namespace yolo
