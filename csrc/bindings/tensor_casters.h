// Reads a torch tensor's address and layout through its Python attributes, so that nothing links against torch.
#pragma once

#include <pybind11/pybind11.h>

#include "calls/backend.h"

namespace yolo {

// Never freed: the interpreter may be gone by the time static objects are destroyed.
struct TorchNames {
  pybind11::str data_ptr{"data_ptr"}, dtype{"dtype"}, shape{"shape"}, stride{"stride"}, numel{"numel"};
  pybind11::str is_neg{"is_neg"}, resolve_neg{"resolve_neg"};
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

// A lazily negated view, such as `x.conj().imag`, holds the opposite of its values. Its copy lives as long as the call.
inline pybind11::handle resolved(pybind11::handle tensor) {
  if (call_method(tensor, torch_names->is_neg).ptr() != Py_True) return tensor;
  const pybind11::object copy = call_method(tensor, torch_names->resolve_neg);
  pybind11::detail::loader_life_support::add_patient(copy);
  return copy;
}

inline bool load_array(pybind11::handle tensor, void*& data, DType& dtype) {
  const pybind11::object type = tensor.attr(torch_names->dtype);
  int index = 0;
  while (index < 4 && !type.is(torch_names->floats[index])) ++index;
  data = address_of(tensor), dtype = DType(index % 4);
  return index < 4;
}

}  // namespace yolo

namespace pybind11::detail {

template <>
struct type_caster<yolo::Buffer> {
  PYBIND11_TYPE_CASTER(yolo::Buffer, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    if (!tensor.is_none()) value.data = yolo::address_of(yolo::resolved(tensor));
    return true;
  }
};

// A contiguous tensor whose size follows from the call. Null for None, and for one without elements.
template <>
struct type_caster<yolo::AnyArray> {
  PYBIND11_TYPE_CASTER(yolo::AnyArray, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    return tensor.is_none() || yolo::load_array(yolo::resolved(tensor), value.data, value.dtype);
  }
};

template <>
struct type_caster<yolo::Tensor> {
  PYBIND11_TYPE_CASTER(yolo::Tensor, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    if (tensor.is_none()) return true;
    const yolo::TorchNames& names = *yolo::torch_names;
    tensor = yolo::resolved(tensor);
    const tuple shape = tensor.attr(names.shape), stride = yolo::call_method(tensor, names.stride);
    if (shape.size() > 5 || !yolo::load_array(tensor, value.data, value.dtype)) return false;
    value.dims = int(shape.size());
    for (int dim = 0; dim < value.dims; ++dim) {
      value.size[dim] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), dim));
      value.stride[dim] = PyLong_AsLongLong(PyTuple_GET_ITEM(stride.ptr(), dim));
    }
    return true;
  }
};

}  // namespace pybind11::detail
