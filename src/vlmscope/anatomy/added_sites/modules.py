"""The sites that a model gets only when a graph names them: `pixels`, `module:PATH`, and those of `wiring.py`.

One forward pass shows when each module runs, and on which tokens.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vlmscope.anatomy.added_sites.wiring import is_wiring, with_wiring
from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.feeding.feed import Feed
from vlmscope.anatomy.observing.observe import Point, evaluating, main_tensor, observe, point_of
from vlmscope.anatomy.options import ModuleCalls
from vlmscope.anatomy.structure.site import Site
from vlmscope.data import Samples
from vlmscope.graph.sites import MODULE

PIXELS = "pixels"


def with_sites(anatomy: Anatomy, specs: Iterable[Any], data: Any = None) -> Anatomy:
    """Return the anatomy with any such sites that `specs` names. A model with no processor is watched on `data`."""
    names = [spec for spec in specs if isinstance(spec, str)]
    anatomy = _with_modules(anatomy, names, data)
    anatomy = with_wiring(anatomy) if any(map(is_wiring, names)) else anatomy
    return _with_pixels(anatomy) if PIXELS in names and PIXELS not in anatomy.sites else anatomy


def can_have(anatomy: Anatomy, spec: str | Sequence[str]) -> bool:
    """Say whether `with_sites` could add that site. For a site of any other kind, say yes."""
    if spec == PIXELS:
        return bool(_patch_embeddings(anatomy))
    if isinstance(spec, str) and spec.startswith(MODULE):
        return spec.removeprefix(MODULE) in dict(anatomy.model.named_modules())
    return True


def _patch_embeddings(anatomy: Anatomy) -> list[tuple[str, Any]]:
    """Return the vision tower's convolutions that cut the pixels into patches, each with its path."""
    # A measured geometry does not say which patch becomes which token.
    if anatomy.family.is_measured or anatomy.family.vision is None:
        return []
    tower = anatomy.family.vision.path
    return [
        (path, module)
        for path, module in anatomy.model.get_submodule(tower).named_modules(prefix=tower)
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d) and module.kernel_size == module.stride
    ]


def _with_pixels(anatomy: Anatomy) -> Anatomy:
    embeddings = _patch_embeddings(anatomy)
    if not embeddings:
        raise ValueError("It is not known which pixels make each of this model's tokens. Use vision.embed.")
    path, module = embeddings[0]
    site = Site(PIXELS, "vision", path, "pixels", module.weight[0].numel())
    return anatomy.with_options(sites={PIXELS: site} | anatomy.sites)


def _with_modules(anatomy: Anatomy, specs: list[str], data: Samples | Mapping[str, Any]) -> Anatomy:
    named = [spec for spec in specs if spec.startswith(MODULE)]
    paths = [spec.removeprefix(MODULE) for spec in dict.fromkeys(named) if not anatomy.site_named(spec)]
    if not paths:
        return anatomy
    if anatomy.hosting:
        raise ValueError(f"{MODULE}{paths[0]} is placed by watching a forward pass, which takes a local model.")
    modules = [path for path, _ in anatomy.model.named_modules() if path]
    unknown = [path for path in paths if path not in modules]
    if unknown:
        nearest = difflib.get_close_matches(unknown[0], modules, n=1, cutoff=0)[0]
        raise ValueError(f"The model has no module {unknown[0]!r}. Did you mean '{MODULE}{nearest}'?")
    watched = anatomy.observations.module_calls
    key = tuple(modules)
    if key not in watched:
        watched[key] = _watch_modules(anatomy, data)
    calls = watched[key]

    times = {point: time for time, point in enumerate(calls.shapes)}
    timed = _with_times(anatomy, times)
    added = [(times.get((path, "output"), 0), _site(anatomy, path, calls, times, timed)) for path in paths]
    in_order = sorted(timed + added, key=lambda pair: pair[0])
    return anatomy.with_options(sites={site.name: site for _, site in in_order})


def _with_times(anatomy: Anatomy, times: dict[Point, int]) -> list[tuple[int, Site]]:
    """Return each of the model's sites with the time at which a pass reaches it."""
    timed: list[tuple[int, Site]] = []
    time = len(times)
    for site in reversed(anatomy.sites.values()):
        # What lies inside the attention kernel is reached just before the next site, and so keeps that one's time.
        if site.kind == "pixels":
            time = -1
        elif not site.in_kernel:
            time = times.get(point_of(site), time)
        timed.append((time, site))
    return timed[::-1]


def _site(
    anatomy: Anatomy, path: str, calls: ModuleCalls, times: dict[Point, int], timed: list[tuple[int, Site]]
) -> Site:
    """Make the site of a module's output, with the tokens of whichever space has as many as that output."""
    name = MODULE + path
    shapes = calls.shapes.get((path, "output"), [])
    if len(shapes) != 1:
        raise ValueError(f"{name} runs {len(shapes)} times in a forward pass, and a site must run once.")
    shape = shapes[0]
    if shape is None:
        raise ValueError(f"{name} does not return a tensor of activations.")
    earlier = [site for time, site in timed if 0 <= time < times[path, "output"]]
    previous = earlier[-1] if earlier else None
    blocks = (site for site in anatomy.sites.values() if site.is_block)
    block = next((site for site in blocks if path.startswith(f"{site.path}.")), None)
    if block:
        like = block
        spaces = [block.space]
    elif previous and previous.space == "llm":
        raise ValueError(f"{name} lies in the LLM and outside its blocks. Use llm.embed, llm.norm or logits.")
    elif anatomy.family.vision is None:
        raise ValueError(f"{name} lies outside the blocks. Use llm.embed, llm.norm or logits.")
    elif previous is None:
        # Towers with attention windows reorder their tokens just before the first block.
        is_ordered = not anatomy.family.vision.global_blocks and calls.modules_of_text.isdisjoint([path])
        like = anatomy.sites["vision.embed"]
        spaces = ["vision"] if is_ordered else []
    else:
        like = next((site for site in reversed(earlier) if not site.unused), previous)
        like = replace(like, block=None, windowed=False)
        spaces = ["projector", "vision"] if anatomy.family.llm else ["vision", "pooled"]
    count = shape[:-1].numel()
    space = next((space for space in spaces if calls.tokens[space] == count), None)
    if space is None:
        raise ValueError(
            f"{name} returns shape {list(shape)}, which is not one vector for each of a tower's tokens, in their order."
        )
    is_final = bool(previous and previous.final and previous.kind != "q")
    return replace(like, name=name, space=space, path=path, kind="output", width=shape[-1], heads=None, final=is_final)


def _watch_modules(anatomy: Anatomy, data: Samples | Mapping[str, Any]) -> ModuleCalls:
    """Make one forward pass, and note the shape of every module's output."""
    if anatomy.processor is not None:
        data = anatomy.example((336, 224))
    elif data is None:
        raise ValueError("A module: site needs a processor here. Pass processor= to vs.wrap.")
    batch = Feed(anatomy, data).encode([0])
    model = anatomy.model
    tokens = batch.slots.copy()
    tokens["llm"] = batch.inputs["input_ids"].numel() if anatomy.family.llm else 0
    embedding = model.get_input_embeddings() if anatomy.family.llm else None
    calls = ModuleCalls({}, tokens, {path for path, module in model.named_modules() if module is embedding})

    def note(point: Point, module: torch.nn.Module, args: tuple[Any, ...], output: object = None) -> None:
        tensor = main_tensor(output)
        calls.shapes.setdefault(point, []).append(None if tensor is None else tensor.shape)

    with ExitStack() as stack, evaluating(model):
        for path, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(note, (path, "input"))))
            stack.enter_context(module.register_forward_hook(partial(note, (path, "output"))))
        observe(model, batch.inputs, [])
    return calls
