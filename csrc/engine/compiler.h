// From a plan to its executable, through the cache that all modes and devices share.
#pragma once

#include "engine/plan.h"

namespace torchtpu::engine {

struct Program {
  pjrt::Executable executable;
  std::vector<bool> baked;        // Which slots were compiled in as constants,
  std::vector<uint64_t> scalars;  // and with which values.
  bool takes_scalars;
  int64_t bytes;  // What a launch needs on the device at once; 0 if the plugin does not tell.
};

std::shared_ptr<const Program> program_for(const Plan& plan);

}  // namespace torchtpu::engine
