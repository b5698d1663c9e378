# The driver. The caller chooses the compiler and the sanitizers.
cmake_minimum_required(VERSION 3.21)
project(driver LANGUAGES CXX)

include(../../csrc/kernels.cmake)
add_executable(driver driver.cpp)
add_kernels(driver)

# Each instruction set is compiled as one file, so that its headers are read once.
foreach(name ${KNOWN_INSTRUCTION_SETS})
  if(TARGET ${name})
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endforeach()

# Anything newer than AVX2 is emulated, even on a processor that has it, so that these tests are the same everywhere.
foreach(name avx_vnni avx512 avx512_vnni avx512_bf16 amx)
  if(TARGET ${name})
    target_include_directories(${name} SYSTEM PRIVATE simde)
    target_compile_options(${name} PRIVATE -mno-avx512f -mno-avxvnni)
  endif()
endforeach()
