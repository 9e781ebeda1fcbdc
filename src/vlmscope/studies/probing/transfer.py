"""Has a probe found the concept, or its data set? Compare its direction with others, and try it on other pictures."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from einops import einsum
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from scipy import stats

import vlmscope as vs
from vlmscope.ops.direction import is_same_model
from vlmscope.studies import toolkit as tk
from vlmscope.studies.probing.concept_flow import ConceptFlow
from vlmscope.studies.toolkit.plots import mark_parts
from vlmscope.studies.toolkit.splits import picture_digests

SHUFFLES = 20


def concept_cosines(
    flows: Mapping[str, ConceptFlow], site: str | None = None, part: str | None = None
) -> ConceptCosines:
    """Test whether several probes of one model have found the same direction, by their cosine similarity.

    A direction is that of `ConceptFlow.direction`; for more than two classes that are not counts, from the first to the
    second. The control is the cosine between probes fitted to shuffled labels on the same activations. A small cosine
    does not show that the concepts are unrelated, since probes on few samples are noisy.

    Args:
        flows: At least two, by name.
        site: By default the final norm.
        part: As in `ConceptFlow.direction`. By default the last token in the LLM, and the visual tokens before it.

    Returns:
        The cosines, with the size that chance reaches.
    """
    if len(flows) < 2:
        raise ValueError("A cosine takes at least two flows: {'people': flow, 'barrels': other}.")
    first = next(iter(flows.values()))
    site = site or first.used[-1]
    part = part or ("last" if site in first.features.llm else "visual")
    for flow in flows.values():
        _require_same_model(first, flow.reads)
    vectors = np.array([_directions(flow, site, part, number) for number, flow in enumerate(flows.values())])
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    cosines = einsum(vectors, vectors, "a i d, b j d -> a b i j")
    # Cosines among the same few shuffled probes are not independent, so their spread is used, and not their rank.
    spread = np.sqrt(np.square(cosines[:, :, 1:, 1:]).mean((2, 3)))
    pairs = len(flows) * (len(flows) - 1) / 2
    np.fill_diagonal(spread, np.nan)
    p = 2 * pairs * stats.t.sf(np.nanmax(np.abs(cosines[..., 0, 0]) / spread), SHUFFLES)
    tables = (cosines[..., 0, 0], spread * stats.t.isf(tk.ALPHA / 2 / pairs, SHUFFLES))
    return ConceptCosines(min(p, 1.0), site, part, *(pd.DataFrame(t, list(flows), list(flows)) for t in tables))


def _directions(flow: ConceptFlow, site: str, part: str, seed: int) -> Float[np.ndarray, "probe d"]:
    """Return the probe's own direction, and then those of probes for shuffled labels."""
    is_plain = len(flow.classes) == 2 or {1, 2} <= set(flow.classes)
    pair = () if is_plain else flow.classes[1::-1]
    vectors = [flow.direction(site, part, *pair).vector]
    subset = flow.subsets[0]
    pooling = "sides" if part in ("left", "right") else "average"
    rows = flow._rows(subset, "train", "test")
    rng = np.random.default_rng([flow.seed, seed])
    acts = flow.features.joined(flow.reads, pooling, site, rows)
    split = flow.data["split"][rows]
    penalty = flow.probes[subset, pooling].fits[site]["penalty"]
    for _ in range(SHUFFLES):
        labels = flow.data[flow.label][rows]
        labels[split == "train"] = rng.permutation(labels[split == "train"])
        probes = vs.fit_probes(acts, labels, split, task="classification", penalty=penalty, shuffles=0)
        shuffled = replace(flow)
        vars(shuffled)["probes"] = {(subset, pooling): probes}
        vectors.append(shuffled.direction(site, part, *pair).vector)
    return np.array(vectors)


def probe_transfer(model: vs.Model, flow: ConceptFlow, other: vs.Samples | ConceptFlow) -> ProbeTransfer:
    """Test a flow's probes out of distribution: apply them, unchanged, to other pictures with the same labels.

    Average precision shows a direction that carries over while its threshold does not.

    Args:
        model: The model that the flow is of.
        flow: What `concept_flow` returned.
        other: Samples, all of which are used; or another flow, whose first subset's test samples are.

    Returns:
        The scores at each site, beside those on the probes' own test pictures.
    """
    other = other if isinstance(other, ConceptFlow) else model.sample_frames(other)
    rows = unseen_rows(flow, other) if isinstance(other, ConceptFlow) else np.arange(len(other))
    if not len(rows):
        raise ValueError("The probes were fitted on all of the other flow's test pictures.")
    data, label = (other.data[rows], other.label) if isinstance(other, ConceptFlow) else (other, flow.label)
    labels = set(data.cells(label))
    if labels - set(flow.classes) or len(labels) < 2:
        raise ValueError(f"The other data needs two or more of the labels {list(flow.classes)}, and has {labels}.")
    subset = flow.subsets[0]
    pooling = flow.features.poolings[0]
    known = np.flatnonzero(_were_fitted(flow, data)).tolist()
    if known:
        raise ValueError(f"Sample {known[0]} of the other data is a picture that the probes were fitted on.")
    if isinstance(other, ConceptFlow) and pooling not in other.features.poolings:
        raise ValueError(f"The other flow was not run with pooling={pooling!r}. Pass its data instead.")
    if isinstance(other, ConceptFlow) and pooling == "sides" and other.features.at != flow.features.at:
        raise ValueError("The two flows divide left from right at different places. Pass the other's data instead.")
    graph = flow.features.graph()
    reads = other.reads if isinstance(other, ConceptFlow) else tk.without_thinking(model, data).run(graph, data)
    _require_same_model(flow, reads)

    probes = flow.probes[subset, pooling]
    truth = np.array([flow.classes.index(cell) for cell in data.cells(label)])
    bootstrap = tk.Bootstrap(tk.linked_groups(data, label), flow.seed)
    rng = np.random.default_rng(flow.seed)
    scores = []
    for site in probes.sites:
        output = flow.features.output(probes, reads, pooling, site, rows)
        outputs = [output, *(rng.permutation(output) for _ in range(SHUFFLES))]
        scores += [(site, *row) for row in tk.metrics.scored(probes.task, truth, outputs, bootstrap, dense=False)]
    return ProbeTransfer(pd.DataFrame(scores, columns=probes.scores.columns), probes.scores, flow.used[-1], len(data))


def unseen_rows(flow: ConceptFlow, other: ConceptFlow) -> Int[np.ndarray, " row"]:
    """Return the other's test samples, less those whose pictures this flow's probes were fitted on."""
    rows = other._rows(other.subsets[0], "test")
    return rows[~_were_fitted(flow, other.data[rows])]


def _were_fitted(flow: ConceptFlow, data: vs.Samples) -> Bool[np.ndarray, " sample"]:
    known = set(picture_digests(flow.data[flow._rows(flow.subsets[0], "train", "val")]))
    return np.array([pictures in known for pictures in picture_digests(data)])


def _require_same_model(flow: ConceptFlow, reads: Mapping[str, Any]) -> None:
    ours = flow.reads["visual"].attrs
    theirs = reads["visual"].attrs
    if not is_same_model(*((attrs["model"], attrs["fingerprint"]) for attrs in (ours, theirs))):
        raise ValueError(
            f"Directions of {ours['model']} mean nothing in another model's activations, as these of "
            f"{theirs['model']} are. To set models side by side, use compare_flows."
        )


@dataclass(frozen=True, repr=False)
class ConceptCosines(tk.Test):
    """The cosines between several concepts' directions, from `concept_cosines`.

    Attributes:
        cosines: A row and a column for each flow.
        chance: The size that cosines between probes for shuffled labels stay under, corrected for the number of pairs.
    """

    site: str
    part: str
    cosines: pd.DataFrame
    chance: pd.DataFrame

    title = "Cosines between the directions"

    @property
    def table(self) -> pd.DataFrame:
        pairs = pd.MultiIndex.from_product([self.cosines.index, self.cosines.columns], names=["a", "b"])
        return pd.DataFrame({"cosine": self.cosines.values.ravel(), "chance": self.chance.values.ravel()}, pairs)

    @property
    def sentence(self) -> str:
        names = list(self.cosines)
        beyond = self.cosines.abs() > self.chance
        pairs = [(a, b) for n, a in enumerate(names) for b in names[n + 1 :]]
        shown = [f"{a} and {b} ({self.cosines[a][b]:+.2f})" for a, b in pairs if beyond[a][b]]
        return (
            f"At {self.site}, {len(shown)} of {len(pairs)} pairs have a larger cosine than probes for shuffled "
            f"labels, which reach up to {self.chance.max(axis=None):.2f}{': ' if shown else ''}{'; '.join(shown)}."
        )

    def draw(self, axes: list[Axes]) -> None:
        (ax,) = axes
        names = list(self.cosines)
        shown = ax.imshow(self.cosines, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
        for (row, column), value in np.ndenumerate(self.cosines.values):
            text = f"({value:.2f})" if abs(value) <= self.chance.values[row, column] else f"{value:.2f}"
            ax.text(column, row, text, ha="center", va="center", color="white" if abs(value) > 0.6 else "black")
        ax.set_xticks(range(len(names)), [name.replace(", ", "\n") for name in names])
        ax.set_yticks(range(len(names)), names)
        ax.set_title(f"{self.site}, {self.part} part. In brackets: no larger than for shuffled labels")
        ax.figure.colorbar(shown, ax=ax, label="cosine", pad=0.01)


@dataclass(frozen=True, repr=False)
class ProbeTransfer(tk.Finding):
    """How probes do on other pictures, from `probe_transfer`.

    Attributes:
        scores: As `Probes.scores`. The null pairs the probe's outputs with the labels at random.
        at_home: The same probes on their own test samples.
    """

    scores: pd.DataFrame
    at_home: pd.DataFrame
    site: str
    samples: int

    title = "The same probes on other pictures"

    @property
    def table(self) -> pd.DataFrame:
        return self.scores

    @property
    def sentence(self) -> str:
        away, home = (table[table["site"] == self.site].set_index("metric") for table in (self.scores, self.at_home))
        right = tk.Estimate.of(away.loc["accuracy"])
        text = (
            f"At {self.site} the probe is right on {right:.0%} of "
            f"{self.samples} other pictures, against {away['null']['accuracy']:.0%} by chance and "
            f"{home['value']['accuracy']:.0%} on its own test pictures."
        )
        return text + (f" Its average precision is {away['value']['ap']:.2f}." if "ap" in away.index else "")

    def draw(self, axes: list[Axes]) -> None:
        (ax,) = axes
        away, home = (table.query("metric == 'accuracy'") for table in (self.scores, self.at_home))
        x = np.arange(len(away))
        tk.band(ax, x, away, tk.EFFECT, "other pictures, with the 95% interval")
        ax.plot(x, home["value"], color=tk.SECOND, label="own test pictures")
        ax.plot(x, away["null"], "--", color=tk.CONTROL, label="chance")
        mark_parts(ax, away["site"].tolist(), most=24)
        ax.set(ylabel="accuracy", ylim=(0, 1.04))
        tk.legend_below(axes)
