"""Score every edge of one tower by attribution patching, and make the edits that patch an edge for real.

An edge's score is `(clean - counterfactual of its source) . (gradient at its target)`, summed over some tokens. With
the sources' changes and the targets' gradients each laid out as a matrix, all scores are one matrix product. Those
matrices have a vector for every head at every token, so they are made for a few tokens at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int
from scipy.special import roots_sh_legendre
from torch import Tensor

from vlmscope import ops, tokens
from vlmscope.anatomy.observing.memory import memory_of
from vlmscope.anatomy.observing.observe import input_device
from vlmscope.data import Samples
from vlmscope.engine import Tensors
from vlmscope.graph import Edit, Grad, Graph, Read, Sweep
from vlmscope.model import Model
from vlmscope.ops.steps import copied_to, without_autocast
from vlmscope.stream.parts import BETWEEN_BLOCKS, HeadReaders, HeadWriters, Run, Span, Step, Stream, Writer

OWN = ~tokens.generated
_NUMBERS_AT_ONCE = {"cpu": 2**24, "accelerator": 2**27}
"""Of the two matrices together. On a CPU, larger ones would fall out of the cache."""
_OF_FREE_MEMORY = 0.2
_MOST_TOKENS = 8_000
"""More in one call would be no faster, and their patches must fit the host's memory."""


class Edges:
    """The edges of one tower, for each of some `groups` of tokens. `steps` is as in `studies.edge_attribution`."""

    def __init__(self, model: Model, tower: str, groups: Mapping[str, Any], steps: int | None) -> None:
        self._model = model
        self._stream = stream = Stream(model._current_anatomy(), tower)
        self._groups = {name: selector & OWN for name, selector in groups.items()}
        self._device = input_device(stream.anatomy.model)
        doses, weights = ([0.0], [1.0]) if steps is None else roots_sh_legendre(steps)
        self._doses: list[float] = list(map(float, doses))
        self._weights: list[float] = list(map(float, weights))
        self._sources = [(number, slot) for number, part in enumerate(stream.writers) for slot in _slots(part)]
        self._targets = [(number, slot) for number, part in enumerate(stream.readers) for slot in _slots(part)]
        self._sums = torch.zeros(len(groups), len(self._sources), len(self._targets), device=self._device)

    @property
    def has_straight_path(self) -> bool:
        """Whether the path is straight at all the tower's inputs, so that their edges add up to the whole effect."""
        anatomy = self._stream.anatomy
        is_bypassed = anatomy.family.rereads_embeddings or anatomy.family.has_hidden_route
        return self._stream.tower == "vision" or not (is_bypassed or any(one.needs_image for one in anatomy.blocks))

    def parts_of(self, data: Samples) -> Iterator[list[int]]:
        """Split the rows, so that the activations and gradients of each part fit the device."""
        anatomy = self._stream.anatomy
        tower = self._stream.tower
        lengths = self._model.token_table(f"{tower}.embed", data).groupby("sample").size()
        # Each block has about five vectors of the stream's width for each step, and eight for the two ends.
        vectors = len(self._stream.readers) // 2 * (5 * len(self._doses) + 8)
        token_bytes = vectors * anatomy.sites[self._stream.end].width * 4
        most = min(_OF_FREE_MEMORY * memory_of(self._device).free / token_bytes, _MOST_TOKENS)
        rows: list[int] = []
        for row in range(len(data)):
            if rows and lengths.reindex([*rows, row]).sum() > most:
                yield rows
                rows = []
            rows.append(row)
        yield rows

    def add(self, clean: Samples, counterfactual: Samples, outcome: Read, signs: Float[np.ndarray, " pair"]) -> None:
        """Add some pairs' scores to the sums, each times its sign."""
        ends = self._ends(self._stream.writers, clean, counterfactual)
        path = self._model._tensors(self._path(clean, outcome), counterfactual)
        places, groups, samples = self._tokens_by_group(ends)
        signs_by_token = copied_to(torch.from_numpy(signs[samples]).float(), self._device)
        places_on_device = copied_to(torch.from_numpy(places), self._device)

        width = self._stream.anatomy.sites[self._stream.end].width
        room = _NUMBERS_AT_ONCE["cpu" if self._device.type == "cpu" else "accelerator"]
        count = max(room // (width * (len(self._sources) + len(self._targets))), 1)
        faults: dict[str, Tensor] = {}
        with torch.no_grad(), without_autocast(self._sums):
            for start in range(0, len(places), count):
                chunk = slice(start, start + count)
                changes = self._changes(ends, places_on_device[chunk], faults) * signs_by_token[chunk, None]
                gradients = self._gradients(path, places_on_device[chunk], faults)
                for group, span in _spans(groups[chunk]):
                    self._sums[group] += changes[:, span].flatten(1) @ gradients[:, span].flatten(1).T
        self._require_sums(faults)

    def table(self) -> pd.DataFrame:
        """Return each edge's summed score as `value`, with its `place` for `patches`."""
        stream = self._stream
        writers, readers = (np.array([number for number, _ in parts]) for parts in (self._sources, self._targets))
        carried = np.divide.outer(np.take(stream.reader_scales, readers), np.take(stream.writer_scales, writers)).T
        scores = self._sums.cpu().double().numpy() * carried
        exists = writers[:, None] < np.take(stream.writers_before, readers)

        sources = _named([stream.writers[number].components[slot] for number, slot in self._sources], scores, (0, 2))
        targets = _named([stream.readers[number].components[slot] for number, slot in self._targets], scores, (0, 1))
        exists &= sources["site"].notna().to_numpy()[:, None] & targets["site"].notna().to_numpy()
        group, source, target = np.nonzero(np.broadcast_to(exists, scores.shape))
        columns = {
            "source": sources["site"].array.take(source),
            "source_unit": sources["unit"].array.take(source),
            "target": targets["site"].array.take(target),
            "target_unit": targets["unit"].array.take(target),
            "tokens": pd.Categorical.from_codes(group, list(self._groups)),
            "value": scores[group, source, target],
            "place": np.ravel_multi_index((group, source, target), scores.shape),
        }
        return pd.DataFrame(columns)

    def patches(self, places: list[int], clean: Samples, counterfactual: Samples) -> list[list[Edit]]:
        """For each edge, return two edits of the counterfactuals by which its target alone gets the clean source."""
        stream = self._stream
        edges = np.transpose(np.unravel_index(places, self._sums.shape))
        writers = [stream.writers[self._sources[source][0]] for _, source, _ in edges]
        readers = [stream.readers[self._targets[target][0]] for *_, target in edges]
        wholes = [reader.whole for reader in readers if isinstance(reader, HeadReaders)]
        ends = self._ends([*writers, *wholes], clean, counterfactual)
        all_places, groups, samples = self._tokens_by_group(ends)

        cases = []
        for (group, source, target), writer, reader in zip(edges, writers, readers, strict=True):
            chosen = copied_to(torch.from_numpy(all_places[groups == group]), self._device)
            clean_run = self._run(ends, "clean", chosen)
            other_run = self._run(ends, "counterfactual", chosen)
            writer_number, head = self._sources[source]
            reader_number, slot = self._targets[target]
            carried = stream.reader_scales[reader_number] / stream.writer_scales[writer_number]
            where = list(self._groups.values())[group]
            with torch.no_grad(), without_autocast(self._sums):
                change = carried * writer.change(clean_run, other_run)[head]
                if isinstance(reader, HeadReaders):
                    change = reader.moved(slot, other_run(str(reader.whole.before)), change)
            added = _adding(change, samples[groups == group])
            if isinstance(reader, HeadReaders):
                site, number = reader.slots[slot]
                first = Edit(site.name, where, added, heads=number)
            else:
                first = Edit(reader.before, where, added)
            # What is added before a span is taken out again after it, so that nothing later reads it.
            if isinstance(reader, Span) and reader.after:
                taken_out = _adding(-reader.scale * change, samples[groups == group])
                cases.append([first, Edit(reader.after, where, taken_out)])
            else:
                cases.append([first, replace(first, op=ops.Scale(1))])
        return cases

    def _ends(self, writers: list[Writer], clean: Samples, counterfactual: Samples) -> Tensors:
        """Read what the writers need in both runs, and where each group's tokens lie."""
        reads = {}
        for kind, sites in self._stream.reads_of(writers).items():
            reads[f"counterfactual {kind}"] = Read(sites, OWN)
            reads[f"clean {kind}"] = Read(sites, OWN, ops.Patch(clean))
        for number, selector in enumerate([*self._groups.values(), OWN]):
            reads[f"group {number}"] = Read(f"{self._stream.tower}.embed", selector, ops.Norm())
        return self._model._tensors(Graph(**reads), counterfactual)

    def _tokens_by_group(self, ends: Tensors) -> tuple[Int[np.ndarray, " token"], ...]:
        """Return each group's tokens in turn: their places among all samples' tokens, their group and their sample."""
        everyone = ends.positions(f"group {len(self._groups)}")
        starts = np.cumsum([0, *map(len, everyone)])
        columns = []
        for group in range(len(self._groups)):
            for sample, positions in enumerate(ends.positions(f"group {group}")):
                places = starts[sample] + np.searchsorted(everyone[sample], positions)
                columns.append(np.stack(np.broadcast_arrays(places, group, sample)))
        return tuple(np.hstack(columns))

    def _path(self, clean: Samples, outcome: Read) -> Graph:
        """Return the graph that takes the gradients at each step from the counterfactuals to the clean samples."""
        stream = self._stream
        sites = self._stream.anatomy.sites
        patch = ops.Patch(clean, dose=Sweep("dose", self._doses))
        entries = [f"{stream.tower}.embed"]
        if stream.tower == "llm":
            entries += [name for name in sites if name.startswith(BETWEEN_BLOCKS)]
        edits = [Edit(entries, OWN, patch)]
        if not self.has_straight_path:
            # The picture has a way into this LLM that is no site, so the path begins where the picture does.
            edits = [Edit("vision.embed", OWN, patch), Edit(entries, OWN & ~tokens.visual, patch)]

        with_heads = [reader for reader in stream.readers if isinstance(reader, HeadReaders)]
        spans = [reader.whole if isinstance(reader, HeadReaders) else reader for reader in stream.readers]
        points = list(dict.fromkeys(site for span in spans for site in span.sites))
        reads: dict[str, Read] = {"answer": outcome, "gradient stream": Grad(points, OWN, of="answer")}
        if with_heads:
            projections = [site.name for reader in with_heads for site in reader.projections]
            reads["activation stream"] = Read([reader.whole.before for reader in with_heads], OWN)
            reads["gradient heads"] = Grad(projections, OWN, of="answer")
            reads["product heads"] = Grad(projections, OWN, ops.TimesActivation() >> ops.Sum("feature"), of="answer")
        return Graph(*edits, **reads)

    def _run(self, tensors: Tensors, name: str, places: Int[Tensor, " token"], point: int = 0) -> Run:
        @cache
        def values(site: str) -> Tensor:
            kind = "heads" if self._stream.anatomy.sites[site].heads else "stream"
            return tensors.joined(f"{name} {kind}", site, point, self._device).index_select(0, places).float()

        return values

    def _changes(self, ends: Tensors, places: Tensor, faults: dict[str, Tensor]) -> Float[Tensor, "source token d"]:
        clean = self._run(ends, "clean", places)
        other = self._run(ends, "counterfactual", places)
        changes = []
        for writer in self._stream.writers:
            changes.append(writer.change(clean, other))
            if isinstance(writer, HeadWriters):
                total = changes[-1].sum(0) + writer.bias(clean) - writer.bias(other)
                _note(faults, writer.name, total, writer.whole.change(clean, other)[0], clean(str(writer.whole.after)))
        return torch.cat(changes)

    def _gradients(self, path: Tensors, places: Tensor, faults: dict[str, Tensor]) -> Float[Tensor, "target token d"]:
        steps = [
            Step(weight, *(self._run(path, name, places, point) for name in ("activation", "gradient", "product")))
            for point, weight in enumerate(self._weights)
        ]
        mean: Callable[[str], Any] = cache(lambda site: sum(step.weight * step.gradients(site) for step in steps))
        gradients = []
        for reader in self._stream.readers:
            if isinstance(reader, Span):
                gradients.append(reader.gradient(mean))
                continue
            gradients.append(reader.gradient(steps))
            whole = reader.whole
            _note(faults, whole.name, gradients[-1].sum(0), whole.gradient(mean)[0], mean(str(whole.before)))
        return torch.cat(gradients)

    def _require_sums(self, faults: dict[str, Tensor]) -> None:
        """Refuse a block whose heads do not add up to what the model itself gave for its whole attention."""
        if not faults:
            return
        spacing = self._model.rounding or torch.finfo(torch.float32).eps
        share = 0.1 if self._model.rounding or self._stream.anatomy.quantisation else 0.01
        sizes = torch.stack(list(faults.values())).sqrt().tolist()
        for name, (error, whole, stream) in zip(faults, sizes, strict=True):
            if not error <= share * whole + 4 * spacing * stream:
                raise ValueError(
                    f"The heads at {name} do not add up to the block's attention, so it has no edges by head. A hook, "
                    "a patch or an edit of the model may act inside that block. Use attribution."
                )


def _slots(part: Any) -> range:
    return range(len(part.components))


def _note(faults: dict[str, Tensor], name: str, total: Tensor, whole: Tensor, stream: Tensor) -> None:
    """Add up the squares of a sum's error, of what it should be, and of the stream whose rounding is in that."""
    squares = torch.stack([total - whole, whole, stream]).square().sum((1, 2))
    faults[name] = faults[name] + squares if name in faults else squares


def _spans(groups: Int[np.ndarray, " token"]) -> Iterator[tuple[int, slice]]:
    start = 0
    for group, members in groupby(groups.tolist()):
        end = start + len(list(members))
        yield group, slice(start, end)
        start = end


def _named(components: list[Any], scores: np.ndarray, others: tuple[int, int]) -> pd.DataFrame:
    """Name the components. Between most blocks nothing happens, and those places get no name."""
    table = pd.DataFrame(components, columns=["site", "unit"]).astype({"site": object, "unit": "Int64"})
    is_between = table["site"] == BETWEEN_BLOCKS
    is_used = is_between & scores.any(others)
    table.loc[is_between, "site"] = None
    table.loc[is_used, "site"] = [f"{BETWEEN_BLOCKS}.{number}" for number in range(is_used.sum())]
    return table


def _adding(vectors: Float[Tensor, "token d"], samples: Int[np.ndarray, " token"]) -> ops.Add:
    """Return the op that adds to each sample's tokens their own vectors."""
    counts = np.bincount(samples)
    is_token = np.arange(counts.max()) < counts[:, None]
    padded = np.full((*is_token.shape, vectors.shape[-1]), np.nan, np.float32)
    padded[is_token] = vectors.cpu().numpy()
    # Add refuses a zero vector, which is as a rule a mistake. So a sample with no change gets a scale of zero instead.
    is_changed = np.nan_to_num(padded).any((1, 2))
    padded[~is_changed] += 1
    scales = xr.DataArray(is_changed.astype(float), dims="sample")
    return ops.Add(xr.DataArray(padded, dims=("sample", "token", "feature")), scales)
