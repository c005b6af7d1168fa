// From the four box logits of an anchor to its box.
#pragma once

#include "core/common/heads.h"

namespace yolo {

constexpr int kMaxSizeLogit = 15;

template <class Real>
struct Box {
  Real x, y, w, h;
};

template <class Real>
struct Corners {
  Real x1, y1, x2, y2;
};

template <class Real>
YC_INLINE Corners<Real> corners_of(Box<Real> box) {
  return {box.x - box.w / 2, box.y - box.h / 2, box.x + box.w / 2, box.y + box.h / 2};
}

template <class T>
YC_INLINE Box<RealOf<T>> box_channels(Channels<T> channels) {
  return {channels[0], channels[1], channels[2], channels[3]};
}

template <class T>
YC_INLINE void set_box_channels(Channels<T> channels, Box<RealOf<T>> box) {
  channels.set(0, box.x);
  channels.set(1, box.y);
  channels.set(2, box.w);
  channels.set(3, box.h);
}

template <class Real>
YC_INLINE Box<Real> operator*(Box<Real> a, Box<Real> b) {
  return {a.x * b.x, a.y * b.y, a.w * b.w, a.h * b.h};
}

template <class Real>
YC_INLINE Box<Real> operator*(Box<Real> box, Real factor) {
  return box * Box<Real>{factor, factor, factor, factor};
}

template <class Real>
YC_INLINE Term<Real> sigmoid_term(Real logit) {
  const Real value = sigmoid(logit);
  return {value, value * (1 - value)};
}

// The centre's distance from the cell's corner, in cells.
template <class Real>
YC_INLINE Term<Real> centre_offset(Real logit, Real scale_xy) {
  const Term<Real> unit = sigmoid_term(logit);
  return {rounded_product(scale_xy, unit.value) - (scale_xy - 1) / 2, scale_xy * unit.slope};
}

// A side, in anchor sides: exp(t), or (2σ(t))² with derivative 2 (2σ)² (1 − σ).
template <class Real>
YC_INLINE Term<Real> side_factor(Real logit, bool square) {
  const bool outside = fabs(logit) > kMaxSizeLogit;
  const Real growth = exponential(choose(outside, copysign(Real(kMaxSizeLogit), logit), logit));
  const Real complement = reciprocal(1 + growth), doubled = 2 * growth * complement;
  const Real value = choose(square, doubled * doubled, growth);
  const Real slope = choose(square, 2 * value * complement, growth);
  return {value, choose(outside, Real(0), slope)};
}

// A box, and the derivative of each coordinate by its own logit.
template <class Real>
struct Decoded {
  Box<Real> box, slope;
};

template <class Real>
struct Decoder {
  Real stride, scale_xy;
  bool square;

  YC_INLINE Decoded<Real> operator()(Box<Real> logits, Size<Real> anchor, int column, int line) const {
    const Term<Real> x = centre_offset(logits.x, scale_xy), y = centre_offset(logits.y, scale_xy);
    const Term<Real> w = side_factor(logits.w, square), h = side_factor(logits.h, square);
    return {{rounded_product(x.value + Real(column), stride), rounded_product(y.value + Real(line), stride),
             rounded_product(w.value, anchor.w), rounded_product(h.value, anchor.h)},
            {x.slope * stride, y.slope * stride, w.slope * anchor.w, h.slope * anchor.h}};
  }
};

template <class T>
YC_INLINE Decoder<RealOf<T>> decoder_of(const Heads<T>& heads, int head) {
  return {heads.scale[head].stride, heads.scale[head].scale_xy, heads.square};
}

// For box logits that have been read already.
template <class T>
YC_INLINE Decoded<RealOf<T>> decode_box(const Heads<T>& heads, Place at, Box<RealOf<T>> logits) {
  return decoder_of(heads, at.head)(logits, heads.anchor(at.head, at.cell.anchor), at.cell.column, at.cell.line);
}

template <class T>
YC_INLINE Decoded<RealOf<T>> decode_box(const Heads<T>& heads, Place at) {
  return decode_box(heads, at, box_channels(heads.logits(at)));
}

}  // namespace yolo
