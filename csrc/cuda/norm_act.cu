// Batch norm + leaky ReLU + residual on channels_last activations.
//
// A thread keeps one 16-byte pack of channels, with their parameters in registers, and walks down the rows; a block is
// up to 32 packs wide. Channel counts or addresses that do not suit a pack go one channel to a thread.
// Reductions write two sums per block and channel, which a small second launch adds in a fixed order.
// Bytes: forward reads x twice and writes y; backward reads x and the upstream gradient twice and writes dx.
#include "core/norm/norm_act.h"
#include "cuda/device.cuh"

namespace yolo {
namespace {

constexpr int kThreads = 256, kRowsInFlight = 4;
constexpr int kMostReducingBlocks = 512, kMostMappingBlocks = 2048;

struct Sheet {
  int64_t rows;
  int channels, block_width;  // in packs: a power of two
  dim3 grid;

  Sheet(Matrix matrix, int pack_size, int most_blocks) : rows(matrix.rows), channels(matrix.channels), block_width(1) {
    const int packs = channels / pack_size;
    while (block_width < at_most(packs, kWarp)) block_width *= 2;
    grid.x = ceil_div(packs, block_width);
    const int64_t wanted = ceil_div(rows, kThreads / block_width * kRowsInFlight * 2);
    grid.y = unsigned(at_most<int64_t>(wanted, ceil_div(most_blocks, at_least(grid.x, 1u))));
  }

  YC_DEVICE int pack_in_block() const { return thread_index() & (block_width - 1); }
  YC_DEVICE int first_channel(int pack_size) const { return (blockIdx.x * block_width + pack_in_block()) * pack_size; }
  YC_DEVICE int first_row() const { return (blockIdx.y * kThreads + thread_index()) / block_width; }

  // Calls `visit(offset, first's pack, second's pack)` for the thread's rows. `second` may be null.
  template <class P, class T, class Visit>
  YC_DEVICE void walk(const T* first, const T* second, const Visit& visit) const {
    const int64_t step = int64_t{gridDim.y * kThreads / block_width} * channels, end = rows * channels;
    for (int64_t base = int64_t{first_row()} * channels + first_channel(P::kSize); base < end;
         base += step * kRowsInFlight) {
      P a[kRowsInFlight] = {}, b[kRowsInFlight] = {};
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        if (base + row * step < end) a[row] = load_pack<P>(first + base + row * step);
        if (base + row * step < end && second) b[row] = load_pack<P>(second + base + row * step);
      }
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        if (base + row * step < end) visit(base + row * step, a[row], b[row]);
      }
    }
  }
};

// Each thread prepares one of the block's channels, then all fetch their own pack's.
template <class Real, int kSize>
YC_DEVICE void load_affine(const Sheet& sheet, const Normalisation<Real>& norm, Affine<Real> (&affine)[kSize]) {
  auto& staged = shared<Affine<Real>[kSize][kWarp]>();
  const int pack = sheet.pack_in_block(), own = thread_index() / sheet.block_width;
  if (own < kSize) staged[own][pack] = norm[at_most(sheet.first_channel(kSize) + own, sheet.channels - 1)];
  __syncthreads();
#pragma unroll
  for (int index = 0; index < kSize; ++index) affine[index] = staged[index][pack];
}

// Adds up the threads of each channel and writes `block_sums[blockIdx.y, channel]`.
template <int kSize>
YC_DEVICE void write_block_sums(const Sheet& sheet, Sums (&sums)[kSize], Sums* block_sums) {
  auto& staged = shared<Sums[kSize][kThreads]>();
#pragma unroll
  for (int own = 0; own < kSize; ++own) staged[own][thread_index()] = sums[own];
  __syncthreads();
  if (thread_index() >= sheet.block_width * kSize) return;
  const int pack = sheet.pack_in_block(), own = thread_index() / sheet.block_width;
  Sums total = {};
  for (int thread = pack; thread < kThreads; thread += sheet.block_width) total += staged[own][thread];
  const int channel = sheet.first_channel(kSize) + own;
  if (channel < sheet.channels) block_sums[int64_t{blockIdx.y} * sheet.channels + channel] = total;
}

template <class T, class P>
__global__ void __launch_bounds__(kThreads, 2)
    sum_moments(const Sheet sheet, const T* input, Sums* block_sums, int64_t* batches_tracked) {
  using Real = RealOf<T>;
  if (batches_tracked && blockIdx.x == 0 && blockIdx.y == 0 && thread_index() == 0) ++*batches_tracked;
  const int channel = sheet.first_channel(P::kSize);
  Sums sums[P::kSize] = {};
  if (channel < sheet.channels && sheet.first_row() < sheet.rows) {
    const P pivot = load_pack<P>(input + channel);
    const P nearby = load_pack<P>(input + int64_t{sheet.first_row()} * sheet.channels + channel);
    Real first[P::kSize] = {}, second[P::kSize] = {};
    int count = 0;
    sheet.walk<P, T>(input, nullptr, [&](int64_t, const P& x, const P&) {
      ++count;
#pragma unroll
      for (int own = 0; own < P::kSize; ++own) {
        const Real distance = widen(x.value[own]) - widen(nearby.value[own]);
        first[own] += distance, second[own] += distance * distance;
      }
    });
#pragma unroll
    for (int own = 0; own < P::kSize; ++own) {
      sums[own] = rebase({first[own], second[own]}, count, widen(nearby.value[own]), widen(pivot.value[own]));
    }
  }
  write_block_sums(sheet, sums, block_sums);
}

template <class T, class P, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads, 2) sum_gradients(const Sheet sheet, const Normalisation<Real> norm,
                                                             const T* input, const T* upstream, Sums* block_sums) {
  const int channel = sheet.first_channel(P::kSize);
  Sums sums[P::kSize] = {};
  Affine<Real> affine[P::kSize];
  load_affine(sheet, norm, affine);
  if (channel < sheet.channels) {
    Real first[P::kSize] = {}, second[P::kSize] = {};
    sheet.walk<P>(input, upstream, [&](int64_t, const P& x, const P& grad) {
#pragma unroll
      for (int own = 0; own < P::kSize; ++own) {
        const Real value = widen(x.value[own]),
                   gated = affine[own].gate(value, widen(grad.value[own]), norm.negative_slope);
        first[own] += gated, second[own] += gated * (value - affine[own].mean);
      }
    });
#pragma unroll
    for (int own = 0; own < P::kSize; ++own) sums[own] = {first[own], second[own]};
  }
  write_block_sums(sheet, sums, block_sums);
}

// A warp per channel.
template <class Output>
__global__ void __launch_bounds__(kThreads, 2)
    finish_sums(const Output output, const Sums* block_sums, int blocks, int channels) {
  const int channel = blockIdx.x * (kThreads / kWarp) + warp_index();
  if (channel >= channels) return;
  Sums sums = {};
#pragma unroll 4
  for (int block = lane_index(); block < blocks; block += kWarp)
    sums += block_sums[int64_t{block} * channels + channel];
  sums = {warp_sum(sums.first), warp_sum(sums.second)};
  if (lane_index() == 0) output.finish(channel, sums);
}

template <class T, class P, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads, 2)
    write_output(const Sheet sheet, const Normalisation<Real> norm, const T* input, const T* residual, T* output) {
  const int channel = sheet.first_channel(P::kSize);
  Affine<Real> affine[P::kSize];
  load_affine(sheet, norm, affine);
  if (channel >= sheet.channels) return;
  sheet.walk<P>(input, residual, [&](int64_t offset, P x, const P& added) {
#pragma unroll
    for (int own = 0; own < P::kSize; ++own) {
      x.value[own] =
          narrow<T>(affine[own].activate(widen(x.value[own]), norm.negative_slope) + widen(added.value[own]));
    }
    store_pack(output + offset, x);
  });
}

template <class T, class P, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads, 2)
    write_input_gradient(const Sheet sheet, const Normalisation<Real> norm, const Correction<Real>* corrections,
                         const T* input, const T* upstream, T* input_grad) {
  const int channel = sheet.first_channel(P::kSize);
  Affine<Real> affine[P::kSize];
  load_affine(sheet, norm, affine);
  if (channel >= sheet.channels) return;
  Correction<Real> correction[P::kSize];
#pragma unroll
  for (int own = 0; own < P::kSize; ++own) correction[own] = corrections[channel + own];
  sheet.walk<P>(input, upstream, [&](int64_t offset, P x, const P& grad) {
#pragma unroll
    for (int own = 0; own < P::kSize; ++own) {
      const Real value = widen(x.value[own]),
                 gated = affine[own].gate(value, widen(grad.value[own]), norm.negative_slope);
      x.value[own] = narrow<T>(input_gradient(affine[own], correction[own], value, gated));
    }
    store_pack(input_grad + offset, x);
  });
}

// Calls `visit` with the storage type and the widest pack that suits the channels and all the addresses.
template <class Visit>
void visit_packs(const Tensor& input, std::initializer_list<const void*> others, const Visit& visit) {
  visit_dtype(input.dtype, [&](auto type) {
    using T = decltype(type);
    bool packed = input.size[1] % Pack<T>::kSize == 0 && misalignment(static_cast<const T*>(input.data)) == 0;
    for (const void* address : others) packed &= misalignment(static_cast<const T*>(address)) == 0;
    packed ? visit(type, Pack<T>{}) : visit(type, Pack<T, 1>{});
  });
}

template <class Output>
void launch_finish(const Gpu& gpu, const Sheet& sheet, const Output& output, const Sums* block_sums) {
  launch(gpu, finish_sums<Output>, ceil_div(sheet.channels, kThreads / kWarp), kThreads, output, block_sums,
         int(sheet.grid.y), sheet.channels);
}

}  // namespace

void batch_statistics(const Gpu& gpu, const StatisticsCall& call) {
  visit_packs(call.input, {}, [&](auto type, auto pack) {
    using T = decltype(type);
    using P = decltype(pack);
    const StatisticsOutput output(call);
    const Sheet sheet(output.matrix, P::kSize, kMostReducingBlocks);
    Sums* block_sums;
    Workspace().reserve(block_sums, int64_t{sheet.grid.y} * sheet.channels).allocate(gpu);
    launch(gpu, sum_moments<T, P>, sheet.grid, kThreads, sheet, static_cast<const T*>(call.input.data), block_sums,
           output.batches_tracked);
    launch_finish(gpu, sheet, output, block_sums);
  });
}

void norm_act(const Gpu& gpu, const NormActCall& call) {
  visit_packs(call.input, {call.residual.data, call.output.data}, [&](auto type, auto pack) {
    using T = decltype(type);
    using P = decltype(pack);
    const Normalisation<RealOf<T>> norm(call);
    const Sheet sheet(norm.matrix, P::kSize, kMostMappingBlocks);
    launch(gpu, write_output<T, P>, sheet.grid, kThreads, sheet, norm, static_cast<const T*>(call.input.data),
           call.residual.as<T>(), call.output.as<T>());
  });
}

void norm_act_backward(const Gpu& gpu, const NormActGradientCall& call) {
  visit_packs(call.forward.input, {call.forward.output.data, call.input_grad.data}, [&](auto type, auto pack) {
    using T = decltype(type);
    using P = decltype(pack);
    const Matrix matrix(call.forward.input);
    const Sheet reducing(matrix, P::kSize, kMostReducingBlocks), mapping(matrix, P::kSize, kMostMappingBlocks);
    Sums* block_sums;
    Correction<RealOf<T>>* corrections;
    Workspace()
        .reserve(block_sums, int64_t{reducing.grid.y} * matrix.channels)
        .reserve(corrections, matrix.channels)
        .allocate(gpu);
    const GradientOutput<RealOf<T>> output(call, corrections);
    const T *input = static_cast<const T*>(call.forward.input.data), *upstream = call.forward.output.as<T>();
    launch(gpu, sum_gradients<T, P>, reducing.grid, kThreads, reducing, output.norm, input, upstream, block_sums);
    launch_finish(gpu, reducing, output, block_sums);
    launch(gpu, write_input_gradient<T, P>, mapping.grid, kThreads, mapping, output.norm, corrections, input, upstream,
           call.input_grad.as<T>());
  });
}

}  // namespace yolo
