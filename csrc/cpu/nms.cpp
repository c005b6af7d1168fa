// NMS: a radix sort, then each class by itself, classes in parallel.
#include <numeric>

#include "core/suppression/scored_boxes.h"
#include "cpu/parallel.h"
#include "cpu/suppressor.h"

namespace yolo {
namespace {

constexpr int kFetchBoxes = 64;

// Sorts `indices` by `key_of(index)`: stably, a byte at a time, skipping the bytes in which all keys agree.
template <class KeyFunction>
void radix_sort(std::vector<int>& indices, const KeyFunction& key_of) {
  using Key = decltype(key_of(0));
  struct Item {
    Key key;
    int index;
  };
  const int count = int(indices.size());
  const std::unique_ptr<Item[]> storage(new Item[2 * indices.size()]);
  Item *items = storage.get(), *spare = items + count;
  const auto digit = [](Key key, size_t byte) { return key >> 8 * byte & 255; };
  int starts[sizeof(Key)][256] = {};
  for (int at = 0; at < count; ++at) {
    const Key key = key_of(indices[at]);
    items[at] = {key, indices[at]};
    for (size_t byte = 0; byte < sizeof(Key); ++byte) ++starts[byte][digit(key, byte)];
  }
  for (size_t byte = 0; byte < sizeof(Key); ++byte) {
    int* next = starts[byte];
    if (next[digit(items[0].key, byte)] == count) continue;
    std::exclusive_scan(next, next + 256, next, 0);
    for (int at = 0; at < count; ++at) {
      const Item item = items[at];
      spare[next[digit(item.key, byte)]++] = item;
    }
    std::swap(items, spare);
  }
  for (int at = 0; at < count; ++at) indices[at] = items[at].index;
}

template <class Real, class Overlap>
int suppress(const Cpu& cpu, const ScoredBoxes<Real>& input, const Overlap& overlap) {
  const int count = input.count;
  std::vector<int> ranked(count);
  std::iota(ranked.begin(), ranked.end(), 0);
  radix_sort(ranked, [&](int index) { return Ranking<Real>::falling(input.score(index)); });

  // By class, and within a class still by score.
  std::vector<int> grouped = ranked, starts = {0};
  if (input.labels) {
    radix_sort(grouped, [&](int index) { return uint64_t(input.labels[index]); });
    for (int at = 1; at < count; ++at) {
      if (input.labels[grouped[at]] != input.labels[grouped[at - 1]]) starts.push_back(at);
    }
  }
  const int64_t groups = starts.size();
  starts.push_back(count);

  std::vector<char> survives(count);  // in the order of the input
  parallel_for(cpu, groups, 1 + groups * 1024 / count, [&](int64_t group) {
    vectorised<Real>([&] {
      Suppressor<Overlap> suppressor;
      // Boxes are fetched in a loop of their own, where their cache misses overlap.
      for (int first = starts[group]; first < starts[group + 1]; first += kFetchBoxes) {
        const int fetched = at_most(starts[group + 1] - first, kFetchBoxes);
        Coordinates<Real> boxes[kFetchBoxes];
        for (int at = 0; at < fetched; ++at) boxes[at] = input.coordinates(grouped[first + at]);
        for (int at = 0; at < fetched; ++at) survives[grouped[first + at]] = suppressor.offer(overlap, boxes[at]);
      }
    });
  });

  int kept = 0;
  for (const int index : ranked) {
    input.keep[kept] = index;
    kept += survives[index];
  }
  return kept;
}

}  // namespace

int nms(const Cpu& cpu, const NmsCall& call) {
  return visit_scored_boxes(call,
                            [&](const auto& input, const auto& overlap) { return suppress(cpu, input, overlap); });
}

}  // namespace yolo
