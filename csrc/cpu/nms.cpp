// Greedy NMS: a radix sort, then each class against its own kept boxes, classes in parallel.
#include <numeric>

#include "core/suppression/ranking.h"
#include "cpu/kept_boxes.h"

namespace yolo {
namespace {

template <class Key>
struct Keyed {
  Key key;
  int index;
};

// Stable, a byte at a time, skipping the bytes in which all keys agree.
template <class Key>
void radix_sort(std::vector<Keyed<Key>>& items) {
  Key varying = 0;
  for (const auto& item : items) varying |= item.key ^ items[0].key;
  std::vector<Keyed<Key>> spare(items.size());
  for (size_t shift = 0; shift < 8 * sizeof(Key); shift += 8) {
    if ((varying >> shift & 255) == 0) continue;
    int starts[256] = {};
    for (const auto& item : items) ++starts[item.key >> shift & 255];
    std::exclusive_scan(starts, starts + 256, starts, 0);
    for (const auto& item : items) spare[starts[item.key >> shift & 255]++] = item;
    items.swap(spare);
  }
}

template <class Real>
int suppress(const Cpu& cpu, const ScoredBoxes<Real>& input) {
  const int count = input.count;
  std::vector<Keyed<typename Ranking<Real>::Bits>> ranked(count);
  for (int index = 0; index < count; ++index) ranked[index] = {Ranking<Real>::falling(input.score(index)), index};
  radix_sort(ranked);

  // Ranks by class, and within a class still by score.
  std::vector<Keyed<uint64_t>> grouped(count);
  for (int rank = 0; rank < count; ++rank) {
    grouped[rank] = {input.labels ? uint64_t(input.labels[ranked[rank].index]) : 0, rank};
  }
  if (input.labels) radix_sort(grouped);
  std::vector<int> starts = {0};
  for (int at = 1; at <= count; ++at) {
    if (at == count || grouped[at].key != grouped[at - 1].key) starts.push_back(at);
  }

  std::vector<char> survives(count);
  const int64_t groups = starts.size() - 1;
  parallel_for(cpu, groups, 1 + groups * 1024 / count, [&](int64_t group) {
    vectorised<Real>([&] {
      KeptBoxes<Real> kept;
      for (int at = starts[group]; at < starts[group + 1]; ++at) {
        const int rank = grouped[at].index;
        survives[rank] = kept.offer(input.corners(ranked[rank].index), input.threshold);
      }
    });
  });

  int kept = 0;
  for (int rank = 0; rank < count; ++rank) {
    input.keep[kept] = ranked[rank].index;
    kept += survives[rank];
  }
  return kept;
}

}  // namespace

int nms(const Cpu& cpu, const NmsCall& call) {
  return visit_scored_boxes(call, [&](const auto& input) { return suppress(cpu, input); });
}

}  // namespace yolo
