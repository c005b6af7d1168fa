#include "cpu/inference/memory.h"

#include <algorithm>
#include <new>
#include <vector>

#include "cpu/memory.h"

namespace yolo {
namespace {

constexpr int64_t kMaxKeptFloats = 4 << 20;  // in one block; larger ones get huge pages, whose faults are few

struct KeptBlock {
  Floats data;  // free while nobody else holds it
  int64_t count;
};

}  // namespace

Floats allocate_floats(int64_t count) {
  constexpr std::align_val_t kLine{64};
  float* data = static_cast<float*>(operator new(count * sizeof(float), kLine));
  prefer_huge_pages(data, count * sizeof(float));
  return Floats(data, [](float* owned) { operator delete(owned, kLine); });
}

Floats borrow_floats(int64_t count) {
  if (count > kMaxKeptFloats) return allocate_floats(count);
  thread_local std::vector<KeptBlock> kept;
  // Always the first that is free, so that the same few stay in the cache.
  auto block = std::find_if(kept.begin(), kept.end(), [](const KeptBlock& each) { return each.data.use_count() == 1; });
  if (block == kept.end()) return kept.emplace_back(KeptBlock{allocate_floats(count), count}).data;
  if (block->count < count) *block = {allocate_floats(count), count};
  return block->data;
}

}  // namespace yolo
