// The task-aligned loss. The dense passes run over tiles; the assignment takes an image to a task, so needs no atomics.
#include <memory>
#include <numeric>
#include <utility>

#include "core/losses/task_aligned_assignment.h"
#include "core/losses/task_aligned_terms.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace yolo {
namespace {

constexpr int kTileCells = 384;  // the 16 bins of one side stay in L1 between the softmax's two passes
constexpr int kTileScores = 2048;
constexpr int kTilesPerWake = 8;

constexpr auto exchange_max = [](auto* at, auto value) { return std::exchange(*at, std::max(*at, value)); };

// Calls `visit(image, first, count)` for every run of `tile` of an image's `size` items.
template <class Real, class Visit>
void for_each_tile(const Cpu& cpu, int batch, int size, int tile, const Visit& visit) {
  const int tiles = ceil_div(size, tile);
  parallel_for(cpu, int64_t{batch} * tiles, kTilesPerWake, [&](int64_t task) {
    const int first = int(task % tiles) * tile;
    vectorised<Real>([&] { visit(int(task / tiles), first, at_most(size - first, tile)); });
  });
}

template <class T, class Real>
void decode_cells(const Cpu& cpu, const Assigner<Real>& loss) {
  for_each_tile<Real>(cpu, loss.batch, loss.cells, kTileCells, [&](int image, int first, int count) {
    const int64_t stride = loss.boxes.cell_stride;
    for (int side = 0; side < kSides; ++side) {
      const BinMeans<Real, kTileCells> means(loss.bins, [&](int bin, Real* logits) {
        const T* stored = loss.boxes.template at<T>(image, side * loss.bins + bin, first);
        // Runs this short end before the hardware starts to prefetch them.
        if (stride == 1 && side + 1 < kSides) prefetch(stored + loss.bins * loss.boxes.channel_stride, count);
        specialised_on(stride == 1,
                       [&] { YC_SIMD for (int at = 0; at < count; ++at) logits[at] = widen(stored[at * stride]); });
      });
      std::copy_n(means.mean, count, loss.distances(image, side) + first);
      std::copy_n(means.log_sum, count, loss.log_sums(image, side) + first);
    }
    for (int cell = first; cell < first + count; ++cell) loss.clear(loss.slot(image, cell));
  });
}

// `terms[i] = term(score) * class weight`, for a tile of scores.
template <class T, class Real, class Term>
void background_terms(const TaskAligned<Real>& loss, const ScorePlane& plane, int image, int first, int count,
                      const Term& term, Real* terms) {
  T gathered[kTileScores];
  if (!plane.contiguous) {
    for (int at = 0; at < count; ++at) gathered[at] = *plane.at<T>(image, first + at);
  }
  const T* logits = plane.contiguous ? plane.at<T>(image, first) : gathered;
  YC_SIMD for (int at = 0; at < count; ++at) terms[at] = term(widen(logits[at]));
  if (!loss.class_weights) return;
  if (const int label = plane.label(first); !plane.classes_inner && label == plane.label(first + count - 1)) {
    YC_SIMD for (int at = 0; at < count; ++at) terms[at] *= loss.class_weights[label];
  } else {
    for (int at = 0; at < count; ++at) terms[at] *= loss.class_weights[plane.label(first + at)];
  }
}

template <class T, class Real>
double background_loss(const Cpu& cpu, const TaskAligned<Real>& loss) {
  const ScorePlane plane(loss, loss.scores);
  const int64_t tiles = ceil_div(plane.size, kTileScores);
  std::vector<double> sums(loss.batch * tiles);
  for_each_tile<Real>(cpu, loss.batch, plane.size, kTileScores, [&](int image, int first, int count) {
    Real terms[kTileScores];
    background_terms<T>(
        loss, plane, image, first, count, [](Real logit) { return Logistic<Real>(logit).softplus; }, terms);
    sums[image * tiles + first / kTileScores] = sum_of(terms, count);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// Ranks a box's candidates. A window's lines are too short to vectorise, so they are queued in plain arrays first.
template <class Real>
class CandidateQueue {
 public:
  explicit CandidateQueue(const Assigner<Real>& loss) : loss_(loss), best_(loss.topk) {}

  void take_best(int row) {
    const TrueBox<Real> box = loss_.true_boxes[row];
    std::fill(best_.begin(), best_.end(), 0);
    int count = 0;
    for (int head = 0; head < loss_.heads; ++head) {
      const Grid<Real> grid = loss_.grid[head];
      const CellWindow window = box.window[head];
      for (int line = window.line; line < window.line + window.lines; ++line) {
        for (int column = window.column; column < window.column + window.columns; ++column) {
          push(count, box, grid.cell(line, column), grid.centre(line, column));
          if (++count == kCapacity) rank(row, box.image, std::exchange(count, 0));
        }
      }
    }
    rank(row, box.image, count);
    for (const RankKey key : best_) {
      if (key != 0) loss_.take(loss_.slot(box.image, index_of(key)), row, exchange_max);
    }
  }

 private:
  static constexpr int kCapacity = 256, kVector = 16;

  const Assigner<Real> loss_;  // a copy, which the stores below cannot alias
  std::vector<RankKey> best_;
  int cell_[kCapacity];
  Real predicted_[kSides][kCapacity] = {}, truth_[kSides][kCapacity] = {}, logit_[kCapacity] = {};

  void push(int at, const TrueBox<Real>& box, int cell, Centre<Real> centre) {
    const Sides<Real> predicted = loss_.predicted(box.image, cell), truth = centre.distances_to(box.corners);
    cell_[at] = cell;
    logit_[at] = loss_.scores.template get<Real>(box.image, box.label, cell);
    for (int side = 0; side < kSides; ++side) {
      predicted_[side][at] = predicted.of[side];
      truth_[side][at] = truth.of[side];
    }
  }

  void rank(int row, int image, int count) {
    const auto sides = [](const Real(&of)[kSides][kCapacity], int at) {
      return Sides<Real>{{of[0][at], of[1][at], of[2][at], of[3][at]}};
    };
    Real overlaps[kCapacity], ranks[kCapacity];
    const int whole_vectors = ceil_div(count, kVector) * kVector;  // stale lanes cost less than a scalar tail
    YC_SIMD for (int at = 0; at < whole_vectors; ++at) {
      const Alignment<Real> alignment = loss_.metric(sides(predicted_, at), sides(truth_, at), logit_[at]);
      overlaps[at] = alignment.overlap;
      ranks[at] = alignment.rank;
    }
    for (int at = 0; at < count; ++at) {
      loss_.offer(loss_.slot(image, cell_[at]), row, overlaps[at], exchange_max);
      const RankKey key = rank_key(float(ranks[at]), cell_[at]);
      if (key > best_.back()) insert_key(best_.data(), loss_.topk, key, exchange_max);
    }
  }
};

template <class Real, class Visit>
void for_each_assigned(const TaskAligned<Real>& loss, int image, int first, int count, const Visit& visit) {
  const long long* assigned = loss.assigned + loss.slot(image, 0);
  for (int cell = first; cell < first + count; ++cell) {
    if (assigned[cell] != kUnassigned) visit(cell);
  }
}

using Sums = std::array<double, kAlignedSums>;

template <class Real>
Sums match_image(const Assigner<Real>& loss, int image, const std::vector<int>& rows) {
  CandidateQueue<Real> queue(loss);
  for (const int row : rows) queue.take_best(row);
  for_each_assigned(loss, image, 0, loss.cells, [&](int cell) { loss.settle(image, cell, exchange_max); });
  Sums sums = {};
  for_each_assigned(loss, image, 0, loss.cells, [&](int cell) {
    if (loss.set_target_score(image, cell)) Match<Real>(loss, image, cell).add_to(sums.data());
  });
  return sums;
}

template <class Real>
void forward(const Cpu& cpu, Assigner<Real> loss, const TaskAlignedResults& results) {
  std::vector<TrueBox<Real>> true_boxes(loss.targets.count);
  std::vector<RankKey> finalists(true_boxes.size() * loss.second_topk);
  const std::unique_ptr<RankKey[]> closest(new RankKey[int64_t{loss.batch} * loss.cells]);
  loss.true_boxes = true_boxes.data(), loss.finalists = finalists.data(), loss.closest = closest.get();

  std::vector<std::vector<int>> image_rows(loss.batch);
  bool any_bad_row = false;
  for (int row = 0; row < loss.targets.count; ++row) {
    loss.prepare(row);
    any_bad_row |= true_boxes[row].bad;
    if (true_boxes[row].candidates > 0) image_rows[true_boxes[row].image].push_back(row);
  }

  Sums sums = {};
  visit_storage<Real>(loss.scores,
                      [&](auto type) { sums[kAlignedClass] = background_loss<decltype(type)>(cpu, loss); });
  visit_storage<Real>(loss.boxes, [&](auto type) { decode_cells<decltype(type)>(cpu, loss); });
  std::vector<Sums> image_sums(loss.batch);
  parallel_for(cpu, loss.batch, 1, [&](int64_t image) {
    vectorised<Real>([&] { image_sums[image] = match_image(loss, int(image), image_rows[image]); });
  });
  for (const Sums& image : image_sums)
    std::transform(sums.begin(), sums.end(), image.begin(), sums.begin(), std::plus());
  write_results(loss, sums.data(), any_bad_row, results.parts.as<Real>(), results.weighted_parts.as<Real>());
}

template <class T, class Real>
void write_background(const Cpu& cpu, const TaskAligned<Real>& loss, const AlignedBackward<Real>& grads) {
  const ScorePlane plane(loss, loss.scores), grad_plane(loss, grads.scores);
  const Real scale = grads.scale(loss, kAlignedClass);
  prefer_huge_pages(grads.scores.data, sizeof(T) * loss.batch * plane.size);
  for_each_tile<Real>(cpu, loss.batch, plane.size, kTileScores, [&](int image, int first, int count) {
    Real slopes[kTileScores];
    const auto slope = [scale](Real logit) { return background_slope(logit) * scale; };
    background_terms<T>(loss, plane, image, first, count, slope, slopes);
    if (grad_plane.contiguous) {
      T* grad = grad_plane.at<T>(image, first);
      YC_SIMD for (int at = 0; at < count; ++at) grad[at] = narrow<T>(slopes[at]);
    } else {
      for (int at = 0; at < count; ++at) *grad_plane.at<T>(image, first + at) = narrow<T>(slopes[at]);
    }
  });
}

template <class T, class Real>
void write_matches(const Cpu& cpu, const TaskAligned<Real>& loss, const AlignedBackward<Real>& grads) {
  const int channels = kSides * loss.bins;
  prefer_huge_pages(grads.boxes.data, sizeof(T) * loss.batch * channels * loss.cells);
  for_each_tile<Real>(cpu, loss.batch, loss.cells, kTileCells, [&](int image, int first, int count) {
    // Zeroed a tile at a time, so that the matches' scattered stores find their lines in the cache.
    const int64_t stride = grads.boxes.cell_stride;
    for (int channel = 0; channel < channels; ++channel) {
      T* grad = grads.boxes.template at<T>(image, channel, first);
      specialised_on(stride == 1, [&] {
        for (int at = 0; at < count; ++at) grad[at * stride] = T{};
      });
    }
    for_each_assigned(loss, image, first, count,
                      [&](int cell) { Match<Real>(loss, image, cell).template write_gradients<T>(grads); });
  });
}

template <class Real>
void backward(const Cpu& cpu, const TaskAligned<Real>& loss, const TaskAlignedGradients& tensors) {
  const AlignedBackward<Real> grads(tensors);
  visit_storage<Real>(loss.scores, [&](auto type) { write_background<decltype(type)>(cpu, loss, grads); });
  visit_storage<Real>(loss.boxes, [&](auto type) { write_matches<decltype(type)>(cpu, loss, grads); });
}

}  // namespace

void task_aligned_forward(const Cpu& cpu, const TaskAlignedCall& call, const TaskAlignedResults& results) {
  visit_task_aligned(call, [&](const auto& loss) { forward(cpu, Assigner(loss, call.options), results); });
}

void task_aligned_backward(const Cpu& cpu, const TaskAlignedCall& call, const TaskAlignedGradients& grads) {
  visit_task_aligned(call, [&](const auto& loss) { backward(cpu, loss, grads); });
}

}  // namespace yolo
