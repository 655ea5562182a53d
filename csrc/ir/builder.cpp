#include "ir/builder.h"

#include <algorithm>
#include <utility>

#include "ir/simplify.h"
#include "ir/verifier.h"

namespace torchtpu::ir {
namespace {

thread_local Builder* current_builder = nullptr;

}  // namespace

const Node& Value::node() const {
  TORCH_INTERNAL_ASSERT(defined(), "an undefined value was used");
  return *builder_->producers_[id_];
}

const Type& Value::type() const { return node().types[id_ - node().result]; }

int64_t Value::size(int64_t dim) const {
  TORCH_CHECK_INDEX(dim >= -rank() && dim < rank(), "expected a tensor with a dimension ", dim, ", got shape ",
                    shape());
  return shape()[dim < 0 ? dim + rank() : dim];
}

Builder::Builder() : outer_(std::exchange(current_builder, this)) {}

Builder::~Builder() { current_builder = outer_; }

Builder& Builder::current() {
  TORCH_INTERNAL_ASSERT(current_builder, "no Function is being built");
  return *current_builder;
}

Value Builder::parameter(Type type) {
  inputs_.push_back(type);
  return append({.prim = Prim::Parameter, .attrs = {{std::ssize(inputs_) - 1}}, .types = {std::move(type)}})[0];
}

Value Builder::scalar_arg(ScalarArg scalar_arg) {
  scalar_args_.push_back(scalar_arg);
  return append(
      {.prim = Prim::ScalarArg, .attrs = {{std::ssize(scalar_args_) - 1}}, .types = {{scalar_arg.dtype, {}}}})[0];
}

Values Builder::emit(Node node, const Values& operands) {
  std::vector<Type> types;
  node.operands.clear();
  for (const Value operand : operands) {
    node.operands.push_back(id_of(operand));
    types.push_back(operand.type());
  }
  node.types = verify(node, types);
  node.is_foldable = node.prim != Prim::Barrier && !is_collective(node.prim) &&
                     std::ranges::all_of(operands, [](Value x) { return x.node().is_foldable; });
  if (Values simpler = simplify(node, operands); !simpler.empty()) return simpler;
  return append(std::move(node));
}

Values Builder::call(const Function& function, const Values& inputs, const Values& scalar_args,
                     const CheckHandler& on_check) {
  TORCH_INTERNAL_ASSERT(inputs.size() == function.inputs().size() &&
                        scalar_args.size() == function.scalar_args().size());
  Values values;
  auto next_check = function.checks().begin();
  const auto lookup = [&](const auto& ids) {
    Values found;
    for (const Id id : ids) found.push_back(values[id]);
    return found;
  };
  for (const Node& node : function.nodes()) {
    const Values operands = lookup(node.operands);
    if (node.prim == Prim::Parameter || node.prim == Prim::ScalarArg) {
      values.push_back((node.prim == Prim::ScalarArg ? scalar_args : inputs)[node.attrs[0][0]]);
      TORCH_INTERNAL_ASSERT(values.back().type() == node.types[0], "a Function was called with the wrong type");
    } else if (node.prim == Prim::Check && on_check) {
      on_check(operands[0], operands[1], *next_check++);
    } else {
      for (const Value result : emit(node, operands)) values.push_back(result);
    }
  }
  return lookup(function.results());
}

FunctionPtr Builder::finish(const Values& results) {
  std::vector<Id> ids;
  for (const Value result : results) ids.push_back(id_of(result));
  return std::make_shared<Function>(std::vector<Node>(nodes_.begin(), nodes_.end()), std::move(ids), inputs_,
                                    scalar_args_);
}

Values Builder::append(Node node) {
  node.result = static_cast<Id>(producers_.size());
  if (!node.origin) node.origin = origin_;
  const Node& added = nodes_.emplace_back(std::move(node));
  Values results;
  for (size_t i = 0; i < added.types.size(); ++i) {
    results.emplace_back(this, static_cast<Id>(producers_.size()));
    producers_.push_back(&added);
  }
  return results;
}

Id Builder::id_of(Value value) const {
  TORCH_INTERNAL_ASSERT(value.builder_ == this, "a value was used outside the Function that defines it");
  return value.id_;
}

FunctionPtr make_function(const std::vector<Type>& types, const Body& body) {
  Builder builder;
  Values parameters;
  for (const Type& type : types) parameters.push_back(builder.parameter(type));
  return builder.finish(body(parameters));
}

FunctionPtr rewrite(const Function& function, const Replacement& replace) {
  Builder builder;
  Values parameters;
  Values scalar_args;
  for (const Type& type : function.inputs()) parameters.push_back(builder.parameter(type));
  for (const ScalarArg& scalar_arg : function.scalar_args()) scalar_args.push_back(builder.scalar_arg(scalar_arg));
  Values values;
  const auto lookup = [&](const auto& ids) {
    Values found;
    for (const Id id : ids) found.push_back(values[id]);
    return found;
  };
  for (const Node& node : function.nodes()) {
    if (node.prim == Prim::Parameter || node.prim == Prim::ScalarArg) {
      values.push_back((node.prim == Prim::ScalarArg ? scalar_args : parameters)[node.attrs[0][0]]);
      continue;
    }
    builder.set_origin(node.origin);
    for (const Value result : replace(node, lookup(node.operands))) values.push_back(result);
  }
  return builder.finish(lookup(function.results()));
}

void rewrite_bodies(Node& node, const std::function<FunctionPtr(const Function&)>& pass) {
  if (node.prim != Prim::While && node.prim != Prim::Kernel) return;
  for (FunctionPtr& region : node.regions) region = pass(*region);
}

}  // namespace torchtpu::ir
