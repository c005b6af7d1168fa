// The first step of post-processing: thresholds every score, and lists each image's candidates in any order.
//
// A warp first tests the objectness of its rows, a lane to a row, which rejects most before a class is read. It then
// splits into teams of lanes, each of which reads the classes of one row that passed, up to 10 loads a lane at once.
// Lanes of different teams alternate, so that neighbouring lanes read neighbouring rows.
// Bytes: one channel a row, all classes of the rows that pass, and the boxes of those that have a candidate.
#pragma once

#include "core/suppression/candidates.h"
#include "cuda/sort.cuh"

namespace yolo {

constexpr int kCollectWarps = 4, kCollectThreads = kCollectWarps * kWarp;
constexpr int kResidentWarps = 4096;  // about as many as the largest GPUs run at once
constexpr int kLaneLoads = 10;        // no lane idles with 20 or 80 classes

template <class Real>
struct CandidateLists {
  KeyOf<Real>* keys;         // [images, capacity]
  int* counts;               // [images]
  Coordinates<Real>* boxes;  // [images, rows], written only for rows that have a candidate
  int64_t capacity, rows;
};

struct Teams {
  int size = 1, count;  // their product is a warp
  int warp_rows;

  template <class T>
  Teams(const Heads<T>& heads, int images) {
    // Without objectness every row is read. Where rows lie side by side, as YOLOv8's do, a warp takes enough of them
    // to fill a 32-byte sector.
    const bool coalesce = !heads.has_objectness && heads.head[0].view.column_stride == 1;
    while (size * kLaneLoads < heads.classes && size < (coalesce ? int(sizeof(T)) : kWarp)) size *= 2;
    count = kWarp / size;
    // Rows that pass cluster around objects, and a warp takes them in turns. So it gets few, while the GPU has room.
    warp_rows = count;
    const int64_t rows = int64_t{images} * heads.rows.value;
    while (heads.has_objectness && warp_rows < kWarp && rows / warp_rows > kResidentWarps) warp_rows *= 2;
  }
};

// One row, as each lane of its team sees it.
template <class T>
struct TeamRow {
  Channels<T> channels;
  RealOf<T> objectness;
  int row, classes;  // no classes for a team that has no row
};

// Appends the keys of the scores that `offers` has a bit for, with one atomic for the warp.
template <class T, class Real>
YC_DEVICE void append_offers(const Predictions<T>& input, const CandidateLists<Real>& lists,
                             const Real (&scores)[kLaneLoads], unsigned offers, int row, int first_label, int step) {
  const int through_own = warp_running_sum(__popc(offers));
  const int start = lane_index() == kWarp - 1 ? atomicAdd(lists.counts + blockIdx.y, through_own) : 0;
  KeyOf<Real>* out = lists.keys + blockIdx.y * lists.capacity + warp_read(start, kWarp - 1) + through_own;
#pragma unroll
  for (int load = 0; load < kLaneLoads; ++load) {
    if (offers >> load & 1) *--out = input.key(scores[load], row, first_label + load * step);
  }
}

// Returns the key of the row's best score and class, to which a NaN ranks first. With `multi_label` it also lists the
// row's candidates.
template <class T, class Real>
YC_DEVICE KeyOf<Real> scan_classes(const Predictions<T>& input, const CandidateLists<Real>& lists, const Teams& teams,
                                   const TeamRow<T>& own) {
  const int member = lane_index() * teams.size / kWarp;
  const T* next = own.channels.data + (input.heads.first_class() + member) * own.channels.stride;
  const int64_t hop = teams.size * own.channels.stride;
  Real best = -INFINITY;
  int best_label = 0;
  for (int first = member; first - member < input.heads.classes; first += kLaneLoads * teams.size) {
    T stored[kLaneLoads] = {};
#pragma unroll
    for (int load = 0; load < kLaneLoads; ++load, next += hop) {
      if (first + load * teams.size < own.classes) stored[load] = *next;
    }
    // No branch stands between the scores, so that their chains of dependent instructions overlap.
    Real scores[kLaneLoads];
#pragma unroll
    for (int load = 0; load < kLaneLoads; ++load) scores[load] = widen(stored[load]);
    if (input.raw) {
#pragma unroll
      for (Real& score : scores) score = sigmoid(score);
    }
    unsigned offers = 0;
#pragma unroll
    for (int load = 0; load < kLaneLoads; ++load) {
      const int label = first + load * teams.size;
      const Real score = scores[load] = label < own.classes ? own.objectness * scores[load] : -INFINITY;
      if (score > best || score != score) best = score, best_label = label;
      if (score > input.threshold) offers |= 1u << load;
    }
    if (!input.multi_label) continue;
    for (unsigned left = input.filtered ? offers : 0; left; left &= left - 1) {
      const int load = __ffs(left) - 1;
      if (!input.wants(first + load * teams.size)) offers ^= 1u << load;
    }
    if (warp_vote(offers)) append_offers(input, lists, scores, offers, own.row, first, teams.size);
  }
  KeyOf<Real> key = Ranking<Real>::key(best, best_label);
  for (int distance = teams.count; distance < kWarp; distance *= 2) {
    key = at_most(key, warp_read_words(key, lane_index() ^ distance));
  }
  return key;
}

// blockIdx.y counts images from `first_image`.
template <class T, class Real = RealOf<T>>
__global__ void __launch_bounds__(kCollectThreads, sizeof(Real) == 4 ? 8 : 1)
    collect_candidates(const __grid_constant__ Predictions<T> input, const CandidateLists<Real> lists,
                       const Teams teams, int first_image) {
  const int first_row = (blockIdx.x * kCollectWarps + warp_index()) * teams.warp_rows, row = first_row + lane_index();
  bool passes = lane_index() < teams.warp_rows && row < input.heads.rows.value;
  const Place at = input.heads.place(first_image + blockIdx.y, passes ? row : 0);
  const Channels<T> channels = input.heads.logits(at);
  Real objectness = 1;
  if (passes && input.heads.has_objectness) {
    objectness = input.probability(channels[kObjectness]);
    passes = objectness > input.threshold;
  }

  // In each turn, the teams take the rows of consecutive lanes.
  KeyOf<Real> best = 0;
  for (unsigned waiting = warp_vote(passes); waiting;) {
    const int first_lane = __ffs(waiting) - 1, lane = (first_lane + (lane_index() & (teams.count - 1))) % kWarp;
    const unsigned turn = waiting & ~0u >> (kWarp - teams.count) << first_lane;
    const TeamRow<T> team_row = {warp_read_words(channels, lane), warp_read(objectness, lane), first_row + lane,
                                 turn >> lane & 1 ? input.heads.classes : 0};
    const KeyOf<Real> of_team = scan_classes(input, lists, teams, team_row);
    const KeyOf<Real> of_own_row = warp_read_words(of_team, (lane_index() - first_lane) & (kWarp - 1));
    if (turn >> lane_index() & 1) best = of_own_row;
    waiting &= ~turn;
  }

  const Real score = Ranking<Real>::score(best);
  const int label = Ranking<Real>::index(best);
  if (!passes || score <= input.threshold) return;
  lists.boxes[blockIdx.y * lists.rows + row] = input.coordinates(at);
  if (!input.multi_label && score == score && input.wants(label)) {
    lists.keys[blockIdx.y * lists.capacity + atomicAdd(lists.counts + blockIdx.y, 1)] = input.key(score, row, label);
  }
}

template <class T, class Real>
void launch_collect(const Gpu& gpu, const Predictions<T>& input, const CandidateLists<Real>& lists, int first_image,
                    int images) {
  const Teams teams(input.heads, images);
  fill_bytes(gpu, lists.counts, 0, images * sizeof(int));
  launch(gpu, collect_candidates<T>, dim3(ceil_div(input.heads.rows.value, kCollectWarps * teams.warp_rows), images),
         kCollectThreads, input, lists, teams, first_image);
}

}  // namespace yolo
