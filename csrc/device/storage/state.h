// What a storage holds: disjoint byte ranges, each an immutable value in its own shape and dtype.
#pragma once

#include <c10/core/TensorImpl.h>

#include <mutex>
#include <optional>
#include <span>

#include "engine/calls/array.h"
#include "lower/views.h"

namespace torchtpu::device {

// A tensor's place in its storage. It must have elements.
struct View {
  lower::TensorMeta meta;
  int64_t start;  // In bytes.
  int64_t end() const { return start + meta.span(); }
};

struct Range : lower::Piece {
  engine::ArrayPtr value;  // In logical order: the metadata's strides say where its elements lie.
  int64_t end() const { return start + meta.bytes(); }
};

// Where `view` lies in the value of `range`. That is not told unless the value is laid out in its own order.
engine::ViewRegion region_of(const lower::Piece& range, const View& view, bool is_dense = false);

class StorageState {
 public:
  StorageState(c10::DeviceIndex device, int64_t bytes) : device_(device), bytes_(bytes) {}

  c10::DeviceIndex device() const { return device_; }
  int64_t bytes() const { return bytes_; }

  // The shape in which to keep the whole, should it have to be joined from parts.
  void suggest(lower::TensorMeta whole) { natural_ = std::move(whole); }

  // Bytes that were never written read as zeros.
  engine::ArrayPtr read(const View& view);
  void write(const View& view, bool is_dense, engine::ArrayPtr value);

  // Shortcuts for the usual tensor, which is all of the one range. They give null or false for any other.
  engine::ArrayPtr read_whole(const c10::TensorImpl& tensor);
  bool write_whole(const c10::TensorImpl& tensor, engine::ArrayPtr& value);

  // Gives a storage that nobody else has seen its first value.
  void initialize(const lower::TensorMeta& whole, engine::ArrayPtr value) {
    ranges_.push_back({{0, whole}, std::move(value)});
  }

  // The range that holds all of `view`, if one does.
  std::optional<Range> range_around(const View& view);

  // Fills the storage with bytes of unknown type, as torch.load does. They wait on the host for the first view that
  // tells their shape and dtype, because reinterpreting bytes on the device costs a compile, and much time on a TPU.
  void stage(std::span<const std::byte> bytes);

  // Takes on the values of `other` as far as they fit. Values are immutable, so nothing is copied.
  void share(StorageState& other);

  // What it holds now, so that `restore` can undo the placeholders of a rehearsal.
  using Ranges = c10::SmallVector<Range, 1>;
  struct Saved {
    Ranges ranges;
    std::shared_ptr<const std::vector<std::byte>> staged;
  };
  void save(std::vector<Saved>& all);
  void restore(const std::vector<Saved>& all);

 private:
  bool is_whole(const c10::TensorImpl& tensor) const;
  void settle(const View& view);
  Range* find_around(const View& view);
  std::span<Range> overlapped_by(const View& view);
  Range& join_for(const View& view);
  Range& join(ir::DType dtype);
  Range& join(std::span<Range> parts, int64_t start, const lower::TensorMeta& whole);

  const c10::DeviceIndex device_;
  const int64_t bytes_;
  std::mutex mutex_;
  Ranges ranges_;  // In order.
  lower::TensorMeta natural_;
  std::shared_ptr<const std::vector<std::byte>> staged_;
  std::optional<size_t> saved_at_;
};

}  // namespace torchtpu::device
