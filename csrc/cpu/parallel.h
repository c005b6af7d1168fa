// Threads and instruction sets.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <thread>

#include "calls/backend.h"

// Promises that the iterations of the next loop are independent, so that it vectorises without checks.
#ifdef __clang__
#define YC_SIMD _Pragma("clang loop vectorize(assume_safety)")
#else
#define YC_SIMD _Pragma("GCC ivdep")
#endif

namespace yolo {

// `flatten` inlines the whole body, which compiles it once for each instruction set. All give the same bits, because
// no operation is reordered or fused.
template <class Body>
__attribute__((flatten)) void run_baseline(const Body& body) {
  body();
}

#ifdef __x86_64__
template <class Body>
__attribute__((flatten, target("avx2,fma,bmi2"))) void run_avx2(const Body& body) {
  body();
}

template <class Body>
__attribute__((flatten, target("avx512f,avx512bw,avx512dq,avx512vl,fma,bmi2"))) void run_avx512(const Body& body) {
  body();
}
#endif

// Runs `body` with the widest vectors that the processor has. float64 is for checking, and not worth the build time.
template <class Real, class Body>
void vectorised(const Body& body) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<Real, float>) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      return run_avx512(body);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
      return run_avx2(body);
    }
  }
#endif
  run_baseline(body);
}

// A loop that branches does not vectorise. In these two copies of `loop`, the compiler knows `option` and drops the
// branch.
template <class Loop>
YC_INLINE void specialised_on(bool option, const Loop& loop) {
  option ? loop() : loop();
}

// Calls `task(index)` for each index below `count`. A thread is worth waking for `grain` tasks.
inline void parallel_for(const Cpu& cpu, int64_t count, int64_t grain, const std::function<void(int64_t)>& task) {
  if (cpu.threads == 1 || count < 2 * grain) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  const int64_t share = std::max(grain, count / (4 * cpu.threads));
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
  std::once_flag failed;
  const auto work = [&] {
    try {
      for (int64_t first; (first = next.fetch_add(share)) < count;) {
        for (int64_t index = first; index < std::min(first + share, count); ++index) task(index);
      }
    } catch (...) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  };
#ifdef _OPENMP
  // These are torch's own threads. A second pool would fight them for cores while they spin between operations, and a
  // team of another size would make libgomp restart them.
#pragma omp parallel num_threads(cpu.threads)
  work();
#else
  std::vector<std::thread> helpers;
  for (int64_t helper = 1; helper < std::min<int64_t>(cpu.threads, count / grain); ++helper) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
#endif
  if (failure) std::rethrow_exception(failure);
}

// Sums in a fixed order that vectorises.
template <class Real>
YC_INLINE double sum_of(const Real* values, int count) {
  constexpr int kLanes = 16;
  Real lanes[kLanes] = {};
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    YC_SIMD for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[index + lane];
  }
  double sum = 0;
  for (; index < count; ++index) sum += values[index];
  for (const Real lane : lanes) sum += lane;
  return sum;
}

}  // namespace yolo
