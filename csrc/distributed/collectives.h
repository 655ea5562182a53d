// PyTorch's collectives in terms of a channel's five. Every rank issues the same calls, with its role as data.
#pragma once

#include "distributed/channel.h"

namespace torchtpu::distributed {

using Tensors = std::vector<at::Tensor>;

class Collectives {
 public:
  Collectives(Channel& channel, Request& request) : channel_(channel), request_(request) {}

  void all_reduce(const at::Tensor& x, const c10d::ReduceOp& op);
  void reduce(const at::Tensor& x, const c10d::ReduceOp& op, int64_t root);
  void broadcast(const at::Tensor& x, int64_t root);

  void all_gather(const at::Tensor& output, const at::Tensor& x);
  void all_gather(const Tensors& outputs, const at::Tensor& x);
  void gather(const Tensors& outputs, const at::Tensor& x, int64_t root);

  void reduce_scatter(const at::Tensor& output, const at::Tensor& x, const c10d::ReduceOp& op);
  void reduce_scatter(const at::Tensor& output, const Tensors& inputs, const c10d::ReduceOp& op);
  void scatter(const at::Tensor& output, const Tensors& inputs, int64_t root);

  // Splits count rows, and are even if empty.
  void all_to_all(const at::Tensor& output, const at::Tensor& x, at::IntArrayRef output_splits, at::IntArrayRef splits);
  void all_to_all(const Tensors& outputs, const Tensors& inputs);

  void send(const at::Tensor& x, int receiver, int tag);
  void receive(const at::Tensor& x, int sender, int tag);

 private:
  at::Tensor reduced(ir::Prim prim, const at::Tensor& x, const c10d::ReduceOp& op);
  bool take_root(int64_t root);
  void expect_like(const at::Tensor& given, const at::Tensor& x, int64_t numel) const;
  void expect_one_each(const Tensors& tensors, const at::Tensor& x) const;
  Tensors split_rows(const at::Tensor& x, at::IntArrayRef splits) const;

  Channel& channel_;
  Request& request_;
};

}  // namespace torchtpu::distributed
