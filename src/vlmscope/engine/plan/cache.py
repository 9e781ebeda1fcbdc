"""What a model remembers between calls: image features, and checkpoints and KV prefixes of unedited runs."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from vlmscope.engine.compile.reads import in_words

DEFAULT_LIMIT = 2**31
Kind = Literal["features", "trunk", "replay"]


@dataclass
class _Entry:
    value: Any
    storages: dict[tuple[torch.device, int], int]
    """The bytes of each block of memory that it keeps alive, perhaps together with other entries."""
    call: int
    """The last that used it."""


class Cache:
    """A model's memory of unedited work, on the model's device. It is `model.cache`.

    An entry is found only while the weights, buffers, attributes and processor settings that it came from are the
    same, and a small rerun of the model gives the same numbers. Nothing after a hook or a patch is remembered.
    """

    def __init__(self) -> None:
        self._limit = DEFAULT_LIMIT
        self._entries: dict[tuple[Kind, str], _Entry] = {}
        self._users: Counter[tuple[torch.device, int]] = Counter()
        self._size = self._call = 0
        self.fitting_tokens: dict[bool, int] = {}
        """The size of pass that worked after memory had run out, with a backward pass and without."""
        self._lock = threading.RLock()  # The next batch is planned on another thread.

    @property
    def limit(self) -> int:
        """The most bytes that it holds, by default 2 GiB. Set it to 0 to turn the cache off."""
        return self._limit

    @limit.setter
    def limit(self, size: float) -> None:
        if not size >= 0:
            raise ValueError(f"The cache's limit is a number of bytes, or 0 for none, and not {size!r}.")
        with self._lock:
            self._limit = int(size)
            self._make_room(spare_this_call=False)

    @property
    def size(self) -> int:
        """The bytes that it holds now."""
        return self._size

    def _forget(self, *kinds: Kind) -> None:
        with self._lock:
            for key in [key for key in self._entries if key[0] in kinds]:
                self._remove(key)

    def clear(self) -> None:
        """Free the memory, and forget everything, also that passes had to be made smaller."""
        self._forget(*get_args(Kind))
        self.fitting_tokens.clear()

    def _begin_call(self) -> None:
        self._call += 1

    def _get(self, kind: Kind, key: str) -> Any:
        with self._lock:
            entry = self._entries.pop((kind, key), None)
            if entry is None:
                return None
            entry.call = self._call
            self._entries[kind, key] = entry
            return entry.value

    def _put(self, kind: Kind, key: str, value: object) -> None:
        storages = [tensor.untyped_storage() for tensor in _tensors(value)]
        entry = _Entry(value, {(one.device, one._cdata): one.nbytes() for one in storages}, self._call)
        with self._lock:
            if (kind, key) in self._entries:
                self._remove((kind, key))
            self._entries[kind, key] = entry
            self._size += sum(size for storage, size in entry.storages.items() if not self._users[storage])
            self._users.update(entry.storages.keys())
            # A call that outgrows the cache keeps its first part, which serves the next call better than its last.
            self._make_room(spare_this_call=True)
            if self._size > self._limit:
                self._remove((kind, key))

    def __repr__(self) -> str:
        kinds = Counter(kind for kind, _ in self._entries)
        held = f"the features of {kinds['features']:,} pictures and the checkpoints of {kinds['trunk']:,} batches"
        return f"Cache({in_words(self._size)} of {in_words(self._limit)}: {held})" if self._limit else "Cache(off)"

    def _make_room(self, spare_this_call: bool) -> None:
        while self._size > self._limit:
            key, oldest = next(iter(self._entries.items()))
            if spare_this_call and oldest.call == self._call:
                return
            self._remove(key)

    def _remove(self, key: tuple[Kind, str]) -> None:
        for storage, size in self._entries.pop(key).storages.items():
            self._users[storage] -= 1
            if not self._users[storage]:
                self._size -= size
                del self._users[storage]


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
