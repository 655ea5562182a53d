#include "engine/base/failure.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <mutex>

#include "engine/base/notices.h"
#include "engine/base/settings.h"

namespace torchtpu::engine {
namespace {

using Kind = Failure::Kind;

// Beyond this, a failure that nothing can read any more is only counted, once it has been warned about.
constexpr size_t kMostListed = 64;
constexpr size_t kMostTold = 16;

// A warning waits for the end of the step, or else for this many launches, in which a read may still raise it.
int64_t launches_of_grace() { return mode == Mode::Fused ? 2 : 64; }

struct Entry {
  FailurePtr failure;
  int64_t entered_at = counters.launches;
  bool is_warned = false;
  size_t unlisted = 0;  // How many later failures it stands for.
};

struct Unseen {
  std::mutex mutex;
  std::vector<Entry> entries;
};

std::atomic<bool> has_unwarned{false};

Unseen& unseen() {
  static auto& instance = *new Unseen;
  return instance;
}

std::string with_its_type(const Failure& failure) {
  constexpr const char* kNames[] = {"RuntimeError", "IndexError", "LinAlgError", "OutOfMemoryError",
                                    "DistBackendError"};
  return c10::str(kNames[static_cast<size_t>(failure.kind)], ": ", failure.message);
}

// What follows the first failure's own message.
std::string tell_of_the_rest(std::span<const FailurePtr> failures, size_t unlisted) {
  std::string text;
  const size_t told = std::min(failures.size(), kMostTold);
  for (const FailurePtr& failure : failures.subspan(1, told - 1)) text += "\nAlso " + with_its_type(*failure);
  if (const size_t more = failures.size() - told + unlisted) text += c10::str("\nAnd ", more, " more ops failed.");
  return text;
}

[[noreturn]] void raise(std::span<const FailurePtr> failures, size_t unlisted) {
  for (const FailurePtr& failure : failures) failure->is_seen = true;
  const std::string message = failures[0]->message + tell_of_the_rest(failures, unlisted);
  const Kind kind = failures[0]->kind;
  TORCH_CHECK_INDEX(kind != Kind::Index, message);
  TORCH_CHECK_LINALG(kind != Kind::LinAlg, message);
  TORCH_CHECK_WITH(OutOfMemoryError, kind != Kind::Memory, message);
  TORCH_CHECK_WITH(DistBackendError, kind != Kind::Distributed, message);
  TORCH_CHECK(false, message);
}

struct Taken {
  std::vector<FailurePtr> failures;
  size_t unlisted = 0;
};

template <class Wanted>
Taken take_if(const Wanted& is_wanted) {
  Taken taken;
  const std::scoped_lock lock(unseen().mutex);
  std::erase_if(unseen().entries, [&](const Entry& entry) {
    if (entry.failure->is_seen) return true;
    if (!is_wanted(*entry.failure)) return false;
    taken.failures.push_back(entry.failure);
    taken.unlisted += entry.unlisted;
    return true;
  });
  return taken;
}

template <class Wanted>
void raise_if(const Wanted& is_wanted) {
  if (const Taken taken = take_if(is_wanted); !taken.failures.empty()) raise(taken.failures, taken.unlisted);
}

// An orphan is a failure that has been warned about and that no array refers to, so no read will take it off the list.
// To bound the list, later orphans are only counted, under the first of the same device and sort.
void fold_orphans(std::vector<Entry>& entries) {
  const auto is_orphan = [](const Entry& entry) { return entry.is_warned && entry.failure.use_count() == 1; };
  for (auto entry = entries.begin() + kMostListed; entry != entries.end(); ++entry) {
    if (!is_orphan(*entry)) continue;
    const auto first = std::find_if(entries.begin(), entry, [&](const Entry& other) {
      return is_orphan(other) && other.failure->device == entry->failure->device &&
             other.failure->is_assertion == entry->failure->is_assertion;
    });
    if (first == entry) continue;
    first->unlisted += 1 + entry->unlisted;
    entry->failure.reset();
  }
  std::erase_if(entries, [](const Entry& entry) { return !entry.failure; });
}

}  // namespace

std::shared_ptr<Failure> failure_from(const std::exception_ptr& error) {
  auto failure = std::make_shared<Failure>();
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& cause) {
    if (dynamic_cast<const c10::OutOfMemoryError*>(&cause)) failure->kind = Kind::Memory;
    if (dynamic_cast<const c10::DistBackendError*>(&cause)) failure->kind = Kind::Distributed;
    failure->message = cause.what_without_backtrace();
  }
  return failure;
}

void add_unseen(FailurePtr failure) {
  const std::scoped_lock lock(unseen().mutex);
  std::vector<Entry>& entries = unseen().entries;
  if (entries.size() % kMostListed == 0) {
    std::erase_if(entries, [](const Entry& entry) { return entry.failure->is_seen.load(); });
    if (entries.size() > kMostListed) fold_orphans(entries);
  }
  entries.push_back({std::move(failure)});
  has_unwarned = true;
}

FailurePtr find_unseen(const std::string& message) {
  const std::scoped_lock lock(unseen().mutex);
  const auto found = std::ranges::find_if(unseen().entries, [&](const Entry& entry) {
    return !entry.failure->is_seen && entry.failure->message == message;
  });
  return found == unseen().entries.end() ? nullptr : found->failure;
}

void raise(std::span<const FailurePtr> failures) { raise(failures, 0); }

void raise_unseen(c10::DeviceIndex device) {
  raise_if([&](const Failure& failure) { return failure.device == device; });
}

void raise_for_this_thread(c10::DeviceIndex device) {
  raise_if([&](const Failure& failure) {
    return failure.device == device && failure.waiting_thread == std::this_thread::get_id();
  });
}

void raise_unseen_assertions() {
  raise_if([](const Failure& failure) { return failure.is_assertion; });
}

void warn_of_unseen(bool at_once) {
  if (!has_unwarned) return;
  const std::scoped_lock lock(unseen().mutex);
  has_unwarned = false;
  for (Entry& entry : unseen().entries) {
    if (entry.is_warned || entry.failure->is_seen) continue;
    // The count of launches can be reset.
    entry.is_warned = at_once || counters.steps > entry.failure->step ||
                      std::abs(counters.launches - entry.entered_at) >= launches_of_grace();
    if (entry.is_warned) {
      post_warning("an op failed on the tpu device, and torch.tpu.synchronize() will raise this unless a read does:\n" +
                   with_its_type(*entry.failure));
    } else {
      has_unwarned = true;
    }
  }
}

std::string take_unseen() {
  const Taken taken = take_if([](const Failure& /*any*/) { return true; });
  return taken.failures.empty() ? ""
                                : with_its_type(*taken.failures[0]) + tell_of_the_rest(taken.failures, taken.unlisted);
}

}  // namespace torchtpu::engine
