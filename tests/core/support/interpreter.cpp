#include "support/interpreter.h"

#include <algorithm>
#include <cstring>

namespace torchtpu::testing {
namespace {

using ir::DType;
using ir::Prim;

template <class Use>
auto with_element_type(DType dtype, const Use& use) {
  switch (dtype) {
    case DType::Bool: return use(bool{});
    case DType::Int: return use(int32_t{});
    case DType::UInt32: return use(uint32_t{});
    case DType::Long: return use(int64_t{});
    case DType::Float: return use(float{});
    default: TORCH_CHECK(false, "the tests' interpreter lacks ", dtype);
  }
}

double rounded(double number, DType dtype) {
  return with_element_type(dtype, [&]<class T>(T) { return static_cast<double>(static_cast<T>(number)); });
}

bool compare(ir::Direction direction, double a, double b) {
  using enum ir::Direction;
  switch (direction) {
    case EQ: return a == b;
    case NE: return a != b;
    case LT: return a < b;
    case LE: return a <= b;
    case GT: return a > b;
    default: return a >= b;
  }
}

double element(const ir::Node& node, const std::vector<Tensor>& in, int64_t i) {
  const auto at = [&](size_t operand) { return in[operand].elements.at(i); };
  switch (node.prim) {
    case Prim::Constant: return from_bytes(node.types[0], node.attrs[0].data()).elements[0];
    case Prim::Size: return static_cast<double>(node.sizes[0][0]);
    case Prim::Iota: return static_cast<double>(i);
    case Prim::Negate: return -at(0);
    case Prim::Add: return at(0) + at(1);
    case Prim::Subtract: return at(0) - at(1);
    case Prim::Multiply: return at(0) * at(1);
    case Prim::Divide: return at(0) / at(1);
    case Prim::And: return at(0) != 0 && at(1) != 0;
    case Prim::Compare: return compare(static_cast<ir::Direction>(node.attrs[0][0]), at(0), at(1));
    case Prim::Select: return at(0) != 0 ? at(1) : at(2);
    case Prim::Convert:
    case Prim::Reshape: return at(0);
    case Prim::Broadcast: return in[0].elements.size() == 1 ? in[0].elements[0] : at(0);
    case Prim::Slice: return in[0].elements.at(node.sizes[0][0] + i * node.attrs[0][0]);
    case Prim::DynamicSlice: return in[0].elements.at(static_cast<int64_t>(in[1].elements[0]) + i);
    default: TORCH_CHECK(false, "the tests' interpreter lacks ", name_of(node.prim));
  }
}

std::vector<Tensor> results_of(const ir::Node& node, const std::vector<Tensor>& in) {
  if (node.prim == Prim::Barrier || node.prim == Prim::CustomCall) return in;
  Tensor result{node.types.at(0), {}};
  TORCH_CHECK(result.type.rank() <= 1, "the tests' interpreter lacks matrices");
  if (node.prim == Prim::Bitcast) {
    std::vector<std::byte> bytes(result.type.bytes());
    to_bytes(in[0], bytes);
    result = from_bytes(result.type, bytes.data());
  } else if (node.prim == Prim::Concatenate) {
    for (const Tensor& part : in) std::ranges::copy(part.elements, std::back_inserter(result.elements));
  } else if (node.prim == Prim::Reduce) {
    result = in[1];
    for (const double x : in[0].elements) result = evaluate(*node.regions[0], {result, {result.type, {x}}})[0];
  } else {
    for (int64_t i = 0; i < result.type.numel(); ++i) {
      result.elements.push_back(rounded(element(node, in, i), result.type.dtype));
    }
  }
  return {result};
}

}  // namespace

Tensor from_bytes(const ir::Type& type, const void* data) {
  Tensor tensor{type, std::vector<double>(type.numel())};
  with_element_type(type.dtype, [&]<class T>(T number) {
    for (size_t i = 0; i < tensor.elements.size(); ++i) {
      std::memcpy(&number, static_cast<const std::byte*>(data) + i * sizeof number, sizeof number);
      tensor.elements[i] = static_cast<double>(number);
    }
  });
  return tensor;
}

void to_bytes(const Tensor& tensor, std::span<std::byte> host) {
  TORCH_CHECK(std::ssize(host) == tensor.type.bytes(), "expected ", tensor.type.bytes(), " bytes, got ", host.size());
  with_element_type(tensor.type.dtype, [&]<class T>(T number) {
    for (size_t i = 0; i < tensor.elements.size(); ++i) {
      number = static_cast<T>(tensor.elements[i]);
      std::memcpy(&host[i * sizeof number], &number, sizeof number);
    }
  });
}

std::vector<Tensor> evaluate(const ir::Function& function, const std::vector<Tensor>& inputs) {
  std::vector<Tensor> values;
  const auto lookup = [&](const auto& ids) {
    std::vector<Tensor> found;
    for (const ir::Id id : ids) found.push_back(values[id]);
    return found;
  };
  for (const ir::Node& node : function.nodes()) {
    if (node.prim == Prim::Parameter) {
      values.push_back(inputs.at(node.attrs[0][0]));
      TORCH_CHECK(values.back().type == node.types[0], "input ", node.attrs[0][0], " has the wrong type");
    } else {
      std::ranges::move(results_of(node, lookup(node.operands)), std::back_inserter(values));
    }
  }
  return lookup(function.results());
}

}  // namespace torchtpu::testing
