# The unchanged .cu sources as C++, with this folder's headers in place of primitives.cuh and CUDA's own.
add_kernel_module(_yolo_emulated "")
target_sources(_yolo_emulated PRIVATE ${cuda_sources} fibers.cpp)
target_compile_definitions(_yolo_emulated PRIVATE YC_WITH_CUDA)
target_include_directories(_yolo_emulated BEFORE PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})

# The device side of each #ifdef, with multiplications and additions fused as nvcc fuses them.
set(like_device -D__CUDACC__ -D__CUDA_ARCH__=900 -O2 -ffp-contract=fast -fno-strict-aliasing)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  list(APPEND like_device -mfma -mf16c)
endif()
file(GLOB intrinsics CONFIGURE_DEPENDS intrinsics/*.h)
list(TRANSFORM intrinsics PREPEND --include=)
# A misaligned vector access faults on a GPU, so it must fail here too.
set(checks -fsanitize=alignment -fno-sanitize-recover=all -Wno-unknown-pragmas -Wno-maybe-uninitialized)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${like_device};${intrinsics};${checks}")
target_link_options(_yolo_emulated PRIVATE -fsanitize=alignment)
# The fortified longjmp refuses to change stacks.
set_source_files_properties(fibers.cpp PROPERTIES COMPILE_OPTIONS "-O2;-U_FORTIFY_SOURCE")
