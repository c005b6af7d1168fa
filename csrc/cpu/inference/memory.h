// Memory for the inference layers: uninitialised, and aligned so that no vector straddles two cache lines.
#pragma once

#include <cstdint>
#include <memory>

namespace yolo {

using Floats = std::shared_ptr<float[]>;

Floats allocate_floats(int64_t count);

// For use within one call, on one thread. Left to malloc, such blocks go back to the system between images, and the
// page faults on their return cost a small network a quarter of its time. So each thread keeps the few that it has
// used.
Floats borrow_floats(int64_t count);

}  // namespace yolo
