// Runs a CUDA grid on one CPU thread: blocks in turn, and a block's threads as fibers, both in shuffled order.
#pragma once

#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;

  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// The pretend GPU reads these through ctypes.
struct EmulatorCounts {
  int64_t launches, syncs;
};

extern "C" __attribute__((visibility("default"))) EmulatorCounts emulator_counts;

namespace emulator {

// Throws if the launch breaks one of CUDA's limits, or if its threads deadlock.
void run_grid(dim3 grid, int threads, const std::function<void()>& kernel);

// Waits for the block; returns how many threads passed true. `site` tells barriers apart.
int block_barrier(bool vote, int site);

// Waits for the warp; returns the values of its 32 lanes.
const uint64_t* warp_exchange(uint64_t value);

// Now and then lets another thread run first.
void maybe_yield();

// The block's shared memory for `owner`, poisoned at first use.
void* shared_memory(const void* owner, size_t bytes);

}  // namespace emulator
