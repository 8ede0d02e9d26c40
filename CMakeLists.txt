# The extension does not link libtorch: pointers and a stream go in, so one build serves every torch version.
cmake_minimum_required(VERSION 3.24)
project(fundusfast LANGUAGES CXX)

option(FUNDUSFAST_CUDA "Build the CUDA kernels" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

if(FUNDUSFAST_CUDA)
  # Must precede enable_language. The last entry also embeds PTX, which newer cards compile on load.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 89-real 90)
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
endif()

pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp)

if(FUNDUSFAST_CUDA)
  target_sources(_C PRIVATE csrc/launch.cu)
  target_compile_definitions(_C PRIVATE FUNDUSFAST_CUDA)
endif()
