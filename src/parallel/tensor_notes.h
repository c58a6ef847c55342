#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>

namespace lockstep::parallel {

/// The process's notes of one type, by tensor. A tensor has no place of its own that outlasts set_data() and
/// a user's hooks. Each type must be used within one library.
template <class Note>
class TensorNotes {
 public:
  /// Null if the tensor has none.
  static const Note* find(const at::Tensor& tensor) {
    TensorNotes& all = instance();
    const std::lock_guard lock(all.mutex_);
    const auto found = all.entries_.find(tensor.unsafeGetTensorImpl());
    return found == all.entries_.end() ? nullptr : &found->second.note;
  }

  static void set(const at::Tensor& tensor, const Note& note) {
    TensorNotes& all = instance();
    const std::lock_guard lock(all.mutex_);
    if (all.entries_.size() > 2 * all.alive_) {
      std::erase_if(all.entries_, [](const auto& item) { return item.second.tensor.expired(); });
      all.alive_ = all.entries_.size();
    }
    all.entries_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                                  Entry{WeakTensor(tensor.getIntrusivePtr()), note});
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Entry {
    // Keeps another tensor from having its address.
    WeakTensor tensor;
    Note note;
  };

  static TensorNotes& instance() {
    static auto* only = new TensorNotes;  // never destroyed, like the tensors that may outlive it
    return *only;
  }

  std::mutex mutex_;
  std::unordered_map<const void*, Entry> entries_;
  size_t alive_ = 0;
};

}  // namespace lockstep::parallel
