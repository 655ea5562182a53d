// Scatters along one dimension, with and without a reduction.
#include "lower/common.h"

namespace torchtpu::lower {
namespace {

// Combines updates into an array, at indices that are already fixed.
using Put = std::function<Value(Value, Value, const Combiner&)>;

Value put_reduced(Value x, Value updates, const std::string& name, bool include_self, const Put& put) {
  if (name.empty()) return put(x, updates, second);
  x = x.to(wide_type(x.dtype()));
  updates = updates.to(x.dtype());
  const auto run = [&](Value start, Value values, const Scalar& neutral, const Combiner& combine) {
    return put(include_self ? start : put(start, full(values.type(), neutral), second), values, combine);
  };
  if (name == "sum" || name == "add") return run(x, updates, 0, plus);
  if (name == "prod" || name == "multiply") return run(x, updates, 1, times);
  if (name == "amax" || name == "max") return run(x, updates, lowest(x.dtype()), greater_of);
  if (name == "amin" || name == "min") return run(x, updates, highest(x.dtype()), lesser_of);
  TORCH_CHECK(name == "mean", "expected sum, prod, mean, amax or amin, got ", name);
  const Value total = run(x, updates, 0, plus);
  const Value terms = run(full(x.type(), 1), full(updates.type(), 1), 0, plus);
  return is_inexact(x.dtype()) ? total / terms : total / terms - (total % terms < 0).to(x.dtype());
}

Value scatter_reduce(Tensor x, int64_t dim, Tensor index, Tensor source, const std::string& name, bool include_self) {
  if (index.numel() == 0) return x.value();
  const Value values = at_least_1d(x.value());
  dim = wrap_dim(dim, x.rank());
  const Value places = checked_index(at_least_1d(index.value()), values.size(dim), false, Fault::Runtime);
  const Dims origin(values.rank(), 0);
  const Value updates = source.rank() == 0 ? broadcast(source.checked(x.dtype()), places.shape())
                                           : slice(source.value(), origin, places.shape());
  // The index may be smaller than the tensor in the other dimensions too.
  const Value window = slice(values, origin, with(places.shape(), dim, values.size(dim)));
  const Value result = put_reduced(window, updates, name, include_self, [&](Value a, Value b, const Combiner& combine) {
    return put_along(a, dim, places, b, combine);
  });
  return dynamic_update_slice(values, result.to(x.dtype()), Values(values.rank(), constant(DType::Int, 0)));
}

Value put_slices(Fault fault, Tensor x, int64_t dim, Tensor index, Value source, const std::string& name,
                 bool include_self) {
  const Value values = at_least_1d(x.value());
  dim = wrap_dim(dim, x.rank());
  const Value places = checked_index(flatten(index.value()), values.size(dim), false, fault);
  const Value rows = reshape(source, with(values.shape(), dim, index.numel()));
  return put_reduced(values, rows, name, include_self,
                     [&](Value a, Value b, const Combiner& combine) { return put_rows(a, dim, places, b, combine); });
}

const Family kFamily{[] {
  op("scatter_reduce.two", scatter_reduce);
  op("scatter", [](Tensor x, int64_t dim, Tensor index, Tensor source) {
    return scatter_reduce(x, dim, index, source, "", true);
  });
  op("scatter", [](Tensor x, int64_t dim, Tensor index, Tensor source, const std::string& name) {
    return scatter_reduce(x, dim, index, source, name, true);
  });
  op("scatter_add", [](Tensor x, int64_t dim, Tensor index, Tensor source) {
    return scatter_reduce(x, dim, index, source, "sum", true);
  });
  op("index_reduce", [](Tensor x, int64_t dim, Tensor index, Value source, const std::string& name, bool include_self) {
    return put_slices(Fault::Index, x, dim, index, source, name, include_self);
  });
  op("index_copy", [](Tensor x, int64_t dim, Tensor index, Tensor source) {
    return put_slices(Fault::Index, x, dim, index, source.value(), "", true);
  });
  op("index_add", [](Tensor x, int64_t dim, Tensor index, Value source, Tensor alpha) {
    const Fault fault = x.rank() > 1 ? Fault::Runtime : Fault::Index;  // As the two kernels of the CPU have it.
    return put_slices(fault, x, dim, index, alpha.is_one() ? source : source * alpha.checked(source.dtype()), "sum",
                      true);
  });
}};

}  // namespace
}  // namespace torchtpu::lower
