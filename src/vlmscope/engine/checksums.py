"""Checksums of tensors, which move with any one bit and are the same on every device."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
import xxhash
from jaxtyping import Int, UInt8
from torch import Tensor

_ROW, _ROWS_AT_ONCE = 4096, 4096
_THREADED_FROM = 2**26
_BY_SIGNATURE: dict[tuple[int, int], str] = {}
"""The checksums of what has been seen on an accelerator, which need not come to the host a second time."""


def checksums(tensors: Sequence[Tensor]) -> list[str]:
    """The host waits for each device once, however many tensors lie there."""
    contents = list(map(_bytes, tensors))
    signatures: dict[int, tuple[int, int]] = {}
    for device in {content.device for content in contents if not content.is_cpu}:
        there = [number for number, content in enumerate(contents) if content.device == device]
        values = torch.stack([signature(contents[number]) for number in there]).tolist()
        signatures |= {number: (len(contents[number]), value) for number, value in zip(there, values, strict=True)}

    def checksum(number: int) -> str:
        if number not in signatures:
            return xxhash.xxh3_128_hexdigest(contents[number].numpy().data)
        if signatures[number] not in _BY_SIGNATURE:
            _BY_SIGNATURE[signatures[number]] = xxhash.xxh3_128_hexdigest(contents[number].cpu().numpy().data)
        return _BY_SIGNATURE[signatures[number]]

    if signatures or sum(map(len, contents)) < _THREADED_FROM:
        return list(map(checksum, range(len(contents))))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(checksum, range(len(contents))))


def signature(content: UInt8[Tensor, " byte"]) -> Int[Tensor, ""]:
    """A sum of the words, each times a random factor for its place, which a device can compute by itself."""
    if (missing := -len(content) % (4 * _ROW)) or content.storage_offset() % 4:
        content = torch.cat([content, content.new_zeros(missing)])
    by_column, by_row = _factors(content.device)
    total = by_row.new_zeros(())
    for words in content.view(torch.int32).view(-1, _ROW).split(_ROWS_AT_ONCE):
        total = total * by_column[0] + ((words * by_column).sum(-1) * by_row[: len(words)]).sum()
    return total


@cache
def _factors(device: torch.device) -> Int[Tensor, "2 place"]:
    drawn = torch.randint(2**62, (2, max(_ROW, _ROWS_AT_ONCE)), generator=torch.Generator().manual_seed(0))
    return (2 * drawn + 1).to(device)


def _bytes(tensor: Tensor) -> UInt8[Tensor, " byte"]:
    flat = tensor.data.reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
