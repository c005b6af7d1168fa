// Stands in for csrc/cuda/primitives.cuh and for the little of the CUDA runtime that the kernels use.
#pragma once

#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>

#include "fibers.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __syncthreads() emulator::block_barrier(false, __LINE__)
#define __syncthreads_count(vote) emulator::block_barrier(vote, __LINE__)
#define __syncthreads_or(vote) (emulator::block_barrier(vote, __LINE__) > 0)
#define CUDART_VERSION 0

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __threadfence() {}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

#define YC_ATOMIC(name, result)                \
  template <class T>                           \
  T name(T* address, T value) {                \
    emulator::maybe_yield();                   \
    return std::exchange(*address, T(result)); \
  }

YC_ATOMIC(atomicAdd, *address + value)
YC_ATOMIC(atomicInc, *address >= value ? 0 : *address + 1)
YC_ATOMIC(atomicOr, *address | value)
YC_ATOMIC(atomicMin, std::min(*address, value))
YC_ATOMIC(atomicMax, std::max(*address, value))

using cudaStream_t = void*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion
};
enum { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor, cudaMemcpyDeviceToHost };

inline const char* cudaGetErrorString(cudaError_t) { return "emulated failure"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return ++emulator_counts.syncs, cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return *value = 9, cudaSuccess; }

// Odd streams are being captured.
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };

inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatus(reinterpret_cast<uintptr_t>(stream) % 2), cudaSuccess;
}

inline cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  return *id = reinterpret_cast<uintptr_t>(stream), cudaSuccess;
}

// Only device 0 exists. Asking for another gives the error of that number, so that tests can read its message.
inline cudaError_t cudaSetDevice(int device) { return cudaError_t(device); }

inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t) {
  return ++emulator_counts.launches, memset(data, byte, bytes), cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t) {
  return memcpy(to, from, bytes), cudaSuccess;
}

namespace yolo {

template <class... Parameters, class... Arguments>
void enqueue(void (*kernel)(Parameters...), dim3 grid, int threads, void*, const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA limits a kernel's parameters to 4 KB");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "parameters are copied as bytes");
  emulator::run_grid(grid, threads, [&] { kernel(arguments...); });
}

template <class Storage>
Storage& shared() {
  static char owner;
  return *static_cast<Storage*>(emulator::shared_memory(&owner, sizeof(Storage)));
}

inline unsigned warp_vote(bool yes) {
  const uint64_t* votes = emulator::warp_exchange(yes);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(votes[lane]) << lane;
  return lanes;
}

template <class T>
T warp_read(T value, int from_lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  memcpy(&value, emulator::warp_exchange(bits) + from_lane, sizeof(T));
  return value;
}

template <class T>
T read_fresh(const T* address) {
  return *address;
}

}  // namespace yolo
