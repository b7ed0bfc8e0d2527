// The autograd node of a native call. gradient.py says what it keeps, and is its way back into Python.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/custom_function.h>

#include "key.h"
#include "launch.h"
#include "replay.h"

namespace autotune {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr size_t kMostReplays = 16;  // a scalar that keeps changing would make one for each value

struct Gradient {
  Positions inputs;     // the arguments that require a gradient
  Positions saved;      // with `save_for_backward`
  Positions held;       // as they are
  Positions versioned;  // places in `held` of the tensors that the callback is told of, if they change
  bool is_pure;
  Held callback;
  std::shared_ptr<Memo<Replay>> replays = std::make_shared<Memo<Replay>>();

  // A node must keep its Gradient alive, and compiled autograd accepts only tensors and numbers in one.
  static at::Tensor boxed(const Gradient& gradient) {
    auto* copy = new Gradient(gradient);
    return at::for_blob(copy, {0}).context(copy, &destroy).options(at::TensorOptions(at::kByte)).make_tensor();
  }

  static const Gradient& in(const at::Tensor& box) {
    auto* gradient = box.storage().data_ptr().cast_context<Gradient>(&destroy);
    TORCH_CHECK(gradient, "the backward pass of an autotune op has lost its plan");
    return *gradient;
  }

 private:
  static void destroy(void* gradient) { delete static_cast<Gradient*>(gradient); }
};

struct Call {
  const Launch& launch;
  const Positions& returned;
  const at::Tensor& box;
  Values& values;
};

struct Op : torch::autograd::Function<Op> {
  static variable_list forward(AutogradContext* context, at::TensorList, Call* call) {
    auto& gradient = Gradient::in(call->box);
    auto& values = call->values;
    call->launch.run(values);
    variable_list saved, outputs;
    saved.reserve(gradient.saved.size());
    for (int position : gradient.saved) saved.push_back(values[position].toTensor());
    context->save_for_backward(std::move(saved));
    auto& data = context->saved_data;
    data.reserve(1 + gradient.held.size() + gradient.versioned.size());
    data["plan"] = call->box;
    int count = 0;
    for (int position : gradient.held) data[std::to_string(count++)] = values[position];
    for (int place : gradient.versioned) data[std::to_string(count++)] = values[gradient.held[place]].toTensor()._version();
    for (int position : call->returned) {
      if (position >= 0) outputs.push_back(values[position].toTensor());
    }
    return outputs;
  }

  static variable_list backward(AutogradContext* context, variable_list& incoming) {
    auto& data = context->saved_data;
    auto& gradient = Gradient::in(data["plan"].toTensor());
    Values values;
    for (auto& each : incoming) values.emplace_back(std::move(each));
    for (auto& each : context->get_saved_variables()) values.emplace_back(std::move(each));
    size_t first_held = values.size(), count = 0;
    while (count < gradient.held.size()) values.push_back(data[std::to_string(count++)]);

    Key key;
    bool may_replay = gradient.is_pure && is_plain() && key.add_context();
    c10::SmallVector<int64_t, 4> versions;
    for (int place : gradient.versioned) {
      versions.push_back(data[std::to_string(count++)].toInt());
      may_replay = may_replay && versions.back() == values[first_held + place].toTensor()._version();
    }
    for (auto& each : values) may_replay = may_replay && key.add_value(each);
    for (size_t index = 0; index < gradient.inputs.size(); index++) key.add(context->needs_input_grad(index));
    key.add_modes();

    auto replay = may_replay ? gradient.replays->find(key) : nullptr;
    variable_list found;
    if (replay && replay->is_possible) {
      found = replay->run(values);
    } else {
      bool records = may_replay && !replay && gradient.replays->size() < kMostReplays;
      found = through_python(context, gradient, values, versions, records ? &key : nullptr);
    }
    found.emplace_back();  // for the `Call`
    return found;
  }

 private:
  static bool is_plain() {
    bool casts = at::autocast::is_autocast_enabled(at::kCPU) || at::autocast::is_autocast_enabled(at::kCUDA);
    return !(at::GradMode::is_enabled() || casts || at::impl::torch_function_mode_enabled());
  }

  // With a key, its calls may be recorded.
  static variable_list through_python(AutogradContext* context, const Gradient& gradient, const Values& values,
                                      at::IntArrayRef versions, const Key* key) {
    py::gil_scoped_acquire gil;
    py::list needs;
    for (size_t index = 0; index < gradient.inputs.size(); index++) needs.append(context->needs_input_grad(index));
    py::tuple answer = gradient.callback.get()(to_python(values), versions.vec(), needs, key != nullptr);
    if (key && !answer[1].is_none()) gradient.replays->add(*key, std::make_shared<Replay>(answer[1].cast<Replay>()));
    variable_list found;
    for (auto each : answer[0]) found.push_back(each.is_none() ? at::Tensor() : each.cast<at::Tensor>());
    return found;
  }
};

}  // namespace autotune
