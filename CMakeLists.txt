cmake_minimum_required(VERSION 3.24)
project(fastdiff LANGUAGES CXX)

option(FASTDIFF_SANITIZE "Build with AddressSanitizer" OFF)
option(FASTDIFF_IN_PLACE "Write the extension module into the source package" OFF)
option(FASTDIFF_HOST_ONLY "Skip the instruction sets that this processor lacks, which shortens the build" OFF)

# A checkout without symbolic links holds a text file there, and would give a package without its kernels.
if(NOT EXISTS ${PROJECT_SOURCE_DIR}/fastdiff/kernels/__init__.py)
  message(FATAL_ERROR "fastdiff/kernels must link to ../kernels. Clone with: git clone -c core.symlinks=true")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # it could move one instruction set's code into another's

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)

# torch has already loaded the OpenMP runtime, so the engine runs on torch's own threads.
find_package(OpenMP)
find_library(GNU_OPENMP libgomp.so.1)
if(OpenMP_CXX_FOUND AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND GNU_OPENMP)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:SHELL:${OpenMP_CXX_FLAGS}>")
  link_libraries(${GNU_OPENMP})  # torch's runtime, instead of Clang's
  set(OPENMP_SOURCES csrc/cpu/gnu_openmp.cpp)
elseif(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
else()
  message(WARNING "No OpenMP: the CPU engine will use one thread")
endif()

# The CUDA convolution is optional, so an nvcc that is too old, or incompatible with the host compiler,
# must not stop the build. Enabling the language with one would, so it is first tried on the kernel itself.
if(NOT FASTDIFF_SANITIZE)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  execute_process(
    COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 -gencode=arch=compute_90a,code=sm_90a -c
            ${PROJECT_SOURCE_DIR}/csrc/cuda/fused_conv.cu
            -o ${PROJECT_BINARY_DIR}/nvcc_check.o
    RESULT_VARIABLE status ERROR_VARIABLE nvcc_errors)
  if(status EQUAL 0)
    set(CMAKE_CUDA_ARCHITECTURES 90a-real)
    set(CMAKE_CUDA_STANDARD 17)
    enable_language(CUDA)
    set(FASTDIFF_CUDA ON)
  else()
    message(WARNING "Building without the CUDA convolution, which this nvcc cannot compile: ${nvcc_errors}")
  endif()
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=fast>")
if(FASTDIFF_SANITIZE)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=address)
endif()

pybind11_add_module(_C csrc/module.cpp csrc/cpu/memory.cpp ${OPENMP_SOURCES})

if(FASTDIFF_CUDA)
  # The runtime is linked statically, so the module also loads where there is no CUDA.
  add_library(gpu OBJECT csrc/cuda/fused_conv.cu)
  target_link_libraries(_C PRIVATE gpu)
  target_compile_definitions(_C PRIVATE FASTDIFF_CUDA)
endif()

if(FASTDIFF_IN_PLACE)
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/fastdiff)
  file(WRITE ${PROJECT_BINARY_DIR}/fastdiff.pth "${PROJECT_SOURCE_DIR}\n")
  install(FILES ${PROJECT_BINARY_DIR}/fastdiff.pth DESTINATION .)
else()
  install(TARGETS _C DESTINATION fastdiff)
endif()

# Compiles the engine in namespace `name`, with the remaining arguments as flags, and defines FASTDIFF_<NAME>.
function(add_engine name)
  string(TOUPPER FASTDIFF_${name} definition)
  target_compile_definitions(_C PRIVATE ${definition})
  add_library(${name} OBJECT csrc/cpu/engine.cpp)
  target_compile_definitions(${name} PRIVATE ISA=${name} ISA_NAME="${name}")
  target_compile_options(${name} PRIVATE ${ARGN} $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)  # or GCC undoes interleaving
  target_link_libraries(_C PRIVATE ${name})
endfunction()

# The portable engine comes first, so that the linker keeps its copy of any inline function they share.
add_engine(portable)

# Adds the engine if the toolchain assembles `instruction` and, under FASTDIFF_HOST_ONLY, this processor runs it.
function(add_x86_engine name instruction)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  set(source "int main() { asm volatile(\"${instruction}\"); }")
  if(FASTDIFF_HOST_ONLY)
    check_source_runs(CXX "${source}" HOST_RUNS_${name})
    set(is_supported ${HOST_RUNS_${name}})
  else()
    check_source_compiles(CXX "${source}" COMPILES_${name})
    set(is_supported ${COMPILES_${name}})
  endif()
  if(is_supported)
    add_engine(${name} ${ARGN})
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  include(CheckSourceCompiles)
  include(CheckSourceRuns)
  set(AVX512_FLAGS -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_x86_engine(avx2 "vpmaddwd %ymm0, %ymm0, %ymm0" -mavx2 -mfma)
  add_x86_engine(avxvnni "{vex} vpdpwssd %ymm0, %ymm0, %ymm0" -mavx2 -mavxvnni -mfma)
  add_x86_engine(avx512 "vpmaddwd %zmm0, %zmm0, %zmm0" ${AVX512_FLAGS})
  add_x86_engine(avx512vnni "vpdpwssd %zmm0, %zmm0, %zmm0" ${AVX512_FLAGS} -mavx512vnni)
endif()
