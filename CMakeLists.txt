# The extension does not link libtorch: pointers and a stream go in, so one build serves every torch version.
cmake_minimum_required(VERSION 3.24)
project(fundusfast LANGUAGES CXX)

option(FUNDUSFAST_CUDA "Build the CUDA kernels" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(FUNDUSFAST_CUDA)
  # Must precede enable_language. The last entry also embeds PTX, which newer cards compile on load.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 89-real 90)
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
endif()

set(LOOPS csrc/loop.cpp csrc/augment.cpp)
if(NOT MSVC)
  set_source_files_properties(csrc/augment.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)  # or clamps branch
endif()
pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp ${LOOPS})
target_link_libraries(_C PRIVATE Threads::Threads)

# The loops again for each vector width. Python chooses one at run time, so a build runs on any x86-64 processor.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" AND NOT MSVC)
  set(FLAGS_4 -mavx2)
  set(FLAGS_8 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mprefer-vector-width=512)
  foreach(lanes 4 8)
    add_library(loop${lanes} OBJECT ${LOOPS})
    set_target_properties(loop${lanes} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
    target_compile_definitions(loop${lanes} PRIVATE FF_LANES=${lanes})
    target_compile_options(loop${lanes} PRIVATE ${FLAGS_${lanes}} -mfma -ffp-contract=fast -fno-math-errno)
    target_link_libraries(_C PRIVATE loop${lanes})
  endforeach()
  target_compile_definitions(_C PRIVATE FUNDUSFAST_X86)
endif()

# GCC alone: its OpenMP runtime is the one that PyTorch loads, and two in a process are not safe.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
   AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 10)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_FOUND)
    add_library(attention OBJECT csrc/attention.cpp)
    set_target_properties(attention PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
    target_compile_options(attention PRIVATE ${FLAGS_8} -mavx512bf16 -mfma -ffp-contract=fast -fno-math-errno)
    target_link_libraries(attention PUBLIC OpenMP::OpenMP_CXX)
    target_link_libraries(_C PRIVATE attention)
    target_compile_definitions(_C PRIVATE FUNDUSFAST_ATTENTION)
  endif()
endif()

if(FUNDUSFAST_CUDA)
  target_sources(_C PRIVATE csrc/launch.cu)
  target_compile_definitions(_C PRIVATE FUNDUSFAST_CUDA)
endif()
