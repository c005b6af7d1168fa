// Batch norm + activation + residual on channels_last activations.
//
// A thread keeps one 16-byte pack of channels, with their parameters in registers, and walks down the rows. Channel
// counts or addresses that do not suit a pack go one channel to a thread. A reduction writes one partial result for
// each block and channel, and the last block of each column of blocks merges those in a fixed order.
// Bytes: forward reads x twice and writes y; backward reads x and the upstream gradient twice and writes dx.
#include "core/norm/norm_act.h"
#include "cuda/tickets.cuh"

namespace yolo {
namespace {

constexpr int kThreads = 256, kRowsInFlight = 4;

struct GridLimits {
  int block_width, blocks;
};

// Reducing blocks are one cache line wide, and two for each of an H100's multiprocessors, so that little is left to the
// last one.
constexpr GridLimits kReducing = {8, 264}, kMapping = {32, 2112};

// How the threads of a launch cover the matrix.
struct Tiling {
  int64_t rows;
  int channels, width_shift = 0;  // a block is 2^width_shift packs wide
  dim3 grid;

  Tiling(Matrix matrix, int pack_size, GridLimits limits) : rows(matrix.rows), channels(matrix.channels) {
    const int packs = channels / pack_size;
    while (block_width() < at_most(packs, pack_size == 1 ? kWarp : limits.block_width)) ++width_shift;
    grid.x = ceil_div(packs, block_width());
    const int64_t wanted = ceil_div(rows, (kThreads >> width_shift) * kRowsInFlight);
    grid.y = unsigned(clamp<int64_t>(wanted, 1, at_least(limits.blocks / at_least(int(grid.x), 1), 1)));
  }

  YC_INLINE int block_width() const { return 1 << width_shift; }
  YC_DEVICE int pack_in_block() const { return thread_index() & (block_width() - 1); }
  YC_DEVICE int row_in_block() const { return thread_index() >> width_shift; }
  YC_DEVICE int first_row() const { return blockIdx.y * (kThreads >> width_shift) + row_in_block(); }

  YC_DEVICE int first_channel(int pack_size) const {
    return ((blockIdx.x << width_shift) + pack_in_block()) * pack_size;
  }

  // Calls `visit(offset, the input's pack, the slice's pack)` for the thread's rows. An absent slice gives zeros.
  template <class P, class T, class Visit>
  YC_DEVICE void walk(const T* input, ChannelSlice slice, const Visit& visit) const {
    using Word = WordOf<P>;  // unpacked only once all loads are under way, or each would wait for the one before
    const int step = gridDim.y * (kThreads >> width_shift), channel = first_channel(P::kSize);
    const T* sliced = static_cast<const T*>(slice.values.data);
    int64_t offset = int64_t{first_row()} * channels + channel, slice_offset = first_row() * slice.pitch + channel;
    const int64_t offset_step = int64_t{step} * channels, slice_step = step * slice.pitch;
    for (int64_t rows_left = rows - first_row(); rows_left > 0; rows_left -= step * kRowsInFlight) {
      const int reach = int(at_most<int64_t>(rows_left, step * kRowsInFlight));
      Word first[kRowsInFlight] = {}, second[kRowsInFlight] = {};
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row, slice_offset += slice_step) {
        if (row * step < reach) first[row] = *reinterpret_cast<const Word*>(input + offset + row * offset_step);
        if (row * step < reach && sliced) second[row] = *reinterpret_cast<const Word*>(sliced + slice_offset);
      }
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row, offset += offset_step) {
        if (row * step < reach) visit(offset, bit_cast<P>(first[row]), bit_cast<P>(second[row]));
      }
    }
  }
};

// Each thread prepares one of the block's channels, then all fetch their own pack's.
template <class Real, int kSize>
YC_DEVICE void load_affine(const Tiling& tiling, const Normalisation<Real>& norm, Affine<Real> (&affine)[kSize]) {
  auto& staged = shared<Affine<Real>[kSize][kWarp]>();
  const int pack = tiling.pack_in_block(), own = tiling.row_in_block();
  if (own < kSize) staged[own][pack] = norm[at_most(tiling.first_channel(kSize) + own, tiling.channels - 1)];
  __syncthreads();  // or a thread could fetch a channel that another has yet to prepare
#pragma unroll
  for (int index = 0; index < kSize; ++index) affine[index] = staged[index][pack];
}

// Merges every thread's partial results, and hands each channel's total to `output.finish`.
template <class Partial>
struct Reduction {
  Partial* of_blocks;  // [grid.y, channels]
  Tickets tickets;

  template <int kSize, class Output>
  YC_DEVICE void finish(const Tiling& tiling, const Partial (&partials)[kSize], const Output& output) const {
    auto& staged = shared<Partial[kSize][kThreads + 1]>();  // padded against bank conflicts
#pragma unroll
    for (int own = 0; own < kSize; ++own) staged[own][thread_index()] = partials[own];
    __syncthreads();  // or a channel's threads could be merged before all have written

    // From here on a thread has one channel, and every `sharers`th of its partial results.
    const int width = tiling.block_width() * kSize, sharers = kThreads / width;
    const int column = thread_index() % width, sharer = thread_index() / width, channel = blockIdx.x * width + column;
    const bool leads = sharer == 0 && channel < tiling.channels;
    Partial total = {};
#pragma unroll
    for (int turn = 0; turn < kSize; ++turn) {
      total += staged[column % kSize][((sharer + turn * sharers) << tiling.width_shift) + column / kSize];
    }
    merge_sharers(total, width);
    if (leads) of_blocks[int64_t{blockIdx.y} * tiling.channels + channel] = total;
    if (!tickets.is_last(blockIdx.x, gridDim.y)) return;

    constexpr int kLoadsInFlight = 8;
    total = {};
    for (int first = sharer; first < int(gridDim.y) && channel < tiling.channels; first += sharers * kLoadsInFlight) {
      Partial loaded[kLoadsInFlight] = {};
#pragma unroll
      for (int turn = 0, block = first; turn < kLoadsInFlight; ++turn, block += sharers) {
        if (block < int(gridDim.y))
          loaded[turn] = read_fresh_struct(of_blocks + int64_t{block} * tiling.channels + channel);
      }
#pragma unroll
      for (const Partial& each : loaded) total += each;
    }
    merge_sharers(total, width);
    if (leads) output.finish(channel, total);
  }

  // Leaves each channel's total with the first of its threads.
  YC_DEVICE static void merge_sharers(Partial& total, int width) {
    auto& staged = shared<Partial[kThreads]>();
    for (int half = kThreads / 2; half >= width; half /= 2) {
      if (thread_index() >= half && thread_index() < 2 * half) staged[thread_index()] = total;
      __syncthreads();  // or the lower half could read before the upper has written; each round has slots of its own
      if (thread_index() < half) total += staged[thread_index() + half];
    }
  }
};

template <class T, class P, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads, 2)
    sum_moments(const Tiling tiling, const Reduction<Moments<Real>> reduction, const StatisticsOutput output) {
  const T* input = static_cast<const T*>(output.input.data);
  const int channel = tiling.first_channel(P::kSize);
  Moments<Real> moments[P::kSize] = {};
  if (channel < tiling.channels && tiling.first_row() < tiling.rows) {
    const P first = load_pack<P>(input + channel);
    const P nearby = load_pack<P>(input + int64_t{tiling.first_row()} * tiling.channels + channel);
    Real distances[P::kSize] = {}, squares[P::kSize] = {};
    int count = 0;
    tiling.walk<P>(input, {}, [&](int64_t, const P& x, const P&) {
      ++count;
#pragma unroll
      for (int own = 0; own < P::kSize; ++own) {
        const Real distance = widen(x.value[own]) - widen(nearby.value[own]);
        distances[own] += distance, squares[own] += distance * distance;
      }
    });
#pragma unroll
    for (int own = 0; own < P::kSize; ++own) {
      const Real offset = widen(nearby.value[own]) - widen(first.value[own]);
      moments[own] = Moments<Real>::of_run(Real(count), offset, distances[own], squares[own]);
    }
  }
  reduction.finish(tiling, moments, output);
}

template <class T, class P, class Function, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads, 2)
    sum_gradients(const Tiling tiling, const Reduction<GradientSums<Real>> reduction, const GradientOutput<Real> output,
                  const Function activation, const T* input, const ChannelSlice upstream) {
  GradientSums<Real> sums[P::kSize] = {};
  Affine<Real> affine[P::kSize];
  load_affine(tiling, output.norm, affine);
  if (tiling.first_channel(P::kSize) < tiling.channels) {
    tiling.walk<P>(input, upstream, [&](int64_t, const P& pack, const P& grad) {
#pragma unroll
      for (int own = 0; own < P::kSize; ++own) {
        const Real x = widen(pack.value[own]),
                   g = activation.backward(affine[own].normalise(x), widen(grad.value[own]));
        sums[own] += {g, g * (x - affine[own].mean)};
      }
    });
  }
  reduction.finish(tiling, sums, output);
}

// Counts the batch too: the launch before this one reads the count in several blocks.
template <class T, class P, class Function, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads, 2)
    write_output(const Tiling tiling, const Normalisation<Real> norm, const Function activation, const T* input,
                 const ChannelSlice residual, T* output, int64_t* batches_tracked) {
  if (batches_tracked && blockIdx.x == 0 && blockIdx.y == 0 && thread_index() == 0) ++*batches_tracked;
  Affine<Real> affine[P::kSize];
  load_affine(tiling, norm, affine);
  if (tiling.first_channel(P::kSize) >= tiling.channels) return;
  tiling.walk<P>(input, residual, [&](int64_t offset, P pack, const P& added) {
#pragma unroll
    for (int own = 0; own < P::kSize; ++own) {
      const Real z = affine[own].normalise(widen(pack.value[own]));
      pack.value[own] = narrow<T>(activation.value(z) + widen(added.value[own]));
    }
    store_pack(output + offset, pack);
  });
}

template <class T, class P, class Function, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads, 2)
    write_input_gradient(const Tiling tiling, const GradientOutput<Real> sums, const Function activation,
                         const T* input, const ChannelSlice upstream, T* input_grad) {
  const int channel = tiling.first_channel(P::kSize);
  Affine<Real> affine[P::kSize];
  load_affine(tiling, sums.norm, affine);
  if (channel >= tiling.channels) return;
  Correction<Real> correction[P::kSize];
#pragma unroll
  for (int own = 0; own < P::kSize; ++own) correction[own] = sums.corrections[channel + own];
  tiling.walk<P>(input, upstream, [&](int64_t offset, P pack, const P& grad) {
#pragma unroll
    for (int own = 0; own < P::kSize; ++own) {
      const Real x = widen(pack.value[own]), g = activation.backward(affine[own].normalise(x), widen(grad.value[own]));
      pack.value[own] = narrow<T>(affine[own].input_gradient(correction[own], x, g));
    }
    store_pack(input_grad + offset, pack);
  });
}

// Calls `visit` with the storage type and the widest pack that suits the channels and all the addresses.
template <class Visit>
void visit_packs(const Tensor& input, ChannelSlice slice, Buffer output, const Visit& visit) {
  visit_dtype(input.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (!std::is_same_v<T, double>) {  // float64 is for checking, and not worth the build time
      bool packed = input.size[1] % Pack<T>::kSize == 0 && slice.pitch % Pack<T>::kSize == 0;
      for (void* data : {input.data, slice.values.data, output.data}) packed &= !misalignment(static_cast<T*>(data));
      if (packed) return visit(type, Pack<T>{});
    }
    visit(type, Pack<T, 1>{});
  });
}

template <class T, class P>
void launch_output(const Gpu& gpu, const NormActCall& call, int64_t* batches_tracked) {
  const Normalisation<RealOf<T>> norm(call.norm);
  const Tiling tiling(norm.matrix, P::kSize, kMapping);
  visit_activation<RealOf<T>>(call.norm.activation, [&](auto activation) {
    launch(gpu, write_output<T, P, decltype(activation)>, tiling.grid, kThreads, tiling, norm, activation,
           static_cast<const T*>(call.norm.input.data), call.residual, call.output.as<T>(), batches_tracked);
  });
}

}  // namespace

void batch_norm_act(const Gpu& gpu, const BatchNormActCall& call) {
  visit_packs(call.forward.norm.input, call.forward.residual, call.forward.output, [&](auto type, auto pack) {
    using T = decltype(type);
    using P = decltype(pack);
    const StatisticsOutput output(call);
    const Tiling tiling(output.matrix, P::kSize, kReducing);
    Reduction<Moments<RealOf<T>>> reduction = {nullptr, Tickets(gpu, tiling.grid.x)};
    Workspace().reserve(reduction.of_blocks, int64_t{tiling.grid.y} * tiling.channels).allocate(gpu);
    launch(gpu, sum_moments<T, P>, tiling.grid, kThreads, tiling, reduction, output);
    launch_output<T, P>(gpu, call.forward, call.batches_tracked.as<int64_t>());
  });
}

void norm_act(const Gpu& gpu, const NormActCall& call) {
  visit_packs(call.norm.input, call.residual, call.output,
              [&](auto type, auto pack) { launch_output<decltype(type), decltype(pack)>(gpu, call, nullptr); });
}

void norm_act_backward(const Gpu& gpu, const NormActGradientCall& call) {
  visit_packs(call.norm.input, call.upstream, call.input_grad, [&](auto type, auto pack) {
    using T = decltype(type);
    using P = decltype(pack);
    using Real = RealOf<T>;
    const Matrix matrix(call.norm.input);
    const Tiling reducing(matrix, P::kSize, kReducing), mapping(matrix, P::kSize, kMapping);
    Reduction<GradientSums<Real>> reduction = {nullptr, Tickets(gpu, reducing.grid.x)};
    Correction<Real>* corrections;
    Workspace()
        .reserve(reduction.of_blocks, int64_t{reducing.grid.y} * matrix.channels)
        .reserve(corrections, matrix.channels)
        .allocate(gpu);
    const GradientOutput<Real> output(call, corrections);
    const T* input = static_cast<const T*>(call.norm.input.data);
    visit_activation<Real>(call.norm.activation, [&](auto activation) {
      using Function = decltype(activation);
      launch(gpu, sum_gradients<T, P, Function>, reducing.grid, kThreads, reducing, reduction, output, activation,
             input, call.upstream);
      launch(gpu, write_input_gradient<T, P, Function>, mapping.grid, kThreads, mapping, output, activation, input,
             call.upstream, call.input_grad.as<T>());
    });
  });
}

}  // namespace yolo
