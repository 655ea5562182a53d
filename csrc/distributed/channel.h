// One group's collectives on flat tensors, as calls in the device's queue.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "engine/calls/collective.h"

namespace torchtpu::distributed {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// All that one call of the backend issues.
struct Request {
  const char* op;
  int64_t root = -1;
  std::vector<std::shared_ptr<const engine::CollectiveStatus>> issued{};
};

// A collective that the ranks' hosts carry out among themselves.
class HostCollective {
 public:
  HostCollective(std::shared_ptr<engine::Communicator> comm, const char* op, peers::Words words);

  const engine::Communicator& comm() const { return *collective_.comm; }

  // Raises if it has failed.
  bool has_ended(peers::Clock::time_point deadline) const;

  // Waits, and gives the elementwise maximum of all ranks' words.
  const peers::Words& result() const;

 private:
  engine::Collective collective_;
  peers::TicketPtr ticket_;
  peers::Clock::time_point started_ = peers::Clock::now();
};

class Channel : public std::enable_shared_from_this<Channel> {
 public:
  // `gloo` carries the data on the CPU plugin, and is otherwise null.
  Channel(std::shared_ptr<engine::Communicator> comm, BackendPtr gloo)
      : comm_(std::move(comm)), gloo_(std::move(gloo)) {}

  const std::shared_ptr<engine::Communicator>& comm() const { return comm_; }
  int64_t size() const { return comm_->members().count; }
  int64_t rank() const { return static_cast<int64_t>(comm_->group->position); }

  // A reduction takes the dtypes that Gloo does.
  at::Tensor issue(Request& request, ir::Prim prim, const at::Tensor& flat, ir::Reduction reduction = {});

  // Gives the receiver the sender's `flat`. The receiver's own tells only the type.
  at::Tensor transfer(Request& request, const at::Tensor& flat, int sender, int receiver, int tag);

 private:
  // Gives a collective its communicator and its host transport. A traced graph keeps this function, and must not keep
  // the group alive, so it gets both from the channel that it is called with.
  using Configure = std::function<void(Channel&, engine::Collective&)>;
  at::Tensor record(Request& request, const at::Tensor& flat, ir::Prim prim, ir::Reduction reduction,
                    const engine::Communicator& comm, Configure configure);
  std::shared_ptr<engine::Communicator> pair(int sender, int receiver, int tag);

  const std::shared_ptr<engine::Communicator> comm_;
  const BackendPtr gloo_;
  std::mutex mutex_;
  std::map<std::tuple<int, int, int>, std::shared_ptr<engine::Communicator>> pairs_;
};

}  // namespace torchtpu::distributed
