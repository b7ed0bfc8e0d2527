// The plans of one op, and a call of it from Python. calls.py makes each plan, from the one that Python has.
#pragma once

#include "gradient.h"

namespace autotune {

struct Cast {
  int position;
  at::ScalarType dtype;
  Key result;  // autocast's copy of a parameter can be stale
};

// With neither a launch nor a function of PyTorch, Python serves the call.
struct Plan {
  int source = 0;
  std::optional<Held> through_torch;
  std::vector<Cast> casts;
  std::optional<Launch> launch;
  Positions returned;  // the public results
  at::Tensor gradient;
};

inline bool records(const IValue& value) {
  return at::GradMode::is_enabled() && value.isTensor() && value.toTensor().requires_grad();
}

inline Key key_of_cast(const IValue& tensor) {
  Key key;
  key.add(key.add_value(tensor) && records(tensor));
  return key;
}

class Plans {
 public:
  Plans(std::vector<bool> by_type, bool has_modes, size_t most, py::object teacher)
      : by_type_(std::move(by_type)), has_modes_(has_modes), most_(most), teacher_(std::move(teacher)) {}

  size_t arguments() const { return by_type_.size(); }
  size_t size() { return plans_.size(); }
  void clear() { plans_.clear(); }

  std::shared_ptr<const Plan> find(c10::ArrayRef<IValue> values) {
    Key key;
    return make_key(values, false, key) ? plans_.find(key) : nullptr;
  }

  // Asks Python about a call that it has not seen. Null if Python must serve this one.
  std::shared_ptr<const Plan> find_or_learn(c10::ArrayRef<PyObject*> objects, bool casting, Values& values) {
    Key key, afterwards;
    if (objects.size() != arguments() || !read(objects, values) || !make_key(values, casting, key)) return nullptr;
    if (auto plan = plans_.find(key)) return plan;
    py::list given;
    for (PyObject* each : objects) given.append(py::handle(each));
    py::object taught = teacher_.get()(given, casting);
    if (taught.is_none()) return nullptr;
    auto plan = std::make_shared<const Plan>(taught.cast<Plan>());
    if (plans_.size() >= most_) plans_.clear();
    // Meanwhile the settings may have changed, or the plans been forgotten.
    if (make_key(values, casting, afterwards) && afterwards == key) plans_.add(key, plan);
    return plan;
  }

  // What the op returns, or NotImplemented.
  py::object call(c10::ArrayRef<PyObject*> objects, bool casting) {
    Values values;
    auto plan = find_or_learn(objects, casting, values);
    if (plan && plan->through_torch) {
      counts[plan->source]++;
      PyObject* results = PyObject_Vectorcall(plan->through_torch->get().ptr(), objects.data(), objects.size(), nullptr);
      if (!results) throw py::error_already_set();
      return py::reinterpret_steal<py::object>(results);
    }
    if (!plan || !plan->launch || !run(*plan, values)) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
    auto result = [&](int position) {
      return position < 0 ? py::none() : py::cast(std::move(values[position]).toTensor());
    };
    if (plan->returned.size() <= 1) return result(plan->returned.empty() ? -1 : plan->returned[0]);
    py::tuple results(plan->returned.size());
    for (size_t index = 0; index < plan->returned.size(); index++) results[index] = result(plan->returned[index]);
    return results;
  }

 private:
  bool make_key(c10::ArrayRef<IValue> values, bool casting, Key& key) const {
    if (!key.add_context()) return false;
    if (has_modes_) key.add_modes();
    for (auto kind : {at::kCPU, at::kCUDA}) {
      key.add(casting && at::autocast::is_autocast_enabled(kind) ? int64_t(at::autocast::get_autocast_dtype(kind)) : -1);
    }
    for (size_t index = 0; index < values.size(); index++) {
      if (!key.add_value(values[index], by_type_[index])) return false;
      key.add(records(values[index]));
    }
    return true;
  }

  static bool run(const Plan& plan, Values& values) {
    py::gil_scoped_release others_may_run;
    for (auto& cast : plan.casts) {
      auto& value = values[cast.position];
      value = at::autocast::cached_cast(cast.dtype, value.toTensor(), plan.launch->device.type());
      if (key_of_cast(value) != cast.result) return false;
    }
    counts[plan.source]++;
    if (!plan.gradient.defined()) {
      plan.launch->run(values);
      return true;
    }
    c10::SmallVector<at::Tensor, 8> inputs;
    for (int position : Gradient::in(plan.gradient).inputs) inputs.push_back(values[position].toTensor());
    Call call{*plan.launch, plan.returned, plan.gradient, values};
    auto outputs = Op::apply(at::TensorList(inputs), &call);
    auto output = outputs.begin();
    for (int position : plan.returned) {
      if (position >= 0) values[position] = std::move(*output++);
    }
    return true;
  }

  std::vector<bool> by_type_;  // for each argument
  bool has_modes_;
  size_t most_;
  Held teacher_;
  Memo<Plan> plans_;
};

}  // namespace autotune
