// Sorting distinct keys. The sorts are the project's own, because a device-wide one of CUB's takes 10 s to compile for
// each architecture.
#pragma once

#include "cuda/device.cuh"

namespace yolo {

// `warp_read` for a value of any size.
template <class T>
YC_DEVICE T warp_read_words(const T& value, int from_lane) {
  struct Words {
    uint32_t word[sizeof(T) / 4];
  } words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.word) word = warp_read(word, from_lane);
  return bit_cast<T>(words);
}

// Bitonic sort of the first `count` threads' keys; returns the key that belongs to this thread. `staging` holds a key
// for each thread, and the block has at least `count` threads, rounded up to a power of two.
template <class Key>
YC_DEVICE Key sort_keys(Key key, int count, Key* staging) {
  const int own = thread_index();
  if (own >= count) key = ~Key{0};
  for (int run = 2; run / 2 < count; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      Key other;
      if (distance >= kWarp) {
        staging[own] = key;
        __syncthreads();  // or a thread could read its partner's key before it is staged
        other = staging[own ^ distance];
        __syncthreads();  // or the next step could overwrite a key that has not been read
      } else {
        other = warp_read_words(key, lane_index() ^ distance);
      }
      const bool wants_smaller = ((own & run) == 0) == ((own & distance) == 0);
      if ((other < key) == wants_smaller) key = other;
    }
  }
  return key;
}

constexpr int kMergeThreads = 256;

// Merges each pair of sorted runs, a thread to a key. Its place is that in its own run plus the smaller keys in the
// other.
template <class Key>
__global__ void __launch_bounds__(kMergeThreads) merge_runs(const Key* from, Key* to, int count, int run) {
  const int index = blockIdx.x * kMergeThreads + thread_index();
  if (index >= count) return;
  const Key key = from[index];
  const int own_first = index & ~(run - 1), other_first = own_first ^ run;
  int low = 0, high = clamp(count - other_first, 0, run);
  while (low < high) {
    const int middle = (low + high) / 2;
    if (from[other_first + middle] < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  to[at_most(own_first, other_first) + index - own_first + low] = key;
}

// `keys` holds sorted runs whose length is `run`, a power of two. Returns `keys` or `spare`, whichever ends up sorted.
template <class Key>
Key* launch_merges(const Gpu& gpu, Key* keys, Key* spare, int count, int run) {
  for (; run < count; run *= 2) {
    launch(gpu, merge_runs<Key>, ceil_div(count, kMergeThreads), kMergeThreads, keys, spare, count, run);
    std::swap(keys, spare);
  }
  return keys;
}

}  // namespace yolo
