// NMS: a radix sort, then each class by itself, classes in parallel.
#include <numeric>

#include "core/suppression/scored_boxes.h"
#include "cpu/parallel.h"
#include "cpu/suppressor.h"

namespace yolo {
namespace {

// Sorts `indices` by `key_of(index)`: stably, a byte at a time, skipping the bytes in which all keys agree.
template <class KeyFunction>
void radix_sort(std::vector<int>& indices, const KeyFunction& key_of) {
  using Key = decltype(key_of(0));
  struct Item {
    Key key;
    int index;
  };
  const size_t count = indices.size();
  const std::unique_ptr<Item[]> storage(new Item[2 * count]);
  Item *items = storage.get(), *spare = items + count;
  Key varying = 0;
  for (size_t at = 0; at < count; ++at) {
    items[at] = {key_of(indices[at]), indices[at]};
    varying |= items[at].key ^ items[0].key;
  }
  for (size_t shift = 0; shift < 8 * sizeof(Key); shift += 8) {
    if ((varying >> shift & 255) == 0) continue;
    int starts[256] = {};
    for (size_t at = 0; at < count; ++at) ++starts[items[at].key >> shift & 255];
    std::exclusive_scan(starts, starts + 256, starts, 0);
    for (size_t at = 0; at < count; ++at) spare[starts[items[at].key >> shift & 255]++] = items[at];
    std::swap(items, spare);
  }
  for (size_t at = 0; at < count; ++at) indices[at] = items[at].index;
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
      for (int at = starts[group]; at < starts[group + 1]; ++at) {
        survives[grouped[at]] = suppressor.offer(overlap, input.coordinates(grouped[at]));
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
