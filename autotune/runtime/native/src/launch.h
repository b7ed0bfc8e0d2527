// Runs the steps of steps.py: allocate, copy, call the kernel.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "python.h"

namespace autotune {

// These libraries are loaded only with a CUDA kernel, so one build serves with and without them.
template <class Function>
Function* symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  void* found = handle ? dlsym(handle, name) : nullptr;
  TORCH_CHECK(found, "no loaded ", library, " has ", name);
  return reinterpret_cast<Function*>(found);
}
#define TVM_FFI(name) symbol<decltype(name)>("libtvm_ffi.so", #name)

struct New {
  int target;
  std::vector<int64_t> shape, strides;
  at::ScalarType dtype;
  bool is_zeroed;
};
struct Copy {
  int target, source;
};
using Step = std::variant<New, Copy>;

struct Number {
  bool is_float;
  int source;  // -1 for the constant
  std::variant<int64_t, double> constant;
};
struct Flag {
  Held raise;
};
struct View {
  int source;
  std::vector<int64_t> shape, strides;
  std::tuple<uint8_t, uint8_t, uint16_t> dtype;  // DLPack's code, bits and lanes
};
using Passed = std::variant<Number, Flag, View>;

struct Launch {
  at::Device device;
  uintptr_t function;  // a tvm-ffi handle, or else the entry that backends/cpu.py adds to a library
  bool takes_pointers;
  int size;  // of the values, once all are made
  std::vector<Step> before;
  std::vector<Passed> passed;
  std::vector<Step> after;
  Positions mutated;
  Positions results;  // -1 for an absent one
  Held owner;         // keeps the function alive

  void run(Values& values) const {
    c10::OptionalDeviceGuard guard;
    if (device.is_cuda()) guard.reset_device(device);
    values.resize(size);
    for (auto& step : before) take(step, values);
    c10::SmallVector<int64_t, 32> flags(passed.size());
    call(values, flags.data());
    for (auto& step : after) take(step, values);
    for (int each : mutated) {
      auto& tensor = values[each].toTensor();
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    }
    for (size_t index = 0; index < passed.size(); index++) {
      if (!flags[index]) continue;
      py::gil_scoped_acquire gil;
      std::get<Flag>(passed[index]).raise.get()();
    }
  }

  // Skips PyTorch's dispatcher, as Inductor does. The device must be current.
  at::Tensor allocate(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype) const {
    auto* allocator = device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
    c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    return at::detail::empty_strided_generic(shape, strides, allocator, keys, dtype);
  }

 private:
  void take(const Step& step, Values& values) const {
    if (auto* copy = std::get_if<Copy>(&step)) {
      values[copy->target].toTensor().copy_(values[copy->source].toTensor());
      return;
    }
    auto& made = std::get<New>(step);
    values[made.target] = allocate(made.shape, made.strides, made.dtype);
    if (made.is_zeroed) values[made.target].toTensor().zero_();
  }

  void call(const Values& values, int64_t* flags) const {
    c10::SmallVector<TVMFFIAny, 32> packed(passed.size());
    c10::SmallVector<DLTensor, 32> tensors(takes_pointers ? 0 : passed.size());
    for (size_t index = 0; index < passed.size(); index++) {
      TVMFFIAny& cell = packed[index];
      if (auto* view = std::get_if<View>(&passed[index])) {
        cell.type_index = kTVMFFIDLTensorPtr;
        cell.v_ptr = values[view->source].toTensor().data_ptr();
        if (!takes_pointers) cell.v_ptr = &(tensors[index] = described(*view, cell.v_ptr));
      } else if (auto* number = std::get_if<Number>(&passed[index])) {
        at::Scalar value = number->source >= 0 ? values[number->source].toScalar()
                                               : std::visit([](auto each) { return at::Scalar(each); }, number->constant);
        cell.type_index = number->is_float ? kTVMFFIFloat : kTVMFFIInt;
        if (number->is_float) cell.v_float64 = value.toDouble();
        if (!number->is_float) cell.v_int64 = value.toLong();
      } else {
        cell.type_index = kTVMFFIOpaquePtr;
        cell.v_ptr = &flags[index];
      }
    }
    static_assert(sizeof(TVMFFIAny) == 16 && offsetof(TVMFFIAny, v_ptr) == 8, "backends/cpu.py reads these cells");
    takes_pointers ? reinterpret_cast<void (*)(TVMFFIAny*)>(function)(packed.data()) : call_tvm(packed);
  }

  DLTensor described(const View& view, void* data) const {
    DLDevice place = device.is_cuda() ? DLDevice{kDLCUDA, device.index()} : DLDevice{kDLCPU, 0};
    auto [code, bits, lanes] = view.dtype;
    auto *shape = const_cast<int64_t*>(view.shape.data()), *strides = const_cast<int64_t*>(view.strides.data());
    return {data, place, int32_t(view.shape.size()), {code, bits, lanes}, shape, strides, 0};
  }

  void call_tvm(c10::SmallVectorImpl<TVMFFIAny>& packed) const {
    static auto* call_function = TVM_FFI(TVMFFIFunctionCall);
    static auto* set_stream = TVM_FFI(TVMFFIEnvSetStream);
    void *stream = nullptr, *earlier = nullptr;
    if (device.is_cuda()) {
      static auto* get_stream = symbol<int32_t(int32_t, void**)>("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
      TORCH_CHECK(!get_stream(device.index(), &stream), "cannot get the current stream of ", device);
      set_stream(kDLCUDA, device.index(), stream, &earlier);
    }
    TVMFFIAny result = {};
    int failed = call_function(reinterpret_cast<TVMFFIObjectHandle>(function), packed.data(), packed.size(), &result);
    if (device.is_cuda()) set_stream(kDLCUDA, device.index(), earlier, nullptr);
    if (failed) throw std::runtime_error(take_error());
  }

  static std::string take_error() {
    TVMFFIObjectHandle error = nullptr;
    TVM_FFI(TVMFFIErrorMoveFromRaised)(&error);
    if (!error) return "the kernel failed";
    auto message = TVMFFIErrorGetCellPtr(error)->message;
    std::string text(message.data, message.size);
    TVM_FFI(TVMFFIObjectDecRef)(error);
    return text;
  }
};

}  // namespace autotune
