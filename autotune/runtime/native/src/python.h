// Python's objects, for code that mostly runs without the GIL.
#pragma once

#include <c10/core/SafePyObject.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

namespace autotune {

namespace py = pybind11;
using c10::IValue;

// A call's arguments, followed by the tensors that it makes. Steps name them by position.
using Values = c10::SmallVector<IValue, 32>;
using Positions = std::vector<int>;

// It may be dropped on any thread, and after the interpreter has ended.
class Held {
 public:
  explicit Held(py::object object)
      : object_(std::make_shared<c10::SafePyObject>(object.release().ptr(), getPyInterpreter())) {}
  py::handle get() const { return object_->ptr(getPyInterpreter()); }

 private:
  std::shared_ptr<c10::SafePyObject> object_;
};

inline bool read_integer(PyObject* object, int64_t& integer) {
  int overflow = 0;
  if (!PyLong_CheckExact(object)) return false;
  integer = PyLong_AsLongLongAndOverflow(object, &overflow);
  return !overflow;
}

// False for any other type, subclasses included: Python then serves the call, or names what is wrong with it.
inline bool read(PyObject* object, Values& values) {
  int64_t integer = 0;
  if (THPVariable_CheckExact(object)) {
    values.emplace_back(THPVariable_Unpack(object));
  } else if (object == Py_None) {
    values.emplace_back();
  } else if (PyBool_Check(object)) {
    values.emplace_back(object == Py_True);
  } else if (PyFloat_CheckExact(object)) {
    values.emplace_back(PyFloat_AS_DOUBLE(object));
  } else if (read_integer(object, integer)) {
    values.emplace_back(integer);
  } else if (PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object)) {
    values.emplace_back(py::handle(object).cast<std::string>());
  } else if (THPDtype_Check(object)) {
    values.emplace_back(reinterpret_cast<THPDtype*>(object)->scalar_type);
  } else if (PyTuple_Check(object) || PyList_CheckExact(object)) {
    c10::List<int64_t> list;
    list.reserve(PySequence_Fast_GET_SIZE(object));
    for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(object); index++) {
      if (!read_integer(PySequence_Fast_GET_ITEM(object, index), integer)) return false;
      list.push_back(integer);
    }
    values.emplace_back(std::move(list));
  } else {
    return false;
  }
  return true;
}

inline bool read(c10::ArrayRef<PyObject*> objects, Values& values) {
  return std::all_of(objects.begin(), objects.end(), [&](PyObject* each) { return read(each, values); });
}

inline py::tuple to_python(c10::ArrayRef<IValue> values) {
  py::tuple objects(values.size());
  for (size_t index = 0; index < values.size(); index++) objects[index] = torch::jit::toPyObject(values[index]);
  return objects;
}

}  // namespace autotune
