// Launching, and the small collectives that kernels share. Blocks are one-dimensional and made of whole warps.
#pragma once

#include "calls/backend.h"
#include "core/common/arithmetic.h"
#include "core/common/indexing.h"
#include "cuda/primitives.cuh"

#define YC_DEVICE __device__ __forceinline__

namespace yolo {

constexpr int kWarp = 32;

// Throws an error that says what to do about it.
void check(cudaError_t status);

constexpr int kStreamSlots = 64;

// A number below kStreamSlots that no other stream has, or -1 if none is left or the stream is being captured.
int stream_slot(const Gpu& gpu);

// Waits for the stream.
int read_back(const Gpu& gpu, const int* value);

template <class... Parameters, class... Arguments>
void launch(const Gpu& gpu, void (*kernel)(Parameters...), dim3 grid, int threads, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0) return;
  enqueue(kernel, grid, threads, gpu.stream, arguments...);
  check(cudaGetLastError());
}

inline void fill_bytes(const Gpu& gpu, void* data, int byte, size_t bytes) {
  check(cudaMemsetAsync(data, byte, bytes, static_cast<cudaStream_t>(gpu.stream)));
}

// Several arrays from one allocation: reserve them all, then allocate.
class Workspace {
 public:
  template <class T>
  Workspace& reserve(T*& array, int64_t count) {
    placements_.push_back([&array, offset = bytes_](char* base) { array = reinterpret_cast<T*>(base + offset); });
    bytes_ += ceil_div(count * sizeof(T), 256) * 256;
    return *this;
  }

  void allocate(const Gpu& gpu) const {
    char* base = static_cast<char*>(gpu.allocate(bytes_));
    for (const auto& place : placements_) place(base);
  }

 private:
  size_t bytes_ = 0;
  std::vector<std::function<void(char*)>> placements_;
};

// Values that move in one load or store.
template <class T, int kCount = 16 / sizeof(T)>
struct alignas(sizeof(T) * kCount) Pack {
  static constexpr int kSize = kCount;
  T value[kCount];
};

// Copies go through a built-in type: nvcc splits the copy of a struct of halves into its fields.
template <class P>
using WordOf = std::conditional_t<sizeof(P) == 16, uint4, P>;

template <class P, class T>
YC_DEVICE P load_pack(const T* address) {
  return bit_cast<P>(*reinterpret_cast<const WordOf<P>*>(address));
}

template <class P, class T>
YC_DEVICE void store_pack(T* address, P pack) {
  *reinterpret_cast<WordOf<P>*>(address) = bit_cast<WordOf<P>>(pack);
}

// `read_fresh` for a struct that is aligned to its widest word.
template <class T>
YC_DEVICE T read_fresh_struct(const T* address) {
  using Word = std::conditional_t<alignof(T) == 16, uint4, unsigned long long>;
  Pack<Word, sizeof(T) / sizeof(Word)> words;
#pragma unroll
  for (int word = 0; word < words.kSize; ++word)
    words.value[word] = read_fresh(reinterpret_cast<const Word*>(address) + word);
  return bit_cast<T>(words);
}

// How many elements `address` lies past a 16-byte boundary.
template <class T>
YC_INLINE int misalignment(const T* address) {
  return int(reinterpret_cast<uintptr_t>(address) % 16 / sizeof(T));
}

YC_DEVICE int thread_index() { return int(threadIdx.x); }
YC_DEVICE int lane_index() { return thread_index() % kWarp; }
YC_DEVICE int warp_index() { return thread_index() / kWarp; }
YC_DEVICE unsigned earlier_lanes() { return (1u << lane_index()) - 1; }

// Every lane gets the same sum, added in a fixed order.
template <class T>
YC_DEVICE T warp_sum(T value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += warp_read(value, lane_index() ^ distance);
  return value;
}

// The sum over this lane and those before it.
YC_DEVICE int warp_running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = warp_read(value, at_least(lane_index() - distance, 0));
    if (lane_index() >= distance) value += before;
  }
  return value;
}

// For all threads of a block. `draw_ticket` counts the block with an atomic, and says whether it was the last. In that
// block, `read_fresh` then sees what the others wrote before this call.
template <class DrawTicket>
YC_DEVICE bool is_last_block(const DrawTicket& draw_ticket) {
  __syncthreads();  // or the ticket could be drawn before another thread of this block has written
  bool last = false;
  if (thread_index() == 0) {
    __threadfence();  // or the last block could see the ticket without those writes
    last = draw_ticket();
    if (last) __threadfence();  // or it could read values from before the ticket
  }
  return __syncthreads_or(last);
}

}  // namespace yolo
