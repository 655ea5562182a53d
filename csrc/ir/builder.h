// Builds a Function one verified node at a time.
#pragma once

#include <deque>
#include <functional>
#include <span>

#include "ir/function.h"

namespace torchtpu::ir {

class Builder;

// A value of the Function under construction. Cheap to copy, and valid while its Builder lives.
class Value {
 public:
  Value() = default;
  Value(const Builder* builder, Id id) : builder_(builder), id_(id) {}

  bool defined() const { return builder_ != nullptr; }
  const Type& type() const;
  const Node& node() const;
  DType dtype() const { return type().dtype; }
  const Dims& shape() const { return type().shape; }
  int64_t rank() const { return type().rank(); }
  int64_t numel() const { return type().numel(); }
  int64_t size(int64_t dim) const;  // A negative `dim` counts from the end.
  Value operand(size_t index) const { return {builder_, node().operands[index]}; }
  bool is(Value other) const { return builder_ == other.builder_ && id_ == other.id_; }

  // This value cast as Tensor.to casts it.
  Value to(DType dtype) const;

 private:
  friend class Builder;
  const Builder* builder_ = nullptr;
  Id id_ = 0;
};

using Values = std::vector<Value>;

// While it lives, a Builder is the one that this thread's calls of ops.h add to.
class Builder {
 public:
  Builder();
  ~Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  static Builder& current();

  Value parameter(Type type);
  Value scalar_arg(ScalarArg scalar_arg);

  // Verifies `node` over `operands` and adds it, unless it simplifies to values that exist. Gives its results.
  Values emit(Node node, const Values& operands);

  // Adds the body of `function`. With `on_check`, each check is handed over and not added.
  using CheckHandler = std::function<void(Value failed, Value number, const Check& check)>;
  Values call(const Function& function, const Values& inputs, const Values& scalar_args = {},
              const CheckHandler& on_check = {});

  // Gives `origin` to the nodes that are added from now on, unless they have one.
  void set_origin(Origin origin) { origin_ = std::move(origin); }

  FunctionPtr finish(const Values& results);

 private:
  friend class Value;
  Values append(Node node);
  Id id_of(Value value) const;

  Builder* outer_;
  std::deque<Node> nodes_;  // A deque, so that references to types outlive later nodes.
  std::vector<const Node*> producers_;
  std::vector<Type> inputs_;
  std::vector<ScalarArg> scalar_args_;
  Origin origin_;
};

// The Function that `body` computes from parameters of `types`. It cannot use the values of an outer Builder.
using Body = std::function<Values(const Values&)>;
FunctionPtr make_function(const std::vector<Type>& types, const Body& body);

// `function` with each node other than a parameter or a scalar argument replaced by what `replace` makes of it.
using Replacement = std::function<Values(const Node&, const Values& operands)>;
FunctionPtr rewrite(const Function& function, const Replacement& replace);

// Applies `pass` to the regions that compute on whole arrays: a loop's and a kernel's, but not a reduction's.
void rewrite_bodies(Node& node, const std::function<FunctionPtr(const Function&)>& pass);

}  // namespace torchtpu::ir
