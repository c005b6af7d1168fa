// The forward pass of the task-aligned loss: four launches for all heads and images.
//
// 1. decode_and_prepare. A thread per cell takes the softmax of its four sides. A thread per box finds its candidates.
// 2. rank_and_sum. A block per box ranks its candidates and takes the best. The other blocks sum the background loss of
//    the scores: bound by memory, they fill the GPU while a few large boxes wait on latency.
// 3. settle_cells, a thread per cell: gives each taken cell to one box.
// 4. sum_matches, a thread per cell: the losses of the matches. The last block to finish adds up the blocks' sums, in
//    an order that does not depend on which block that is.
// Bytes: boxes and scores are read once, and 52 bytes of state are written for each cell.
#include "core/losses/task_aligned_assignment.h"
#include "cuda/task_aligned_scores.cuh"

namespace yolo {
namespace {

constexpr int kCellThreads = 256, kMaxBoxThreads = 512, kMaxWarps = kMaxBoxThreads / kWarp;

// With few boxes the largest sets the time, and wants many threads. With many, idle threads would keep others waiting.
int box_threads(int boxes) { return boxes <= 256 ? kMaxBoxThreads : boxes <= 2048 ? 256 : 128; }

struct ExchangeMax {
  template <class T>
  YC_DEVICE T operator()(T* at, T value) const {
    return atomicMax(at, value);
  }
};

struct Flags {
  int any_bad_row, blocks_done;
};

template <class Real>
struct Totals {
  Flags* flags;
  Real* background;  // [background_blocks]
  Real* matches;     // [kAlignedSums, blocks of sum_matches]
  int background_blocks;
  Real *parts, *weighted_parts;
};

// Thread 0 gets the block's sums, added in a fixed order.
template <class Real, int kCount>
YC_DEVICE void block_sum(Real (&sums)[kCount]) {
  auto& warp_sums = shared<Real[kCount][kMaxWarps]>();
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    sums[index] = warp_sum(sums[index]);
    if (lane_index() == 0) warp_sums[index][warp_index()] = sums[index];
  }
  __syncthreads();  // or thread 0 could read a warp's sum before it is written
  if (thread_index() != 0) return;
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    for (int warp = 1; warp < int(blockDim.x) / kWarp; ++warp) sums[index] += warp_sums[index][warp];
  }
}

template <class T, class Real = RealOf<T>>
__global__ void __launch_bounds__(kCellThreads)
    decode_and_prepare(const __grid_constant__ Assigner<Real> loss, int row_blocks, Flags* flags) {
  const int block = blockIdx.x;
  if (block < row_blocks) {
    const int row = block * kCellThreads + thread_index();
    if (row == 0) *flags = {};
    if (row < loss.targets.count) loss.prepare(row);
    return;
  }
  const int slot = (block - row_blocks) * kCellThreads + thread_index();
  if (slot >= loss.batch * loss.cells) return;
  const int image = slot / loss.cells, cell = slot % loss.cells;
  const T* logits = loss.boxes.template at<T>(image, 0, cell);
  const BinMeans<Real, kSides> means(loss.bins, [&](int bin, Real* sides) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      sides[side] = widen(logits[(side * loss.bins + bin) * loss.boxes.channel_stride]);
    }
  });
#pragma unroll
  for (int side = 0; side < kSides; ++side) {
    loss.distances(image, side)[cell] = means.mean[side];
    loss.log_sums(image, side)[cell] = means.log_sum[side];
  }
  loss.clear(slot);
}

// A warp holds the best `count` keys so far, one to a lane and the highest first. Each lane offers one more.
// Returns the lane's new key; lanes from `count` on hold leftovers.
YC_DEVICE RankKey keep_best(RankKey held, RankKey offered, int count) {
  while (const unsigned better = warp_vote(offered > warp_read(held, count - 1))) {
    const int from = __ffs(better) - 1;
    const RankKey key = warp_read(offered, from), above = warp_read(held, at_least(lane_index() - 1, 0));
    if (lane_index() == from) offered = 0;
    if (key > held) held = lane_index() == 0 ? key : at_most(key, above);
  }
  return held;
}

// Ranks the box's candidate of this number, counting through its windows.
template <class Real>
YC_DEVICE RankKey rank_candidate(const Assigner<Real>& loss, const TrueBox<Real>& box, int row, int candidate) {
  int head = 0;
  for (; candidate >= box.window[head].lines * box.window[head].columns; ++head) {
    candidate -= box.window[head].lines * box.window[head].columns;
  }
  const CellWindow window = box.window[head];
  const int line = window.line + candidate / window.columns, column = window.column + candidate % window.columns;
  const int cell = loss.grid[head].cell(line, column);
  const Alignment<Real> alignment = loss.align(box, cell, loss.grid[head].centre(line, column));
  loss.offer(loss.slot(box.image, cell), row, alignment.overlap, ExchangeMax());
  return rank_key(float(alignment.rank), cell);
}

struct Shortlists {
  RankKey of_warp[kMaxWarps][kWarp], lowest_taken;
};

// A walk finds at most a warp's worth of cells. For a larger top-k, the next walk looks below the last one's.
template <class Real>
YC_DEVICE void take_best(const Assigner<Real>& loss, int row) {
  auto& lists = shared<Shortlists>();
  const TrueBox<Real>& box = loss.true_boxes[row];
  const int candidates = box.candidates, wanted = at_most(loss.topk, candidates), threads = blockDim.x;
  RankKey ceiling = ~RankKey{0};
  for (int taken = 0; taken < wanted; taken += kWarp) {
    const int count = at_most(wanted - taken, kWarp);
    RankKey held = 0;
    for (int first = warp_index() * kWarp; first < candidates; first += threads) {
      const int candidate = first + lane_index();
      const RankKey key = candidate < candidates ? rank_candidate(loss, box, row, candidate) : 0;
      held = keep_best(held, key < ceiling ? key : 0, count);
    }
    lists.of_warp[warp_index()][lane_index()] = held;
    __syncthreads();  // or warp 0 could merge a list before it is written
    if (warp_index() == 0) {
      for (int warp = 1; warp < ceil_div(at_most(candidates, threads), kWarp); ++warp) {
        held = keep_best(held, lists.of_warp[warp][lane_index()], count);
      }
      if (lane_index() < count && held != 0) loss.take(loss.slot(box.image, index_of(held)), row, ExchangeMax());
      if (lane_index() == count - 1) lists.lowest_taken = held;
    }
    if (taken + kWarp >= wanted) return;
    __syncthreads();  // or the next walk could read a stale ceiling, or overwrite a list that is being merged
    ceiling = lists.lowest_taken;
  }
}

template <class T, class Real = RealOf<T>>
__global__ void __launch_bounds__(kMaxBoxThreads, sizeof(Real) == 4 ? 2 : 1)
    rank_and_sum(const __grid_constant__ Assigner<Real> loss, const __grid_constant__ ScorePlane plane,
                 int tiles_per_image, Totals<Real> totals) {
  const int row = blockIdx.x, tile = row - loss.targets.count;
  if (tile < 0) {
    if (thread_index() == 0 && loss.true_boxes[row].bad) totals.flags->any_bad_row = 1;
    return take_best(loss, row);
  }
  Real sum[1] = {};
  ScoreTile<T>(tile, tiles_per_image)
      .for_each_pack(
          plane, loss.class_weights, [](Real logit) { return Logistic<Real>(logit).softplus; },
          [&](int, const auto& terms) {
            for (const Real term : terms) sum[0] += term;
          });
  block_sum(sum);
  if (thread_index() == 0) totals.background[tile] = sum[0];
}

template <class Real>
__global__ void __launch_bounds__(kCellThreads) settle_cells(const __grid_constant__ Assigner<Real> loss) {
  const int slot = blockIdx.x * kCellThreads + thread_index();
  if (slot < loss.batch * loss.cells && loss.assigned[slot] != kUnassigned) {
    loss.settle(slot / loss.cells, slot % loss.cells, ExchangeMax());
  }
}

template <class Real>
YC_DEVICE void finish(const TaskAligned<Real>& loss, const Totals<Real>& totals) {
  const int blocks = gridDim.x;
  Real sums[kAlignedSums] = {};
  for (int block = thread_index(); block < totals.background_blocks; block += kCellThreads) {
    sums[kAlignedClass] += totals.background[block];
  }
  for (int block = thread_index(); block < blocks; block += kCellThreads) {
#pragma unroll
    for (int index = 0; index < kAlignedSums; ++index)
      sums[index] += read_fresh(totals.matches + index * blocks + block);
  }
  block_sum(sums);
  if (thread_index() == 0) write_results(loss, sums, totals.flags->any_bad_row, totals.parts, totals.weighted_parts);
}

template <class Real>
__global__ void __launch_bounds__(kCellThreads, sizeof(Real) == 4 ? 4 : 1)
    sum_matches(const __grid_constant__ Assigner<Real> loss, Totals<Real> totals) {
  const int slot = blockIdx.x * kCellThreads + thread_index();
  Real sums[kAlignedSums] = {};
  if (slot < loss.batch * loss.cells && loss.assigned[slot] != kUnassigned) {
    const int image = slot / loss.cells, cell = slot % loss.cells;
    if (loss.set_target_score(image, cell)) Match<Real>(loss, image, cell).add_to(sums);
  }
  block_sum(sums);
  if (thread_index() == 0) {
#pragma unroll
    for (int index = 0; index < kAlignedSums; ++index) totals.matches[index * gridDim.x + blockIdx.x] = sums[index];
  }
  // Its barrier also keeps the second block_sum from overwriting the warps' sums while thread 0 reads the first's.
  if (is_last_block([&] { return atomicAdd(&totals.flags->blocks_done, 1) == int(gridDim.x) - 1; }))
    finish(loss, totals);
}

template <class Real>
void forward(const Gpu& gpu, Assigner<Real> loss, const TaskAlignedResults& results) {
  visit_storage<Real>(loss.scores, [&](auto score) {
    using Score = decltype(score);
    const ScorePlane plane(loss, loss.scores);
    const int rows = loss.targets.count, slots = loss.batch * loss.cells;
    const int threads = box_threads(rows), tiles_per_image = ScoreTile<Score>::per_image(plane, threads);
    // Without targets the flags still need clearing, and an empty batch still needs its results.
    const int row_blocks = at_least(ceil_div(rows, kCellThreads), 1);
    const int cell_blocks = at_least(ceil_div(slots, kCellThreads), 1);

    Totals<Real> totals = {};
    totals.background_blocks = loss.batch * tiles_per_image;
    totals.parts = results.parts.as<Real>(), totals.weighted_parts = results.weighted_parts.as<Real>();
    Workspace()
        .reserve(loss.true_boxes, rows)
        .reserve(loss.closest, slots)
        .reserve(loss.finalists, int64_t{rows} * loss.second_topk)
        .reserve(totals.flags, 1)
        .reserve(totals.background, totals.background_blocks)
        .reserve(totals.matches, kAlignedSums * cell_blocks)
        .allocate(gpu);

    visit_storage<Real>(loss.boxes, [&](auto type) {
      launch(gpu, decode_and_prepare<decltype(type)>, row_blocks + cell_blocks, kCellThreads, loss, row_blocks,
             totals.flags);
    });
    launch(gpu, rank_and_sum<Score>, rows + totals.background_blocks, threads, loss, plane, tiles_per_image, totals);
    launch(gpu, settle_cells<Real>, cell_blocks, kCellThreads, loss);
    launch(gpu, sum_matches<Real>, cell_blocks, kCellThreads, loss, totals);
  });
}

}  // namespace

void task_aligned_forward(const Gpu& gpu, const TaskAlignedCall& call, const TaskAlignedResults& results) {
  visit_task_aligned(call, [&](const auto& loss) { forward(gpu, Assigner(loss, call.options), results); });
}

}  // namespace yolo
