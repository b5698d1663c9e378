# add_kernels(target) adds everything but the Python binding. The extension and the tests' driver both use it.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CSRC ${CMAKE_CURRENT_LIST_DIR})

# Compiled once, for any processor.
set(SHARED_SOURCES
  attention/schedule.cpp
  attention/tiles.cpp
  runtime/dispatch.cpp
  runtime/threads.cpp
)
# Compiled once for each instruction set.
set(VECTOR_SOURCES
  attention/backward/backward.cpp
  attention/decode/decode.cpp
  attention/forward.cpp
  attention/prefill/prefill.cpp
  delta_rule/forward.cpp
  runtime/kernels.cpp
  runtime/probes.cpp
)
list(TRANSFORM SHARED_SOURCES PREPEND ${CSRC}/)
list(TRANSFORM VECTOR_SOURCES PREPEND ${CSRC}/)

find_package(Threads REQUIRED)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FAC_X86)

function(add_instruction_set target name bits)
  add_library(${name} OBJECT ${VECTOR_SOURCES})
  target_include_directories(${name} PRIVATE ${CSRC})
  target_compile_definitions(${name} PRIVATE FAC_ISA=${name} FAC_BITS=${bits})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -Wno-psabi ${ARGN})
  # Unlike target_sources, this puts the object after the target's own on the linker's command line.
  target_link_libraries(${target} PRIVATE $<TARGET_OBJECTS:${name}>)
  add_dependencies(${target} ${name})
endfunction()

function(add_kernels target)
  target_sources(${target} PRIVATE ${SHARED_SOURCES})
  target_include_directories(${target} PRIVATE ${CSRC})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  # Add these from the oldest instruction set to the newest. Of a standard library function that several builds
  # instantiate, the linker keeps the first copy, and every later build's processor can run that one.
  add_instruction_set(${target} baseline 128)
  if(FAC_X86)
    set(AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
    set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_instruction_set(${target} avx2 256 ${AVX2})
    add_instruction_set(${target} avx512 512 ${AVX512})
    add_instruction_set(${target} avx512_bf16 512 ${AVX512} -mavx512bf16 -mavx512vnni -DFAC_BF16_DOT)
    target_compile_definitions(${target} PRIVATE FAC_X86)
  endif()
endfunction()
