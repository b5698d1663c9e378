// Reading torch.Tensors, for binding.cpp alone. They come through DLPack, so nothing links against PyTorch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include "runtime/tensor.h"

namespace fac {
namespace {

namespace nb = nanobind;
using nb::dlpack::dltensor;

// The start of DLPack's table of C functions, which newer releases of PyTorch offer. It reads a tensor in place.
struct ExchangeTable {
  uint32_t major, minor;
  void* others[4];
  int (*read)(void* object, dltensor* array);
};

// What this file uses of PyTorch. It is found when the extension is imported, and never released.
struct Torch {
  static nb::handle named(nb::handle owner, const char* name) { return nb::getattr(owner, name).release(); }

  nb::handle package = nb::module_::import_("torch").release();
  nb::handle tensor = named(package, "Tensor"), parameter = named(named(package, "nn"), "Parameter");
  nb::handle to_dlpack = named(nb::module_::import_("torch.utils.dlpack"), "to_dlpack");
  nb::handle is_neg = named(tensor, "is_neg"), storage_offset = named(tensor, "storage_offset");
  nb::handle storage = named(tensor, "untyped_storage"), nbytes = named(named(package, "UntypedStorage"), "nbytes");
  nb::handle is_cpu = PyUnicode_InternFromString("is_cpu"), dtype = PyUnicode_InternFromString("dtype");
  nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  const ExchangeTable* exchange = [this]() -> const ExchangeTable* {
    const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
    const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    return table->major == 1 && table->read ? table : nullptr;
  }();
};
const Torch* torch;

Dtype dtype_from(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const Code code = Code(dtype.code);
  if (code == Code::Bfloat) return Dtype::bfloat16;
  if (code == Code::Float)
    return dtype.bits == 16 ? Dtype::float16 : dtype.bits == 32 ? Dtype::float32 : Dtype::float64;
  if (code == Code::Int && dtype.bits != 16)
    return dtype.bits == 8 ? Dtype::int8 : dtype.bits == 32 ? Dtype::int32 : Dtype::int64;
  if (dtype.bits == 8) return Dtype::uint8;
  throw nb::type_error("the CPU kernel cannot read this dtype");
}

Tensor tensor_from(const dltensor& array) {
  if (array.device.device_type != nb::device::cpu::value || array.ndim > 4)
    throw nb::value_error("the CPU kernel reads tensors on the CPU, of at most four axes");
  Tensor tensor;
  tensor.data = static_cast<char*>(array.data) + array.byte_offset;
  tensor.given = true;
  tensor.dtype = dtype_from(array.dtype);
  for (int from = 0, to = 4 - array.ndim; to < 4; ++from, ++to) {
    tensor.shape[to] = array.shape[from];
    tensor.stride[to] = array.shape[from] == 1 ? 0 : array.strides[from] * (array.dtype.bits / 8);
  }
  return tensor;
}

// A view of a torch.Tensor in CPU memory, or an absent one for None. The caller keeps the object alive.
Tensor tensor_from(nb::handle object) {
  if (object.is_none()) return {};
  if (torch->exchange) {
    dltensor array;
    if (torch->exchange->read(object.ptr(), &array)) throw nb::python_error();
    return tensor_from(array);
  }
  const nb::object capsule = torch->to_dlpack(object);
  const auto* array = static_cast<const dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!array) throw nb::python_error();
  return tensor_from(*array);
}

// Values laid end to end, as the key of a dictionary. Those of the largest request take half of the room.
class Key {
 public:
  template <class T>
  void put(T value) {
    if (size_ + sizeof value <= sizeof bytes_) std::memcpy(bytes_ + size_, &value, sizeof value);
    size_ += sizeof value;
  }
  bool fits() const { return size_ <= sizeof bytes_; }
  nb::bytes bytes() const { return nb::bytes(bytes_, size_); }

 private:
  char bytes_[4096];
  size_t size_ = 0;
};

// The twin of _core/dispatch/forms.py's `describe`. Each `add` returns false if it meets anything unusual, such as a
// tensor that is empty or whose storage was freed, and that function then decides.
struct Description {
  Key form, lengths;
  bool recording, has_gradients = false, on_cpu = false;

  // `axes` has a tuple for each part, the slice of its lengths for a tensor, and for an option whether it is a length.
  bool add(nb::handle fields, nb::handle axes) {
    const auto values = nb::borrow<nb::tuple>(fields), kinds = nb::borrow<nb::tuple>(axes);
    const size_t count = kinds.size();
    if (!PyTuple_Check(fields.ptr()) || values.size() != count) return false;
    for (size_t i = 0; i < count; ++i) {
      PyObject *value = values[i].ptr(), *kind = kinds[i].ptr();
      if (PySlice_Check(kind)) {
        form.put(value != Py_None);
        if (value != Py_None && !add_tensor(value, kind)) return false;
      } else if (!(PyBool_Check(kind) ? add_option(value, kind == Py_True ? lengths : form) : add(value, kind))) {
        return false;
      }
    }
    return true;
  }

  static bool add_option(PyObject* value, Key& key) {
    int overflow = 0;
    if (PyBool_Check(value)) {
      key.put(value == Py_True ? 'T' : 'F');
    } else if (PyFloat_CheckExact(value)) {
      key.put('f'), key.put(PyFloat_AsDouble(value));
    } else if (PyLong_CheckExact(value)) {
      key.put('i'), key.put(PyLong_AsLongLongAndOverflow(value, &overflow));
    } else if (PyUnicode_CheckExact(value)) {
      key.put('s');
      for (const char letter : nb::cast<std::string_view>(nb::handle(value))) key.put(letter);
      key.put('\xff');  // which UTF-8 never holds
    } else {
      return false;
    }
    return !overflow;
  }

  bool add_tensor(nb::handle x, PyObject* axes) {
    if (!x.type().is(torch->tensor) && !x.type().is(torch->parameter)) return false;
    on_cpu = on_cpu || x.attr(torch->is_cpu).is(Py_True);  // asked of q, so that a call on a device is never read
    dltensor array;
    if (!on_cpu || torch->exchange->read(x.ptr(), &array)) return PyErr_Clear(), false;  // it is sparse, say
    if (array.device.device_type != nb::device::cpu::value || array.ndim > 4) return false;

    const bool has_gradient = recording && x.attr(torch->requires_grad).is(Py_True);
    has_gradients |= has_gradient;
    form.put(has_gradient), form.put(array.dtype), form.put(uint8_t(array.ndim));
    if (array.dtype.bits <= 8) form.put(x.attr(torch->dtype).ptr());  // DLPack takes torch.int4 for int8
    Py_ssize_t first, end, step;
    PySlice_Unpack(axes, &first, &end, &step);
    PySlice_AdjustIndices(array.ndim, &first, &end, step);
    Index last = 0;
    for (int axis = 0; axis < array.ndim; ++axis) {
      if (!array.shape[axis]) return false;
      (first <= axis && axis < end ? lengths : form).put(array.shape[axis]);
      last += (array.shape[axis] - 1) * array.strides[axis];
    }

    const Index bytes = array.dtype.bits / 8, offset = nb::cast<Index>(torch->storage_offset(x)) * bytes;
    if (uintptr_t(array.data) <= uintptr_t(offset)) return false;  // its storage is null: it stands for zeros
    const Index held = nb::cast<Index>(torch->nbytes(torch->storage(x)));
    return offset + (last + 1) * bytes <= held && torch->is_neg(x).is(Py_False);
  }
};

nb::object describe(nb::handle request, nb::handle axes, bool recording) {
  Description found;
  found.recording = recording;
  if (!torch->exchange || !found.add(request, axes) || !found.form.fits() || !found.lengths.fits()) return nb::none();
  return nb::make_tuple(found.form.bytes(), found.lengths.bytes(), found.has_gradients);
}

}  // namespace
}  // namespace fac
