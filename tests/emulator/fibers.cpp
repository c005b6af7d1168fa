#include "fibers.h"

#include <ucontext.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
static void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
static void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
#endif

EmulatorCounts emulator_counts;

namespace emulator {
namespace {

constexpr int kMostThreads = 1024, kLanes = 32;
constexpr size_t kStackBytes = 64 << 10, kMostSharedBytes = 48 << 10;

struct Context {
  void* registers[5];  // the compiler's setjmp: swapcontext makes a system call, and libc's is slow under sanitizers
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Warp {
  uint64_t values[2][kLanes];  // alternating, because a fast lane starts the next exchange before a slow one has read
  int arrived = 0, round = 0;
};

struct Shared {
  const void* owner;
  std::vector<std::max_align_t> memory;
};

struct Block {
  std::vector<int> ready;  // a stack, so that one warp runs far ahead of the others, as far as barriers let it
  std::vector<Shared> shared;
  size_t shared_bytes = 0;
  Warp warps[kMostThreads / kLanes];
  int arrived = 0, votes = 0, barrier_result = 0, barrier_site = 0, finished = 0;
  std::string fault;
};

Context scheduler, fibers[kMostThreads];
Block block;
const std::function<void()>* current_kernel;
std::minstd_rand generator;

__attribute__((noinline)) void jump(Context& to) { __builtin_longjmp(to.registers, 1); }

// Runs `leave`, which changes stacks, and returns when something jumps back to `from`.
template <class Leave>
__attribute__((noinline)) void switch_stacks(Context& from, const Context& to, const Leave& leave) {
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (!__builtin_setjmp(from.registers)) leave();
  const bool from_scheduler = &from != &scheduler;
  __sanitizer_finish_switch_fiber(fake_stack, from_scheduler ? &scheduler.stack : nullptr,
                                  from_scheduler ? &scheduler.stack_bytes : nullptr);
}

void suspend() {
  switch_stacks(fibers[threadIdx.x], scheduler, [] { jump(scheduler); });
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;;) {
    (*current_kernel)();
    ++block.finished;
    suspend();
  }
}

std::unique_ptr<char[]> stacks[kMostThreads];

void resume(int thread) {
  threadIdx.x = thread;
  Context& fiber = fibers[thread];
  if (fiber.stack) return switch_stacks(scheduler, fiber, [&] { jump(fiber); });
  stacks[thread].reset(new char[kStackBytes]);
  fiber.stack = stacks[thread].get(), fiber.stack_bytes = kStackBytes;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stacks[thread].get(), start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, fiber_main, 0);
  switch_stacks(scheduler, fiber, [] { setcontext(&start); });
}

void wake(int first, int count) {
  block.ready.resize(block.ready.size() + count);
  std::iota(block.ready.end() - count, block.ready.end(), first);
  std::shuffle(block.ready.end() - count, block.ready.end(), generator);
}

void run_block() {
  block = {};
  wake(0, blockDim.x);
  while (!block.ready.empty()) {
    const int thread = block.ready.back();
    block.ready.pop_back();
    resume(thread);
  }
  if (block.finished < int(blockDim.x)) block.fault = "some threads wait at a barrier or vote that others never reach";
  if (block.fault.empty()) return;
  std::fill_n(fibers, kMostThreads, Context{});  // they are stuck inside the kernel
  throw std::runtime_error("emulated cuda: " + block.fault);
}

}  // namespace

void run_grid(dim3 grid, int threads, const std::function<void()>& kernel) {
  static std::mutex device;
  const std::lock_guard lock(device);
  if (threads < 1 || threads > kMostThreads || grid.x < 1 || grid.x > INT32_MAX || grid.y > 65535 || grid.z != 1) {
    throw std::runtime_error("emulated cuda: invalid launch configuration");
  }
  ++emulator_counts.launches;
  gridDim = grid, blockDim = threads, current_kernel = &kernel;
  std::vector<uint64_t> order(uint64_t{grid.x} * grid.y);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (const uint64_t index : order) {
    blockIdx = dim3(index % grid.x, index / grid.x, 0);
    run_block();
  }
}

int block_barrier(bool vote, int site) {
  if (block.arrived > 0 && site != block.barrier_site) block.fault = "threads wait at different barriers";
  block.barrier_site = site;
  block.votes += vote;
  if (++block.arrived == int(blockDim.x)) {
    block.barrier_result = block.votes;
    block.arrived = block.votes = 0;
    wake(0, blockDim.x);
  }
  suspend();
  return block.barrier_result;
}

const uint64_t* warp_exchange(uint64_t value) {
  Warp& warp = block.warps[threadIdx.x / kLanes];
  uint64_t* values = warp.values[warp.round % 2];
  values[threadIdx.x % kLanes] = value;
  if (++warp.arrived == kLanes) {
    warp.arrived = 0, ++warp.round;
    wake(threadIdx.x / kLanes * kLanes, kLanes);
  }
  suspend();
  return values;
}

void maybe_yield() {
  if (block.ready.empty() || generator() % 2) return;
  const size_t position = generator() % block.ready.size();
  block.ready.push_back(block.ready[position]);
  block.ready[position] = threadIdx.x;
  suspend();
}

void* shared_memory(const void* owner, size_t bytes) {
  for (Shared& shared : block.shared) {
    if (shared.owner == owner) return shared.memory.data();
  }
  if ((block.shared_bytes += bytes) > kMostSharedBytes) block.fault = "more than 48 KB of static shared memory";
  auto& memory = block.shared.emplace_back(Shared{owner, {}}).memory;
  memory.resize((bytes + sizeof(memory[0]) - 1) / sizeof(memory[0]));
  return memset(static_cast<void*>(memory.data()), 0xff, bytes);  // NaN as floats, -1 as integers
}

}  // namespace emulator
