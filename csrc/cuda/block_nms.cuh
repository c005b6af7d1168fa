// Suppression within one block, a box to a thread.
#pragma once

#include "core/suppression/policies.h"
#include "cuda/sort.cuh"

namespace yolo {

constexpr int kBlockBoxes = 1024;

template <class Overlap>
struct alignas(16) Contender {
  typename Overlap::Shape shape;
  int64_t group;  // only boxes of one group clash

  // A bit for each of up to 32 others that this box clashes with or, with `kAny`, for the first. Most pairs are ruled
  // out by a few compares that need no branch, and only the rest take the whole test.
  template <bool kAny = false>
  YC_DEVICE unsigned clashes(const Overlap& overlap, const Contender* others, int count) const {
    unsigned suspects = 0, found = 0;
#pragma unroll 8
    for (int other = count - 1; other >= 0; --other) suspects = 2 * suspects + suspect(overlap, others[other]);
    for (; suspects && !(kAny && found); suspects &= suspects - 1) {
      const int other = __ffs(suspects) - 1;
      if (overlap.clashes(shape, others[other].shape)) found |= 1u << other;
    }
    return found;
  }

  YC_DEVICE bool clashes_any(const Overlap& overlap, const Contender* others, int count) const {
    for (int first = 0; first < count; first += kWarp) {
      if (clashes<true>(overlap, others + first, at_most(count - first, int{kWarp}))) return true;
    }
    return false;
  }

  // A bit for each earlier lane, among `lanes`, that this box clashes with.
  YC_DEVICE unsigned rivals_in_warp(const Overlap& overlap, unsigned lanes) const {
    unsigned rivals = 0;
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const Contender other = {warp_read_words(shape, lane), warp_read(group, lane)};
      if (lane < lane_index() && suspect(overlap, other) && overlap.clashes(shape, other.shape)) rivals |= 1u << lane;
    }
    return rivals;
  }

 private:
  YC_DEVICE bool suspect(const Overlap& overlap, const Contender& other) const {
    const Corners<typename Overlap::Real> everywhere = {-INFINITY, -INFINITY, INFINITY, INFINITY};
    return (group == other.group) & touch(overlap.needs_contact() ? shape.bounds : everywhere, other.shape.bounds);
  }
};

// The lanes that greedy NMS keeps. `rivals` has a bit for each earlier lane that clashes with this one. Each round
// keeps every lane that has no open rival left, so the rounds number the longest chain of clashes, not the kept boxes.
YC_DEVICE unsigned resolve_warp(bool alive, unsigned rivals) {
  unsigned open = warp_vote(alive), kept = 0;
  while (open) {
    const unsigned winners = open & warp_vote(!(rivals & open));
    kept |= winners;
    open &= ~(winners | warp_vote(rivals & winners));
  }
  return kept;
}

// What a warp tells the later ones in its turn.
template <class Overlap>
struct Turn {
  Contender<Overlap> suppressors[kWarp];
  int suppressor_count, kept_count;
};

// NMS among the boxes of the first `count` threads, in thread order. Adds the number kept to `kept`, and stops after
// the warp that brings it to `limit`. Returns the box's position among the kept, or -1.
template <class Overlap>
YC_DEVICE int suppress_in_block(const Overlap& overlap, const Contender<Overlap>& own, bool alive, int count, int& kept,
                                int limit) {
  // Turns alternate between the two, so a warp can write its own while the last is still being read.
  auto& turns = shared<Turn<Overlap>[2]>();
  const unsigned present = warp_vote(Overlap::kGreedy ? alive : thread_index() < count);
  const unsigned rivals = own.rivals_in_warp(overlap, present);

  int position = -1;
  for (int warp = 0; warp * kWarp < count && kept < limit; ++warp) {
    Turn<Overlap>& turn = turns[warp % 2];
    if (warp_index() == warp) {
      const unsigned winners = Overlap::kGreedy ? resolve_warp(alive, rivals) : warp_vote(alive && !rivals);
      const unsigned suppressors = Overlap::kGreedy ? winners : present;
      if (winners >> lane_index() & 1) position = kept + __popc(winners & earlier_lanes());
      if (suppressors >> lane_index() & 1) turn.suppressors[__popc(suppressors & earlier_lanes())] = own;
      if (lane_index() == 0) turn.suppressor_count = __popc(suppressors), turn.kept_count = __popc(winners);
    }
    __syncthreads();  // or a warp could read this turn before it is written, or overwrite the last before it is read
    kept += turn.kept_count;
    if (warp_index() > warp && alive) {
      alive = !own.template clashes<true>(overlap, turn.suppressors, turn.suppressor_count);
    }
  }
  return position < limit ? position : -1;
}

}  // namespace yolo
