// Decode, threshold, sort and NMS for a batch: a memset and two launches, and no host sync.
//
// 1. collect_candidates, a thread per row: objectness rejects most rows before a class is read. The rest append a key
//    for each candidate to their image's list, in any order.
// 2. select_detections, a block per image: picks the best 1,024 keys still left by radix selection, sorts them, decodes
//    their boxes, drops those that clash with a kept box and settles the rest, until max_det are kept.
// Bytes: one channel a row, and all classes of the rows that pass.
#include "core/suppression/candidates.h"
#include "cuda/greedy.cuh"

namespace yolo {
namespace {

constexpr int kCollectThreads = 128;
constexpr int kDigitBits = 10;
static_assert(1 << kDigitBits == kBlockBoxes, "each thread owns one bin");

// The lists are sized for the worst case, so a batch whose lists would exceed this is taken in several groups.
constexpr int64_t kMostListBytes = int64_t{256} << 20;

template <class Real>
struct Lists {
  typename Ranking<Real>::Key* keys;  // [images, capacity]
  int* counts;                        // [images]
  Contender<Real>* kept;              // [images, most_kept]
  int64_t capacity, most_kept;
};

template <class Key>
struct SelectStorage {
  Key keys[kBlockBoxes];
  int bins[kBlockBoxes], warp_totals[kWarp], gathered;
};

template <class T, class Real = RealOf<T>>
__global__ void __launch_bounds__(kCollectThreads)
    collect_candidates(const __grid_constant__ Predictions<T> input, const Lists<Real> lists, int first_image) {
  const int row = blockIdx.x * kCollectThreads + thread_index(), classes = input.heads.classes;
  if (row >= input.heads.rows.value) return;
  const Place at = input.heads.place(first_image + blockIdx.y, row);
  const Channels<T> channels = input.heads.logits(at);
  const Real objectness = input.has_objectness ? input.probability(channels[kObjectness]) : 1;
  if (input.has_objectness && !(objectness > input.threshold)) return;

  const auto score_of = [&](int label) {
    return objectness * input.probability(channels[input.first_class() + label]);
  };
  const auto reserve = [&](int count) {
    return lists.keys + blockIdx.y * lists.capacity + atomicAdd(lists.counts + blockIdx.y, count);
  };
  if (input.multi_label) {
    // Counting first costs a second pass through L1, and saves an atomic's round trip for each class.
    int count = 0;
#pragma unroll 8
    for (int label = 0; label < classes; ++label) count += score_of(label) > input.threshold && input.wants(label);
    if (count == 0 || !input.has_box(at)) return;
    auto* keys = reserve(count);
#pragma unroll 4
    for (int label = 0; label < classes; ++label) {
      const Real score = score_of(label);
      if (score > input.threshold && input.wants(label)) *keys++ = input.key(score, row, label);
    }
    return;
  }
  Real best = -INFINITY;
  int best_label = 0;
#pragma unroll 8
  for (int label = 0; label < classes; ++label) {
    const Real score = score_of(label);
    if (score > best || score != score) best = score, best_label = label;  // nothing beats a NaN, which drops the row
  }
  if (best > input.threshold && input.wants(best_label) && input.has_box(at)) {
    *reserve(1) = input.key(best, row, best_label);
  }
}

// For when the keys from `floor` up are more than a block holds: a ceiling with half to all of a block's worth below.
template <class Real, class Key>
YC_DEVICE Key find_ceiling(const Key* keys, int count, Key floor) {
  auto& storage = shared<SelectStorage<Key>>();
  Key prefix = 0;  // the leading digits of the keys that do not all fit
  int shift = Ranking<Real>::kKeyBits;
  for (int room = kBlockBoxes; room > kBlockBoxes / 2;) {
    const int width = at_most(shift, kDigitBits);
    shift -= width;
    storage.bins[thread_index()] = 0;
    __syncthreads();
#pragma unroll 4
    for (int index = thread_index(); index < count; index += kBlockBoxes) {
      const Key key = keys[index], digits = key >> shift;
      if (key >= floor && digits >> width == prefix) atomicAdd(storage.bins + (int(digits) & ((1 << width) - 1)), 1);
    }
    __syncthreads();
    int up_to_own = warp_running_sum(storage.bins[thread_index()]);
    if (lane_index() == kWarp - 1) storage.warp_totals[warp_index()] = up_to_own;
    __syncthreads();
    up_to_own += warp_sum(lane_index() < warp_index() ? storage.warp_totals[lane_index()] : 0);
    storage.bins[thread_index()] = up_to_own;
    const int bins_that_fit = __syncthreads_count(up_to_own <= room);
    if (bins_that_fit > 0) room -= storage.bins[bins_that_fit - 1];
    prefix = prefix << width | Key(bins_that_fit);
    __syncthreads();
  }
  return prefix << shift;
}

// Gives the keys in [floor, ceiling) to the first threads, in order. Returns how many there are.
template <class Key>
YC_DEVICE int take_keys(const Key* keys, int count, Key floor, Key ceiling, Key& own) {
  auto& storage = shared<SelectStorage<Key>>();
  if (thread_index() == 0) storage.gathered = 0;
  __syncthreads();
#pragma unroll 4
  for (int index = thread_index(); index < count; index += kBlockBoxes) {
    const Key key = keys[index];
    if (key >= floor && key < ceiling) storage.keys[atomicAdd(&storage.gathered, 1)] = key;
  }
  __syncthreads();
  const int taken = storage.gathered;
  own = sort_keys(thread_index() < taken ? storage.keys[thread_index()] : 0, taken, storage.keys);
  return taken;
}

template <class T, class Real = RealOf<T>>
__global__ void __launch_bounds__(kBlockBoxes, 1)
    select_detections(const __grid_constant__ Predictions<T> input, const Selection<Real> output,
                      const Lists<Real> lists, int first_image) {
  using Key = typename Ranking<Real>::Key;
  const int image = first_image + blockIdx.x, count = lists.counts[blockIdx.x];
  const int considered = at_most(count, output.max_candidates);
  const Key* keys = lists.keys + blockIdx.x * lists.capacity;
  Contender<Real>* kept_boxes = lists.kept + blockIdx.x * lists.most_kept;

  int kept = 0;
  Key floor = 0;
  for (int done = 0; done < considered && kept < output.max_detections;) {
    const Key ceiling = count - done > kBlockBoxes ? find_ceiling<Real>(keys, count, floor) : ~Key{0};
    Key key;
    const int taken = at_most(take_keys(keys, count, floor, ceiling, key), considered - done);
    bool alive = thread_index() < taken;
    const Detection<Real> detection = alive ? detection_of(input, image, key) : Detection<Real>::padding();
    const auto own = Contender<Real>::of(detection.box, output.agnostic ? 0 : detection.label);
    if (alive) {
#pragma unroll 4
      for (int other = 0; other < kept; ++other) alive &= !own.clashes(kept_boxes[other], output.iou_threshold);
    }
    const int position = suppress_in_block(own, alive, taken, output.iou_threshold, kept, output.max_detections);
    if (position >= 0) {
      kept_boxes[position] = own;
      output.write(image, position, detection);
    }
    done += taken;
    floor = ceiling;
  }

  kept = at_most(kept, output.max_detections);
  for (int position = kept + thread_index(); position < output.max_detections; position += kBlockBoxes) {
    output.write(image, position, Detection<Real>::padding());
  }
  if (thread_index() == 0) output.counts[image] = kept;
}

template <class T, class Real>
void launch_postprocess(const Gpu& gpu, const Predictions<T>& input, const Selection<Real>& output) {
  const int batch = input.heads.batch;
  if (batch == 0) return;
  Lists<Real> lists;
  lists.capacity = input.most_candidates();
  lists.most_kept = at_most<int64_t>(lists.capacity, output.max_detections);
  const int64_t image_bytes = lists.capacity * sizeof(*lists.keys) + lists.most_kept * sizeof(*lists.kept) + 4;
  const int group = int(clamp<int64_t>(kMostListBytes / image_bytes, 1, at_most(batch, 65535)));  // gridDim.y's limit
  Workspace()
      .reserve(lists.keys, group * lists.capacity)
      .reserve(lists.kept, group * lists.most_kept)
      .reserve(lists.counts, group)
      .allocate(gpu);

  for (int first = 0; first < batch; first += group) {
    const int images = at_most(batch - first, group);
    fill_bytes(gpu, lists.counts, 0, images * sizeof(int));
    launch(gpu, collect_candidates<T>, dim3(ceil_div(input.heads.rows.value, kCollectThreads), images), kCollectThreads,
           input, lists, first);
    launch(gpu, select_detections<T>, images, kBlockBoxes, input, output, lists, first);
  }
}

}  // namespace

void postprocess(const Gpu& gpu, const PostprocessCall& call) {
  visit_predictions(gpu, call, [&](const auto& input, const auto& output) { launch_postprocess(gpu, input, output); });
}

}  // namespace yolo
