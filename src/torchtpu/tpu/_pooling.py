"""Max pooling without indices in its interface. A program drops those that nothing reads."""

import torch
from torch import Tensor

aten = torch.ops.aten
Sizes = list[int] | tuple[int, ...]


def max_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Tensor:
    return torch.max_pool1d(input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Tensor:
    return torch.max_pool2d(input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Tensor:
    return torch.max_pool3d(input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool1d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Tensor:
    window = (1, *kernel_size), (1, *(stride or kernel_size)), (0, *padding), (1, *dilation)
    return max_pool2d_backward(grad_output.unsqueeze(-2), input.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def max_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Tensor:
    window = kernel_size, stride, padding, dilation, ceil_mode
    _, indices = aten.max_pool2d_with_indices(input.detach(), *window)
    return aten.max_pool2d_with_indices_backward(grad_output, input, *window, indices)


def max_pool3d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Tensor:
    window = kernel_size, stride, padding, dilation, ceil_mode
    _, indices = aten.max_pool3d_with_indices(input.detach(), *window)
    return aten.max_pool3d_with_indices_backward(grad_output, input, *window, indices)
