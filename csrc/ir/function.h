// A Function: a small immutable graph of primitives with typed inputs and outputs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/hash.h"
#include "ir/primitive.h"
#include "ir/type.h"

namespace torchtpu::ir {

class Function;
using FunctionPtr = std::shared_ptr<const Function>;

// The number of a value within its Function. A node's results have consecutive numbers.
using Id = uint32_t;

// Words on what a node came from, for people. No hash includes them.
using Origin = std::shared_ptr<const std::string>;

// The custom call that carries a collective through the host.
constexpr std::string_view kHostTransportCall = "torchtpu_collective";

struct Node {
  Prim prim{};
  c10::SmallVector<Id, 3> operands{};
  DType dtype = DType::Undefined;  // The result's element type, where the operands do not determine it.
  std::vector<Dims> attrs{};       // Structure: dimension numbers, windows, bit patterns.
  std::vector<Dims> sizes{};       // Numbers that follow the inputs' sizes: shapes, bounds, paddings.
  std::string text{};
  std::vector<FunctionPtr> regions{};
  std::vector<Type> types{};  // Of the results. The builder fills them in, except for a custom call.
  Id result = 0;
  bool is_foldable = false;  // Whether it depends on constants alone.
  Origin origin{};
};

// A host scalar that a call passes as data, so that a new value needs no new program.
struct ScalarArg {
  DType dtype;
  // Offsets compile better as constants, so they become data only once a program has seen them move.
  bool is_offset = false;
  bool is_random = false;  // A generator's seed or offset, which come in pairs.
};

// What to raise when a check fails. The message's "{}" stands for the offending number, "{0}" and "{1}" for `bounds`.
struct Check {
  Fault fault;
  std::string message;
  Dims bounds;
};

class Function {
 public:
  // Drops the nodes that no result, check or collective needs. Inputs and scalar arguments keep their indices.
  Function(std::vector<Node> nodes, std::vector<Id> results, std::vector<Type> inputs,
           std::vector<ScalarArg> scalar_args);

  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Id>& results() const { return results_; }
  const std::vector<Type>& inputs() const { return inputs_; }
  const std::vector<ScalarArg>& scalar_args() const { return scalar_args_; }
  const std::vector<Check>& checks() const { return checks_; }
  const Type& type(Id id) const { return *types_[id]; }

  // Equal for Functions that differ only in their sizes and constants. Sizes of 0 and 1 count as structure.
  const Hash& structure() const { return structure_; }
  // Equal for equal Functions.
  const Hash& hash() const { return hash_; }

  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

 private:
  void keep_live(std::vector<Node> nodes);
  void compute_hashes();

  std::vector<Node> nodes_;
  std::vector<Id> results_;
  std::vector<Type> inputs_;
  std::vector<ScalarArg> scalar_args_;
  std::vector<Check> checks_;
  std::vector<const Type*> types_;
  Hash structure_;
  Hash hash_;
};

}  // namespace torchtpu::ir
