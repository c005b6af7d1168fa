// Decode, threshold, sort and NMS for a batch: a memset and two launches, and no host sync.
//
// 1. collect_candidates (collect.cuh) lists each image's candidates, and decodes their boxes.
// 2. select_detections, a block per image: picks the best 1,024 keys still left by radix selection, sorts them, drops
//    those that an earlier round's box suppresses and settles the rest, until max_det are kept.
#include "cuda/block_nms.cuh"
#include "cuda/collect.cuh"

namespace yolo {
namespace {

constexpr int kDigitBits = 10;
static_assert(1 << kDigitBits == kBlockBoxes, "each thread owns one bin");

// The lists are sized for the worst case, so a batch whose lists would exceed this is taken in several groups.
constexpr int64_t kMostListBytes = int64_t{256} << 20;

// The boxes that can suppress those of later rounds: the kept ones in greedy NMS, else all.
template <class Overlap>
struct Suppressors {
  Contender<Overlap>* boxes;  // [images, capacity]
  int64_t capacity;
};

template <class Key>
struct SelectStorage {
  Key keys[kBlockBoxes];
  int bins[kBlockBoxes], warp_totals[kWarp], gathered;
};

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
    __syncthreads();  // or a count could be added to a bin before it is cleared
#pragma unroll 4
    for (int index = thread_index(); index < count; index += kBlockBoxes) {
      const Key key = keys[index], digits = key >> shift;
      if (key >= floor && digits >> width == prefix) atomicAdd(storage.bins + (int(digits) & ((1 << width) - 1)), 1);
    }
    __syncthreads();  // or a bin could be read before all its counts are in
    int up_to_own = warp_running_sum(storage.bins[thread_index()]);
    if (lane_index() == kWarp - 1) storage.warp_totals[warp_index()] = up_to_own;
    __syncthreads();  // or a warp's total could be read before it is written
    up_to_own += warp_sum(lane_index() < warp_index() ? storage.warp_totals[lane_index()] : 0);
    storage.bins[thread_index()] = up_to_own;
    // As a barrier, this keeps a running sum from being read before it is written.
    const int bins_that_fit = __syncthreads_count(up_to_own <= room);
    if (bins_that_fit > 0) room -= storage.bins[bins_that_fit - 1];
    prefix = prefix << width | Key(bins_that_fit);
    __syncthreads();  // or the next round could clear a bin that has not been read
  }
  return prefix << shift;
}

// Gives the keys in [floor, ceiling) to the first threads, in order. Returns how many there are.
template <class Key>
YC_DEVICE int take_keys(const Key* keys, int count, Key floor, Key ceiling, Key& own) {
  auto& storage = shared<SelectStorage<Key>>();
  if (thread_index() == 0) storage.gathered = 0;
  __syncthreads();  // or a key could take a slot before `gathered` is cleared, or a suppressor be read unwritten
#pragma unroll 4
  for (int index = thread_index(); index < count; index += kBlockBoxes) {
    const Key key = keys[index];
    if (key >= floor && key < ceiling) storage.keys[atomicAdd(&storage.gathered, 1)] = key;
  }
  __syncthreads();  // or `gathered` and the keys could be read before all are in
  const int taken = storage.gathered;
  own = sort_keys(thread_index() < taken ? storage.keys[thread_index()] : 0, taken, storage.keys);
  return taken;
}

template <class Real, class Overlap>
__global__ void __launch_bounds__(kBlockBoxes, 1)
    select_detections(const CandidateLists<Real> lists, const Overlap overlap, const Suppressors<Overlap> suppressors,
                      const Selection<Real> output, int first_image) {
  using Key = KeyOf<Real>;
  const int image = first_image + blockIdx.x, count = lists.counts[blockIdx.x];
  const int considered = at_most(count, output.max_candidates);
  const Key* keys = lists.keys + blockIdx.x * lists.capacity;
  const Coordinates<Real>* boxes = lists.boxes + blockIdx.x * lists.rows;
  Contender<Overlap>* earlier = suppressors.boxes + blockIdx.x * suppressors.capacity;

  int kept = 0;
  Key floor = 0;
  for (int done = 0; done < considered && kept < output.max_detections;) {
    const Key ceiling = count - done > kBlockBoxes ? find_ceiling<Real>(keys, count, floor) : ~Key{0};
    Key key;
    const int taken = at_most(take_keys(keys, count, floor, ceiling, key), considered - done);
    const bool present = thread_index() < taken;
    const Candidate<Real> candidate = present ? output.candidate_of(key) : Candidate<Real>::padding();
    const Coordinates<Real> box = present ? boxes[candidate.row] : Coordinates<Real>{};
    const Contender<Overlap> own = {overlap.shape_of(box), output.group_of(candidate)};
    const bool alive = present && !box.has_nan() && !own.clashes_any(overlap, earlier, Overlap::kGreedy ? kept : done);
    const int position = suppress_in_block(overlap, own, alive, taken, kept, output.max_detections);
    if (position >= 0) output.write(image, position, candidate, box);
    if (Overlap::kGreedy ? position >= 0 : present) earlier[Overlap::kGreedy ? position : done + thread_index()] = own;
    done += taken;
    floor = ceiling;
  }

  kept = at_most(kept, output.max_detections);
  for (int position = kept + thread_index(); position < output.max_detections; position += kBlockBoxes) {
    output.write_padding(image, position);
  }
  if (thread_index() == 0) output.counts[image] = kept;
}

template <class T, class Real, class Overlap>
void launch_selection(const Gpu& gpu, const Predictions<T>& input, const Overlap& overlap,
                      const Selection<Real>& output) {
  const int batch = input.heads.batch;
  if (batch == 0) return;
  CandidateLists<Real> lists;
  lists.capacity = input.most_candidates();
  lists.rows = input.heads.rows.value;
  Suppressors<Overlap> suppressors;
  suppressors.capacity =
      at_most<int64_t>(lists.capacity, Overlap::kGreedy ? output.max_detections : output.max_candidates);
  const int64_t image_bytes = lists.capacity * sizeof(*lists.keys) + lists.rows * sizeof(*lists.boxes) +
                              suppressors.capacity * sizeof(*suppressors.boxes) + sizeof(*lists.counts);
  const int group = int(clamp<int64_t>(kMostListBytes / image_bytes, 1, at_most(batch, 65535)));  // gridDim.y's limit
  Workspace()
      .reserve(lists.keys, group * lists.capacity)
      .reserve(lists.boxes, group * lists.rows)
      .reserve(suppressors.boxes, group * suppressors.capacity)
      .reserve(lists.counts, group)
      .allocate(gpu);

  for (int first = 0; first < batch; first += group) {
    const int images = at_most(batch - first, group);
    launch_collect(gpu, input, lists, first, images);
    launch(gpu, select_detections<Real, Overlap>, images, kBlockBoxes, lists, overlap, suppressors, output, first);
  }
}

template <class Call>
void launch_call(const Gpu& gpu, const Call& call) {
  visit_predictions(gpu, call, [&](const auto& input, const auto& output) {
    visit_overlap<decltype(input.threshold)>(
        call.options.overlap, [&](const auto& overlap) { launch_selection(gpu, input, overlap, output); });
  });
}

}  // namespace

void postprocess(const Gpu& gpu, const PostprocessCall& call) { launch_call(gpu, call); }
void select_rows(const Gpu& gpu, const SelectRowsCall& call) { launch_call(gpu, call); }

}  // namespace yolo
