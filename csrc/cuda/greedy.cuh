// Sorting and greedy suppression within one block, a box to a thread.
#pragma once

#include "core/suppression/ranking.h"
#include "cuda/device.cuh"

namespace yolo {

constexpr int kBlockBoxes = 1024;

template <class Real>
struct alignas(16) Contender {
  Corners<Real> box;
  Real area;
  int64_t group;

  static YC_DEVICE Contender of(Corners<Real> box, int64_t group) { return {box, area_of(box), group}; }
  static YC_DEVICE Contender absent() { return {{}, Real(NAN), 0}; }

  YC_DEVICE bool clashes(const Contender& other, Real threshold) const {
    return group == other.group && iou_exceeds(box, area, other.box, other.area, threshold);
  }

  YC_DEVICE Contender of_lane(int lane) const {
    return {{warp_read(box.x1, lane), warp_read(box.y1, lane), warp_read(box.x2, lane), warp_read(box.y2, lane)},
            warp_read(area, lane),
            warp_read(group, lane)};
  }
};

// Bitonic sort of the first `count` threads' keys; returns the key that belongs to this thread. `staging` holds a key
// for each thread, and the block has at least `count` threads, rounded up to a power of two.
template <class Key>
YC_DEVICE Key sort_keys(Key key, int count, Key* staging) {
  const int own = thread_index();
  if (own >= count) key = ~Key{0};
  for (int run = 2; run / 2 < count; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      Key other;
      if (distance >= kWarp) {
        staging[own] = key;
        __syncthreads();
        other = staging[own ^ distance];
        __syncthreads();
      } else {
        other = warp_read(uint64_t(key), lane_index() ^ distance);
        if constexpr (sizeof(Key) > 8) other |= Key{warp_read(uint64_t(key >> 64), lane_index() ^ distance)} << 64;
      }
      const bool wants_smaller = ((own & run) == 0) == ((own & distance) == 0);
      if ((other < key) == wants_smaller) key = other;
    }
  }
  return key;
}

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

template <class Real>
struct GreedyStorage {
  // Warps take turns, and alternate between the two halves: that saves a barrier a turn.
  Contender<Real> winners[2][kWarp];
  int winner_count[2];
};

// Greedy NMS among the boxes of the first `count` threads, in thread order. Adds the number kept to `kept`, and stops
// after the warp that brings it to `limit`. Returns the box's position among the kept, or -1.
template <class Real>
YC_DEVICE int suppress_in_block(const Contender<Real>& own, bool alive, int count, Real threshold, int& kept,
                                int limit) {
  auto& storage = shared<GreedyStorage<Real>>();
  unsigned rivals = 0;
  for (unsigned lanes = warp_vote(alive); lanes; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    if (own.clashes(own.of_lane(lane), threshold)) rivals |= 1u << lane;
  }
  rivals &= earlier_lanes();

  int position = -1;
  for (int turn = 0; turn * kWarp < count && kept < limit; ++turn) {
    Contender<Real>* winners = storage.winners[turn % 2];
    if (warp_index() == turn) {
      const unsigned lanes = resolve_warp(alive, rivals);
      if (lanes >> lane_index() & 1) {
        winners[__popc(lanes & earlier_lanes())] = own;
        position = kept + __popc(lanes & earlier_lanes());
      }
      if (lane_index() == 0) storage.winner_count[turn % 2] = __popc(lanes);
    }
    __syncthreads();
    const int winner_count = storage.winner_count[turn % 2];
    kept += winner_count;
    if (warp_index() > turn && alive) {
#pragma unroll 4
      for (int winner = 0; winner < winner_count; ++winner) alive &= !own.clashes(winners[winner], threshold);
    }
  }
  return position < limit ? position : -1;
}

}  // namespace yolo
