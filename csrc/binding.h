// From Python's objects to the kernels' arguments. Tensors come through DLPack, so nothing links against PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

#include "runtime/kernels.h"

namespace fac {

// A view of a torch.Tensor in CPU memory, or an absent one for None. The caller keeps the object alive.
Tensor tensor_from(nanobind::handle object);

const Kernels& kernels_named(std::string_view instruction_set);

}  // namespace fac
