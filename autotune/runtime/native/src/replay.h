// Repeats the operator calls that replay.py recorded from a pure backward pass.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "python.h"

namespace autotune {

// Calls so far, in the order of SOURCES in extension.py.
inline std::array<std::atomic<int64_t>, 4> counts{};
constexpr int kTorch = 3;

struct OperatorCall {
  c10::OperatorHandle handle;
  torch::jit::Stack constants;
  std::vector<std::pair<int, int>> tensors;  // a place in the stack, and the position of the value that goes there

  OperatorCall(const std::string& name, const std::string& overload, const py::tuple& args, const py::dict& kwargs,
               std::vector<std::pair<int, int>> places)
      : handle(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str())),
        tensors(std::move(places)) {
    torch::jit::ToIValueAllowNumbersAsTensors numbers(true);  // as in `x * 2`
    constants = torch::jit::createStackForSchema(handle.schema(), args, py::kwargs(kwargs), std::nullopt);
    for (auto [place, _] : tensors) constants.at(place) = IValue();
  }
};

struct Replay {
  bool is_possible = false;
  std::vector<OperatorCall> calls;  // each appends its results to the values
  Positions gradients;              // -1 for none
  int torch_calls = 0;              // of ops that PyTorch serves, whose own calls are among those above

  std::vector<at::Tensor> run(Values& values) const {
    at::AutoDispatchBelowAutograd guard;
    torch::jit::Stack stack;
    for (auto& call : calls) {
      stack = call.constants;
      for (auto [place, position] : call.tensors) stack[place] = values[position];
      call.handle.callBoxed(stack);
      values.append(std::make_move_iterator(stack.begin()), std::make_move_iterator(stack.end()));
    }
    counts[kTorch] += torch_calls;
    std::vector<at::Tensor> found;
    found.reserve(gradients.size() + 2);
    for (int position : gradients) found.push_back(position < 0 ? at::Tensor() : values[position].toTensor());
    return found;
  }
};

}  // namespace autotune
