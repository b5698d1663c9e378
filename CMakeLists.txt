cmake_minimum_required(VERSION 3.21)
project(flash_attn_compat LANGUAGES CXX)
include(csrc/kernels.cmake)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_kernels STABLE_ABI NOMINSIZE ${CSRC}/binding.cpp)
add_kernels(_kernels)
install(TARGETS _kernels LIBRARY DESTINATION flash_attn_compat/_backends/cpu)
