#include "ir/function.h"

#include <algorithm>
#include <ranges>

namespace torchtpu::ir {

Function::Function(std::vector<Node> nodes, std::vector<Id> results, std::vector<Type> inputs,
                   std::vector<ScalarArg> scalar_args)
    : results_(std::move(results)), inputs_(std::move(inputs)), scalar_args_(std::move(scalar_args)) {
  keep_live(std::move(nodes));
  for (const Node& node : nodes_) {
    for (const Type& type : node.types) types_.push_back(&type);
    if (node.prim == Prim::Check) checks_.push_back({static_cast<Fault>(node.attrs[0][0]), node.text, node.sizes[0]});
  }
  compute_hashes();
}

void Function::keep_live(std::vector<Node> nodes) {
  const size_t count = nodes.empty() ? 0 : nodes.back().result + nodes.back().types.size();
  std::vector<bool> used(count);
  for (const Id id : results_) used[id] = true;
  const auto is_live = [&](const Node& node) {
    const auto first = used.begin() + node.result;
    return node.prim == Prim::Check || is_collective(node.prim) || node.text.starts_with(kHostTransportCall) ||
           std::any_of(first, first + std::ssize(node.types), std::identity());
  };
  for (const Node& node : std::views::reverse(nodes)) {
    if (!is_live(node)) continue;
    for (const Id id : node.operands) used[id] = true;
  }

  std::vector<Id> renamed(count);
  Id next = 0;
  for (Node& node : nodes) {
    if (!is_live(node)) continue;
    for (Id& id : node.operands) id = renamed[id];
    const Id first = next;
    for (size_t i = 0; i < node.types.size(); ++i) renamed[node.result + i] = next++;
    node.result = first;
    nodes_.push_back(std::move(node));
  }
  for (Id& id : results_) id = renamed[id];
}

void Function::compute_hashes() {
  Hash sizes;
  const auto add_sizes = [&](const Dims& dims) {
    structure_.add(dims.size());
    for (const int64_t size : dims) structure_.add(size == 0 || size == 1 ? size : 2);
    sizes.add(dims);
  };
  const auto add_types = [&](const std::vector<Type>& types) {
    structure_.add(types.size());
    for (const Type& type : types) {
      structure_.add(type.dtype);
      add_sizes(type.shape);
    }
  };

  add_types(inputs_);
  structure_.add(scalar_args_.size());
  for (const ScalarArg& scalar_arg : scalar_args_) structure_.add(scalar_arg.dtype).add(scalar_arg.is_offset);
  structure_.add(nodes_.size());
  for (const Node& node : nodes_) {
    structure_.add(node.prim).add(node.operands.size());
    (node.prim == Prim::Kernel ? sizes : structure_).add(node.text);
    for (const Id id : node.operands) structure_.add(id);
    for (const Dims& attr : node.attrs) (node.prim == Prim::Constant ? sizes : structure_).add(attr);
    for (const Dims& dims : node.sizes) add_sizes(dims);
    add_types(node.types);
    for (const FunctionPtr& region : node.regions) {
      structure_.add(region->structure());
      sizes.add(region->hash());
    }
  }
  for (const Id id : results_) structure_.add(id);
  hash_ = Hash(structure_).add(sizes);
}

}  // namespace torchtpu::ir
