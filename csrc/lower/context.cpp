#include "lower/context.h"

#include <c10/core/WrapDimMinimal.h>

#include <utility>

#include "ir/ops.h"

namespace torchtpu::lower {

using namespace ir;

namespace {

thread_local Context* current_context = nullptr;

}  // namespace

DType wide_type(DType dtype) { return is_float(dtype) && item_size(dtype) < 4 ? DType::Float : dtype; }

const Operand& Tensor::operand() const {
  TORCH_CHECK(defined(), "expected a tensor, got None");
  return context_->operands_[index_];
}

int64_t Tensor::size(int64_t dim) const { return shape()[c10::maybe_wrap_dim(dim, rank(), /*wrap_scalar=*/false)]; }

Value Tensor::as(DType dtype) const {
  return operand().on_host ? context_->number(index_, dtype, std::nullopt) : context_->input(index_).to(dtype);
}

Value Tensor::wide() const { return as(wide_type(dtype())); }

Value Tensor::checked(DType dtype) const {
  return operand().on_host ? context_->number(index_, dtype, dtype) : as(dtype);
}

Value Tensor::promoted() const {
  const Expectation& expectation = context_->expectation_;
  DType common = expectation.common;
  if (common == DType::Undefined) {
    common = (expectation.outputs.empty() ? context_->operands_[0].geometry : expectation.outputs[0]).dtype;
  }
  const DType wide = wide_type(common);
  if (!operand().wraps) return checked(wide);
  // As on the CPU, a scalar is rounded for a comparison. For other ops that is up to the lowering.
  const bool compares = !expectation.outputs.empty() && expectation.outputs[0].dtype == DType::Bool;
  return rank() == 0 && !compares ? as(wide) : as(common).to(wide);
}

void Tensor::assign(Value value) const {
  TORCH_CHECK(!operand().on_host,
              "expected the tensors that an op updates to be on the tpu device, got one on the CPU");
  if (numel() == 0) return;
  context_->lowered_.assigned.push_back(index_);
  context_->assigned_.push_back(reshape(value.to(dtype()), shape()));
}

Context::Context(std::vector<Operand> operands, Expectation expectation, Precision precision)
    : outer_(std::exchange(current_context, this)),
      operands_(std::move(operands)),
      expectation_(std::move(expectation)),
      precision_(precision),
      inputs_(operands_.size()) {}

Context::~Context() { current_context = outer_; }

Context& Context::current() { return *current_context; }

Value Context::input(size_t operand) {
  const Type type = operands_[operand].geometry.type();
  if (type.numel() == 0) return full(type, 0);
  if (!inputs_[operand].defined()) {
    inputs_[operand] = builder_.parameter(type);
    lowered_.inputs.push_back(operand);
  }
  return inputs_[operand];
}

Value Context::slot(DType dtype, const SlotSource& source) {
  lowered_.slots.push_back(source);
  const bool is_random = source.kind == SlotSource::Kind::Seed || source.kind == SlotSource::Kind::Offset;
  return builder_.slot({.dtype = dtype, .is_random = is_random});
}

Value Context::number(size_t operand, DType dtype, std::optional<DType> must_fit) {
  const DType part = c10::toRealValueType(dtype);
  const Value real = slot(part, {SlotSource::Kind::Real, operand, must_fit});
  return is_complex(dtype) ? complex(real, slot(part, {SlotSource::Kind::Imaginary, operand})) : real;
}

std::pair<Value, Value> Context::draw() {
  const Value seed = slot(DType::UInt64, {SlotSource::Kind::Seed});
  return {seed, slot(DType::UInt64, {SlotSource::Kind::Offset})};
}

bool Context::require(const Tensors& numbers, const Requirement::Check& check) {
  Requirement requirement{{}, check};
  for (const Tensor& number : numbers) {
    if (!number.operand().on_host) return false;
    requirement.operands.push_back(number.index_);
  }
  lowered_.requirements.push_back(std::move(requirement));
  return true;
}

Lowered Context::finish(const Outputs& outputs) && {
  Values results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    Value value = outputs[i].value;
    std::optional<Geometry>& geometry = lowered_.outputs.emplace_back();
    if (!value.defined()) continue;
    if (i < expectation_.outputs.size()) {
      geometry = expected(i);
      value = value.to(geometry->dtype);
      value = value.numel() == geometry->numel() ? reshape(value, geometry->sizes) : broadcast(value, geometry->sizes);
    } else {
      geometry = Geometry::contiguous(value.type());
      if (!outputs[i].strides.empty()) geometry->strides = outputs[i].strides;
    }
    if (value.numel() > 0) results.push_back(value);
  }
  results.insert(results.end(), assigned_.begin(), assigned_.end());
  lowered_.function = builder_.finish(results);
  return std::move(lowered_);
}

}  // namespace torchtpu::lower
