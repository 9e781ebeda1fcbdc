"""Checksums of tensors, which move with any one bit and are the same on every device."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
import xxhash
from jaxtyping import Int, UInt8
from torch import Tensor

_ROW = 4096
_BUNDLE_BYTES = 4 * _ROW**2
_THREADED_FROM = 2**26
_BY_SIGNATURE: dict[tuple[int, ...], list[str]] = {}
"""The checksums of what has been seen on an accelerator, which need not come to the host a second time."""

Bytes = UInt8[Tensor, " byte"]


def checksums(tensors: Sequence[Tensor]) -> list[str]:
    """Return each tensor's checksum. The host waits for each device once, however many tensors lie there."""
    contents = list(map(_bytes, tensors))
    by_device = {}
    for device in {content.device for content in contents}:
        there = [content for content in contents if content.device == device]
        by_device[device] = iter(_on_host(there) if device.type == "cpu" else _on_accelerator(there))
    return [next(by_device[content.device]) for content in contents]


def signature(content: Bytes) -> Int[Tensor, ""]:
    """Sum the words, each times a random factor for its place. A device can compute that by itself."""
    by_column, by_row = _factors(content.device)
    total = by_row.new_zeros(())
    # One weight can take 4 GB, so whatever has to be copied is copied a part at a time.
    for part in content.split(_BUNDLE_BYTES):
        missing = -len(part) % (4 * _ROW)
        if missing or part.storage_offset() % 4:
            part = torch.cat([part, part.new_zeros(missing)])
        words = part.view(torch.int32).view(-1, _ROW)
        total = total * by_column[0] + ((words * by_column).sum(-1) * by_row[: len(words)]).sum()
    return total


def _on_host(contents: list[Bytes]) -> list[str]:
    buffers = [content.numpy().data for content in contents]
    if sum(map(len, buffers)) < _THREADED_FROM:
        return list(map(xxhash.xxh3_128_hexdigest, buffers))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(xxhash.xxh3_128_hexdigest, buffers))


def _on_accelerator(contents: list[Bytes]) -> list[str]:
    """Small tensors go in bundles, since each operation on a device costs the host some time."""
    bundles: list[list[Bytes]] = []
    size = _BUNDLE_BYTES
    for content in contents:
        size = size + len(content)
        if size > _BUNDLE_BYTES or not bundles:
            bundles.append([])
            size = len(content)
        bundles[-1].append(content)
    signatures = torch.stack([signature(_joined(bundle)) for bundle in bundles])
    known = []
    for bundle, value in zip(bundles, signatures.tolist(), strict=True):
        key = (value, *map(len, bundle))
        if key not in _BY_SIGNATURE:
            _BY_SIGNATURE[key] = _on_host(list(_joined(bundle).cpu().split(list(map(len, bundle)))))
        known += _BY_SIGNATURE[key]
    return known


def _joined(bundle: list[Bytes]) -> Bytes:
    """Join a bundle's tensors. One that is larger than a bundle is alone in its own, and is not copied."""
    return torch.cat(bundle) if len(bundle) > 1 else bundle[0]


@cache
def _factors(device: torch.device) -> Int[Tensor, "2 place"]:
    drawn = torch.randint(2**62, (2, _ROW), generator=torch.Generator().manual_seed(0))
    return (2 * drawn + 1).to(device)


def _bytes(tensor: Tensor) -> Bytes:
    flat = tensor.data.reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
