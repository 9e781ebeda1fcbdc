"""How much memory a device has, and what a lack of it looks like."""

from __future__ import annotations

import math
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import accelerate
import psutil
import torch
from transformers import PreTrainedModel

OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|allocate memory|not enough memory|Invalid buffer size|ALLOC_FAILED|bad_alloc", re.IGNORECASE
)
"""Only CUDA's own allocator has a type for it. Linux, Windows, MPS and cuBLAS each word a plain RuntimeError."""
ROOM_FOR_WEIGHTS = 0.7
"""The share of a device's memory that weights may take, and still leave room to run."""
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


class Memory(NamedTuple):
    """A device's memory in bytes."""

    free: float
    total: float


def memory_of(device: torch.device) -> Memory:
    """Measure a device's memory. What torch has reserved and does not use counts as free."""
    if device.type == "cpu":
        machine = psutil.virtual_memory()
        limits = [Memory(machine.available, machine.total), *map(_cgroup_memory, _limit_files(_CGROUPS, _OWN_CGROUPS))]
        return Memory(min(limit.free for limit in limits), min(limit.total for limit in limits))
    module = torch.get_device_module(device)
    if device.type == "mps":
        total = module.recommended_max_memory()
        return Memory(total - module.current_allocated_memory(), total)
    if not hasattr(module, "mem_get_info"):
        return Memory(math.inf, math.inf)
    free, total = module.mem_get_info(device)
    return Memory(free + module.memory_reserved(device) - module.memory_allocated(device), total)


def accelerators() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not accelerator:
        return []
    return [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]


def place(model: PreTrainedModel, near: torch.device, blocks: list[str]) -> None:
    """Move a second model to the accelerator with the most room.

    If that is too little, its blocks stay on the host, and each goes to the device only while it runs.
    """
    device = max([near, *accelerators()], key=lambda device: memory_of(device).free)
    if model.get_memory_footprint() < ROOM_FOR_WEIGHTS * memory_of(device).free:
        model.to(device)
        return
    for path in blocks:
        accelerate.cpu_offload(model.get_submodule(path), device, offload_buffers=True)
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]:
        if not tensor.is_meta:
            accelerate.utils.set_module_tensor_to_device(model, name, device)


@cache
def _limit_files(root: Path, membership: Path) -> list[Path]:
    """Return the files of the cgroups' memory limits, by which a container or a job has less than the machine."""
    if not membership.exists():
        return []
    files = []
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 of cgroups names no controller.
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(path.removeprefix("/"))
            files += [root / controllers / folder / name for folder in (own, *own.parents)]
    return [file for file in files if file.exists()]


def _cgroup_memory(file: Path) -> Memory:
    """Measure a cgroup's memory. Cached files count as free, since the kernel drops them as needed."""
    limit = float(file.read_text().replace("max", "inf"))
    used = re.search(r"(?m)^(?:anon|total_rss) (\d+)", file.with_name("memory.stat").read_text())
    return Memory(limit - (int(used[1]) if used else 0), limit)
