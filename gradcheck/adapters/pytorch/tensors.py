"""Conversions between tensors and NumPy arrays that preserve sparsity and memory layout."""

import numpy as np
import torch

from ...._common import tree
from ...._common.tree import TreeNode
from ....modules.state import Array

Tensor = torch.Tensor


def open_node(value: object) -> TreeNode | None:
    """Treat tensors and modules as leaves. A module's parameters are found when it is called."""
    return None if isinstance(value, Tensor | torch.nn.Module) else tree.open_node(value)


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def get_double_dtype(tensor: Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64


def get_epsilon(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps


def to_dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def to_numpy(tensor: Tensor) -> Array:
    """Convert a tensor to a dense array, of the same dtype if NumPy supports it."""
    tensor = to_dense(tensor.detach())
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.numpy(force=True)


def get_elements(original: Tensor, tensor: Tensor) -> Array:
    """Return the elements of `tensor` to perturb: the stored elements, if `original` is sparse."""
    tensor = to_dense(tensor.detach()).to("cpu", get_double_dtype(tensor))
    if original.layout != torch.strided:
        tensor = tensor[tuple(_to_coalesced_coo(original).indices())]
    return np.array(tensor.numpy(force=True))


def make_leaf_like(original: Tensor, value: Array, dtype: torch.dtype) -> Tensor:
    """Return a new tensor that contains `value`, with the sparsity pattern of `original`."""
    tensor = torch.from_numpy(np.array(value, order="C")).to(dtype)
    if original.layout == torch.strided:
        return tensor
    sparse = torch.sparse_coo_tensor(
        _to_coalesced_coo(original).indices(), tensor, original.shape
    ).coalesce()
    return sparse.to_sparse(layout=original.layout)


def copy_with_layout(original: Tensor, leaf: Tensor) -> Tensor:
    """Return a copy of `leaf` with the strides and storage offset of `original`.

    The user's function receives this copy, because autograd rejects in-place operations on a leaf.
    """
    has_no_layout = (
        original.layout != torch.strided or not original.numel() or _has_overlap(original)
    )
    if has_no_layout or (original.is_contiguous() and not original.storage_offset()):
        return leaf.clone()
    storage_size = original.untyped_storage().nbytes() // original.element_size()
    # Do not allocate the whole storage for a small view of a large tensor, such as a batch.
    if storage_size > 16 * original.numel() + 4096:
        return torch.empty_like(original, dtype=leaf.dtype, device="cpu").copy_(leaf)
    storage = (
        original.detach().as_strided((storage_size,), (1,), 0).to("cpu", leaf.dtype, copy=True)
    )
    return storage.as_strided(original.shape, original.stride(), original.storage_offset()).copy_(
        leaf
    )


def make_strided(tensor: Tensor) -> Tensor:
    """Return a non-contiguous copy, with reversed axis order in memory and an inner stride of 2."""
    if tensor.layout != torch.strided or not tensor.ndim:
        return tensor.clone()
    reversed_axes = tuple(reversed(range(tensor.ndim)))
    flipped = tensor.permute(reversed_axes)
    padded = torch.stack([flipped, torch.full_like(flipped, 7)], dim=-1).contiguous()
    return padded[..., 0].permute(reversed_axes)


def _to_coalesced_coo(sparse: Tensor) -> Tensor:
    return sparse.detach().cpu().to_sparse_coo().coalesce()


def _has_overlap(tensor: Tensor) -> bool:
    """Return whether two elements may share memory, as they do after expand()."""
    extent = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= extent:
            return True
        extent += stride * (size - 1)
    return False
