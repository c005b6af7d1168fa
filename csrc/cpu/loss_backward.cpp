// The backward pass of a loss: the background a cache-sized chunk at a time, then the matched anchors.
#include "core/losses/background_gradient.h"
#include "cpu/chain.h"

namespace yolo {
namespace {

template <class T>
void write_background(const Cpu& cpu, const RecipeBase<T>& recipe, RealOf<T> upstream, const FlatGradients<T>& flat) {
  for (const FlatHead<T>& head : flat.head) prefer_huge_pages(head.data, head.elements * sizeof(T));
  parallel_for(cpu, flat.chunks, 8, [&](int64_t index) {
    const Chunk chunk = flat[int(index)];
    const FlatHead<T> head = flat.head[chunk.head];
    memset(head.data + chunk.begin, 0, (chunk.end - chunk.begin) * sizeof(T));
    const RealOf<T> scale = upstream * recipe.objectness_scale[chunk.head];
    const RealOf<T>* slopes = recipe.state.objectness_slope;
    // Along the fastest axis, elements and slots both advance by constant steps.
    const Divisor axis = head.extent[0];
    const int64_t step = head.inner.value == 1 ? head.period : 1;
    for (int rank = head.ranks_before(chunk.begin), end = head.ranks_before(chunk.end); rank < end;) {
      const int length = at_most(axis.value - axis.remainder(rank), end - rank);
      T* to = head.data + head.objectness_element(rank);
      const RealOf<T>* from = slopes + head.slot(rank);
      for (int at = 0; at < length; ++at) to[at * step] = narrow<T>(from[int64_t{at} * head.slot_stride[0]] * scale);
      rank += length;
    }
  });
}

// Not inlined: it is scalar, so one copy serves all instruction sets.
template <class Recipe, class T>
__attribute__((noinline)) void write_box(const Recipe& recipe, Place at, int entry, RealOf<T> upstream,
                                         Channels<T> grad) {
  set_box_channels(grad, recipe.matched_box(at, entry).slope * upstream);
}

template <class Recipe, class T = typename Recipe::Scalar, class Real = RealOf<T>>
void backward(const Cpu& cpu, const Recipe& recipe, const LossUpstream<typename Recipe::Real>& upstream,
              const Tensors& tensors) {
  const HeadGradients<T> grads(recipe.heads, tensors);
  write_background(cpu, recipe, upstream[kObjectnessPart], FlatGradients<T>(recipe.heads, grads));
  const int classes = recipe.heads.classes;
  parallel_for(cpu, ceil_div(recipe.entries, kEntriesPerTask), 1, [&](int64_t task) {
    std::vector<T> stored(classes);
    vectorised<Real>([&] {
      for_each_chain<true>(recipe, int(task), [&](Place at, int entry, const Real* slopes) {
        const Channels<T> grad = channels_at(grads.view[at.head], at.image, at.cell);
        const Real scale = upstream[kClassPart] * recipe.class_scale(at.head);
        for (int label = 0; label < classes; ++label) stored[label] = narrow<T>(slopes[label] * scale);
        copy_strided(grad.data + kFirstClass * grad.stride, grad.stride, stored.data(), 1, classes);
        write_box(recipe, at, entry, upstream[kBoxPart], grad);
      });
    });
  });
}

}  // namespace

void yolo_loss_backward(const Cpu& cpu, const YoloLossCall& call, const LossParts& upstream, const Tensors& grads) {
  visit_recipe(cpu, call, [&](const auto& recipe) { backward(cpu, recipe, {upstream, recipe.weight}, grads); });
}

void ratio_loss_backward(const Cpu& cpu, const RatioLossCall& call, Buffer total_grad, const Tensors& grads) {
  const LossParts upstream = {total_grad, {}, {}, {}};
  visit_recipe(call, [&](const auto& recipe) { backward(cpu, recipe, {upstream, recipe.weight}, grads); });
}

}  // namespace yolo
