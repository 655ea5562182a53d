#include "device/storage/rehearsal.h"

#include "device/storage/allocator.h"
#include "engine/engine.h"

namespace torchtpu::device {
namespace {

std::vector<StorageState::Saved>& saved() {
  static auto& all = *new std::vector<StorageState::Saved>;
  return all;
}

}  // namespace

void begin_rehearsal(bool has_data, Observer observer) {
  TORCH_CHECK(!engine::is_rehearsing(), "a rehearsal is under way already");
  if (!has_data) for_each_storage([](StorageState& state) { state.save(saved()); });
  std::vector<engine::Array*> spared;
  for (const StorageState::Saved& storage : saved()) {
    for (const Range& range : storage.ranges) spared.push_back(range.array.get());
  }
  engine::rehearsal().begin(has_data, std::move(spared));
  engine::set_backend(engine::rehearsal());
  set_observer(std::move(observer));
}

void end_rehearsal() {
  set_observer(nullptr);
  engine::set_backend(engine::live_backend());
  engine::rehearsal().end();
  for_each_storage([](StorageState& state) { state.restore(saved()); });
  saved().clear();
}

}  // namespace torchtpu::device
