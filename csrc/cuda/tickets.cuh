// Lets the last of a group of blocks finish their work, with no launch to clear a counter first.
//
// Counters start at zero, and the last block puts its counter back. Each stream has its own, because only one stream's
// kernels run in turn. A CUDA graph may be replayed on any stream, so it gets cleared workspace instead.
#pragma once

#include "cuda/device.cuh"

namespace yolo {
namespace {

constexpr int kGroupsPerStream = 128;

__device__ unsigned stream_counters[kStreamSlots][kGroupsPerStream];

class Tickets {
 public:
  Tickets(const Gpu& gpu, int groups) : slot_(groups <= kGroupsPerStream ? stream_slot(gpu) : -1) {
    if (slot_ >= 0) return;
    cleared_ = static_cast<unsigned*>(gpu.allocate(groups * sizeof(unsigned)));
    fill_bytes(gpu, cleared_, 0, groups * sizeof(unsigned));
  }

  YC_DEVICE bool is_last(int group, unsigned blocks) const {
    return is_last_block(
        [&] { return atomicInc((cleared_ ? cleared_ : stream_counters[slot_]) + group, blocks - 1) == blocks - 1; });
  }

 private:
  int slot_;
  unsigned* cleared_ = nullptr;
};

}  // namespace
}  // namespace yolo
