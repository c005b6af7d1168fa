// Errors, devices and small copies.
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "cuda/device.cuh"

namespace yolo {
namespace {

constexpr const char* kRebuild = "pip install --force-reinstall --no-deps .";

struct ParameterBlock {
  static constexpr int kWords = 512;
  uint32_t words[kWords];
};

__global__ void copy_parameters(const __grid_constant__ ParameterBlock block, uint32_t* destination, int words) {
  if (thread_index() < words) destination[thread_index()] = block.words[thread_index()];
}

std::string dotted(int version) { return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10); }

std::string current_architecture() {
  int device = 0, major = 0, minor = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string advice(cudaError_t status) {
  if (status == cudaErrorInsufficientDriver) {
    return ". yolo_cuda was built with CUDA " + dotted(cuda_runtime_version()) + ", but the driver supports " +
           dotted(cuda_driver_version()) + ". Update the driver (CUDA 13 needs 580), or rebuild with an older " +
           "toolkit: CUDACXX=/path/to/cuda-12/bin/nvcc " + kRebuild;
  }
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    return ". yolo_cuda was not built for this GPU. Rebuild it: TORCH_CUDA_ARCH_LIST=" + current_architecture() + " " +
           kRebuild;
  }
  return "";
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  const std::string message = std::string("CUDA error: ") + cudaGetErrorString(status) + advice(status);
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(message);
}

int stream_slot(const Gpu& gpu) {
  const auto stream = static_cast<cudaStream_t>(gpu.stream);
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture));
  if (capture != cudaStreamCaptureStatusNone) return -1;
  unsigned long long id;  // unlike the handle, never reused
  check(cudaStreamGetId(stream, &id));
  static std::mutex mutex;
  static std::unordered_map<unsigned long long, int> slots;
  const std::lock_guard lock(mutex);
  if (slots.size() < kStreamSlots) slots.try_emplace(id, int(slots.size()));
  const auto found = slots.find(id);
  return found == slots.end() ? -1 : found->second;
}

int read_back(const Gpu& gpu, const int* value) {
  int result = 0;
  const auto stream = static_cast<cudaStream_t>(gpu.stream);
  check(cudaMemcpyAsync(&result, value, sizeof(int), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  return result;
}

const void* Gpu::share(const void* host, size_t bytes) const {
  auto* destination = static_cast<uint32_t*>(allocate(bytes));
  const int words = int(bytes / sizeof(uint32_t));
  for (int first = 0; first < words; first += ParameterBlock::kWords) {
    const int count = at_most(words - first, int{ParameterBlock::kWords});
    ParameterBlock block = {};
    memcpy(block.words, static_cast<const uint32_t*>(host) + first, count * sizeof(uint32_t));
    launch(*this, copy_parameters, 1, ParameterBlock::kWords, block, destination + first, count);
  }
  return destination;
}

DeviceScope::DeviceScope(int device) {
  int current = 0;
  check(cudaGetDevice(&current));
  if (current == device) return;
  check(cudaSetDevice(device));
  previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

int cuda_runtime_version() { return CUDART_VERSION; }

int cuda_driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

}  // namespace yolo
