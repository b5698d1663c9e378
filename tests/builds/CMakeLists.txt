# The driver. The caller chooses the compiler and the sanitizers.
cmake_minimum_required(VERSION 3.21)
project(driver LANGUAGES CXX)

include(../../csrc/kernels.cmake)
add_executable(driver driver.cpp)
add_kernels(driver)

# AVX-512 is emulated on AVX2, even on a processor that has it, so that these tests are the same everywhere.
if(FAC_X86)
  set_source_files_properties(${CSRC}/runtime/dispatch.cpp PROPERTIES COMPILE_OPTIONS "-D__builtin_cpu_supports(feature)=true")
  foreach(name avx512 avx512_bf16)
    target_include_directories(${name} SYSTEM PRIVATE simde)
    target_compile_options(${name} PRIVATE -mno-avx512f)
  endforeach()
endif()
