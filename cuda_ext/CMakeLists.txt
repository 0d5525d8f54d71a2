cmake_minimum_required(VERSION 3.26)
project(torchcal LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
    message(FATAL_ERROR
        "torchcal needs a C++17 compiler, GCC or Clang, and found none that works. Install one "
        "(Debian and Ubuntu: apt install g++; Fedora: dnf install gcc-c++), or name it in CXX, and install again.")
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
    message(FATAL_ERROR "torchcal needs GCC or Clang, not ${CMAKE_CXX_COMPILER_ID}. Name one in CXX.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python COMPONENTS Interpreter Development.SABIModule)
if(NOT Python_FOUND)
    message(FATAL_ERROR
        "torchcal needs Python's C headers (Debian and Ubuntu: apt install python3-dev; "
        "Fedora: dnf install python3-devel).")
endif()
Python_add_library(_cpu MODULE USE_SABI 3.11 WITH_SOABI
    module.cpp radial/cpu.cpp woods_saxon/cpu.cpp coupled/cpu.cpp factors/cpu.cpp voxel/cpu.cpp machine/cpu.cpp
    cholesky/cpu.cpp)
target_include_directories(_cpu PRIVATE .)
# Wide vectors cross function boundaries only before inlining, so the ABI note does not apply.
target_compile_options(_cpu PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast)
# Or loops with a choice or a square root in them stay scalar. Neither flag changes a result.
set_source_files_properties(machine/cpu.cpp woods_saxon/cpu.cpp
    PROPERTIES COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math")
install(TARGETS _cpu DESTINATION torchcal/ops)

include(find_nvcc.cmake)
if(NOT WHY_NO_CUDA)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
        set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90)
    endif()
    enable_language(CUDA)
    add_library(torchcal_cuda MODULE radial/cuda.cu woods_saxon/cuda.cu factors/cuda.cu voxel/cuda.cu machine/cuda.cu)
    target_include_directories(torchcal_cuda PRIVATE .)
    set_target_properties(torchcal_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
    install(TARGETS torchcal_cuda DESTINATION torchcal/ops)
elseif("$ENV{TORCHCAL_CUDA}" STREQUAL "1")
    message(FATAL_ERROR "TORCHCAL_CUDA=1 asks for the CUDA kernels, but ${WHY_NO_CUDA}")
else()
    # pip hides the output of a build that succeeds, so the reason is kept for `torchcal doctor`.
    message(STATUS "Leaving out the CUDA kernels: ${WHY_NO_CUDA}")
    file(WRITE "${CMAKE_BINARY_DIR}/why_no_cuda.txt" "${WHY_NO_CUDA}")
    install(FILES "${CMAKE_BINARY_DIR}/why_no_cuda.txt" DESTINATION torchcal/ops)
endif()
