// What all loss recipes share.
//
// A recipe gives each target row a fixed number of "entries", each of which matches one slot or none. Entry e belongs
// to row e % T. The entries of a slot form a chain from the highest to the lowest, so that whatever is summed along it
// has one order. No dense labels are built.
#pragma once

#include "core/losses/focal.h"
#include "core/losses/iou_loss.h"
#include "core/losses/targets.h"

namespace yolo {

constexpr int kNone = -1;

enum Part { kBoxPart, kObjectnessPart, kClassPart, kParts };

// The int32 tensor that the forward pass leaves behind. All after `objectness_slope` starts as kNone.
template <class Real>
struct LossState {
  Real* objectness_slope;  // [slots]: saved, so that the backward pass need not read the heads again
  int* bad_row;            // the last one
  int* blocks_done;        // less one
  int* head_matches;       // [kMaxHeads], less one
  int* row_range;          // [B, 2]: each image's first and last target row
  int* last_entry;         // [slots]: the start of each chain
  int* entry_slot;         // [entries]
  int* previous_entry;     // [entries]
  int* end;

  LossState(Buffer state, int batch, int rows, int entries) : objectness_slope(state.as<Real>()) {
    const LossStateLayout<int64_t> layout(batch, rows, entries, sizeof(Real));
    int* words = state.as<int>();
    bad_row = words + layout.bad_row;
    blocks_done = words + layout.blocks_done;
    head_matches = words + layout.head_matches;
    row_range = words + layout.row_range;
    last_entry = words + layout.last_entry;
    entry_slot = words + layout.entry_slot;
    previous_entry = words + layout.previous_entry;
    end = words + layout.size;
  }

  size_t link_bytes() const { return (end - bad_row) * sizeof(int); }

  // Inserts into the slot's chain; `exchange_max` stores the larger value and returns the old one. Whichever entry
  // loses a link moves on to the winner's own link, so each entry ends behind exactly one larger entry, and the chain
  // is sorted however concurrent insertions interleave.
  template <class ExchangeMax>
  YC_INLINE void link(int entry, int slot, const ExchangeMax& exchange_max) const {
    entry_slot[entry] = slot;
    for (int* at = last_entry + slot; entry != kNone;) {
      const int other = exchange_max(at, entry);
      at = previous_entry + at_least(entry, other);
      entry = at_most(entry, other);
    }
  }

  YC_INLINE bool starts_chain(int entry) const {
    return entry_slot[entry] != kNone && last_entry[entry_slot[entry]] == entry;
  }
};

// The box loss of a matched anchor, its gradient by the four logits, and the anchor's objectness target.
template <class Real>
struct MatchedBox {
  Real loss;
  Box<Real> slope;
  Real objectness_target;
};

// A recipe derives from this, and adds `match`, `matched_box`, `for_each_label`, `class_scale`, `class_term` and
// `focuses_on_classes`. With kHasIgnoreMask it has `masks` and needs `row_range`; with kCountsMatches it has `head_of`
// and needs `head_matches`.
template <class T>
struct RecipeBase {
  using Scalar = T;
  using Real = RealOf<T>;

  Heads<T> heads;
  Targets<Real> targets;
  int entries_per_row, entries;
  Divisor target_rows;
  LossState<Real> state;
  Real weight[kParts] = {};               // of each part in the total
  Real objectness_scale[kMaxHeads] = {};  // of each head's sum in the objectness part
  Focal<Real> objectness = {};

  RecipeBase(const Heads<T>& all_heads, const Tensor& rows, Buffer state_words, int per_row)
      : heads(all_heads),
        targets{static_cast<const Real*>(rows.data), int(rows.size[0])},
        entries_per_row(per_row),
        entries(count_entries(rows.size[0], per_row)),
        target_rows(targets.count),
        state(state_words, heads.batch, heads.rows.value, entries) {
    const DType real = std::is_same_v<Real, double> ? DType::kFloat64 : DType::kFloat32;
    expect_as_traced(rows.dtype == real && rows.dims == 2 && rows.size[1] == 6);
  }

  YC_INLINE int target_of(int entry) const { return target_rows.remainder(entry); }

  YC_INLINE Verdict judge(int row) const { return targets.judge(row, heads.batch, heads.classes); }

 private:
  static int count_entries(int64_t rows, int per_row) {
    if (rows * per_row > INT_MAX - 4096) throw std::invalid_argument("targets has too many rows for 32-bit indices");
    return int(rows * per_row);
  }
};

// Where the forward pass writes. All but `total` may be null.
template <class Real>
struct LossResults {
  Real *total, *part[kParts], *report;

  LossResults(const LossParts& to, Buffer report_to)
      : total(to.total.as<Real>()),
        part{to.box.as<Real>(), to.obj.as<Real>(), to.cls.as<Real>()},
        report(report_to.as<Real>()) {}

  // `box` and `classes` are scaled already.
  template <class T, class Sum>
  YC_INLINE void write(const RecipeBase<T>& recipe, Sum box, const Sum* objectness_sums, Sum classes,
                       bool has_bad_row) const {
    const Sum poison = has_bad_row ? Sum(NAN) : 0;
    Sum objectness = 0;
    for (int head = 0; head < recipe.heads.count; ++head) {
      objectness += objectness_sums[head] * recipe.objectness_scale[head];
      const Sum anchors = Sum(recipe.heads.batch * recipe.heads.head[head].rows);
      if (report) report[kParts + 1 + head] = Real(objectness_sums[head] / anchors);
    }
    const Sum values[kParts] = {box, objectness, classes};
    Sum sum = 0;
    for (int index = 0; index < kParts; ++index) {
      sum += values[index] * recipe.weight[index];
      if (part[index]) *part[index] = Real(values[index] + poison);
      if (report) report[index] = Real(values[index] + poison);
    }
    *total = Real(sum + poison);
    if (report) report[kParts] = Real(sum + poison);
  }
};

// The gradient that reaches each part, directly and through the total.
template <class Real>
class LossUpstream {
 public:
  LossUpstream(const LossParts& grads, const Real (&weight)[kParts])
      : total_(grads.total.as<Real>()),
        part_{grads.box.as<Real>(), grads.obj.as<Real>(), grads.cls.as<Real>()},
        weight_{weight[kBoxPart], weight[kObjectnessPart], weight[kClassPart]} {}

  YC_INLINE Real operator[](Part part) const {
    return (part_[part] ? *part_[part] : 0) + (total_ ? *total_ * weight_[part] : 0);
  }

 private:
  const Real *total_, *part_[kParts];  // any may be null
  Real weight_[kParts];
};

}  // namespace yolo
