#include "device/contents.h"

#include <algorithm>

#include "device/memo.h"
#include "engine/flow.h"
#include "engine/transfer.h"

namespace torchtpu::device {
namespace {

using lower::Geometry;

// Filling an empty tensor row by row must not end in a concatenation of unbounded length.
constexpr size_t kMostRanges = 512;

lower::ViewPlan plan_for(const Range& range, const View& view) {
  return {range.geometry, view.geometry, (view.start - range.start) / ir::item_size(view.geometry.dtype)};
}

// An invalid piece leaves its neighbours valid.
ir::FunctionPtr join_apart(const std::vector<lower::Piece>& pieces, const Geometry& whole) {
  engine::Flow flow{.parts = {{}}, .results = {static_cast<int32_t>(pieces.size())}};
  for (size_t i = 0; i < pieces.size(); ++i) {
    const View view{pieces[i].geometry, pieces[i].start};
    flow.parts.push_back({.operand_count = 2, .window = window_of({0, whole}, view, /*is_dense=*/true)});
    flow.operands.insert(flow.operands.end(), {static_cast<int32_t>(i), engine::Flow::input(i)});
  }
  return with_flow(lower::join_pieces(pieces, whole), std::move(flow));
}

}  // namespace

engine::Window window_of(const lower::Piece& range, const View& view, bool is_dense) {
  using Kind = engine::Window::Kind;
  if (!range.geometry.is_row_major()) return {};
  const Kind kind = view.geometry.is_row_major() ? Kind::Exact : is_dense ? Kind::Shuffled : Kind::Sparse;
  return {kind, {view.start - range.start, view.end() - range.start}, range.geometry.bytes()};
}

engine::ValuePtr Contents::read(const View& view) {
  const std::scoped_lock lock(mutex_);
  settle(view);
  const Range* range = find_around(view);
  if (!range) range = &join_for(view);
  if (range->start == view.start && range->geometry.matches(view.geometry)) return range->value;
  // Transposes and reshapes are read at every step, and planning one takes longer than recording it.
  if (range->start == view.start) {
    ir::Hash key;
    range->geometry.add_to(key);
    view.geometry.add_to(key);
    return call_helper(
        device_, "view", key, [&] { return plan_for(*range, view).read(); }, {range->value}, {},
        window_of(*range, view));
  }
  const lower::ViewPlan plan = plan_for(*range, view);
  return call_helper(
      device_, "view", plan.key(), [&] { return plan.read(); }, {range->value}, plan.offsets(),
      window_of(*range, view));
}

void Contents::write(const View& view, bool is_dense, engine::ValuePtr value) {
  const std::scoped_lock lock(mutex_);
  settle(view);
  const std::span<Range> parts = overlapped_by(view);
  Range* first = parts.data();
  Range* last = first + parts.size();
  const bool covers =
      first == last ? ranges_.size() < kMostRanges : first->start >= view.start && last[-1].end() <= view.end();
  if (is_dense && covers) {
    if (first != last) value->replaces(*first->value);
    ranges_.insert(ranges_.erase(first, last), Range{{view.start, view.geometry}, std::move(value)});
    return;
  }

  Range* range = find_around(view);
  if (!range || range->geometry.bytes() % ir::item_size(view.geometry.dtype) != 0) range = &join(view.geometry.dtype);
  const lower::ViewPlan plan = plan_for(*range, view);
  engine::ValuePtr updated = call_helper(
      device_, "write to a view", plan.key(), [&] { return plan.write(); }, {range->value, std::move(value)},
      plan.offsets(), window_of(*range, view, is_dense));
  updated->replaces(*range->value);
  *range = {{range->start, plan.written()}, std::move(updated)};
}

bool Contents::is_whole(const c10::TensorImpl& tensor) const {
  if (ranges_.size() != 1 || ranges_[0].start != 0 || tensor.storage_offset() != 0) return false;
  const Geometry& whole = ranges_[0].geometry;
  return !tensor.is_conj() && !tensor.is_neg() && tensor.dtype() == whole.dtype &&
         tensor.sizes() == c10::IntArrayRef(whole.sizes) && tensor.strides() == c10::IntArrayRef(whole.strides) &&
         whole.bytes() <= bytes_;
}

engine::ValuePtr Contents::read_whole(const c10::TensorImpl& tensor) {
  const std::scoped_lock lock(mutex_);
  return is_whole(tensor) ? ranges_[0].value : nullptr;
}

bool Contents::write_whole(const c10::TensorImpl& tensor, engine::ValuePtr& value) {
  const std::scoped_lock lock(mutex_);
  if (!is_whole(tensor) || value->type != ranges_[0].value->type) return false;
  value->replaces(*ranges_[0].value);
  ranges_[0].value = std::move(value);
  return true;
}

std::optional<Range> Contents::range_around(const View& view) {
  const std::scoped_lock lock(mutex_);
  settle(view);
  const Range* range = find_around(view);
  return range ? std::optional(*range) : std::nullopt;
}

void Contents::stage(std::span<const std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  staged_ = std::make_shared<const std::vector<std::byte>>(bytes.begin(), bytes.end());
  ranges_.clear();
}

void Contents::share(Contents& other) {
  if (&other == this) return;
  const std::scoped_lock lock(mutex_, other.mutex_);
  if (other.bytes_ != bytes_) other.settle({Geometry::contiguous({ir::DType::Byte, {other.bytes_}}), 0});
  staged_ = other.staged_;
  ranges_ = other.ranges_;
  while (!ranges_.empty() && ranges_.back().start >= bytes_) ranges_.pop_back();
  if (!ranges_.empty() && ranges_.back().end() > bytes_) join(ranges_.back().geometry.dtype);
}

void Contents::save(std::vector<Saved>& all) {
  const std::scoped_lock lock(mutex_);
  saved_at_ = all.size();
  all.push_back({ranges_, staged_});
}

void Contents::restore(const std::vector<Saved>& all) {
  const std::scoped_lock lock(mutex_);
  const std::optional<size_t> place = std::exchange(saved_at_, std::nullopt);
  if (!place || std::ranges::none_of(ranges_, [](const Range& range) { return range.value->is_placeholder; })) return;
  ranges_ = all[*place].ranges;
  staged_ = all[*place].staged;
}

void Contents::settle(const View& view) {
  if (!staged_) return;
  Geometry whole = view.geometry;
  if (whole.bytes() != bytes_ || whole.dense_strides() != whole.strides || whole.dtype == ir::DType::Bool) {
    const bool divides = whole.dtype != ir::DType::Bool && bytes_ % ir::item_size(whole.dtype) == 0;
    const ir::DType dtype = divides ? whole.dtype : ir::DType::Byte;
    whole = Geometry::contiguous({dtype, {bytes_ / ir::item_size(dtype)}});
  }
  ranges_ = {
      {{0, whole},
       engine::upload(device_, whole.type(), staged_->data(), whole.is_row_major() ? ir::Dims() : whole.strides)}};
  staged_.reset();
}

Range* Contents::find_around(const View& view) {
  Range* range = std::ranges::partition_point(ranges_, [&](const Range& r) { return r.end() <= view.start; });
  if (range == ranges_.end() || range->start > view.start || range->end() < view.end()) return nullptr;
  return (view.start - range->start) % ir::item_size(view.geometry.dtype) == 0 ? range : nullptr;
}

std::span<Range> Contents::overlapped_by(const View& view) {
  const int64_t end = view.end();
  return {std::ranges::partition_point(ranges_, [&](const Range& r) { return r.end() <= view.start; }),
          std::ranges::partition_point(ranges_, [&](const Range& r) { return r.start < end; })};
}

// A rank fills only its own part of a gather's buffer. Joining that part alone gives the same call on every rank.
Range& Contents::join_for(const View& view) {
  const Geometry& part = view.geometry;
  const std::span<Range> parts = overlapped_by(view);
  const bool is_all_of_them = !parts.empty() && parts.front().start == view.start && parts.back().end() <= view.end();
  const auto is_alike = [&](const Range& range) { return range.geometry.dtype == part.dtype; };
  const bool stands_alone = part.sizes.size() == 1 && part.strides[0] == 1 && part.bytes() < bytes_ && is_all_of_them &&
                            std::ranges::all_of(parts, is_alike);
  return stands_alone ? join(parts, view.start, part) : join(part.dtype);
}

Range& Contents::join(ir::DType dtype) {
  const auto is_boolean = [](const Range& range) { return range.geometry.dtype == ir::DType::Bool; };
  if (dtype == ir::DType::Bool && !std::ranges::all_of(ranges_, is_boolean)) dtype = ir::DType::Byte;
  const int64_t item = ir::item_size(dtype);
  const Geometry whole =
      natural_.dtype == dtype ? natural_ : Geometry::contiguous({dtype, {(bytes_ + item - 1) / item}});
  return join(ranges_, 0, whole);
}

Range& Contents::join(std::span<Range> parts, int64_t start, const Geometry& whole) {
  ir::Hash key;
  whole.add_to(key);
  std::vector<lower::Piece> pieces;
  engine::ValueList values;
  for (const Range& range : parts) {
    range.geometry.add_to(key.add(range.start - start));
    pieces.push_back({range.start - start, range.geometry});
    values.push_back(range.value);
  }
  engine::ValuePtr joined =
      call_helper(device_, "join", key, [&] { return join_apart(pieces, whole); }, std::move(values));
  Range* place = ranges_.erase(parts.data(), parts.data() + parts.size());
  return *ranges_.insert(place, Range{{start, whole}, std::move(joined)});
}

}  // namespace torchtpu::device
