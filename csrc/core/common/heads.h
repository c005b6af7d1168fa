// What the channels of a model's heads mean. Where they lie is in head_layout.h.
#pragma once

#include "core/common/head_layout.h"

namespace yolo {

constexpr int kBoxChannels = 4;
// In heads that have objectness, as all with anchors do.
constexpr int kObjectness = kBoxChannels, kFirstClass = kObjectness + 1;

// The channels of a row: a box, objectness if the model has it, and the classes.
struct ChannelRoles {
  int classes;
  bool has_objectness;

  YC_INLINE int first_class() const { return has_objectness ? kFirstClass : kBoxChannels; }
};

template <class Real>
struct Size {
  Real w, h;
};

// How one head's box logits become pixels.
template <class Real>
struct HeadScale {
  Real stride = 1, scale_xy = 1;
  int first_anchor = 0;  // among the anchors of all heads
};

template <class T>
struct Heads : HeadLayout<T>, ChannelRoles {
  using Real = RealOf<T>;

  HeadScale<Real> scale[kMaxHeads];
  bool square = false;
  Table<Size<Real>, 16> anchor_sizes;

  // With strides of one and no anchor sizes: decoded rows, or heads whose anchors come from elsewhere.
  Heads(const Tensors& tensors, ChannelRoles roles)
      : HeadLayout<T>(tensors, roles.first_class() + roles.classes), ChannelRoles(roles) {
    for (int index = 1; index < this->count; ++index) {
      scale[index].first_anchor = scale[index - 1].first_anchor + this->head[index - 1].anchors;
    }
  }

  // `sizes` must outlive this object.
  template <class Backend>
  Heads(const Backend& backend, const Spec& spec, const Tensors& tensors, std::vector<Size<Real>>& sizes)
      : Heads(tensors, {spec.classes, true}) {
    for (int index = 0; index < this->count; ++index) {
      expect_as_traced(this->head[index].anchors == int(spec.anchors.at(index).size()));
      scale[index].stride = Real(spec.strides[index]);
      scale[index].scale_xy = Real(spec.scale_xy[index]);
      for (const auto& size : spec.anchors[index]) sizes.push_back({Real(size[0]), Real(size[1])});
    }
    square = spec.square;
    anchor_sizes = {backend, sizes};
  }

  int anchor_count() const { return scale[this->count - 1].first_anchor + this->head[this->count - 1].anchors; }

  YC_INLINE Size<Real> anchor(int of_head, int index) const {
    return anchor_sizes[scale[of_head].first_anchor + index];
  }
};

// Calls `visit` with the Heads of the tensors' type.
template <class Backend, class Visit>
void visit_heads(const Backend& backend, const Spec& spec, const Tensors& tensors, const Visit& visit) {
  visit_dtype(tensors[0].dtype, [&](auto type) {
    using T = decltype(type);
    std::vector<Size<RealOf<T>>> sizes;
    visit(Heads<T>(backend, spec, tensors, sizes));
  });
}

template <class Visit>
void visit_heads(const Tensors& tensors, ChannelRoles roles, const Visit& visit) {
  visit_dtype(tensors[0].dtype, [&](auto type) { visit(Heads<decltype(type)>(tensors, roles)); });
}

}  // namespace yolo
