// How the norm kernels walk a [rows, channels] matrix, and reduce its columns.
#pragma once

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
struct ChannelTiling {
  int64_t rows;
  int channels, width_shift = 0;  // a block is 2^width_shift packs wide
  dim3 grid;

  ChannelTiling(Matrix matrix, int pack_size, GridLimits limits) : rows(matrix.rows), channels(matrix.channels) {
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

// Merges every thread's partial results, and hands each channel's total to `output.finish`.
template <class Partial>
struct Reduction {
  Partial* of_blocks;  // [grid.y, channels]
  Tickets tickets;

  template <int kSize, class Output>
  YC_DEVICE void finish(const ChannelTiling& tiling, const Partial (&partials)[kSize], const Output& output) const {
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

}  // namespace
}  // namespace yolo
