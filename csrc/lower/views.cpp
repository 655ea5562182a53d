#include "lower/views.h"

#include <algorithm>
#include <numeric>

#include "ir/long_rows.h"
#include "ir/ops.h"

namespace torchtpu::lower {

using namespace ir;

namespace {

Value flat(Value x) { return reshape(x, {x.numel()}); }

// Row-major `x` with a last dimension of `group` elements. Elements that fill no group are dropped.
Value grouped(Value x, int64_t group) {
  if (x.rank() > 0 && x.size(-1) == group) return x;
  // A TPU would pad each of the many short rows of the flattened array to a whole tile.
  if (x.rank() > 0 && x.size(-1) % group == 0) {
    return reshape(x, join(take(x.shape(), range(x.rank() - 1)), {x.size(-1) / group, group}));
  }
  const int64_t count = x.numel() / group;
  return reshape(slice(flat(x), {0}, {count * group}), {count, group});
}

// The bytes of row-major `x` as elements of `dtype`, in whatever shape comes cheapest.
Value reinterpret(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (x.dtype() == DType::Bool) return reinterpret(x.to(DType::Byte), dtype);
  if (dtype == DType::Bool) return reinterpret(x, DType::Byte) != 0;
  if (is_complex(x.dtype())) {
    const Dims column = join(x.shape(), {1});
    return reinterpret(concatenate({reshape(real(x), column), reshape(imag(x), column)}, x.rank()), dtype);
  }
  if (is_complex(dtype)) {
    const Value pairs = grouped(reinterpret(x, c10::toRealValueType(dtype)), 2);
    const Dims shape = take(pairs.shape(), range(pairs.rank() - 1));
    const auto part = [&](int64_t i) {
      return reshape(slice(pairs, join(Dims(shape.size(), 0), {i}), join(shape, {i + 1})), shape);
    };
    return complex(part(0), part(1));
  }
  const int64_t ratio = item_size(dtype) / item_size(x.dtype());
  return bitcast(ratio > 1 ? grouped(x, ratio) : x, dtype);
}

Value in_memory(Value x, const TensorMeta& meta, DType dtype) {
  return reinterpret(transpose(x, meta.memory_order()), dtype);
}

Value from_memory(Value x, const TensorMeta& meta) {
  const Dims order = meta.memory_order();
  return transpose(reshape(x, take(meta.sizes, order)), inverse(order));
}

// The permutation that sorts `dims`.
Dims ranking(const Dims& dims) {
  Dims order = range(std::ssize(dims));
  std::ranges::sort(order, {}, [&](int64_t i) { return dims[i]; });
  return order;
}

}  // namespace

ViewPlan::ViewPlan(const TensorMeta& base, const TensorMeta& view, int64_t offset)
    : base_(base), view_(view), offset_(offset) {
  for (const int64_t dim : view.memory_order()) {
    if (view.sizes[dim] > 1 && view.strides[dim] > 0) moving_.push_back(dim);
  }
  if (fit(take(view.sizes, moving_), take(view.strides, moving_))) return;

  // A dense array at an odd offset in a flat buffer fits only as one long dimension.
  Dims counts;
  Dims strides;
  for (const int64_t dim : moving_) {
    if (!counts.empty() && strides.back() == view.strides[dim] * view.sizes[dim]) {
      counts.back() *= view.sizes[dim];
      strides.back() = view.strides[dim];
    } else {
      counts.push_back(view.sizes[dim]);
      strides.push_back(view.strides[dim]);
    }
  }
  if (!fit(counts, strides)) box_.clear();
}

// Gives each of the view's dimensions an axis of its own, whose stride divides all the outer ones.
bool ViewPlan::fit(const Dims& counts, const Dims& strides) {
  box_.clear();
  int64_t outer = base_numel();
  const auto add = [&](int64_t stride, int64_t count, int64_t step) {
    const int64_t size = outer / stride;
    box_.push_back({stride, size, offset_ / stride % size, count, step});
    outer = stride;
    return box_.back().start + box_.back().extent() <= size;
  };
  for (size_t i = 0; i < counts.size(); ++i) {
    const int64_t stride = std::gcd(outer, strides[i]);
    if (!add(stride, counts[i], strides[i] / stride)) return false;
  }
  if (outer > 1 || box_.empty()) add(1, 1, 1);
  if (base_.dtype == view_.dtype) split_at_base_dimensions();
  if (base_.sizes.size() == 1 && box_.size() == 2) fold_long_row();
  return true;
}

void ViewPlan::fold_long_row() {
  const Axis row = box_.back();
  const int64_t width = std::gcd(std::gcd(row.size, kLanes), std::gcd(row.start, row.count));
  if (row.size < kLongRow || row.stride != 1 || row.step != 1 || width == 1) return;
  box_.back() = {width, row.size / width, row.start / width, row.count / width};
  box_.push_back({1, width, 0, width});
}

// A reshape that merges minor dimensions is a real copy on a TPU, so keep the base's where the window allows it.
void ViewPlan::split_at_base_dimensions() {
  for (size_t dim = 0; dim < base_.sizes.size(); ++dim) {
    const int64_t stride = base_.strides[dim];
    if (base_.sizes[dim] == 1) continue;
    auto* axis = std::ranges::find_if(box_, [&](const Axis& a) { return a.stride <= stride; });
    const int64_t inner = stride / axis->stride;
    if (inner == 1 || stride % axis->stride != 0 || axis->size % inner != 0) continue;
    if (axis->start % inner + axis->extent() > inner) continue;
    const Axis outer{stride, axis->size / inner, axis->start / inner};
    axis->size = inner;
    axis->start %= inner;
    box_.insert(axis, outer);
  }
}

Hash ViewPlan::key() const {
  Hash hash;
  base_.add_to(hash);
  view_.add_to(hash);
  for (const Axis& axis : box_) hash.add(axis.size).add(axis.count).add(axis.step);
  return hash;
}

c10::SmallVector<uint64_t, 2> ViewPlan::offsets() const {
  if (box_.empty()) return {static_cast<uint64_t>(offset_)};
  c10::SmallVector<uint64_t, 2> offsets;
  for (const Axis& axis : box_) {
    if (axis.extent() < axis.size) offsets.push_back(axis.start);
  }
  return offsets;
}

Dims ViewPlan::each(int64_t Axis::* field) const {
  Dims values;
  for (const Axis& axis : box_) values.push_back(axis.*field);
  return values;
}

Dims ViewPlan::extents() const {
  Dims values;
  for (const Axis& axis : box_) values.push_back(axis.extent());
  return values;
}

Value ViewPlan::offset_arg() const {
  return Builder::current().scalar_arg({base_numel() > INT32_MAX ? DType::Long : DType::Int, /*is_offset=*/true});
}

Values ViewPlan::starts() const {
  Values starts;
  for (const Axis& axis : box_) {
    const DType dtype = base_numel() > INT32_MAX ? DType::Long : DType::Int;
    starts.push_back(axis.extent() < axis.size ? offset_arg() : constant(dtype, 0));
  }
  return starts;
}

// Where in the base's memory each element of the view lies, as gather coordinates.
Value ViewPlan::positions() const {
  const Value offset = offset_arg();
  const Type type{offset.dtype(), join(take(view_.sizes, moving_), {1})};
  Value position = broadcast(offset, type.shape);
  for (int64_t i = 0; i < std::ssize(moving_); ++i) {
    position = position + iota(type, i) * size(view_.strides[moving_[i]], type.dtype);
  }
  return position;
}

FunctionPtr ViewPlan::read() const {
  return make_function({base_.type()}, [&](const Values& in) {
    Value x = in_memory(in[0], base_, view_.dtype);
    if (box_.empty()) {
      x = gather(flat(x), positions(), {.indexed = {0}});
    } else {
      x = dynamic_slice(reshape(x, each(&Axis::size)), starts(), extents());
      x = slice(x, Dims(box_.size(), 0), extents(), each(&Axis::step));
    }
    const Dims order = ranking(moving_);
    x = transpose(reshape(x, take(view_.sizes, moving_)), order);
    return Values{x.numel() == view_.numel() ? reshape(x, view_.sizes)
                                             : broadcast(x, view_.sizes, take(moving_, order))};
  });
}

TensorMeta ViewPlan::written() const {
  if (base_.dtype == view_.dtype) return base_;
  // The bytes around a window of booleans need not be 0 or 1.
  return TensorMeta::contiguous({view_.dtype == DType::Bool ? DType::Byte : view_.dtype, {base_numel()}});
}

FunctionPtr ViewPlan::write() const {
  return make_function({base_.type(), view_.type()}, [&](const Values& in) {
    const TensorMeta result = written();
    const Value memory = in_memory(in[0], base_, result.dtype);

    const int64_t rank = std::ssize(view_.sizes);
    const Dims still = complement(rank, moving_);
    Dims limits = view_.sizes;
    for (const int64_t dim : still) limits[dim] = 1;
    Value update = transpose(slice(in[1].to(result.dtype), Dims(rank, 0), limits), join(still, moving_));

    if (box_.empty()) {
      const Value updated = scatter(flat(memory), positions(), reshape(update, take(view_.sizes, moving_)),
                                    {.indexed = {0}}, [](Value, Value fresh) { return fresh; });
      return Values{from_memory(updated, result)};
    }
    const Value box = reshape(memory, each(&Axis::size));
    const Values at = starts();
    update = reshape(update, each(&Axis::count));
    if (update.shape() != extents()) {
      const Dims none(box_.size(), 0);
      Dims gaps = each(&Axis::step);
      for (int64_t& gap : gaps) --gap;
      const Value inside = pad(full({DType::Bool, update.shape()}, true), false, none, none, gaps);
      update = select(inside, pad(update, 0, none, none, gaps), dynamic_slice(box, at, extents()));
    }
    return Values{from_memory(dynamic_update_slice(box, update, at), result)};
  });
}

FunctionPtr join_pieces(const std::vector<Piece>& pieces, const TensorMeta& whole) {
  std::vector<Type> types;
  DType unit = whole.dtype;
  for (const Piece& piece : pieces) {
    types.push_back(piece.meta.type());
    if (piece.start % item_size(unit) != 0 || piece.meta.bytes() % item_size(unit) != 0) unit = DType::Byte;
  }
  return make_function(types, [&](const Values& in) {
    const int64_t total = whole.bytes() / item_size(unit);
    Values parts;
    int64_t filled = 0;
    const auto fill_to = [&](int64_t position) {
      if (position > filled) parts.push_back(full({unit, {position - filled}}, 0));
      filled = std::max(filled, position);
    };
    for (size_t i = 0; i < pieces.size(); ++i) {
      fill_to(pieces[i].start / item_size(unit));
      parts.push_back(flat(in_memory(in[i], pieces[i].meta, unit)));
      filled += parts.back().numel();
    }
    fill_to(total);
    return Values{from_memory(reinterpret(slice(concatenate(parts, 0), {0}, {total}), whole.dtype), whole)};
  });
}

}  // namespace torchtpu::lower
