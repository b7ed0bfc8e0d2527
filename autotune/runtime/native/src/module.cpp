// The extension's interface to Python. All of it is one translation unit, since PyTorch's headers take most of a build.

#include <torch/csrc/Exceptions.h>

#include "operators.h"

namespace autotune {

// `(casting, *arguments)`. It is written without pybind11, whose handling of arguments would take a microsecond.
static PyObject* call(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count > 0, "the first argument must say whether autocast applies");
  auto& plans = *static_cast<std::shared_ptr<Plans>*>(PyCapsule_GetPointer(self, nullptr));
  return plans->call({objects + 1, size_t(count - 1)}, objects[0] == Py_True).release().ptr();
  END_HANDLE_TH_ERRORS
}

static py::object caller(const std::shared_ptr<Plans>& plans) {
  static PyMethodDef method{"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL, nullptr};
  py::capsule self(new std::shared_ptr<Plans>(plans), [](void* each) { delete static_cast<std::shared_ptr<Plans>*>(each); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
}

static void learn(Plans& plans, const py::tuple& arguments) {
  Values values;
  plans.find_or_learn({PySequence_Fast_ITEMS(arguments.ptr()), arguments.size()}, false, values);
}

static Plan kernel_plan(int source, Launch launch, Positions returned, const std::vector<std::pair<int, at::Tensor>>& cast,
                        const std::optional<Gradient>& gradient) {
  Plan plan{source, {}, {}, std::move(launch), std::move(returned), gradient ? Gradient::boxed(*gradient) : at::Tensor()};
  for (auto& [position, tensor] : cast) plan.casts.push_back({position, tensor.scalar_type(), key_of_cast(tensor)});
  return plan;
}

// A class that Python makes from the values of its fields, in order.
template <class Class, class... Fields>
void record(py::module_& module, const char* name) {
  py::class_<Class>(module, name, py::module_local()).def(py::init<Fields...>());
}

PYBIND11_MODULE(autotune_native, module) {
  using Sizes = std::vector<int64_t>;
  using Steps = std::vector<Step>;
  record<Held, py::object>(module, "Held");
  record<New, int, Sizes, Sizes, at::ScalarType, bool>(module, "New");
  record<Copy, int, int>(module, "Copy");
  record<Number, bool, int, decltype(Number::constant)>(module, "Number");
  record<Flag, Held>(module, "Flag");
  record<View, int, Sizes, Sizes, decltype(View::dtype)>(module, "View");
  record<Launch, at::Device, uintptr_t, bool, int, Steps, std::vector<Passed>, Steps, Positions, Positions, Held>(module, "Launch");
  record<Gradient, Positions, Positions, Positions, Positions, bool, Held>(module, "Gradient");
  record<OperatorCall, std::string, std::string, py::tuple, py::dict, decltype(OperatorCall::tensors)>(module, "OperatorCall");
  record<Replay, bool, std::vector<OperatorCall>, Positions, int>(module, "Replay");
  py::class_<Plan>(module, "Plan", py::module_local())
      .def_static("for_python", [] { return Plan(); })
      .def_static("for_torch", [](Held function) { return Plan{kTorch, std::move(function)}; })
      .def_static("for_kernel", &kernel_plan);
  py::class_<Plans, std::shared_ptr<Plans>>(module, "Plans", py::module_local())
      .def(py::init<std::vector<bool>, bool, size_t, py::object>())
      .def("__len__", &Plans::size)
      .def("clear", &Plans::clear)
      .def("caller", &caller)
      .def("learn", &learn)
      .def("serve_operator", [](std::shared_ptr<Plans> plans, std::string name) { serve_operator(name, plans); });
  module.def("set_settings", [](int64_t identity) { settings = identity; });
  module.def("next_generation", [] { generation++; });
  module.def("count", [](int source) { counts.at(source)++; });
  module.def("counts", [] { return std::vector<int64_t>(counts.begin(), counts.end()); });
}

}  // namespace autotune
