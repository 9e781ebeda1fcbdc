"""A pretend accelerator that computes on the CPU and keeps CUDA's rules about devices.

Tensors really report `device == pretend:N`, `torch.accelerator` finds it, and accelerate can shard over pretend:0/1.
Mixing devices raises, `.numpy()` raises, and with `RULES["float64"] = False` float64 raises as on MPS.
By the innermost calling line, `OPERATIONS` counts what is dispatched, and `WAITS` whatever would make the host wait.
Cast a model before moving it: `param.data = ...` does not reach the held tensor.
It registers a PrivateUse1 backend, which cannot be undone: import it in a process of its own, before any backward
pass.
"""

import sys
from collections import Counter
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME, aten = "pretend", torch.ops.aten
RULES = {"float64": True, "free": 20e9, "total": 24e9}
WAITS, OPERATIONS = Counter(), Counter()


class _Module(_DummyBackendModule):
    def device_count(self):
        return 2

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def empty_cache(self):
        pass

    def mem_get_info(self, device):
        return RULES["free"], RULES["total"]

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved


_setup_privateuseone_for_python_backend(NAME, _Module())


def _caller():
    frame = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        for package in ("vlmscope", "transformers", "nnsight", "accelerate"):
            if f"/{package}/" in file:
                return f"{package}/{file.rpartition(f'/{package}/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"


class Held(torch.Tensor):
    @staticmethod
    def __new__(cls, host, device=None, requires_grad=False):
        if device is None:  # accelerate makes a parameter by calling its class.
            return torch.nn.Parameter(host, requires_grad)
        if host.dtype in (torch.float64, torch.complex128) and not RULES["float64"]:
            raise TypeError("Cannot convert a tensor to float64, which this device does not support.")
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
        )
        self.host = host
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **(kwargs or {}))

    def tolist(self):
        WAITS[_caller()] += 1
        return self.host.tolist()

    def __repr__(self):
        return f"{self.host!r} on {self.device}"


class _Generator(torch.Generator):
    """It draws on the CPU, and is taken only by operations on the device that it was made for."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        _GENERATORS[self._cdata] = torch.device(device).type
        return self

    def __init__(self, device="cpu"):
        pass


def _device_of(generator):
    return _GENERATORS.get(generator._cdata, "cpu")


_GENERATORS = {}
torch.Generator = _Generator
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_COPIES = {aten._to_copy, aten.copy_, aten._copy_from}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.allclose, aten.masked_select, aten._unique2}


def _run(op, *args, **kwargs):
    packet, leaves = op.overloadpacket, [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    if packet is aten._copy_from:
        return _run(
            aten.copy_.default, args[1], args[0], non_blocking=any(args[2:]) or kwargs.get("non_blocking", False)
        )
    # As on CUDA, a CPU scalar may meet anything, and CPU indices may index anything.
    devices = {t.device for t in leaves if t.ndim or isinstance(t, Held)}
    waits = packet in _WAITING
    if packet in _INDEXING:
        indices = [t for t in args[1] if t is not None]
        if any(t.device not in (args[0].device, torch.device("cpu")) for t in indices):
            raise RuntimeError(f"indices should be on the cpu or on the indexed tensor's device, {args[0].device}")
        waits = any(t.device.type == "cpu" or t.dtype == torch.bool for t in indices)
        devices = {args[0].device, *(t.device for t in args[2:3] if t.ndim)}
    if len(devices) > 1 and packet not in _COPIES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {sorted(map(str, devices))}")
    target = kwargs.get("device") or (args[0].device if packet in _COPIES else next(iter(devices)))
    target = torch.device(NAME, target.index or 0) if target.type == NAME else target
    if (generator := kwargs.get("generator")) is not None and _device_of(generator) != target.type:
        raise RuntimeError(f"Expected a '{target.type}' device type for generator but found 'cpu'")
    if packet in _COPIES:
        waits = "cpu" in {d.type for d in {target, *(t.device for t in leaves)}} and not (
            kwargs.get("non_blocking") or any(args[2:])
        )
    where = _caller()
    OPERATIONS[where] += 1
    WAITS[where] += waits

    given = {id(t.host if isinstance(t, Held) else t): t for t in leaves}
    args, kwargs = tree_map(lambda t: t.host if isinstance(t, Held) else t, (args, kwargs))
    kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
    result = op(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags or (packet is aten.resize_):
        held = given[id(result)]
        held.data = Held(result, held.device)
        return held

    def placed(t):
        if not isinstance(t, torch.Tensor):
            return t
        if id(t) in given and op._schema.is_mutable:
            return given[id(t)]
        return Held(t, target) if target.type == NAME else t

    return tree_map(placed, result)


# Factories have no tensor to dispatch on, and torch.tensor(..., device=) copies with subclasses switched off.
_library = torch.library.Library("aten", "IMPL")
for _op in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten._copy_from.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
    aten.linspace.default,
    aten._local_scalar_dense.default,
):
    _library.impl(_op, lambda *a, _op=_op, **k: _run(_op, *a, **k), "PrivateUse1")
torch.accelerator.empty_cache = lambda: None  # It has no allocator.
# Autograd has a thread for only the first device.
torch.autograd.grad = torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad)
torch.accelerator.device_count = _Module().device_count


def _autocast(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)
    args, kwargs = tree_map(
        lambda t: t.to(dtype) if isinstance(t, Held) and t.is_floating_point() else t, (args, kwargs)
    )
    with torch.autocast(NAME, enabled=False):
        return op(*args, **kwargs)


# As on CUDA, autocast runs the products of matrices in 16 bits.
_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in (
    "linear",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "mv",
    "einsum",
    "conv2d",
    "conv3d",
    "scaled_dot_product_attention",
):
    _library.impl(_name, partial(_autocast, getattr(aten, _name).default), "AutocastPrivateUse1")
