cmake_minimum_required(VERSION 3.24)
project(yolo_cuda LANGUAGES CXX)

option(YC_WITH_CUDA "Build the CUDA kernels" ON)
set(YC_SOURCE_HASH "" CACHE STRING "Digest of csrc/, by which a checkout recognises a stale binary")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)

# A module of the bindings and the CPU kernels. The tests build a second one around emulated CUDA kernels.
function(add_kernel_module name architectures)
  pybind11_add_module(${name} NO_EXTRAS ${PROJECT_SOURCE_DIR}/csrc/bindings.cpp ${cpu_sources})
  file(CONFIGURE OUTPUT ${name}/build_info.h CONTENT [[
#define YC_MODULE_NAME @name@
#define YC_SOURCE_HASH "@YC_SOURCE_HASH@"
#define YC_ARCHITECTURES "@architectures@"
]])
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc ${CMAKE_CURRENT_BINARY_DIR}/${name})
  # Without contraction every instruction set gives the same bits. The other two let selects and roots vectorise.
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off;-fno-trapping-math;-fno-math-errno>")
  set_source_files_properties(${PROJECT_SOURCE_DIR}/csrc/bindings.cpp PROPERTIES COMPILE_OPTIONS -O1)
  # The inference layers stand in for oneDNN's, and fuse as those do.
  file(GLOB inference_sources ${PROJECT_SOURCE_DIR}/csrc/cpu/inference/*.cpp)
  set_source_files_properties(${inference_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
  # Only GCC's runtime is the one that torch has loaded already; two runtimes in one process abort or fight.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT APPLE)
    target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
    target_link_libraries(${name} PRIVATE gomp)
  endif()
endfunction()

if(YC_EMULATOR)
  add_subdirectory(tests/emulator)
elseif(YC_WITH_CUDA)
  enable_language(CUDA)
  add_kernel_module(_yolo_cuda "${CMAKE_CUDA_ARCHITECTURES}")
  target_sources(_yolo_cuda PRIVATE ${cuda_sources})
  target_compile_definitions(_yolo_cuda PRIVATE YC_WITH_CUDA)
  target_compile_options(_yolo_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
  # A static runtime imports without a driver, and hidden symbols keep it apart from torch's.
  set_target_properties(_yolo_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_link_options(_yolo_cuda PRIVATE -Wl,--exclude-libs,ALL)
else()
  add_kernel_module(_yolo_cuda "")
endif()
