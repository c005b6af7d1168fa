// The forward pass of a loss: a memset and two launches for all heads.
//
// 1. match_targets, a thread per entry: checks the row, finds its slot and joins that slot's chain.
// 2. sum_losses. Its first blocks take the matched anchors, as chain.cuh deals them. The others take a tile of anchors
//    each, up to four to a thread, with the image's boxes in shared memory for the ignore mask. The last block to
//    finish adds up the blocks' sums, in an order that does not depend on which block that is.
//    It is bound by round trips to memory, so each step issues all its loads before it uses any.
// Bytes: 5 channels an anchor are read, and 8 bytes of state written; all channels only where a target matched.
#include "core/losses/loss.h"
#include "cuda/chain.cuh"

namespace yolo {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp, kAnchorsPerThread = 4;

// The sums of a loss: the objectness of each head, then these.
constexpr int kBoxSum = kMaxHeads, kClassSum = kBoxSum + 1, kSums = kClassSum + 1;
static_assert(kSums <= kWarps, "the last block gives a warp to each");

template <class Real>
struct BlockSums {
  int chain_blocks;
  Real* of_chains;  // [kSums, chain_blocks]
  Real* of_tiles;   // [tiles]: the objectness of the anchors that nothing matched
};

template <class Real>
struct LossStorage {
  alignas(16) Corners<Real> boxes[kThreads];
  Real areas[kThreads];
  int box_count;
  Real warp_sums[kSums][kWarps], totals[kSums];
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
    const int matches = __syncthreads_count(row != kNone);  // a vote, which saves an atomic for each match
    if (thread_index() == 0) atomicAdd(state.head_matches + recipe.head_of(choice), matches);
  }
}

// Writes the block's sum of each value, `stride` apart.
template <class Real, int kCount>
YC_DEVICE void write_block_sums(const Real (&values)[kCount], Real* to, int stride) {
  auto& warp_sums = shared<LossStorage<Real>>().warp_sums;
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    const Real sum = warp_sum(values[index]);
    if (lane_index() == 0) warp_sums[index][warp_index()] = sum;
  }
  __syncthreads();  // or the sums of slower warps would be read before they are written
  if (thread_index() < kCount) {
    Real sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += warp_sums[thread_index()][warp];
    to[thread_index() * stride] = sum;
  }
}

template <class Recipe, class Real = typename Recipe::Real>
YC_DEVICE void sum_chains(const Recipe& recipe, const BlockSums<Real>& block_sums) {
  const Chain own = chain_of_lane(recipe, blockIdx.x * kWarps + warp_index(), block_sums.chain_blocks * kWarps);
  Real sums[kSums] = {};
  if (own.entry != kNone) {
    const Place at = recipe.heads.place(own.slot);
    const MatchedLoss<Real> loss = matched_loss(recipe, at, own.slot, own.entry);
    sums[kBoxSum] = loss.box;
#pragma unroll
    for (int head = 0; head < kMaxHeads; ++head) sums[head] = head == at.head ? loss.objectness : 0;
  }
  for_each_class_of_lane(recipe, own, [&](Place at, int, Term<Real> term) {
    sums[kClassSum] += term.value * recipe.class_scale(at.head);
  });
  write_block_sums(sums, block_sums.of_chains + blockIdx.x, block_sums.chain_blocks);
}

// The whole block skips the steps that its tile is too short for.
template <class Visit>
YC_DEVICE void for_each_step(Tile tile, const Visit& visit) {
#pragma unroll
  for (int step = 0; step < kAnchorsPerThread; ++step) {
    if (step * kThreads < tile.count) visit(step);
  }
}

// Threads past the end repeat the last row, so that no load waits behind a divergent branch.
YC_DEVICE int row_of_step(Tile tile, int step) {
  return tile.first + at_most(step * kThreads + thread_index(), tile.count - 1);
}

// Returns a bit for each of the thread's anchors whose prediction overlaps one of the image's boxes enough.
template <class Recipe, class T = typename Recipe::Scalar, class Real = RealOf<T>>
YC_DEVICE unsigned ignore_mask(const Recipe& recipe, Tile tile, T (&logits)[kAnchorsPerThread][kBoxChannels]) {
  const Head<T>& head = recipe.heads.head[tile.head];
  auto& storage = shared<LossStorage<Real>>();
  const int* range = recipe.state.row_range + int64_t{2} * tile.image;
  const int first = range[0], last = range[1];

  Corners<Real> predicted[kAnchorsPerThread] = {};
  Real area[kAnchorsPerThread] = {};
  for_each_step(tile, [&](int step) {
    const Place at = {tile.image, tile.head, head.cell(row_of_step(tile, step))};
    predicted[step] = corners_of(decode_box(recipe.heads, at, box_channels(Channels<T>{logits[step], 1})).box);
    area[step] = area_of(predicted[step]);
  });

  unsigned ignored = 0;
  for (int base = at_least(first, 0); base <= last; base += kThreads) {
    const int target = at_most(base + thread_index(), last);
    const Corners<Real> own = recipe.corners_in_pixels(target);
    const bool counts = recipe.masks(target, tile) && base + thread_index() <= last;
    if (thread_index() == 0) storage.box_count = 0;
    __syncthreads();  // or the reset could undo another thread's addition
    if (counts) {
      const int position = atomicAdd(&storage.box_count, 1);
      storage.boxes[position] = own;
      storage.areas[position] = area_of(own);
    }
    __syncthreads();  // or boxes would be read before they are written
    for (int box = 0, count = storage.box_count; box < count; ++box) {
      const Corners<Real> truth = storage.boxes[box];
      const Real true_area = storage.areas[box];
      for_each_step(tile, [&](int step) {
        if (iou_reaches(predicted[step], area[step], truth, true_area, recipe.ignore_threshold)) ignored |= 1u << step;
      });
    }
    __syncthreads();  // or the next round would reset the count before slower threads have read it
  }
  return ignored;
}

template <class Recipe, class T = typename Recipe::Scalar, class Real = RealOf<T>>
YC_DEVICE void sum_background(const Recipe& recipe, Tile tile, Real* to) {
  const Head<T>& head = recipe.heads.head[tile.head];
  const int first_slot = recipe.heads.slot(tile.image, head.first_row);
  int chain[kAnchorsPerThread] = {};
  T logit[kAnchorsPerThread] = {}, box_logits[kAnchorsPerThread][kBoxChannels] = {};
  for_each_step(tile, [&](int step) {
    const int row = row_of_step(tile, step);
    const Channels<T> channels = channels_at(head.view, tile.image, head.cell(row));
    logit[step] = channels.data[kObjectness * channels.stride];
    if constexpr (Recipe::kHasIgnoreMask) channels.read(box_logits[step]);
    chain[step] = recipe.state.last_entry[first_slot + row];
  });
  unsigned ignored = 0;
  if constexpr (Recipe::kHasIgnoreMask) ignored = ignore_mask(recipe, tile, box_logits);

  Real sum[1] = {};
  for_each_step(tile, [&](int step) {
    if (step * kThreads + thread_index() >= tile.count || chain[step] != kNone) return;
    const Term<Real> term = background_term(recipe.objectness, widen(logit[step]), ignored >> step & 1);
    recipe.state.objectness_slope[first_slot + row_of_step(tile, step)] = term.slope;
    sum[0] += term.value;
  });
  write_block_sums(sum, to, 0);
}

// This lane's share of the sum of values that other blocks wrote. float64, which is slow on most cards, is used once
// for each round trip.
template <class Real>
YC_DEVICE Real sum_fresh(const Real* values, int count) {
  constexpr int kInFlight = 16;
  double sum = 0;
#pragma unroll 1
  for (int first = lane_index(); first < count; first += kInFlight * kWarp) {
    Real loaded[kInFlight], partial = 0;
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      loaded[step] = first + step * kWarp < count ? read_fresh(values + first + step * kWarp) : 0;
    }
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) partial += loaded[step];
    sum += partial;
  }
  return Real(sum);
}

template <class Recipe, class Real = typename Recipe::Real>
YC_DEVICE void finish(const Recipe& recipe, const Tiling& tiling, const BlockSums<Real>& block_sums,
                      const LossResults<Real>& results) {
  Real* totals = shared<LossStorage<Real>>().totals;
  const int own = warp_index(), bad_row = *recipe.state.bad_row;
  if (own < kSums) {
    Real sum = sum_fresh(block_sums.of_chains + own * block_sums.chain_blocks, block_sums.chain_blocks);
    if (own < kMaxHeads) {
      const int first = tiling.first_tile[own];
      sum += sum_fresh(block_sums.of_tiles + first, tiling.first_tile[own + 1] - first);
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) totals[own] = sum;
  }
  __syncthreads();  // or the totals of slower warps would be read before they are written
  if (thread_index() == 0) results.write(recipe, totals[kBoxSum], totals, totals[kClassSum], bad_row != kNone);
}

template <class Recipe, class Real = typename Recipe::Real>
__global__ void __launch_bounds__(kThreads, sizeof(Real) == 4 ? 4 : 1)
    sum_losses(const __grid_constant__ Recipe recipe, const __grid_constant__ Tiling tiling,
               const __grid_constant__ BlockSums<Real> block_sums, const __grid_constant__ LossResults<Real> results) {
  const int tile = int(blockIdx.x) - block_sums.chain_blocks;
  if (tile < 0) {
    sum_chains(recipe, block_sums);
  } else {
    sum_background(recipe, tiling[tile], block_sums.of_tiles + tile);
  }
  if (is_last_block([&] { return atomicAdd(recipe.state.blocks_done, 1) == int(gridDim.x) - 2; })) {
    finish(recipe, tiling, block_sums, results);
  }
}

template <class Recipe>
void launch_forward(const Gpu& gpu, const Recipe& recipe, const LossResults<typename Recipe::Real>& results) {
  const int slots = recipe.heads.batch * recipe.heads.rows.value;
  const Tiling tiling(recipe.heads, kThreads * clamp(ceil_div(slots, kThreads * kFullGrid), 1, kAnchorsPerThread));
  const int blocks_per_choice = ceil_div(recipe.targets.count, kThreads);
  BlockSums<typename Recipe::Real> sums = {count_chain_blocks(recipe.entries, kThreads), nullptr, nullptr};
  Workspace().reserve(sums.of_chains, kSums * sums.chain_blocks).reserve(sums.of_tiles, tiling.total).allocate(gpu);

  fill_bytes(gpu, recipe.state.bad_row, 0xff, recipe.state.link_bytes());
  launch(gpu, match_targets<Recipe>, blocks_per_choice * recipe.entries_per_row, kThreads, recipe, blocks_per_choice);
  launch(gpu, sum_losses<Recipe>, sums.chain_blocks + tiling.total, kThreads, recipe, tiling, sums, results);
}

}  // namespace

void yolo_loss(const Gpu& gpu, const YoloLossCall& call, const LossParts& results) {
  visit_recipe(gpu, call, [&](const auto& recipe) { launch_forward(gpu, recipe, {results, {}}); });
}

void ratio_loss(const Gpu& gpu, const RatioLossCall& call, Buffer total, Buffer report) {
  visit_recipe(call, [&](const auto& recipe) { launch_forward(gpu, recipe, {{total, {}, {}, {}}, report}); });
}

}  // namespace yolo
