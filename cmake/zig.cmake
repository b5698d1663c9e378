# A toolchain file for the Clang in PyPI's ziglang, which brings its own linker, C++ library and system headers.
# Windows builds use it, because MSVC lacks the vector extensions that the kernels are written in.
# Setting ZIG_TARGET to x86_64-windows-gnu or aarch64-macos compiles for that system on any other.

# scikit-build-core puts site-packages among the folders searched.
find_program(ZIG zig PATH_SUFFIXES ziglang REQUIRED)

# Without a target, Zig would use every instruction of the processor that it runs on.
set(ZIG_TARGET x86_64-windows-gnu CACHE STRING "The system to compile for")
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${ZIG_TARGET})
if(ZIG_TARGET MATCHES macos)
  set(CMAKE_SYSTEM_NAME Darwin)
elseif(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
endif()

set(CMAKE_CXX_COMPILER ${ZIG} c++ -target ${ZIG_TARGET})
add_compile_options(-g0 -fomit-frame-pointer)  # Zig's defaults are the opposite of other compilers'
set(CMAKE_RC_COMPILER ${ZIG})  # CMake insists on one, though there are no resources to compile
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "\"${ZIG}\" ar qcs <TARGET> <OBJECTS>")

# CMake's probes must not link, because Zig would first build its C++ library for each set of options.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
