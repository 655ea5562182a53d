// Strided views of a dense array, as slices, reshapes, transposes and broadcasts, or else as a gather.
#pragma once

#include "ir/builder.h"
#include "lower/tensor_meta.h"

namespace torchtpu::lower {

// How a view lies in a base. The base's memory, reshaped to `box`, holds the view as a strided window.
class ViewPlan {
 public:
  // `offset` counts the view's elements from the start of the base. The two may differ in element type.
  ViewPlan(const TensorMeta& base, const TensorMeta& view, int64_t offset);

  // Stands for both Functions below. It leaves out the offsets, so that a moving window needs no new Function.
  ir::Hash key() const;

  // The values of the Functions' scalar arguments.
  c10::SmallVector<uint64_t, 2> offsets() const;

  ir::FunctionPtr read() const;  // base -> view
  // with the metadata that
  ir::FunctionPtr write() const;
  TensorMeta written() const;

 private:
  struct Axis {
    int64_t stride;    // In the base's memory.
    int64_t size = 0;  // Of the box.
    int64_t start = 0;
    int64_t count = 1;
    int64_t step = 1;
    int64_t extent() const { return (count - 1) * step + 1; }
  };

  int64_t base_numel() const { return base_.bytes() / ir::item_size(view_.dtype); }
  bool fit(const ir::Dims& counts, const ir::Dims& strides);
  void split_at_base_dimensions();
  void fold_long_row();
  ir::Dims each(int64_t Axis::* field) const;
  ir::Dims extents() const;
  ir::Value offset_arg() const;
  ir::Values starts() const;
  ir::Value positions() const;

  TensorMeta base_;
  TensorMeta view_;
  int64_t offset_;
  ir::Dims moving_;                // The view's dimensions that move through memory, outermost first.
  c10::SmallVector<Axis, 6> box_;  // Outermost first; empty if the view needs a gather.
};

// One dense array within a storage.
struct Piece {
  int64_t start;  // In bytes.
  TensorMeta meta;
};

// (pieces...) -> the storage's first bytes as the dense `whole`, with zeros where no piece lies.
ir::FunctionPtr join_pieces(const std::vector<Piece>& pieces, const TensorMeta& whole);

}  // namespace torchtpu::lower
