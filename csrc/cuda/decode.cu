// Decode of all heads in one launch, forward and backward.
//
// A block moves a tile of rows through shared memory, where it has the layout of the decoded rows. On the head's side,
// threads lie along whichever of rows and channels is closer in memory and walk the other, so both sides coalesce in
// every layout and an element costs no division. One thread per row does the four box channels, which keeps the sigmoid
// loop free of branches.
// Bytes: forward reads the heads and writes the rows; backward reads both and writes the heads' gradient.
#include "calls/heads.h"
#include "core/common/decode.h"
#include "cuda/device.cuh"

namespace yolo {
namespace {

// A full tile is 64 rows, 22 elements for each thread. Four such blocks fit in the 100 KB of a consumer card.
constexpr int kThreads = 256, kLoadsInFlight = 11, kWidestSpan = 87;

template <class Real>
constexpr int kTileElements = 64 * kWidestSpan * sizeof(float) / sizeof(Real);

template <class Real, bool kBackward>
struct DecodeStorage {
  alignas(16) Real values[kTileElements<Real> + Pack<Real>::kSize];
  int64_t step_offsets[1 + kBackward][kThreads];  // WalkedHead's tables: of the head, and of its gradient
};

// Long rows are cut into equal spans of channels.
struct TileShape {
  Divisor spans, span, rows;
  int pitch;  // of rows in shared memory

  TileShape(int channels, int capacity) : spans(ceil_div(channels, kWidestSpan)) {
    span = Divisor(ceil_div(channels, spans.value));
    spans = Divisor(ceil_div(channels, span.value));
    // Whole, unpadded rows leave in one flat copy. That is worth a bank conflict of up to eight ways.
    pitch = spans.value == 1 && channels % 16 != 0 ? channels : span.value | 1;
    int most_rows = kThreads;
    while (most_rows * pitch > capacity) most_rows /= 2;
    rows = Divisor(most_rows);
  }
};

// A thread's share of a tile's sigmoids: it keeps one row and steps through channels, or the other way round.
struct Walk {
  bool keeps_row;
  int kept, first, step, end;
  int kept_pitch, step_pitch;  // in shared memory

  // `box_channels` of the tile's `width` are left out.
  YC_DEVICE Walk(const TileShape& shape, bool along_rows, int rows, int width, int box_channels)
      : keeps_row(along_rows), kept_pitch(along_rows ? shape.pitch : 1), step_pitch(along_rows ? 1 : shape.pitch) {
    const Divisor side_by_side = along_rows ? shape.rows : shape.span;
    const int group = side_by_side.quotient(thread_index());
    kept = thread_index() - group * side_by_side.value;
    step = side_by_side.quotient(kThreads);
    first = along_rows ? group + box_channels : group;
    const bool has_work = along_rows ? kept < rows : group < step && kept >= box_channels && kept < width;
    end = !has_work ? 0 : along_rows ? width : rows;
  }
};

// The elements of a head along a Walk. The block shares a table of each step's offset, in bytes to save a shift.
template <class T>
class WalkedHead {
 public:
  // `row_offset` is that of the tile's row `thread_index() % rows`. Fills this thread's entry of `table`.
  YC_DEVICE WalkedHead(const Walk& walk, const HeadView<T>& view, int64_t row_offset, int first_channel, int64_t* table)
      : table_(table) {
    const int64_t channel_offset =
        (first_channel + (walk.keeps_row ? thread_index() : walk.kept)) * view.channel_stride;
    table[thread_index()] = (walk.keeps_row ? channel_offset : row_offset) * sizeof(T);
    kept_ = reinterpret_cast<char*>(view.data + (walk.keeps_row ? row_offset : channel_offset));
  }

  YC_DEVICE T& operator[](int index) const { return *reinterpret_cast<T*>(kept_ + table_[index]); }

 private:
  char* kept_;
  const int64_t* table_;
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
#pragma unroll 3
    for (int at = lane_index(); at < width; at += kWarp) {
      to[int64_t{row} * to_pitch + at] = from[int64_t{row} * from_pitch + at];
    }
  }
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads, sizeof(RealOf<T>) == 4 ? 4 : 1)
    decode_kernel(const __grid_constant__ Heads<T> heads, const __grid_constant__ HeadGradients<T> grads,
                  const __grid_constant__ Tiling tiling, const __grid_constant__ TileShape shape, RealOf<T>* all_rows) {
  using Real = RealOf<T>;
  auto& storage = shared<DecodeStorage<Real, kBackward>>();
  const Tile tile = tiling[shape.spans.quotient(blockIdx.x)];
  const Head<T>& head = heads.head[tile.head];
  const HeadView<T>& grad = grads.view[tile.head];
  const int channels = heads.channels, first_channel = shape.spans.remainder(blockIdx.x) * shape.span.value;
  const int width = at_most(channels - first_channel, shape.span.value);
  Real* rows = all_rows + int64_t{heads.slot(tile.image, head.first_row + tile.first)} * channels + first_channel;
  Real* values = storage.values + misalignment(rows);

  const Place own = {tile.image, tile.head, head.cell(tile.first + shape.rows.remainder(thread_index()))};
  const int64_t own_offset = head.view.offset(own.image, own.cell);
  const int64_t own_grad_offset = kBackward ? grad.offset(own.image, own.cell) : 0;
  // Read now and used last, so that no thread waits for them.
  const bool has_box = thread_index() < tile.count && first_channel == 0;
  T box_logits[kBoxChannels] = {};
  if (has_box) Channels<T>{head.view.data + own_offset, head.view.channel_stride}.read(box_logits);

  const Walk walk(shape, head.view.column_stride < head.view.channel_stride, tile.count, width,
                  first_channel == 0 ? kBoxChannels : 0);
  const WalkedHead<T> source(walk, head.view, own_offset, first_channel, storage.step_offsets[0]);
  const WalkedHead<T> target =
      kBackward ? WalkedHead<T>(walk, grad, own_grad_offset, first_channel, storage.step_offsets[kBackward]) : source;
  if constexpr (kBackward) copy_rows(values, shape.pitch, rows, channels, tile.count, width);
  __syncthreads();  // or offsets and upstream gradients would be read before other threads have written them

  Real* staged = values + walk.kept * walk.kept_pitch;
  for (int next = walk.first; next < walk.end;) {
    T logit[kLoadsInFlight];
    int index[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load, next += walk.step) {
      // Steps past the end repeat the thread's first, so that nothing branches.
      index[load] = next < walk.end ? next : walk.first;
      logit[load] = source[index[load]];
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const Term<Real> probability = sigmoid_term(widen(logit[load]));
      Real& value = staged[index[load] * walk.step_pitch];
      if constexpr (kBackward) {
        target[index[load]] = narrow<T>(value * probability.slope);
      } else {
        value = probability.value;
      }
    }
  }

  if (has_box) {
    const Decoded<Real> decoded = decode_box(heads, own, box_channels(Channels<T>{box_logits, 1}));
    const Channels<Real> row = {values + thread_index() * shape.pitch, 1};
    if constexpr (kBackward) {
      set_box_channels(Channels<T>{grad.data + own_grad_offset, grad.channel_stride},
                       box_channels(row) * decoded.slope);
    } else {
      set_box_channels(row, decoded.box);
    }
  }

  if constexpr (!kBackward) {
    __syncthreads();  // or rows would leave before other threads have filled them
    copy_rows(rows, channels, values, shape.pitch, tile.count, width);
  }
}

template <bool kBackward, class T>
void launch_decode(const Gpu& gpu, const Heads<T>& heads, Buffer rows, const Tensors& grads) {
  const TileShape shape(heads.channels, kTileElements<RealOf<T>>);
  const Tiling tiling(heads, shape.rows.value);
  launch(gpu, decode_kernel<T, kBackward>, tiling.total * shape.spans.value, kThreads, heads,
         HeadGradients<T>(heads, grads), tiling, shape, rows.as<RealOf<T>>());
}

}  // namespace

void decode(const Gpu& gpu, const Spec& spec, const Tensors& tensors, Buffer rows) {
  visit_heads(gpu, spec, tensors, [&](const auto& heads) { launch_decode<false>(gpu, heads, rows, {}); });
}

void decode_backward(const Gpu& gpu, const Spec& spec, const Tensors& tensors, Buffer upstream, const Tensors& grads) {
  visit_heads(gpu, spec, tensors, [&](const auto& heads) { launch_decode<true>(gpu, heads, upstream, grads); });
}

}  // namespace yolo
