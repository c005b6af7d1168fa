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

  LossState(Buffer state, int64_t size, int batch, int64_t slots, int64_t entries) {
    objectness_slope = static_cast<Real*>(state.data);
    bad_row = reinterpret_cast<int*>(objectness_slope + slots);
    blocks_done = bad_row + 1;
    head_matches = blocks_done + 1;
    row_range = head_matches + kMaxHeads;
    last_entry = row_range + int64_t{2} * batch;
    entry_slot = last_entry + slots;
    previous_entry = entry_slot + entries;
    end = previous_entry + entries;
    if (end - static_cast<int*>(state.data) != size) throw std::logic_error("the loss state has a wrong size");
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

template <class Options>
Options unpack_options(const std::vector<double>& values) {
  if (values.size() * sizeof(double) != sizeof(Options)) throw std::logic_error("wrong number of loss options");
  Options options;
  memcpy(&options, values.data(), sizeof(Options));
  return options;
}

template <class T>
struct RecipeBase {
  using Scalar = T;
  using Real = RealOf<T>;

  Heads<T> heads;
  Targets<Real> targets;
  int entries_per_row, entries;
  Divisor target_rows;
  LossState<Real> state;
  Real* losses[kParts + 1];  // the parts, then the total
  Real* report;
  Real weight[kParts] = {};               // of each part in the total
  Real objectness_scale[kMaxHeads] = {};  // of each head's sum in the objectness part
  Focal<Real> objectness = {};

  RecipeBase(const Heads<T>& all_heads, const LossCall& call, int per_row)
      : heads(all_heads),
        targets{static_cast<const Real*>(call.targets.data), int(call.targets.size[0])},
        entries_per_row(per_row),
        entries(count_entries(call.targets.size[0], per_row)),
        target_rows(targets.count),
        state(call.state, call.state_size, heads.batch, int64_t{heads.batch} * heads.rows.value, entries),
        report(call.report.as<Real>()) {
    for (int index = 0; index <= kParts; ++index) losses[index] = call.losses[index].as<Real>();
  }

  YC_INLINE Verdict judge(int row) const { return targets.judge(row, heads.batch, heads.classes); }

  // Writes the results. `box` and `classes` are scaled already.
  YC_INLINE void finish(double box, const double* objectness_sums, double classes) const {
    const double poison = *state.bad_row == kNone ? 0.0 : double(NAN);
    double objectness_part = 0;
    for (int head = 0; head < heads.count; ++head) {
      objectness_part += objectness_sums[head] * objectness_scale[head];
      const double anchors = double(heads.batch) * heads.head[head].rows;
      if (report) report[1 + kParts + head] = Real(objectness_sums[head] / anchors);
    }
    const double total =
        box * weight[kBoxPart] + objectness_part * weight[kObjectnessPart] + classes * weight[kClassPart];
    const double results[1 + kParts] = {box, objectness_part, classes, total};
    for (int index = 0; index <= kParts; ++index) {
      if (losses[index]) *losses[index] = Real(results[index] + poison);
      if (report) report[index] = Real(results[index] + poison);
    }
  }

  // Going backward: the gradient that reaches a part directly and through the total.
  YC_INLINE Real upstream(Part part) const {
    return (losses[part] ? *losses[part] : 0) + (losses[kParts] ? *losses[kParts] * weight[part] : 0);
  }

 private:
  static int count_entries(int64_t rows, int per_row) {
    if (rows * per_row > INT_MAX - 4096) throw std::invalid_argument("targets has too many rows for 32-bit indices");
    return int(rows * per_row);
  }
};

}  // namespace yolo
