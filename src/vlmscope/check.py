"""Verify vlmscope on one checkpoint: that its sites are where they are said to be, and its tokens too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from PIL import Image, ImageOps
from torch import Tensor

from vlmscope import ops, tokens
from vlmscope.anatomy import Site, tolerances
from vlmscope.anatomy.feeding.video import video_processor_of
from vlmscope.anatomy.observing.observe import observe
from vlmscope.anatomy.observing.perturbation import AT_THE_EDGE, REGIONS, inverted, misplaced
from vlmscope.anatomy.observing.precision import rounding_of
from vlmscope.anatomy.structure.sites import is_basic
from vlmscope.data import Clip, Samples, scenes
from vlmscope.data.images import noise_image
from vlmscope.engine import describe_faults
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.model import Model

PROMPT = "What is this?"
_SIZE = (640, 300)
_CHANGED_FRAME = 2
_REGIONS = [*REGIONS, AT_THE_EDGE]
_LEADS_TO = [([".q", ".k"], ".scores"), ([".mid"], ".mlp_in"), ([".mlp_in"], ".neurons"), ([".neurons"], ".mlp")]
_IN_PLAIN_BLOCKS = [([".scores", ".v"], ".heads"), ([".mid"], "")]
"""Another model may gate its heads, or give each block an input of its own."""


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool | None
    """None if there was nothing to check."""
    detail: str

    def __str__(self) -> str:
        return f"{ {True: 'ok', False: 'FAILED', None: 'skipped'}[self.passed]:8}{self.name}: {self.detail}"


def check(model: Model) -> Iterator[Verdict]:
    """Verify a model's sites, token geometry, planned runs and gradients, as `vlmscope check` does.

    Args:
        model: A local model with a processor.

    Yields:
        Each check's verdict as soon as it is known, with its `name`, whether it `passed`, and a `detail`.
    """
    street = scenes.pedestrians(1).cells("image")[1].resize(_SIZE)
    picture = Image.blend(street, noise_image(_SIZE, 0), 0.2)
    data = Samples(image=picture, prompt=PROMPT)
    donor = data.assign(image=ImageOps.invert(picture))
    if "vision" not in model.anatomy.towers:
        data = Samples(prompt=PROMPT)
        donor = data.assign(prompt=PROMPT.replace("?", "."))
    checks: dict[str, Callable[[], tuple[bool | None, str]]] = {
        "An empty graph matches the plain model": lambda: _matches(model, data),
        "An edit at each site moves the output": lambda: _edits_move(model, data),
        "Attention rows sum to 1": lambda: _rows_sum(model, data),
        "The parts of a block lead to one another": lambda: _parts_agree(model, data, donor),
        "Pixels change the tokens that the table names": lambda: _geometry_holds(model, picture),
        "Planned runs equal plain ones": lambda: _planner_agrees(model),
        "Gradients equal finite differences": lambda: _gradients_agree(model, data),
    }
    if video_processor_of(model.anatomy) is not None:
        checks["A video's tokens come from the frames that the table names"] = lambda: _video_holds(model, picture)
    for name, run in checks.items():
        try:
            yield Verdict(name, *run())
        except Exception as error:
            yield Verdict(name, False, f"{type(error).__name__}: {error}")


@contextmanager
def _one_tile(model: Model) -> Iterator[None]:
    """Turn tiling off. An edit at every site of one tile takes minutes on a CPU, and of nine tiles half an hour."""
    images: Any = getattr(model.processor, "image_processor", None)
    splits = getattr(images, "do_image_splitting", False)
    try:
        if splits:
            images.do_image_splitting = False
        yield
    finally:
        if splits:
            images.do_image_splitting = splits


def _output(model: Model) -> Read:
    last = model.sites()[-1]
    return Read(last, tokens.last if last == "logits" else tokens.all)


def _usable(model: Model) -> list[Site]:
    return [site for site in model.anatomy.sites.values() if not (site.unused or model.anatomy.lacks_weights_for(site))]


def _matches(model: Model, data: Samples) -> tuple[bool, str]:
    output = _output(model)
    ours = model.run(Graph(output=output), data)["output"].values.ravel()
    point = ("" if output.site == "logits" else model.anatomy.sites[output.site].path, "output")
    plain = observe(model.hf_model, model.encode(data), [point])[point][0]
    error = np.abs(ours - plain.float().flatten()[-len(ours) :].numpy()).max()
    allowed = tolerances.of_output(rounding_of(model.hf_model), float(np.abs(ours).max()))
    return bool(error <= allowed), f"the largest difference at {output.site} is {error:.1e}"


@ops.op
def jolt(hidden: Float[Tensor, "... d"], size: float) -> Float[Tensor, "... d"]:
    """Add noise that is large beside the activation, and that no norm removes."""
    noise = torch.rand(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)
    return hidden + size * noise * (hidden.abs().mean() + 1e-3) * 4


def _edits_move(model: Model, data: Samples) -> tuple[bool, str]:
    # The further parts of a block are alike in all blocks, so the second stands for the others.
    wanted = (site for site in _usable(model) if is_basic(site) or str(site.block).endswith(".1"))
    sites = [site.name for site in wanted if site.kind != "logits"]

    def outputs(sites: list[str], size: float, planner: bool) -> np.ndarray:
        graph = Graph(Edit(Sweep("edited", sites), tokens.all, jolt(size)), output=_output(model))
        with _one_tile(model):
            return model.run(graph, data, planner=planner)["output"].values[0].reshape(len(sites), -1)

    def within(bound: float, sites: list[str], planner: bool) -> list[str]:
        changes = np.abs(outputs(sites, 1, planner) - plain).max(-1)
        return [site for site, change in zip(sites, changes, strict=True) if not change > bound]

    plain, again = outputs([sites[0], sites[-1]], 0, planner=False)
    # Stacking points changes the rounding, so a faint change is measured again in a pass of its own.
    faint = within(rounding_of(model.hf_model) ** 0.5 * np.abs(plain).max(), sites, planner=True)
    still = faint and within(10 * np.abs(plain - again).max(), faint, planner=False)
    moved = f"{len(sites) - len(still)} of {len(sites)} sites"
    return not still, f"{moved}; not {', '.join(still)}" if still else moved


def _rows_sum(model: Model, data: Samples) -> tuple[bool | None, str]:
    sites = [site for site in model.sites() if site.endswith(".pattern")]
    if not sites:
        return None, "this model has no pattern sites"
    read = Read(sites, tokens.all, ops.Reduce("head query key -> head query", "sum"))
    error = float(abs(model.run(Graph(sums=read), data)["sums"] - 1).max())
    allowed = tolerances.of_row_sum(torch.finfo(model.hf_model.dtype).eps)
    return error <= allowed, f"{len(sites)} sites, within {error:.1e}"


def _parts_agree(model: Model, data: Samples, donor: Samples) -> tuple[bool | None, str]:
    """Patch some parts from the donor, and see that what is computed from those alone is the donor's too."""
    known = {site.name for site in _usable(model)}
    errors = {}
    has_plain_blocks = model.anatomy.family.plain_blocks
    for block in (f"{tower}.{min(1, len(model.sites(f'{tower}.*')) - 1)}" for tower in model.anatomy.towers):
        for causes, effect in _LEADS_TO + (_IN_PLAIN_BLOCKS if has_plain_blocks else []):
            sites = [block + part for part in causes]
            if known >= {*sites, block + effect}:
                read = Read(block + effect)
                with _one_tile(model):
                    patched = model.run(Graph(Edit(sites, tokens.all, ops.Patch(donor)), x=read), data)["x"]
                    errors[" and ".join(sites)] = _relative_error(patched, model.run(Graph(x=read), donor)["x"])
        if known >= {f"{block}.result", f"{block}.mid"}:
            errors[f"{block}.result"] = _unexplained(model, block, data)
    if not errors:
        return None, "this model has no such sites"
    allowed = tolerances.of_identity(rounding_of(model.hf_model))
    wrong = [name for name, error in errors.items() if not error <= allowed]
    if wrong:
        return False, f"not {', '.join(wrong)}"
    return True, f"{len(errors)} identities, within {max(errors.values()):.1e}"


def _unexplained(model: Model, block: str, data: Samples) -> float:
    """Return how far the heads' contributions are from what the residual stream loses without the heads."""
    graph = Graph(Edit(f"{block}.heads", tokens.all, ops.Zero()), x=Read(f"{block}.mid"))
    with _one_tile(model):
        reads = model.run(Graph(after=Read(f"{block}.mid"), parts=Read(f"{block}.result")), data)
        without = model.run(graph, data)["x"]
    return _relative_error(without + reads["parts"].sum("head"), reads["after"])


def _relative_error(actual: xr.DataArray, expected: xr.DataArray) -> float:
    return float(np.sqrt(((actual - expected) ** 2).sum() / (expected**2).sum()))


def _geometry_holds(model: Model, picture: Image.Image) -> tuple[bool | None, str]:
    """Cut the vision tower's attention, and see that a token changes exactly if its own pixels do."""
    if "vision" not in model.anatomy.towers:
        return None, "this model takes no pictures"
    changed, regions = zip(*(inverted(picture, region) for region in _REGIONS), strict=True)
    return _only_those_change(model, Samples(image=[picture, *changed], prompt=PROMPT), regions)


def _video_holds(model: Model, picture: Image.Image) -> tuple[bool | None, str]:
    """Do the same with one frame's pixels. A clip takes its own way through a model, so check the output too."""
    frames = [Image.blend(picture, noise_image(_SIZE, seed), 0.2) for seed in range(4)]
    changed, regions = zip(*(inverted(frames[_CHANGED_FRAME], region) for region in _REGIONS), strict=True)
    versions = [[*frames[:_CHANGED_FRAME], one, *frames[_CHANGED_FRAME + 1 :]] for one in changed]
    data = Samples(video=[Clip(version, fps=1) for version in [frames, *versions]], prompt=PROMPT)
    is_right, detail = _matches(model, data[0])
    if not is_right:
        return False, detail
    return _only_those_change(model, data, regions)


def _only_those_change(model: Model, data: Samples, regions: Any) -> tuple[bool | None, str]:
    """Compare the first sample with each other one, in which one of the regions is inverted."""
    wanted = [site for site in model.sites() if site.endswith(("embed", "projector")) or site.startswith("deepstack")]
    tables = {site: model.token_table(site, data[0]) for site in wanted}
    tables = {site: table for site, table in tables.items() if table["x0"].notna().any()}
    if not tables:
        return None, "this model's tokens have no known place, so regions are refused"

    cut = [Edit("vision.*.attn", tokens.all, ops.Zero())] if list(tables) != ["vision.embed"] else []
    result = model.run(Graph(*cut, **{site: Read(site) for site in tables}), data, batch_size=1)
    wrong = {}
    for site, table in tables.items():
        boxes = table[["x0", "y0", "x1", "y1"]].to_numpy()
        tiles = table["tile"].to_numpy()
        for region, read in zip(regions, result[site][1:], strict=True):
            moved = (read != result[site][0]).any("feature").values
            # At one frame a second, a frame's number is its time.
            is_apart = ((table["t0"] > _CHANGED_FRAME) | (table["t1"] < _CHANGED_FRAME)).to_numpy()
            count = moved[is_apart].sum() + misplaced(boxes[~is_apart], tiles[~is_apart], moved[~is_apart], region)
            if count:
                wrong[site] = int(count)
    return not wrong, f"misplaced tokens: {wrong}" if wrong else f"at {', '.join(tables)}"


def _planner_agrees(model: Model) -> tuple[bool, str]:
    with _one_tile(model):
        error, allowed = model._planner_error()
    return error <= allowed, f"within {error:.1e}"


def _gradients_agree(model: Model, data: Samples) -> tuple[bool, str]:
    stretches = model._checked_derivatives(data)
    faults = [stretch for stretch in stretches if not stretch.is_sound]
    if faults:
        return False, describe_faults(faults)
    return True, f"{len(stretches)} parts, within {max(stretch.error for stretch in stretches):.1e}"


def describe(model: Model) -> str:
    """Say which towers and sites were found, and where."""
    anatomy = model.anatomy
    how = "discovered and confirmed by a forward pass" if anatomy.family.is_measured else "full support"
    lines = [f"{model.name}: {model.hf_model.config.model_type}, {how}"]
    for tower in anatomy.towers:
        blocks = model.sites(f"{tower}.*")
        parts = dict.fromkeys(
            name.split(".")[2] for name in model.sites() if name.startswith(tower) and name.count(".") == 2
        )
        place = anatomy.sites[blocks[0]].path.rpartition(".")[0]
        lines.append(f"  {tower:12}{len(blocks)} blocks at {place}, with {', '.join(parts) or 'no sub-block sites'}")
    others = [site for name, site in anatomy.sites.items() if name.endswith("norm") or site.space == "projector"]
    lines += [f"  {site.name:12}{site.path}" for site in others]
    unused = [name for name, site in anatomy.sites.items() if site.unused and name.count(".") == 1]
    if unused:
        lines.append(f"  {'unused':12}{', '.join(unused)}")
    return "\n".join(lines)
