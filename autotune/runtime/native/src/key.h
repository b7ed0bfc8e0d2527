// What a call is looked up by. Calls with equal keys have equal keys in codegen.py too, and so share a plan.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <unordered_map>

#include "python.h"

namespace autotune {

inline std::atomic<int64_t> settings{0};    // which ones are active; 0 until they have been read
inline std::atomic<int64_t> generation{0};  // counts the times that plans were forgotten

inline bool takes_tangents() { return torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr; }

class Key {
 public:
  void add(int64_t word) { words_.push_back(word); }

  // False while a mode, a tracer, a transform or a forward-mode derivative is active.
  bool add_context() {
    auto included = c10::impl::tls_local_dispatch_key_set().included_;
    int64_t active = settings;
    if (!active || !is_within(included, c10::default_included_set) || takes_tangents()) return false;
    words_.append({active, generation, at::get_num_threads()});
    return true;
  }

  // All that definition/modes.py reads.
  void add_modes() {
    auto& context = at::globalContext();
    const char* tf32 = std::getenv("NVIDIA_TF32_OVERRIDE");
    words_.append({
        int64_t(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)),
        int64_t(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV)),
        int64_t(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::RNN)),
        context.userEnabledCuDNN(),
        context.deterministicCuDNN(),
        context.deterministicAlgorithms(),
        tf32 && std::string_view(tf32) == "0",
    });
  }

  // `by_type` leaves a number's value out, for one that the kernel takes at run time.
  bool add_value(const IValue& value, bool by_type = false) {
    if (value.isTensor()) return add_tensor(value.toTensor());
    if (value.isNone()) {
      add(kNone);
    } else if (value.isBool()) {
      words_.append({kBool, !by_type && value.toBool()});
    } else if (value.isInt()) {
      words_.append({kInteger, by_type ? 0 : value.toInt()});
    } else if (value.isDouble()) {
      words_.append({kFloat, by_type ? 0 : std::bit_cast<int64_t>(value.toDouble())});
    } else if (value.isString()) {
      auto text = value.toStringView();
      words_.append({kText, int64_t(text.size())});
      words_.append(text.begin(), text.end());
    } else if (value.isIntList()) {
      words_.append({kList, int64_t(value.toListRef().size())});
      for (auto& item : value.toListRef()) add(item.toInt());
    } else {
      return false;
    }
    return true;
  }

  bool operator==(const Key& other) const { return words_ == other.words_; }

  struct Hash {
    size_t operator()(const Key& key) const {
      return std::hash<std::string_view>()({reinterpret_cast<const char*>(key.words_.data()), key.words_.size_in_bytes()});
    }
  };

 private:
  enum : int64_t { kTensor, kNone, kBool, kInteger, kFloat, kText, kList };

  static bool is_within(c10::DispatchKeySet keys, c10::DispatchKeySet allowed) {
    return !(keys.raw_repr() & ~allowed.raw_repr());
  }

  // False for one that is sparse, wrapped, lazily negated or the like, or that has no memory.
  bool add_tensor(const at::Tensor& tensor) {
    using K = c10::DispatchKey;
    constexpr c10::DispatchKeySet plain(
        {K::CPU, K::CUDA, K::AutogradCPU, K::AutogradCUDA, K::ADInplaceOrView, K::AutocastCPU, K::AutocastCUDA});
    if (!tensor.defined() || !is_within(tensor.key_set(), plain) || !tensor.has_storage()) return false;
    if (tensor.numel() && !tensor.storage().data()) return false;
    auto misalignment = reinterpret_cast<uintptr_t>(tensor.data_ptr()) % AUTOTUNE_ALIGNMENT;
    words_.append({
        kTensor | tensor.dim() << 8 | int64_t(tensor.scalar_type()) << 24 | int64_t(misalignment) << 32 |
            int64_t(uint8_t(tensor.get_device())) << 48,
        int64_t(tensor.key_set().raw_repr()),
    });
    words_.append(tensor.sizes().begin(), tensor.sizes().end());
    words_.append(tensor.strides().begin(), tensor.strides().end());
    return true;
  }

  c10::SmallVector<int64_t, 96> words_;
};

// Any thread may use it. Items are dropped outside the lock, since dropping one may wait for the GIL.
template <class Item>
class Memo {
 public:
  std::shared_ptr<const Item> find(const Key& key) {
    std::lock_guard lock(mutex_);
    auto found = items_.find(key);
    return found == items_.end() ? nullptr : found->second;
  }

  void add(const Key& key, const std::shared_ptr<const Item>& item) {
    std::lock_guard lock(mutex_);
    items_.try_emplace(key, item);
  }

  size_t size() {
    std::lock_guard lock(mutex_);
    return items_.size();
  }

  void clear() {
    decltype(items_) dropped;
    std::lock_guard lock(mutex_);
    dropped.swap(items_);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<Key, std::shared_ptr<const Item>, Key::Hash> items_;
};

}  // namespace autotune
