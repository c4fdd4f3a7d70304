"""Tensors as kernels need them. A binary assumes that each starts at a multiple of 16 bytes."""

import torch
from torch import Tensor

from rnnc.backends.triton.layout import Layout


def aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def in_place(matrix: Tensor, strides: tuple[int, int]) -> Tensor:
    """Registers are filled from the matrix itself, unless it lies in some unusual way."""
    if matrix.stride() == strides and not matrix.data_ptr() % 16:
        return matrix
    return matrix.new_empty_strided(matrix.shape, strides).copy_(matrix)


def pack(matrix: Tensor, layout: Layout, number: int) -> Tensor:
    """The weights of a plain loop's product as [gates, units, depth]."""
    node = layout.loop.products[number]
    block, product = node.attrs[0], layout.products[node]
    operands, heads = len(node.args), layout.plan.heads
    depth, width = heads * node.args[0].type.width, heads * node.type.width
    if matrix.shape != (operands * depth, block.gates * width):
        matrix = matrix[block.row : block.row + operands * depth, block.column : block.column + block.gates * width]
    shape = (product.gates, heads * layout.units(node.type.width), product.depth)
    if shape == (block.gates, width, operands * depth) and heads == 1:
        return aligned(matrix.t())
    blocks = matrix.unflatten(1, (block.gates, heads, -1)).unflatten(0, (operands, heads, -1)).diagonal(dim1=1, dim2=4)
    packed = matrix.new_zeros(shape)
    room = packed.unflatten(1, (heads, -1))[: block.gates, :, : width // heads, : operands * product.pitch]
    room.unflatten(3, (operands, product.pitch))[..., : depth // heads] = blocks.permute(2, 4, 3, 0, 1)
    return packed
