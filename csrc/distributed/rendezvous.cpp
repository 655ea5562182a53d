#include "distributed/rendezvous.h"

#include <c10/util/env.h>

#include <algorithm>
#include <numeric>
#include <sstream>

#include "engine/backends/platform.h"
#include "engine/engine.h"
#include "engine/progress.h"

namespace torchtpu::distributed {

Rendezvous meet(const c10d::DistributedBackendOptions& options, const std::string& host) {
  peers::Group group{.ranks = std::vector<int>(options.group_size),
                     .position = static_cast<size_t>(options.group_rank)};
  std::iota(group.ranks.begin(), group.ranks.end(), 0);
  std::ranges::copy(options.global_ranks_in_group, group.ranks.begin());
  const auto timeout = std::chrono::duration_cast<std::chrono::milliseconds>(options.timeout);
  ir::Hash id = ir::Hash().add("group").add(options.group_id);
  for (const int rank : group.ranks) id.add(rank);

  std::string name;
  std::shared_ptr<peers::Coordinator> coordinator;
  if (!engine::is_rehearsing()) {
    // torchrun's store outlives its workers, and a group's name returns when the group is made again.
    c10d::Store& store = *options.store;
    name = c10::str("torchtpu/", c10::utils::get_env("TORCHELASTIC_RESTART_COUNT").value_or("0"), '/');
    name += c10::str((store.add(name + "arrivals", 1) - 1) / options.group_size, '/');

    coordinator = engine::coordinator_for(group.ranks[group.position], host);
    const peers::Address& mine = coordinator->address();
    const int64_t my_device = engine::client().device_id(engine::client().devices()[0]);
    store.set(c10::str(name, group.position), c10::str(mine.host, ' ', mine.port, ' ', mine.secret, ' ', my_device));
    std::vector<std::string> keys(group.ranks.size());
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = c10::str(name, i);
    store.wait(keys, timeout);
    auto rank = group.ranks.begin();
    for (const std::vector<uint8_t>& entry : store.multiGet(keys)) {
      std::istringstream words(std::string(entry.begin(), entry.end()));
      peers::Address address;
      int64_t device = 0;
      words >> address.host >> address.port >> address.secret >> device;
      id.add(address.secret);
      coordinator->introduce(*rank++, std::move(address), device);
    }
  }
  group.id = id.add(name).low;
  return {std::make_shared<engine::Communicator>(std::move(group), std::move(coordinator), timeout), name};
}

}  // namespace torchtpu::distributed
