// Moving memory quickly.
#pragma once

#include <sys/mman.h>

#include "core/common/arithmetic.h"

namespace yolo {

// Page faults cost several times more than filling a fresh output does, so large ones ask for huge pages.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), begin = (address + kPage - 1) / kPage * kPage;
  if (bytes >= 2 * kPage)
    madvise(reinterpret_cast<void*>(begin), (address + bytes - begin) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

template <class T>
YC_INLINE void prefetch(const T* data, int count) {
  for (int index = 0; index < count; index += 64 / sizeof(T)) __builtin_prefetch(data + index);
  __builtin_prefetch(data + count - 1);
}

template <class T>
YC_INLINE void copy_strided(T* to, int64_t to_stride, const T* from, int64_t from_stride, int count) {
  if (to_stride == 1 && from_stride == 1) {
    memcpy(to, from, count * sizeof(T));
    return;
  }
#pragma GCC unroll 4
  for (int index = 0; index < count; ++index) to[index * to_stride] = from[index * from_stride];
}

constexpr int kTransposeLines = 4, kTransposeRun = 16;

// to[i * to_pitch + line] = from[line * from_pitch + i], for at least kTransposeLines lines of kTransposeRun elements.
// Blocks have a fixed size, which compiles to vector shuffles; the last ones overlap their neighbours.
template <class T>
YC_INLINE void transpose(T* to, int64_t to_pitch, const T* from, int64_t from_pitch, int lines, int length) {
  using Word = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  for (int next_line = 0; next_line < lines; next_line += kTransposeLines) {
    const int line = at_most(next_line, lines - kTransposeLines);
    // Runs this short end before the hardware starts to prefetch them.
    for (int ahead = line + 2 * kTransposeLines; ahead < at_most(line + 3 * kTransposeLines, lines); ++ahead) {
      prefetch(from + ahead * from_pitch, length);
    }
    for (int next = 0; next < length; next += kTransposeRun) {
      const int first = at_most(next, length - kTransposeRun);
      const Word* source = reinterpret_cast<const Word*>(from + line * from_pitch + first);
      Word block[kTransposeRun][kTransposeLines];
#pragma GCC unroll 1
      for (int at = 0; at < kTransposeRun; ++at) {
        for (int own = 0; own < kTransposeLines; ++own) block[at][own] = source[own * from_pitch + at];
      }
      for (int at = 0; at < kTransposeRun; ++at)
        memcpy(to + (first + at) * to_pitch + line, block[at], sizeof(block[at]));
    }
  }
}

}  // namespace yolo
