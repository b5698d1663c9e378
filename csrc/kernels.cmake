# add_kernels(target) adds everything but the Python binding. The extension and the tests' driver both use it.
set(FAC_INSTRUCTION_SETS "all" CACHE STRING "Those to build, such as avx2;avx512_vnni, besides what they extend")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CSRC ${CMAKE_CURRENT_LIST_DIR})

# Compiled once, for any processor.
set(SHARED_SOURCES
  attention/append/append.cpp
  attention/backward/schedule.cpp
  attention/masks.cpp
  attention/problem.cpp
  attention/schedule.cpp
  attention/sequences.cpp
  attention/tiles.cpp
  delta_rule/schedule.cpp
  runtime/dispatch.cpp
  runtime/pool.cpp
  runtime/processor.cpp
  runtime/scratch.cpp
  runtime/self_check.cpp
  runtime/threads.cpp
)
# Compiled once for each width of vector, because they use fp32 alone.
set(FLOAT_SOURCES
  attention/append/rotate.cpp
  attention/backward/backward.cpp
  delta_rule/backward.cpp
  delta_rule/forward.cpp
)
# Compiled once for each instruction set.
set(VECTOR_SOURCES
  attention/backward/products.cpp
  attention/decode/decode.cpp
  attention/decode/products.cpp
  attention/forward.cpp
  attention/prefill/prefill.cpp
  runtime/kernels.cpp
  runtime/probes.cpp
)
foreach(sources SHARED_SOURCES FLOAT_SOURCES VECTOR_SOURCES)
  list(TRANSFORM ${sources} PREPEND ${CSRC}/)
endforeach()

# An append uses the baseline's vectors. A rotation must round each product, as PyTorch's operators do.
set_source_files_properties(${CSRC}/attention/append/append.cpp PROPERTIES
  COMPILE_DEFINITIONS "FAC_ISA=baseline;FAC_BITS=128" COMPILE_OPTIONS "-ffp-contract=off;-fno-strict-aliasing;-Wno-psabi")
set_source_files_properties(${CSRC}/attention/append/rotate.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FAC_X86)
check_cxx_symbol_exists(__AARCH64EL__ "" FAC_ARM)

# An instruction set that extends another inherits its flags and width. Its primitives are in simd/<name>.h.
macro(instruction_set name)
  cmake_parse_arguments(${name} "" "BITS;EXTENDS" "FLAGS" ${ARGN})
  if(${name}_EXTENDS)
    set(${name}_BITS ${${${name}_EXTENDS}_BITS})
    set(${name}_ROOT ${${${name}_EXTENDS}_ROOT})
    list(PREPEND ${name}_FLAGS ${${${name}_EXTENDS}_FLAGS})
  else()
    set(${name}_EXTENDS ${name})
    set(${name}_ROOT ${name})
  endif()
  list(APPEND KNOWN_INSTRUCTION_SETS ${name})
endmacro()

if(FAC_ARM AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # On Arm, GCC moves loads early before it allocates registers, and then has to spill the products' sums.
  instruction_set(baseline BITS 128 FLAGS -fno-schedule-insns)
else()
  instruction_set(baseline BITS 128)
endif()
if(FAC_X86)
  if(NOT ZIG)  # which takes this for -march, and would use instructions that we do not test the processor for
    set(tuning -mtune=skylake)
  endif()
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)  # which would split each int16 dot product into two instructions
    list(APPEND tuning "SHELL:-mllvm -x86-machine-combiner=false")
  endif()
  instruction_set(avx2 BITS 256 FLAGS ${tuning} -mavx2 -mfma -mf16c)
  instruction_set(avx_vnni EXTENDS avx2 FLAGS -mavxvnni)
  instruction_set(avx512 BITS 512 FLAGS ${avx2_FLAGS} -mprfchw -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  instruction_set(avx512_vnni EXTENDS avx512 FLAGS -mavx512vnni)
  instruction_set(avx512_bf16 EXTENDS avx512_vnni FLAGS -mavx512bf16)
  instruction_set(amx EXTENDS avx512_vnni FLAGS -mavx512bf16 -mamx-tile -mamx-bf16)
elseif(FAC_ARM AND CMAKE_CXX_COMPILER_ID MATCHES Clang)
  # Every driver of Clang accepts this form. Zig's rejects Arm's -march.
  instruction_set(neon_dot EXTENDS baseline FLAGS "SHELL:-Xclang -target-feature -Xclang +dotprod")
  instruction_set(neon_bf16 EXTENDS neon_dot FLAGS "SHELL:-Xclang -target-feature -Xclang +bf16")
elseif(FAC_ARM)
  instruction_set(neon_dot EXTENDS baseline FLAGS -march=armv8.2-a+dotprod)
  instruction_set(neon_bf16 EXTENDS neon_dot FLAGS -march=armv8.2-a+dotprod+bf16)
endif()

function(add_instruction_set target name)
  if(TARGET ${name})
    return()
  endif()
  add_library(${name} OBJECT ${VECTOR_SOURCES})
  if(name STREQUAL ${name}_ROOT)
    target_sources(${name} PRIVATE ${FLOAT_SOURCES})
  endif()
  target_include_directories(${name} PRIVATE ${CSRC})
  target_compile_definitions(${name} PRIVATE
    FAC_ISA=${name} FAC_BASE=${${name}_EXTENDS} FAC_ROOT=${${name}_ROOT} FAC_BITS=${${name}_BITS})
  target_compile_options(${name} PRIVATE
    -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -Wno-psabi ${${name}_FLAGS})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${name}>)
  add_instruction_set(${target} ${${name}_EXTENDS})
endfunction()

function(add_kernels target)
  target_sources(${target} PRIVATE ${SHARED_SOURCES})
  target_include_directories(${target} PRIVATE ${CSRC} ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  add_instruction_set(${target} baseline)
  foreach(name ${KNOWN_INSTRUCTION_SETS})
    if(NOT TARGET ${name} AND (FAC_INSTRUCTION_SETS STREQUAL "all" OR name IN_LIST FAC_INSTRUCTION_SETS))
      # An older compiler builds the instruction sets that it knows.
      list(GET ${name}_FLAGS -1 newest_flag)
      string(REPLACE "SHELL:" "" newest_flag ${newest_flag})
      check_cxx_compiler_flag(${newest_flag} FAC_COMPILES_${name})
      if(FAC_COMPILES_${name})
        add_instruction_set(${target} ${name})
      endif()
    endif()
  endforeach()
  foreach(name ${KNOWN_INSTRUCTION_SETS})
    if(TARGET ${name})
      string(APPEND builds "FAC_BUILD(${name})\n")
    endif()
  endforeach()
  file(CONFIGURE OUTPUT builds.inc CONTENT "${builds}")
endfunction()
