// NMS, with or without classes, in memory linear in the number of boxes.
//
// Up to 1,024 boxes, one block sorts and suppresses in one launch. More are merge-sorted; a box's place in that order
// is its "rank". Greedy NMS then takes 4,096 at a time, in two launches each:
// 1. compare_chunk, a thread for each box and 32 others: strikes out the chunk's boxes that clash with a box kept
//    earlier, and writes the chunk's own lower-triangular clash bitmask (2 MB, reused).
// 2. sweep_chunk, one block: settles the chunk from that bitmask, 32 boxes a barrier, and appends the survivors.
// Where every better box suppresses, no result waits for another: strike_all compares all, and list_survivors counts.
#include "core/suppression/scored_boxes.h"
#include "cuda/block_nms.cuh"

namespace yolo {
namespace {

constexpr int kChunk = 4096, kChunkWords = kChunk / kWarp, kTile = 256;
constexpr int kResidentTiles = 1024;  // about as many blocks as the largest GPUs run at once

// Arrays by rank are padded to a multiple of kBlockBoxes, with boxes that are struck out from the start.
struct Sweep {
  int* indices;       // by rank: the box's place in the input
  unsigned* struck;   // a bit by rank
  unsigned* clashes;  // [kChunkWords, kChunk]: bit b of [w, i] says that boxes i and 32 w + b of the chunk clash
  int *kept_ranks, *kept_count;
};

template <class Real, class Overlap>
YC_DEVICE Contender<Overlap> contender_of(const ScoredBoxes<Real>& input, const Overlap& overlap, int index) {
  return {overlap.shape_of(input.coordinates(index)), input.labels ? input.labels[index] : 0};
}

template <class Real>
YC_DEVICE KeyOf<Real> sort_run(const ScoredBoxes<Real>& input, int first, int count) {
  const int index = first + thread_index();
  const KeyOf<Real> key = thread_index() < count ? Ranking<Real>::key(input.score(index), index) : 0;
  return sort_keys(key, count, shared<KeyOf<Real>[kBlockBoxes]>());
}

template <class Real, class Overlap>
__global__ void __launch_bounds__(kBlockBoxes, 1)
    nms_in_one_block(const ScoredBoxes<Real> input, const Overlap overlap, int* kept_count) {
  const int index = Ranking<Real>::index(sort_run(input, 0, input.count));
  const bool present = thread_index() < input.count;
  const Contender<Overlap> own = contender_of(input, overlap, present ? index : 0);
  int kept = 0;
  const int position = suppress_in_block(overlap, own, present, input.count, kept, input.count);
  if (position >= 0) input.keep[position] = index;
  if (thread_index() == 0) *kept_count = kept;
}

template <class Real>
__global__ void __launch_bounds__(kBlockBoxes) sort_runs(const ScoredBoxes<Real> input, KeyOf<Real>* keys) {
  const int first = blockIdx.x * kBlockBoxes, count = at_most(input.count - first, int{kBlockBoxes});
  const KeyOf<Real> key = sort_run(input, first, count);
  if (thread_index() < count) keys[first + thread_index()] = key;
}

template <class Real, class Overlap>
__global__ void __launch_bounds__(kTile)
    gather_boxes(const ScoredBoxes<Real> input, const Overlap overlap, const KeyOf<Real>* keys,
                 Contender<Overlap>* ranked, const Sweep sweep) {
  const int rank = blockIdx.x * kTile + thread_index();
  const int index = rank < input.count ? Ranking<Real>::index(keys[rank]) : 0;  // any box will do as padding
  ranked[rank] = contender_of(input, overlap, index);
  sweep.indices[rank] = index;
  const unsigned padding = warp_vote(rank >= input.count);
  if (lane_index() == 0) sweep.struck[rank / kWarp] = padding;
  if (rank == 0) *sweep.kept_count = 0;
}

// Strikes out the box at `rank` if it clashes with a better one among the first `count` suppressors: the kept boxes in
// greedy NMS, else all. The block takes 32 of them in every `32 * slices`.
template <class Overlap>
YC_DEVICE void strike(const Overlap& overlap, const Contender<Overlap>* ranked, const Sweep& sweep, int rank, int count,
                      int slice, int slices) {
  Contender<Overlap>* others = shared<Contender<Overlap>[kWarp]>();
  const Contender<Overlap> own = ranked[rank];
  bool struck = false;
  for (int first = slice * kWarp; first < count; first += slices * kWarp) {
    const int other = first + thread_index();
    if (thread_index() < kWarp && other < count) {
      others[thread_index()] = ranked[Overlap::kGreedy ? sweep.kept_ranks[other] : other];
    }
    __syncthreads();  // or a thread could read the others before they are staged
    const int better = at_most(at_most(count, rank) - first, int{kWarp});
    struck = struck || own.template clashes<true>(overlap, others, better);
    if (!__syncthreads_or(!struck)) break;  // and no thread stages the next others while these are being read
  }
  const unsigned lanes = warp_vote(struck);
  if (lane_index() == 0 && lanes) atomicOr(sweep.struck + rank / kWarp, lanes);
}

// blockIdx.x picks a tile of the chunk. blockIdx.y picks a word of the bitmask or, past those, a slice of the kept
// boxes.
template <class Overlap>
__global__ void __launch_bounds__(kTile)
    compare_chunk(const Overlap overlap, const Contender<Overlap>* ranked, const Sweep sweep, int first, int words) {
  const int index = blockIdx.x * kTile + thread_index(), word = blockIdx.y;
  if (word >= words) {
    return strike(overlap, ranked, sweep, first + index, *sweep.kept_count, word - words, gridDim.y - words);
  }
  if (word * kWarp / kTile > int(blockIdx.x)) return;  // above the diagonal
  Contender<Overlap>* others = shared<Contender<Overlap>[kWarp]>();
  const Contender<Overlap> own = ranked[first + index];
  if (thread_index() < kWarp) others[thread_index()] = ranked[first + word * kWarp + thread_index()];
  __syncthreads();  // or a thread could read the others before they are staged
  if (word <= index / kWarp) sweep.clashes[word * kChunk + index] = own.clashes(overlap, others, kWarp);
}

__global__ void __launch_bounds__(kBlockBoxes, 1) sweep_chunk(const Sweep sweep, int first, int count, int64_t* keep) {
  constexpr int kTurns = kBlockBoxes / kWarp;
  unsigned* kept_words = shared<unsigned[kChunkWords]>();
  int kept = *sweep.kept_count;
  for (int base = 0; base < count; base += kBlockBoxes) {
    const int index = base + thread_index(), rank = first + index, first_word = base / kWarp;
    const unsigned* own_words = sweep.clashes + index;
    bool alive = !(sweep.struck[rank / kWarp] >> lane_index() & 1);
    if (alive) {
      unsigned clash = 0;
#pragma unroll 16
      for (int word = 0; word < first_word; ++word) clash |= own_words[word * kChunk] & kept_words[word];
      alive = !clash;
    }

    // Loaded ahead, so that no turn waits for memory.
    unsigned earlier[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      earlier[turn] = alive && turn < warp_index() ? own_words[(first_word + turn) * kChunk] : 0;
    }
    const unsigned rivals = alive ? own_words[index / kWarp * kChunk] & earlier_lanes() : 0;

    int position = -1;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (base + turn * kWarp >= count) break;
      if (warp_index() == turn) {
        const unsigned lanes = resolve_warp(alive, rivals);
        if (lanes >> lane_index() & 1) position = kept + __popc(lanes & earlier_lanes());
        if (lane_index() == 0) kept_words[first_word + turn] = lanes;
      }
      __syncthreads();  // or a warp could read this turn's word before it is written, or `kept_count` after
      const unsigned lanes = kept_words[first_word + turn];
      kept += __popc(lanes);
      if (earlier[turn] & lanes) alive = false;
    }
    if (position >= 0) sweep.kept_ranks[position] = rank, keep[position] = sweep.indices[rank];
  }
  if (thread_index() == 0) *sweep.kept_count = kept;
}

// blockIdx.x picks a tile, and blockIdx.y a slice of the boxes up to its end.
template <class Overlap>
__global__ void __launch_bounds__(kTile)
    strike_all(const Overlap overlap, const Contender<Overlap>* ranked, const Sweep sweep) {
  const int first = blockIdx.x * kTile;
  strike(overlap, ranked, sweep, first + thread_index(), first + kTile, blockIdx.y, gridDim.y);
}

// One block. Each warp counts the survivors of all 32 warps for itself, so none waits for another.
__global__ void __launch_bounds__(kBlockBoxes, 1) list_survivors(const Sweep sweep, int count, int64_t* keep) {
  int kept = 0;
  for (int base = 0; base < count; base += kBlockBoxes) {
    const unsigned word = ~sweep.struck[base / kWarp + lane_index()], lanes = warp_read(word, warp_index());
    const int through_word = warp_running_sum(__popc(word));
    const int position = kept + warp_read(through_word, warp_index()) - __popc(lanes & ~earlier_lanes());
    if (lanes >> lane_index() & 1) keep[position] = sweep.indices[base + thread_index()];
    kept += warp_read(through_word, kWarp - 1);
  }
  if (thread_index() == 0) *sweep.kept_count = kept;
}

template <class Real, class Overlap>
const int* launch_small(const Gpu& gpu, const ScoredBoxes<Real>& input, const Overlap& overlap) {
  int* kept_count;
  Workspace().reserve(kept_count, 1).allocate(gpu);
  int threads = kWarp;
  while (threads < input.count) threads *= 2;
  launch(gpu, nms_in_one_block<Real, Overlap>, 1, threads, input, overlap, kept_count);
  return kept_count;
}

template <class Real, class Overlap>
const int* launch_large(const Gpu& gpu, const ScoredBoxes<Real>& input, const Overlap& overlap) {
  const int count = input.count, runs = ceil_div(count, kBlockBoxes), padded = runs * kBlockBoxes;
  KeyOf<Real>*keys, *spare_keys;
  Contender<Overlap>* ranked;
  Sweep sweep;
  Workspace()
      .reserve(keys, count)
      .reserve(spare_keys, count)
      .reserve(ranked, padded)
      .reserve(sweep.indices, padded)
      .reserve(sweep.struck, padded / kWarp)
      .reserve(sweep.clashes, Overlap::kGreedy ? kChunkWords * kChunk : 0)
      .reserve(sweep.kept_ranks, Overlap::kGreedy ? count : 0)
      .reserve(sweep.kept_count, 1)
      .allocate(gpu);

  launch(gpu, sort_runs<Real>, runs, kBlockBoxes, input, keys);
  keys = launch_merges(gpu, keys, spare_keys, count, kBlockBoxes);
  launch(gpu, gather_boxes<Real, Overlap>, padded / kTile, kTile, input, overlap, keys, ranked, sweep);
  if constexpr (Overlap::kGreedy) {
    for (int first = 0; first < count; first += kChunk) {
      const int size = at_most(count - first, kChunk), tiles = ceil_div(size, kTile), words = ceil_div(size, kWarp);
      const int slices = at_most(first / kWarp, kResidentTiles / tiles);
      launch(gpu, compare_chunk<Overlap>, dim3(tiles, words + slices), kTile, overlap, ranked, sweep, first, words);
      launch(gpu, sweep_chunk, 1, kBlockBoxes, sweep, first, size, input.keep);
    }
  } else {
    // Later tiles have more to do, which several waves of blocks even out.
    const int tiles = ceil_div(count, kTile), slices = clamp(8 * kResidentTiles / tiles, 1, count / kWarp);
    launch(gpu, strike_all<Overlap>, dim3(tiles, slices), kTile, overlap, ranked, sweep);
    launch(gpu, list_survivors, 1, kBlockBoxes, sweep, count, input.keep);
  }
  return sweep.kept_count;
}

}  // namespace

int nms(const Gpu& gpu, const NmsCall& call) {
  return visit_scored_boxes(call, [&](const auto& input, const auto& overlap) {
    const bool small = input.count <= kBlockBoxes;
    return read_back(gpu, small ? launch_small(gpu, input, overlap) : launch_large(gpu, input, overlap));
  });
}

}  // namespace yolo
