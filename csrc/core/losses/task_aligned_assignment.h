// Which box each cell is trained on, without a boxes × cells matrix.
//
// 1. `prepare` finds each box's candidates, a rectangle of cells on each head.
// 2. The back end walks them. It `offer`s each one's CIoU to its cell, and lets the box `take` the best by rank.
// 3. `settle` gives each taken cell to one box, and that box learns the rank and CIoU of its match.
// 4. `set_target_score` applies the second top-k and normalises.
// Cells and boxes meet only in maxima of integers, so no result depends on the order within a step. `exchange_max`
// stores the larger of two values and returns the old one: atomically on a GPU.
#pragma once

#include "core/losses/task_aligned.h"

namespace yolo {

// Orders by a float32 value, with NaN highest so that it reaches the loss, and then by the lower index.
// A value of 0 has the key 0, which stands for nothing.
using RankKey = unsigned long long;

YC_INLINE RankKey rank_key(float value, int index) {
  return value <= 0 ? 0 : RankKey{bit_cast<uint32_t>(value)} << 32 | uint32_t(~index);
}

YC_INLINE int index_of(RankKey key) { return int(~uint32_t(key)); }

// Keeps the best `count` keys, the highest first. Each place passes its loser on to the next, so the list comes out
// the same however concurrent insertions interleave.
template <class ExchangeMax>
YC_INLINE void insert_key(RankKey* list, int count, RankKey key, const ExchangeMax& exchange_max) {
  for (int place = 0; place < count && key != 0; ++place) key = at_most(key, exchange_max(list + place, key));
}

// A box's candidates on one head.
struct CellWindow {
  int line, column, lines, columns;
};

template <class Real>
struct TrueBox {
  using Bits = std::conditional_t<sizeof(Real) == 4, unsigned, unsigned long long>;

  Corners<Real> corners;
  int image, label, candidates;
  bool bad;
  CellWindow window[kMaxHeads];
  Bits best_rank, best_overlap;  // among its matches; values that are not negative order as their bits do
};

template <class Real>
struct Alignment {
  Real overlap, rank;
};

template <class Real>
struct AlignmentMetric {
  Real alpha, beta;

  // max(CIoU, 0), and σ(logit)^α times its power β.
  YC_INLINE Alignment<Real> operator()(Sides<Real> predicted, Sides<Real> truth, Real logit) const {
    const Real overlap = complete_iou(predicted, truth).value;
    const Real log_rank = beta * logarithm(overlap) - alpha * Logistic<Real>(logit).softplus_negated;
    const Real rank = exponential(log_rank) + 0 * overlap;  // the logarithm hides a NaN
    const bool apart = overlap < Real(1e-37);               // the logarithm needs a normal number
    return {choose(apart, Real(0), overlap), choose(apart, Real(0), rank)};
  }
};

template <class Real>
struct Assigner : TaskAligned<Real> {
  using Bits = typename TrueBox<Real>::Bits;
  static constexpr long long kContested = LLONG_MAX;

  AlignmentMetric<Real> metric;
  Real epsilon;
  float widen_below, widen_to;
  int topk, second_topk;  // the second is 0 where there is none

  // Scratch memory, which the back end provides and need not clear.
  TrueBox<Real>* true_boxes = nullptr;  // [T]
  RankKey* closest = nullptr;           // [slots]: the row with the highest CIoU
  RankKey* finalists = nullptr;         // [T, second_topk]: each box's best matches

  Assigner(const TaskAligned<Real>& loss, const TaskAlignedOptions& options)
      : TaskAligned<Real>(loss),
        metric{Real(options.alpha), Real(options.beta)},
        epsilon(Real(options.epsilon)),
        widen_below(float(options.widen_below)),
        widen_to(float(options.widen_to)),
        topk(std::min(options.topk, loss.cells)),
        second_topk(std::min(options.second_topk.value_or(0), loss.cells)) {}

  YC_INLINE void clear(int slot) const {
    this->assigned[slot] = kUnassigned;
    this->target_scores[slot] = 0;
    closest[slot] = 0;
  }

  YC_INLINE void prepare(int row) const {
    TrueBox<Real>& box = true_boxes[row] = {};
    for (int place = 0; place < second_topk; ++place) finalists_of(row)[place] = 0;
    const Verdict verdict = this->targets.judge(row, this->batch, this->classes);
    box.bad = verdict == Verdict::kBad;
    const Corners<float> edges = this->template corners<float>(row);
    // ultralytics takes a box whose corners do not add up to more than 0 for padding.
    if (verdict != Verdict::kUse || edges.x1 + edges.y1 + edges.x2 + edges.y2 <= 0) return;
    box.corners = this->corners(row);
    box.image = this->targets.image(row);
    box.label = this->targets.label(row);
    for (int head = 0; head < this->heads; ++head) {
      const Grid<Real>& grid = this->grid[head];
      const Span lines = centres_within(edges.y1, edges.y2, grid.stride, grid.height);
      const Span columns = centres_within(edges.x1, edges.x2, grid.stride, grid.width.value);
      box.window[head] = {lines.first, columns.first, lines.count, columns.count};
      box.candidates += lines.count * columns.count;
    }
  }

  YC_INLINE Alignment<Real> align(const TrueBox<Real>& box, int cell, Centre<Real> centre) const {
    const Real logit = this->scores.template get<Real>(box.image, box.label, cell);
    return metric(this->predicted(box.image, cell), centre.distances_to(box.corners), logit);
  }

  template <class ExchangeMax>
  YC_INLINE void offer(int slot, int row, Real overlap, const ExchangeMax& exchange_max) const {
    exchange_max(closest + slot, rank_key(float(overlap), row));
  }

  template <class ExchangeMax>
  YC_INLINE void take(int slot, int row, const ExchangeMax& exchange_max) const {
    long long* taker = this->assigned + slot;
    if (exchange_max(taker, static_cast<long long>(row)) != kUnassigned) exchange_max(taker, kContested);
  }

  // For a taken cell. Leaves its rank in `target_scores`.
  template <class ExchangeMax>
  YC_INLINE void settle(int image, int cell, const ExchangeMax& exchange_max) const {
    const int slot = this->slot(image, cell);
    const long long taker = this->assigned[slot];
    const int row = taker == kContested ? index_of(closest[slot]) : int(taker);
    TrueBox<Real>& box = true_boxes[row];
    const Alignment<Real> match = align(box, cell, this->centre(cell));
    this->assigned[slot] = row;
    this->target_scores[slot] = match.rank;
    exchange_max(&box.best_rank, bit_cast<Bits>(match.rank));
    exchange_max(&box.best_overlap, bit_cast<Bits>(match.overlap));
    insert_key(finalists_of(row), second_topk, rank_key(float(match.rank), cell), exchange_max);
  }

  // For a settled cell: turns its rank into its target score, or lets it go. Returns whether it is still matched.
  YC_INLINE bool set_target_score(int image, int cell) const {
    const int slot = this->slot(image, cell), row = int(this->assigned[slot]);
    const TrueBox<Real>& box = true_boxes[row];
    Real& score = this->target_scores[slot];
    Real best_overlap = bit_cast<Real>(box.best_overlap);
    if (second_topk > 0) {
      const RankKey *kept = finalists_of(row), key = rank_key(float(score), cell);
      if (key == 0 || key < kept[second_topk - 1]) {
        this->assigned[slot] = kUnassigned;
        score = 0;
        return false;
      }
      best_overlap = 0;
      for (int place = 0; place < second_topk && kept[place] != 0; ++place) {
        const int other = index_of(kept[place]);
        best_overlap = greater(best_overlap, align(box, other, this->centre(other)).overlap);
      }
    }
    score = score * best_overlap / (bit_cast<Real>(box.best_rank) + epsilon);
    return true;
  }

 private:
  struct Span {
    int first, count;
  };

  YC_INLINE RankKey* finalists_of(int row) const { return finalists + int64_t{row} * second_topk; }

  // The centres strictly between two edges. Whole-pixel labels often put an edge on a centre, so every rounding here is
  // ultralytics' own, down to the detour through the middle and the side in the releases that widen.
  YC_INLINE Span centres_within(float low, float high, float stride, int count) const {
    if (widen_below > 0) {
      const float middle = (low + high) / 2, side = high - low < widen_below ? widen_to : high - low;
      low = middle - side / 2, high = middle + side / 2;
    }
    const float first = floorf(low / stride), last = floorf(high / stride);
    const int begin = int(clamp(first + ((first + 0.5f) * stride <= low), 0.0f, float(count)));
    const int end = int(clamp(last + ((last + 0.5f) * stride < high), 0.0f, float(count)));
    return {begin, at_least(end - begin, 0)};
  }
};

}  // namespace yolo
