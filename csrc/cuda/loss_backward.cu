// The backward pass of a loss: two launches for all heads, bound by writing the dense gradient.
//
// 1. write_background, a block per 32 KB of gradient: zeroes it in 16-byte stores, then adds the saved objectness
//    slopes while those lines are still in L2, so that each goes to memory once. It does not read the heads.
// 2. write_matched, a warp per chain: recomputes the box and class gradients of the few matched anchors.
#include "core/losses/background_gradient.h"
#include "core/losses/loss.h"
#include "cuda/chain.cuh"

namespace yolo {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;

template <class T>
__global__ void __launch_bounds__(kThreads) write_background(const __grid_constant__ RecipeBase<T> recipe,
                                                             const __grid_constant__ LossUpstream<RealOf<T>> upstream,
                                                             const __grid_constant__ FlatGradients<T> flat) {
  constexpr int kSize = Pack<T>::kSize;
  const Chunk chunk = flat[blockIdx.x];
  const FlatHead<T>& head = flat.head[chunk.head];
  T* data = head.data + chunk.begin;  // aligned, as a new tensor is
  const int count = int(chunk.end - chunk.begin), tail = count - count % kSize;
  for (int at = thread_index() * kSize; at < tail; at += kThreads * kSize) store_pack(data + at, Pack<T>{});
  if (tail + thread_index() < count) data[tail + thread_index()] = T{};

  const RealOf<T> scale = upstream[kObjectnessPart] * recipe.objectness_scale[chunk.head];
  const int first_rank = head.ranks_before(chunk.begin), end_rank = head.ranks_before(chunk.end);
  __syncthreads();
  for (int rank = first_rank + thread_index(); rank < end_rank; rank += kThreads) {
    head.data[head.objectness_element(rank)] = narrow<T>(recipe.state.objectness_slope[head.slot(rank)] * scale);
  }
}

template <class Recipe, class T = typename Recipe::Scalar>
__global__ void __launch_bounds__(kThreads, 2)
    write_matched(const __grid_constant__ Recipe recipe, const __grid_constant__ LossUpstream<RealOf<T>> upstream,
                  const __grid_constant__ HeadGradients<T> grads) {
  using Real = RealOf<T>;
  const int entry = blockIdx.x * kWarps + warp_index();
  if (entry >= recipe.entries || !recipe.state.starts_chain(entry)) return;
  const Place at = recipe.heads.place(recipe.state.entry_slot[entry]);
  const Channels<T> grad = channels_at(grads.view[at.head], at.image, at.cell);
  const Real scale = upstream[kClassPart] * recipe.class_scale(at.head);
  for_each_class_of_lane(recipe, at, entry,
                         [&](int label, Term<Real> term) { grad.set(kFirstClass + label, term.slope * scale); });
  if (lane_index() == 0) set_box_channels(grad, recipe.matched_box(at, entry).slope * upstream[kBoxPart]);
}

template <class Recipe, class T = typename Recipe::Scalar>
void launch_backward(const Gpu& gpu, const Recipe& recipe, const LossUpstream<typename Recipe::Real>& upstream,
                     const Tensors& tensors) {
  const HeadGradients<T> grads(recipe.heads, tensors);
  const FlatGradients<T> flat(recipe.heads, grads);
  launch(gpu, write_background<T>, flat.chunks, kThreads, static_cast<const RecipeBase<T>&>(recipe), upstream, flat);
  launch(gpu, write_matched<Recipe>, ceil_div(recipe.entries, kWarps), kThreads, recipe, upstream, grads);
}

}  // namespace

void yolo_loss_backward(const Gpu& gpu, const YoloLossCall& call, const LossParts& upstream, const Tensors& grads) {
  visit_recipe(gpu, call, [&](const auto& recipe) { launch_backward(gpu, recipe, {upstream, recipe.weight}, grads); });
}

void ratio_loss_backward(const Gpu& gpu, const RatioLossCall& call, Buffer total_grad, const Tensors& grads) {
  const LossParts upstream = {total_grad, {}, {}, {}};
  visit_recipe(call, [&](const auto& recipe) { launch_backward(gpu, recipe, {upstream, recipe.weight}, grads); });
}

}  // namespace yolo
