// The c10d backend "tpu_dist".
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace torchtpu::distributed {

// Makes a backend for CPU tensors among the same ranks. Its argument keeps one such backend apart from another.
using HostBackendMaker = std::function<c10::intrusive_ptr<c10d::Backend>(const std::string& name)>;

// Waits for all ranks of the group. `host` is the address on which this rank listens for the others. In a rehearsal no
// other rank is sought.
c10::intrusive_ptr<c10d::Backend> make_backend(const c10d::DistributedBackendOptions& options, const std::string& host,
                                               HostBackendMaker make_host_backend);

// Ends the backends that the user has not, once the other ranks need nothing more of this one.
void shut_down_backends();

}  // namespace torchtpu::distributed
