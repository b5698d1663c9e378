# Zig's linker makes no bundles, and cannot read nanobind's list of the symbols that Python will supply. So it makes a
# library in which any symbol may stay undefined, and test_link.py compares those with the list.
set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS "-shared -Wl,-undefined,dynamic_lookup")
cmake_language(DEFER CALL set_property TARGET _kernels PROPERTY LINK_OPTIONS "")
