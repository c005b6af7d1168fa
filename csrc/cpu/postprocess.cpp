// Post-processing, an image to a task. Candidates are sorted a growing chunk at a time, since few are ever reached.
#include "core/suppression/candidates.h"
#include "cpu/suppressor.h"
#include "cpu/tile.h"

namespace yolo {
namespace {

template <class Real>
YC_INLINE void apply_sigmoid(Real* values, int count) {
  for (int index = 0; index < count; ++index) values[index] = sigmoid(values[index]);
}

template <class T, class Real = RealOf<T>, class Key = KeyOf<Real>>
class Collector {
 public:
  explicit Collector(const Predictions<T>& input)
      : input_(input), stored_(input.heads.classes), scores_(input.heads.classes) {}

  std::vector<Key> keys;

  YC_INLINE void add_head(int image, int index) {
    const Head<T>& head = input_.heads.head[index];
    bounds_.resize(head.rows);
    Real* bounds = bounds_.data();
    input_.heads.has_objectness ? read_objectness(image, index, bounds) : find_best_classes(image, head, bounds);
    const Real threshold = input_.threshold;
    for (int first = 0; first < head.rows; first += kScanRows) {
      const int end = at_most(first + kScanRows, head.rows);
      int passing = 0;
      for (int row = first; row < end; ++row) passing += bounds[row] > threshold;
      for (int row = first; passing > 0; ++row) {
        if (!(bounds[row] > threshold)) continue;
        --passing;
        add_row({image, index, head.cell(row)}, head.first_row + row, input_.heads.has_objectness ? bounds[row] : 1);
      }
    }
  }

 private:
  static constexpr int kScanRows = 64;

  YC_INLINE void read_objectness(int image, int index, Real* out) const {
    const Head<T>& head = input_.heads.head[index];
    for (int first = 0; first < head.rows; first += kTileRows) {
      read_channel(head, {index, image, first, at_most(head.rows - first, kTileRows)}, kObjectness, out + first);
    }
    if (input_.raw) apply_sigmoid(out, head.rows);
  }

  // For decoded rows. Worth a pass of its own only where a class's values lie together, as they do in YOLOv8's.
  YC_INLINE void find_best_classes(int image, const Head<T>& head, Real* out) const {
    const int rows = head.rows;
    std::fill_n(out, rows, Real(head.view.column_stride == 1 ? -INFINITY : INFINITY));
    for (int label = 0; label < input_.heads.classes && head.view.column_stride == 1; ++label) {
      const T* values =
          head.view.data + head.view.offset(image, {}) + (kBoxChannels + label) * head.view.channel_stride;
      YC_SIMD for (int row = 0; row < rows; ++row) out[row] = greater(widen(values[row]), out[row]);
    }
  }

  YC_INLINE void add_row(Place at, int row, Real objectness) {
    const int classes = input_.heads.classes;
    const Real threshold = input_.threshold;
    const T* stored = stored_.data();
    Real* scores = scores_.data();
    read_channels(input_.heads.logits(at), input_.heads.first_class(), classes, stored_.data());
    YC_SIMD for (int label = 0; label < classes; ++label) scores[label] = widen(stored[label]);
    if (input_.raw) apply_sigmoid(scores, classes);
    int passing = 0;
    for (int label = 0; label < classes; ++label) {
      scores[label] *= objectness;
      passing += scores[label] > threshold;
    }
    if (passing == 0) return;

    if (input_.multi_label) {
      for (int label = 0; passing > 0; ++label) {
        if (!(scores[label] > threshold)) continue;
        --passing;
        if (input_.wants(label)) keys.push_back(input_.key(scores[label], row, label));
      }
      return;
    }
    // The smallest ranking bits are the best score's, or NaN's.
    auto best = ~typename Ranking<Real>::Bits{0};
    for (int other = 0; other < classes; ++other) best = at_most(best, Ranking<Real>::falling(scores[other]));
    int label = classes;
    for (int other = 0; other < classes; ++other) {
      label = at_most(label, Ranking<Real>::falling(scores[other]) == best ? other : classes);
    }
    if (scores[label] > threshold && input_.wants(label)) keys.push_back(input_.key(scores[label], row, label));
  }

  const Predictions<T>& input_;
  std::vector<T> stored_;
  std::vector<Real> scores_;
  std::vector<Real> bounds_;  // what no score of a row exceeds: its objectness or, without one, its best class
};

// Not inlined: sorting gains nothing from wider vectors.
template <class Key>
__attribute__((noinline)) void sort_best(Key* begin, Key* middle, Key* end) {
  std::nth_element(begin, middle, end);
  std::sort(begin, middle);
}

// Returns how many detections it wrote. `box_of(row)` hides the input's type, which saves template instances.
template <class Real, class Overlap>
int select(const Selection<Real>& output, const Overlap& overlap, int image, std::vector<KeyOf<Real>>& keys,
           const std::function<Coordinates<Real>(int)>& box_of) {
  const int64_t considered = at_most<int64_t>(keys.size(), output.max_candidates);
  std::vector<Suppressor<Overlap>> groups(output.agnostic ? 1 : output.classes.value);
  int kept = 0;
  vectorised<Real>([&] {
    for (int64_t next = 0, sorted = 0; next < considered && kept < output.max_detections; ++next) {
      if (next == sorted) {
        sorted = at_most(4 * sorted + 512, considered);
        sort_best(keys.data() + next, keys.data() + sorted, keys.data() + keys.size());
      }
      const Candidate<Real> candidate = output.candidate_of(keys[next]);
      const Coordinates<Real> box = box_of(candidate.row);
      if (!box.has_nan() && groups[output.group_of(candidate)].offer(overlap, box)) {
        output.write(image, kept++, candidate, box);
      }
    }
  });
  return kept;
}

template <class T, class Real>
void process_image(const Predictions<T>& input, const Selection<Real>& output, const OverlapOptions& overlap_options,
                   int image) {
  Collector<T> collector(input);
  vectorised<Real>([&] {
    for (int head = 0; head < input.heads.count; ++head) collector.add_head(image, head);
  });
  const auto box_of = [&](int row) { return input.coordinates(input.heads.place(image, row)); };
  const int kept = visit_overlap<Real>(overlap_options, [&](const auto& overlap) {
    return select<Real>(output, overlap, image, collector.keys, box_of);
  });
  output.counts[image] = kept;
  for (int position = kept; position < output.max_detections; ++position) output.write_padding(image, position);
}

template <class Call>
void process_batch(const Cpu& cpu, const Call& call) {
  visit_predictions(cpu, call, [&](const auto& input, const auto& output) {
    parallel_for(cpu, input.heads.batch, 1,
                 [&](int64_t image) { process_image(input, output, call.options.overlap, int(image)); });
  });
}

}  // namespace

void postprocess(const Cpu& cpu, const PostprocessCall& call) { process_batch(cpu, call); }
void select_rows(const Cpu& cpu, const SelectRowsCall& call) { process_batch(cpu, call); }

}  // namespace yolo
