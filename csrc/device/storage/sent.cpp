#include "device/storage/sent.h"

#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "device/runtime/scope.h"
#include "engine/base/notices.h"

namespace torchtpu::device {
namespace {

struct Sent {
  std::mutex mutex;
  // The weak reference keeps a later storage from getting the same address.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  size_t prune_at = 0;
};

Sent& sent() {
  static auto& instance = *new Sent;
  return instance;
}

std::atomic<bool> has_any{false};

void note_sent(const at::Tensor& tensor) {
  Sent& all = sent();
  const std::scoped_lock lock(all.mutex);
  if (all.storages.size() >= all.prune_at) {
    std::erase_if(all.storages, [](const auto& entry) { return entry.second.expired(); });
    all.prune_at = 2 * all.storages.size();
  }
  all.storages.try_emplace(tensor.storage().unsafeGetStorageImpl(), tensor.storage().getWeakStorageImpl());
  has_any = true;
}

TORCH_LIBRARY_FRAGMENT(torchtpu, m) { m.def("note_sent(Tensor tensor) -> ()", TORCH_FN(note_sent)); }

}  // namespace

void warn_if_sent(const c10::Storage& storage) {
  if (!has_any.load(std::memory_order_relaxed)) return;
  {
    const std::scoped_lock lock(sent().mutex);
    if (!sent().storages.contains(storage.unsafeGetStorageImpl())) return;
    sent().storages.clear();
    has_any = false;
  }
  engine::post({"warning",
                "this writes to a tpu tensor that has passed between processes as a copy, so the other process will "
                "not see the write. Send the result, or keep what is shared on the CPU. If a copy is what you want, "
                "clone() the tensor",
                user_line()});
}

}  // namespace torchtpu::device
