"""Checksums of weights. They are computed on the weights' device, because hashing every byte on the host is slow."""

import hashlib
from collections.abc import Iterable, Iterator

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor

from ...hf.wrappers import is_sharded_weight
from .weights import gather_full_tensor

_CHUNK_ELEMENT_COUNT = 2**24


def compute_row_checksums(tensor: Tensor) -> Tensor:
    """Sum each row's bytes as 64-bit words, with wraparound, so that the result is exact on any device."""
    rows = tensor.detach().reshape(len(tensor) if tensor.ndim > 1 else 1, -1).contiguous().view(torch.uint8)
    if rows.shape[1] % 8 or rows.storage_offset() % 8:
        rows = torch.cat([rows, rows.new_zeros(len(rows), -rows.shape[1] % 8)], dim=1)
    return rows.view(-1).view(torch.int64).view(len(rows), -1).sum(dim=1)


def iterate_plain_tensors(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the non-empty tensors that hold the data: sharded ones gathered, and quantized subclasses unpacked."""
    for tensor in tensors:
        tensor = gather_full_tensor(tensor) if is_sharded_weight(tensor) else tensor
        if hasattr(tensor, "__tensor_flatten__"):
            yield from iterate_plain_tensors(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif tensor.numel() and not tensor.is_meta:
            yield tensor.data.as_subclass(Tensor)


def compute_fingerprint(weights: Iterable[Tensor]) -> str:
    """Hash the weights' values, independently of their names, order, device and floating-point dtype.

    This is a collective, and returns the first rank's result. Under FSDP the others may not have loaded the weights.
    """
    digests = []
    for weight in iterate_plain_tensors(weights):
        rows = weight.reshape(len(weight) if weight.ndim > 1 else weight.numel(), -1)
        chunks = rows.split(max(_CHUNK_ELEMENT_COUNT // rows.shape[1], 1))
        checksums = [compute_row_checksums(chunk.float() if chunk.is_floating_point() else chunk) for chunk in chunks]
        digests.append(hashlib.sha256(torch.cat(checksums).cpu().numpy().data).digest())
    return broadcast_object_list([hashlib.sha256(b"".join(sorted(digests))).hexdigest()])[0]


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Hash each tensor's dtype, shape and bytes, in order. Saved checkpoints depend on this exact definition."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        tensor = gather_full_tensor(tensor).cpu().contiguous()
        hashed.update(f"{tensor.dtype} {tensor.shape}".encode())
        hashed.update(tensor.view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def hash_parameter_sample(parameters: Iterable[Tensor]) -> str:
    """Hash a few values of each unsharded parameter. Training changes the result, and a cast to bfloat16 does not."""
    return hash_tensors(each.detach().flatten()[:256].bfloat16() for each in parameters if not is_sharded_weight(each))
