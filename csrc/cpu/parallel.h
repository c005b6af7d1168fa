// Threads and instruction sets.
#pragma once

#include <algorithm>

#include "calls/backend.h"

// Promises that the iterations of the next loop are independent, so that it vectorises without checks.
#ifdef __clang__
#define YC_SIMD _Pragma("clang loop vectorize(assume_safety)")
#else
#define YC_SIMD _Pragma("GCC ivdep")
#endif

namespace yolo {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

// What the processor has, unless torch's own ATEN_CPU_CAPABILITY asks for less. It is fixed for the life of a process.
InstructionSet widest_instruction_set();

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

// Runs `body(width)` with the widest vectors that the processor has. `width` is their number of floats, as a constant.
template <class Body>
void vectorised_with_width(const Body& body) {
#ifdef __x86_64__
  const InstructionSet widest = widest_instruction_set();
  if (widest == InstructionSet::kAvx512) return run_avx512([&] { body(std::integral_constant<int, 16>()); });
  if (widest == InstructionSet::kAvx2) return run_avx2([&] { body(std::integral_constant<int, 8>()); });
#endif
  run_baseline([&] { body(std::integral_constant<int, 4>()); });
}

// The same for a body that need not know the width. float64 is for checking, and not worth the build time.
template <class Real, class Body>
void vectorised(const Body& body) {
  if constexpr (std::is_same_v<Real, float>) {
    vectorised_with_width([&](auto) { body(); });
  } else {
    run_baseline(body);
  }
}

// A loop that branches does not vectorise. In these two copies of `loop`, the compiler knows `option` and drops the
// branch.
template <class Loop>
YC_INLINE void specialised_on(bool option, const Loop& loop) {
  option ? loop() : loop();
}

// Calls `task(index)` for each index below `count`. A thread is worth waking for `grain` tasks.
void parallel_for(const Cpu& cpu, int64_t count, int64_t grain, const std::function<void(int64_t)>& task);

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
