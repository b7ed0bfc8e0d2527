// Kernels for an operator of library.py, so that a compiled graph or a replay reaches a launch without Python.
// They are registered under narrower dispatch keys than Python's, to which they pass all other calls.
#pragma once

#include <torch/library.h>

#include "plans.h"

namespace autotune {

struct Launching : c10::OperatorKernel {
  std::shared_ptr<Plans> plans;
  explicit Launching(std::shared_ptr<Plans> plans) : plans(std::move(plans)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, torch::jit::Stack* stack) {
    auto plan = plans->find(torch::jit::last(*stack, plans->arguments()));
    if (!plan || !plan->launch) {
      return handle.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
    }
    auto first = stack->end() - plans->arguments();
    Values values(std::make_move_iterator(first), std::make_move_iterator(stack->end()));
    stack->erase(first, stack->end());
    counts[plan->source]++;
    plan->launch->run(values);
    for (int position : plan->launch->results) {
      stack->push_back(position < 0 ? absent(*plan->launch, values) : std::move(values[position]));
    }
  }

  // As `as_returned` in library.py.
  static IValue absent(const Launch& launch, const Values& values) {
    c10::DeviceGuard guard(launch.device);
    auto like = std::find_if(values.begin(), values.end(), [](auto& each) { return each.isTensor(); });
    return launch.allocate({0}, {1}, like->toTensor().scalar_type());
  }
};

inline void unless_recording(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  auto arguments = torch::jit::last(*stack, handle.schema().arguments().size());
  if (std::any_of(arguments.begin(), arguments.end(), records) || takes_tangents()) {
    return handle.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }
  at::AutoDispatchBelowAutograd guard;
  handle.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

inline void serve_operator(const std::string& name, const std::shared_ptr<Plans>& plans) {
  using K = c10::DispatchKey;
  // Never destroyed: compiled graphs may call the operator until the process ends.
  static auto* library = new torch::Library(torch::Library::IMPL, "autotune", std::nullopt, __FILE__, __LINE__);
  for (auto key : {K::CPU, K::CUDA}) {
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Launching>(plans));
    library->impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
  }
  for (auto key : {K::AutogradCPU, K::AutogradCUDA}) {
    library->impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&unless_recording>()));
  }
}

}  // namespace autotune
