cmake_minimum_required(VERSION 3.18)
project(flash_attn_compat LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CSRC ${CMAKE_CURRENT_SOURCE_DIR}/src/flash_attn_compat/backends/cpu/csrc)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_kernels STABLE_ABI NOMINSIZE
  ${CSRC}/binding.cpp ${CSRC}/dispatch.cpp ${CSRC}/schedule.cpp ${CSRC}/threads.cpp ${CSRC}/tiles.cpp)
target_link_libraries(_kernels PRIVATE Threads::Threads)

# Add these from the oldest instruction set to the newest. Of a standard library function that several builds
# instantiate, the linker keeps the first copy, and every later build's processor can run that one.
function(add_instruction_set name bits)
  add_library(${name} OBJECT ${CSRC}/kernels.cpp)
  target_compile_definitions(${name} PRIVATE FAC_ISA=${name} FAC_BITS=${bits})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -Wno-psabi ${ARGN})
  target_sources(_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(baseline 128)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FAC_X86)
if(FAC_X86)
  set(AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 256 ${AVX2})
  add_instruction_set(avx512 512 ${AVX512})
  add_instruction_set(avx512_bf16 512 ${AVX512} -mavx512bf16 -DFAC_BF16_DOT)
  target_compile_definitions(_kernels PRIVATE FAC_X86)
endif()

install(TARGETS _kernels LIBRARY DESTINATION flash_attn_compat/backends/cpu)
