// How the ranks of a new group find each other.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "engine/calls/collective.h"

namespace torchtpu::distributed {

struct Rendezvous {
  std::shared_ptr<engine::Communicator> comm;
  std::string name;  // The same on all ranks, and new to the store.
};

// Exchanges addresses and device ids through the group's store.
Rendezvous meet(const c10d::DistributedBackendOptions& options, const std::string& host);

}  // namespace torchtpu::distributed
