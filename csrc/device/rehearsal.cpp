#include "device/rehearsal.h"

#include "device/allocator.h"
#include "engine/rehearsal.h"

namespace torchtpu::device {
namespace {

std::vector<Contents::Saved>& saved() {
  static auto& all = *new std::vector<Contents::Saved>;
  return all;
}

}  // namespace

void begin_rehearsal(bool has_data) {
  TORCH_CHECK(!engine::rehearsing, "a rehearsal is under way already");
  if (!has_data) for_each_storage([](Contents& contents) { contents.save(saved()); });
  std::vector<engine::Value*> spared;
  for (const Contents::Saved& storage : saved()) {
    for (const Range& range : storage.ranges) spared.push_back(range.value.get());
  }
  engine::Rehearsal::begin(has_data, std::move(spared));
}

void end_rehearsal() {
  engine::Rehearsal::end();
  for_each_storage([](Contents& contents) { contents.restore(saved()); });
  saved().clear();
}

}  // namespace torchtpu::device
