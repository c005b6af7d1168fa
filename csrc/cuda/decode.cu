// Decode of all heads in one launch, forward and backward.
//
// A block moves a tile of rows through shared memory, where it has the layout of the decoded rows. On the head's side,
// threads follow whichever of rows and channels is closer in memory, so both sides coalesce in every layout. One thread
// per row does the four box channels, which keeps the sigmoid loop free of branches.
// Bytes: forward reads the heads and writes the rows; backward reads both and writes the heads' gradient.
#include "calls/heads.h"
#include "core/common/decode.h"
#include "cuda/device.cuh"

namespace yolo {
namespace {

constexpr int kThreads = 256, kLoadsInFlight = 4;

template <class Real>
struct DecodeStorage {
  static constexpr int kCapacity = 64 * 88 * sizeof(float) / sizeof(Real);  // 64 rows of COCO's 85 channels
  alignas(16) Real values[kCapacity + Pack<Real>::kSize];
  int64_t head_offset[kThreads], grad_offset[kThreads];
};

// Rows too long for 32 of them to fit in a tile are cut into equal spans of channels.
struct TileShape {
  Divisor rows, span;
  int spans;

  TileShape(int channels, int capacity) {
    spans = channels <= capacity / kWarp ? 1 : ceil_div(channels, 88);
    span = Divisor(ceil_div(channels, spans));
    spans = ceil_div(channels, span.value);
    rows = Divisor(at_most(capacity / span.value / kWarp * kWarp, kThreads));
  }
};

// `to` and `from` have the same misalignment.
template <class Real>
YC_DEVICE void copy_flat(Real* to, const Real* from, int count) {
  constexpr int kSize = Pack<Real>::kSize;
  const int lead = at_most((kSize - misalignment(to)) % kSize, count), tail = count - (count - lead) % kSize;
  if (thread_index() < lead) to[thread_index()] = from[thread_index()];
#pragma unroll 4
  for (int at = lead + thread_index() * kSize; at < tail; at += kThreads * kSize) {
    store_pack(to + at, load_pack<Pack<Real>>(from + at));
  }
  if (tail + thread_index() < count) to[tail + thread_index()] = from[tail + thread_index()];
}

template <class Real>
YC_DEVICE void copy_rows(Real* to, int to_pitch, const Real* from, int from_pitch, int rows, int width) {
  if (to_pitch == from_pitch) return copy_flat(to, from, rows * width);
  for (int row = warp_index(); row < rows; row += kThreads / kWarp) {
    for (int at = lane_index(); at < width; at += kWarp) {
      to[int64_t{row} * to_pitch + at] = from[int64_t{row} * from_pitch + at];
    }
  }
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    decode_kernel(const __grid_constant__ Heads<T> heads, const __grid_constant__ HeadGradients<T> grads,
                  const __grid_constant__ Tiling tiling, const TileShape shape, RealOf<T>* all_rows) {
  using Real = RealOf<T>;
  auto& storage = shared<DecodeStorage<Real>>();
  const Tile tile = tiling[blockIdx.x / shape.spans];
  const Head<T>& head = heads.head[tile.head];
  const HeadView<T>& grad = grads.view[tile.head];
  const int channels = heads.channels, pitch = shape.span.value;
  const int first_channel = blockIdx.x % shape.spans * pitch, width = at_most(channels - first_channel, pitch);
  Real* rows = all_rows + int64_t{heads.slot(tile.image, head.first_row + tile.first)} * channels + first_channel;
  Real* values = storage.values + misalignment(rows);

  const bool has_row = thread_index() < tile.count;
  const Place own = {tile.image, tile.head, head.cell(tile.first + thread_index())};
  storage.head_offset[thread_index()] = head.view.offset(own.image, own.cell);
  if constexpr (kBackward) {
    storage.grad_offset[thread_index()] = grad.offset(own.image, own.cell);
    copy_rows(values, pitch, rows, channels, tile.count, width);
  }
  __syncthreads();

  const T* source = head.view.data;
  const int64_t channel_stride = head.view.channel_stride;
  const bool along_channels = channel_stride <= head.view.column_stride;
  const Divisor fastest = along_channels ? shape.span : shape.rows;
  const int steps = along_channels ? tile.count * pitch : width * shape.rows.value;
  for (int base = thread_index(); base < steps; base += kThreads * kLoadsInFlight) {
    T logit[kLoadsInFlight];
    int row[kLoadsInFlight], column[kLoadsInFlight];
    bool active[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int step = base + load * kThreads, slow = fastest.quotient(step), fast = step - slow * fastest.value;
      row[load] = along_channels ? slow : fast;
      column[load] = along_channels ? fast : slow;
      const int channel = first_channel + column[load];
      active[load] = row[load] < tile.count && column[load] < width && channel >= kObjectness;
      logit[load] = active[load] ? source[storage.head_offset[row[load]] + channel * channel_stride] : T{};
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      if (!active[load]) continue;
      const Term<Real> probability = sigmoid_term(widen(logit[load]));
      Real& value = values[row[load] * pitch + column[load]];
      if constexpr (kBackward) {
        const Channels<T> out = {grad.data + storage.grad_offset[row[load]], grad.channel_stride};
        out.set(first_channel + column[load], value * probability.slope);
      } else {
        value = probability.value;
      }
    }
  }

  if (has_row && first_channel == 0) {
    const Decoded<Real> decoded = decode_box(heads, own);
    const Channels<Real> staged = {values + thread_index() * pitch, 1};
    if constexpr (kBackward) {
      set_box_channels(channels_at(grad, own.image, own.cell), box_channels(staged) * decoded.slope);
    } else {
      set_box_channels(staged, decoded.box);
    }
  }

  if constexpr (!kBackward) {
    __syncthreads();
    copy_rows(rows, channels, values, pitch, tile.count, width);
  }
}

template <bool kBackward, class T>
void launch_decode(const Gpu& gpu, const Heads<T>& heads, Buffer rows, const Tensors& grads) {
  const TileShape shape(heads.channels, DecodeStorage<RealOf<T>>::kCapacity);
  const Tiling tiling(heads, shape.rows.value);
  launch(gpu, decode_kernel<T, kBackward>, tiling.total * shape.spans, kThreads, heads, HeadGradients<T>(heads, grads),
         tiling, shape, rows.as<RealOf<T>>());
}

}  // namespace

void decode(const Gpu& gpu, const Spec& spec, const Tensors& tensors, Buffer rows) {
  visit_heads(gpu, spec, tensors, [&](const auto& heads) { launch_decode<false>(gpu, heads, rows, {}); });
}

void decode_backward(const Gpu& gpu, const Spec& spec, const Tensors& tensors, Buffer upstream, const Tensors& grads) {
  visit_heads(gpu, spec, tensors, [&](const auto& heads) { launch_decode<true>(gpu, heads, upstream, grads); });
}

}  // namespace yolo
