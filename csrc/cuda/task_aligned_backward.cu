// The backward pass of the task-aligned loss: a memset of the boxes' gradient and two launches.
//
// 1. write_background, 64 bytes of scores to a thread: the gradient of every score as if no cell were matched.
// 2. write_matches, a thread per cell: the box gradients of the few matches, and the gradient of their own class.
// Bytes: the scores are read once, and both gradients are written once.
#include "cuda/task_aligned_scores.cuh"

namespace yolo {
namespace {

constexpr int kThreads = 256;
constexpr int kMatchThreads = 64;  // a match needs many registers, which a whole block holds until its last one is done

template <class T, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads)
    write_background(const __grid_constant__ TaskAligned<Real> loss,
                     const __grid_constant__ AlignedBackward<Real> grads, const __grid_constant__ ScorePlane plane,
                     const __grid_constant__ ScorePlane grad_plane, int tiles_per_image) {
  const ScoreTile<T> tile(blockIdx.x, tiles_per_image);
  const Real scale = grads.scale(loss, kAlignedClass);
  tile.for_each_pack(
      plane, loss.class_weights, [=](Real logit) { return background_slope(logit) * scale; },
      [&](int index, const Real* slopes) { tile.store(grad_plane, index, slopes); });
}

template <class T, class Real = RealOf<T>>
__global__ void __launch_bounds__(kMatchThreads)
    write_matches(const __grid_constant__ TaskAligned<Real> loss, const __grid_constant__ AlignedBackward<Real> grads) {
  const int slot = blockIdx.x * kMatchThreads + thread_index();
  if (slot < loss.batch * loss.cells && loss.assigned[slot] != kUnassigned) {
    Match<Real>(loss, slot / loss.cells, slot % loss.cells).template write_gradients<T>(grads);
  }
}

template <class Real>
void backward(const Gpu& gpu, const TaskAligned<Real>& loss, const TaskAlignedGradients& tensors) {
  const AlignedBackward<Real> grads(tensors);
  visit_storage<Real>(loss.scores, [&](auto type) {
    using T = decltype(type);
    const ScorePlane plane(loss, loss.scores), grad_plane(loss, grads.scores);
    const int tiles = ScoreTile<T>::per_image(plane, kThreads);
    launch(gpu, write_background<T>, loss.batch * tiles, kThreads, loss, grads, plane, grad_plane, tiles);
  });
  visit_storage<Real>(loss.boxes, [&](auto type) {
    using T = decltype(type);
    const int slots = loss.batch * loss.cells;
    if (slots > 0) fill_bytes(gpu, grads.boxes.data, 0, sizeof(T) * slots * kSides * loss.bins);
    launch(gpu, write_matches<T>, ceil_div(slots, kMatchThreads), kMatchThreads, loss, grads);
  });
}

}  // namespace

void task_aligned_backward(const Gpu& gpu, const TaskAlignedCall& call, const TaskAlignedGradients& grads) {
  visit_task_aligned(call, [&](const auto& loss) { backward(gpu, loss, grads); });
}

}  // namespace yolo
