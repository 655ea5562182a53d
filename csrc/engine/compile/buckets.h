// Learns which sizes of a program vary, and pads it so that one executable serves a bucket of them.
#pragma once

#include <optional>

#include "engine/base/lru.h"
#include "ir/function.h"

namespace torchtpu::engine {

// How a padded program is launched.
struct Padding {
  ir::Hash structure;             // That of the exact Function.
  std::vector<ir::Dims> inputs;   // The shape of each one's buffer, or none if it has no padding.
  std::vector<ir::Dims> outputs;  // The same.
  std::vector<int32_t> sizes;     // The true sizes, which are the program's last argument.
  int64_t bucket = 0;             // The largest bucket that this rank's sizes fall in.
};

// The user's promise that a size will vary. It applies to all programs that have that size, until a few newer hints
// have replaced it.
struct SizeHint {
  int64_t size;
  int64_t most = 0;  // If not 0, the largest that it will be, and so the only bound that is needed.
};
void hint_size(SizeHint hint);

// Programs that differ only in their sizes have one `Function::structure`, and their lists of sizes line up entry by
// entry. The first two lists of a structure are compiled exactly. From the third on:
// 1. Entries that have changed, and have always been equal to each other, become one variable.
// 2. Each variable that is a dimension gets a bound: its bucket, or a multiple of that of the length it follows.
// 3. The program is padded to those bounds, and takes the true values of the variables as data.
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
    std::vector<std::vector<int64_t>> samples{};  // The first few distinct lists of sizes.
    // For each entry of a list: 0 if it has never changed, and else a hash of its values so far. So entries that have
    // always been equal have equal numbers.
    std::vector<uint64_t> classes{};
    bool is_refused = false;

    // Gives the index of `sizes` among the samples, or the number of samples before the call if it is new.
    size_t note(const std::vector<int64_t>& sizes);
  };

  Lru<History> histories_{1 << 22};  // By structure. The capacity counts the sizes in their samples.
  Lru<int64_t> floors_{1 << 10};
};

}  // namespace torchtpu::engine
