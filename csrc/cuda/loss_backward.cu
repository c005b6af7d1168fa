// The backward pass of a loss: two launches for all heads, bound by writing the dense gradient.
//
// 1. write_background, a block per 32 KB of gradient: zeroes it in 16-byte stores, then adds the saved objectness
//    slopes while those lines are still in L2, so that each goes to memory once. It does not read the heads.
// 2. write_matched: recomputes the box and class gradients of the few matched anchors, as chain.cuh deals them.
#include "core/losses/background_gradient.h"
#include "core/losses/loss.h"
#include "cuda/chain.cuh"

namespace yolo {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;

// The saved slopes of every 256th rank from `first`. Twelve cover an objectness plane of 52 x 52 cells.
template <class T>
struct Slopes {
  static constexpr int kInFlight = 12;
  RealOf<T> value[kInFlight];

  YC_DEVICE void load(const FlatHead<T>& head, const RealOf<T>* saved, int first, int end) {
#pragma unroll
    for (int step = 0; step < kInFlight && first + step * kThreads < end; ++step) {
      value[step] = saved[head.slot(first + step * kThreads)];
    }
  }

  YC_DEVICE void store(const FlatHead<T>& head, RealOf<T> scale, int first, int end) const {
#pragma unroll
    for (int step = 0; step < kInFlight && first + step * kThreads < end; ++step) {
      head.data[head.objectness_element(first + step * kThreads)] = narrow<T>(value[step] * scale);
    }
  }
};

template <class T, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads)
    write_background(const __grid_constant__ RecipeBase<T> recipe, const __grid_constant__ LossUpstream<Real> upstream,
                     const __grid_constant__ FlatGradients<T> flat) {
  const Chunk chunk = flat[blockIdx.x];
  const FlatHead<T> head = flat.head[chunk.head];
  // The loads go first: behind the stores they would wait for a memory system that is full.
  const int end = head.ranks_before(chunk.end);
  int first = head.ranks_before(chunk.begin) + thread_index();
  Slopes<T> slopes;
  slopes.load(head, recipe.state.objectness_slope, first, end);

  constexpr int kSize = Pack<T>::kSize;
  T* data = head.data + chunk.begin;  // aligned, as a new tensor is
  const int count = int(chunk.end - chunk.begin), tail = count - count % kSize;
#pragma unroll
  for (int step = 0; step < FlatGradients<T>::kChunkElements / (kThreads * kSize); ++step) {
    const int at = (step * kThreads + thread_index()) * kSize;
    if (at < tail) store_pack(data + at, Pack<T>{});
  }
  if (tail + thread_index() < count) data[tail + thread_index()] = T{};
  __syncthreads();  // or another thread's zero could land on a slope

  while (first < end) {
    slopes.store(head, upstream[kObjectnessPart] * recipe.objectness_scale[chunk.head], first, end);
    first += at_most(Slopes<T>::kInFlight * kThreads, end - first);
    slopes.load(head, recipe.state.objectness_slope, first, end);
  }
}

template <class Recipe, class T = typename Recipe::Scalar, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads, sizeof(Real) == 4 ? 2 : 1)
    write_matched(const __grid_constant__ Recipe recipe, const __grid_constant__ LossUpstream<Real> upstream,
                  const __grid_constant__ HeadGradients<T> grads) {
  const auto grad_at = [&](Place at) { return channels_at(grads.view[at.head], at.image, at.cell); };
  const Real box_upstream = upstream[kBoxPart], class_upstream = upstream[kClassPart];
  const Chain own = chain_of_lane(recipe, blockIdx.x * kWarps + warp_index(), gridDim.x * kWarps);
  if (own.entry != kNone) {
    const Place at = recipe.heads.place(own.slot);
    set_box_channels(grad_at(at), recipe.matched_box(at, own.entry).slope * box_upstream);
  }
  for_each_class_of_lane(recipe, own, [&](Place at, int label, Term<Real> term) {
    grad_at(at).set(kFirstClass + label, term.slope * (class_upstream * recipe.class_scale(at.head)));
  });
}

template <class Recipe, class T = typename Recipe::Scalar>
void launch_backward(const Gpu& gpu, const Recipe& recipe, const LossUpstream<typename Recipe::Real>& upstream,
                     const Tensors& tensors) {
  const HeadGradients<T> grads(recipe.heads, tensors);
  const FlatGradients<T> flat(recipe.heads, grads);
  launch(gpu, write_background<T>, flat.chunks, kThreads, static_cast<const RecipeBase<T>&>(recipe), upstream, flat);
  if (recipe.entries == 0) return;
  launch(gpu, write_matched<Recipe>, count_chain_blocks(recipe.entries, kThreads), kThreads, recipe, upstream, grads);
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
