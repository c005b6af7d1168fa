// Which threads and instructions the CPU kernels get.
#include "cpu/parallel.h"

#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <string_view>
#include <thread>

namespace yolo {
namespace {

#ifdef _OPENMP
// Linux flags a process that was forked and has not called exec: the ninth field of its status, after "pid (name)".
bool is_forked_child() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  char status[256] = {};
  FILE* file = fopen("/proc/self/stat", "r");
  if (!file) return false;
  const char* name_end = fread(status, 1, sizeof(status) - 1, file) ? strrchr(status, ')') : nullptr;
  fclose(file);
  unsigned flags = 0;
  return name_end && sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 && flags & kForkedWithoutExec;
}

// A forked child has none of its parent's OpenMP threads, and libgomp would wait for them for ever. The fork may come
// before this module is loaded, or after.
bool forked = [] {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return is_forked_child();
}();
#endif

// Runs `work` on several threads at once, of which `useful` will find something to do.
void run_on_threads(const Cpu& cpu, int64_t useful, const std::function<void()>& work) {
#ifdef _OPENMP
  if (!forked) {
    // These are torch's own threads. A second pool would fight them for cores while they spin between operations, and a
    // team of another size would make libgomp restart them.
#pragma omp parallel num_threads(cpu.threads)
    work();
    return;
  }
#endif
  std::vector<std::thread> helpers;
  for (int64_t helper = 1; helper < useful; ++helper) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
}

InstructionSet find_instruction_set() {
#ifdef __x86_64__
  const char* setting = getenv("ATEN_CPU_CAPABILITY");
  const std::string_view limit = setting ? setting : "";
  if (limit != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 && limit != "avx2" ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
  }
#endif
  return InstructionSet::kBaseline;
}

}  // namespace

InstructionSet widest_instruction_set() {
  static const InstructionSet widest = find_instruction_set();
  return widest;
}

void parallel_for(const Cpu& cpu, int64_t count, int64_t grain, const std::function<void(int64_t)>& task) {
  if (cpu.threads == 1 || count < 2 * grain) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  const int64_t share = std::max(grain, count / (4 * cpu.threads));
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
  std::once_flag failed;
  run_on_threads(cpu, std::min<int64_t>(cpu.threads, count / grain), [&] {
    try {
      for (int64_t first; (first = next.fetch_add(share)) < count;) {
        for (int64_t index = first; index < std::min(first + share, count); ++index) task(index);
      }
    } catch (...) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace yolo
