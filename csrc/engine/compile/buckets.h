// Learns which sizes of a program vary, and pads it so that one executable serves a bucket of them.
#pragma once

#include <optional>

#include "engine/base/lru.h"
#include "ir/function.h"

namespace torchtpu::engine {

// How a padded program is launched.
struct Padding {
  ir::Hash structure;
  std::vector<ir::Dims> inputs;   // The shape of each one's buffer, or none if it has no padding.
  std::vector<ir::Dims> outputs;  // The same.
  std::vector<int32_t> sizes;     // Its last argument.
  int64_t bucket = 0;             // The largest that its own sizes fall in.
};

// The user's word that a size will vary. It holds for programs that have the size, until a few more hints have come.
struct SizeHint {
  int64_t size;
  int64_t most = 0;  // If known, it is the one bound.
};
void hint_size(SizeHint hint);

class Buckets {
 public:
  struct Fitted {
    ir::FunctionPtr function;
    Padding padding;
  };

  // Notes the sizes of a linked program. Gives nothing if it should be compiled as it is.
  std::optional<Fitted> fit(const ir::Function& exact);

  // From now on programs of `structure` are compiled as they are.
  void refuse(const ir::Hash& structure);

  // The ranks of a clique all pad to the largest bucket that any of them has needed.
  int64_t floor_of(const ir::Hash& structure);
  void raise_floor(const ir::Hash& structure, int64_t bucket);

  void clear();

 private:
  struct History {
    std::vector<std::vector<int64_t>> samples{};  // The first few lists of sizes.
    std::vector<uint64_t> marks{};                // Equal for sizes that have always been equal, and 0 for fixed ones.
    bool is_refused = false;

    // Gives the number of the sample that `sizes` is or would be.
    size_t note(const std::vector<int64_t>& sizes);
  };

  Lru<History> histories_{1 << 22};  // Weighed in sizes.
  Lru<int64_t> floors_{1 << 10};
};

}  // namespace torchtpu::engine
