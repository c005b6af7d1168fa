// Batch norm + activation + residual on channels_last activations.
//
// A thread keeps one 16-byte pack of channels, with their parameters in registers, and walks down the rows. Channel
// counts or addresses that do not suit a pack go one channel to a thread. A reduction writes one partial result for
// each block and channel, and the last block of each column of blocks merges those in a fixed order.
// Bytes: forward reads x twice and writes y; backward reads x and the upstream gradient twice and writes dx.
#include "cuda/norm_tiling.cuh"

namespace yolo {
namespace {

// Each thread prepares one of the block's channels, then all fetch their own pack's.
template <class Real, int kSize>
YC_DEVICE void load_affine(const ChannelTiling& tiling, const Normalisation<Real>& norm,
                           Affine<Real> (&affine)[kSize]) {
  auto& staged = shared<Affine<Real>[kSize][kWarp]>();
  const int pack = tiling.pack_in_block(), own = tiling.row_in_block();
  if (own < kSize) staged[own][pack] = norm[at_most(tiling.first_channel(kSize) + own, tiling.channels - 1)];
  __syncthreads();  // or a thread could fetch a channel that another has yet to prepare
#pragma unroll
  for (int index = 0; index < kSize; ++index) affine[index] = staged[index][pack];
}

template <class T, class P, class Real = RealOf<T>>
__global__ void __launch_bounds__(kThreads, 2)
    sum_moments(const ChannelTiling tiling, const Reduction<Moments<Real>> reduction, const StatisticsOutput output) {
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
    sum_gradients(const ChannelTiling tiling, const Reduction<GradientSums<Real>> reduction,
                  const GradientOutput<Real> output, const Function activation, const T* input,
                  const ChannelSlice upstream) {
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
    write_output(const ChannelTiling tiling, const Normalisation<Real> norm, const Function activation, const T* input,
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
    write_input_gradient(const ChannelTiling tiling, const GradientOutput<Real> sums, const Function activation,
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
  const ChannelTiling tiling(norm.matrix, P::kSize, kMapping);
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
    const ChannelTiling tiling(output.matrix, P::kSize, kReducing);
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
    const ChannelTiling reducing(matrix, P::kSize, kReducing), mapping(matrix, P::kSize, kMapping);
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
