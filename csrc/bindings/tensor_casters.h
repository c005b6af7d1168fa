// Reads a torch tensor's address and layout through its Python attributes, so that nothing links against torch.
#pragma once

#include <pybind11/pybind11.h>

#include "calls/backend.h"

namespace yolo {

// Never freed: the interpreter may be gone by the time static objects are destroyed.
struct TorchNames {
  pybind11::str data_ptr{"data_ptr"}, dtype{"dtype"}, shape{"shape"}, stride{"stride"}, numel{"numel"};
  pybind11::object floats[4];  // in the order of DType
};

inline TorchNames* torch_names = nullptr;

inline pybind11::object call_method(pybind11::handle object, pybind11::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

inline void* address_of(pybind11::handle tensor) {
  void* address = PyLong_AsVoidPtr(call_method(tensor, torch_names->data_ptr).ptr());
  if (!address && call_method(tensor, torch_names->numel).cast<int64_t>() > 0) {
    throw pybind11::type_error("yolo_cuda needs tensors that have memory of their own, not a wrapper subclass");
  }
  return address;
}

}  // namespace yolo

namespace pybind11::detail {

template <>
struct type_caster<yolo::Buffer> {
  PYBIND11_TYPE_CASTER(yolo::Buffer, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    if (!tensor.is_none()) value.data = yolo::address_of(tensor);
    return true;
  }
};

template <>
struct type_caster<yolo::Tensor> {
  PYBIND11_TYPE_CASTER(yolo::Tensor, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    if (tensor.is_none()) return true;
    const yolo::TorchNames& names = *yolo::torch_names;
    const object dtype = tensor.attr(names.dtype);
    int index = 0;
    while (index < 4 && !dtype.is(names.floats[index])) ++index;
    const tuple shape = tensor.attr(names.shape), stride = yolo::call_method(tensor, names.stride);
    if (index == 4 || shape.size() > 5) return false;
    value.data = yolo::address_of(tensor);
    value.dtype = yolo::DType(index);
    value.dims = int(shape.size());
    for (int dim = 0; dim < value.dims; ++dim) {
      value.size[dim] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), dim));
      value.stride[dim] = PyLong_AsLongLong(PyTuple_GET_ITEM(stride.ptr(), dim));
    }
    return true;
  }
};

}  // namespace pybind11::detail
