"""What else did an edit change? Set the edited model beside its original, on the target data and on control data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.display.figures import printable
from vlmscope.fit.stats import effective_groups, paired_change, wilson
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.answer_words import truth_of

TARGET = "target"
_WORD = r"-?\d+(?:[.,]\d+)*|[^\W_]+|[^\w\s.,;:!?'\"*-]"
"""A signed number, a word, or a symbol that is no punctuation."""


def side_effects(
    edited: vs.Model,
    original: vs.Model,
    target: vs.Samples,
    controls: Mapping[str, vs.Samples],
    label: str = "label",
    answers: Mapping[Any, Any] | None = None,
    max_new_tokens: int = 16,
    seed: int = 0,
) -> SideEffects:
    """Compare an edited model with its original, on what the edit is for and on what it should leave alone.

    Both models answer every sample by greedy decoding. An answer is right if it names the sample's label, and has
    changed if it is other words, whatever their case and punctuation. The KL divergence is `KL(original || edited)` for
    each token of the original's answer and the one after it, which is usually its end. It shows a change that is still
    too small to alter the text. Nothing follows about abilities that no control tries.

    Args:
        edited: From `model.edited`, or an export that was loaded again. It has the original's tokenizer.
        original: The model before the edit. The two may be classifiers.
        target: Other samples than those that the edit was fitted on, on which it is bound to look good.
        controls: Further samples by name, such as `{"reading": words, "captions": photos}`.
        label: The column that holds each sample's right answer. Samples without that column get no accuracy.
        answers: For some labels, the word or words that count as naming it. By default Yes and No for labels that mean
            them, a count's word and digits, or else the label itself.
        max_new_tokens: Of each answer.
        seed: For the intervals of the KL divergence.

    Returns:
        For each set of samples the accuracy, the share of changed answers and the KL divergence, with their intervals.

    Example:
        >>> edited = model.edited(vs.Graph(vs.Edit("llm.20.mlp", tokens.all, ops.Zero())))
        >>> list(vs.studies.side_effects(edited, model, data[0], {"other": data[1]}, max_new_tokens=1).samples)
        ['data', 'sample', 'label', 'original', 'edited', 'was_right', 'is_right', 'changed', 'kl']
    """
    if not (isinstance(edited, vs.Model) and isinstance(original, vs.Model)):
        raise TypeError("side_effects takes the edited model and then its original, and after those the samples.")
    if not isinstance(controls, Mapping) or TARGET in controls:
        raise TypeError(
            f"controls is a dict of samples by name, such as {{'reading': data}}, with none named {TARGET}."
        )
    if "logits" not in original.sites():
        raise ValueError("An image encoder gives no answers to compare. Use a classifier, or model.zero_shot(texts).")
    sets = {TARGET: target, **controls}
    words = {name: _words(name, data, label, answers or {}) for name, data in sets.items()}
    if label != "label" and not any(words.values()):
        raise ValueError(f"None of the samples have a column {label!r}.")

    by_sample = []
    rows = {}
    for name, data in sets.items():
        data = original.sample_frames(data.assign(response=None))
        compare = _replies if original.can_generate else _classes
        samples = compare(edited, original, data, max_new_tokens)
        samples = _judged(samples, data.cells(label) if words[name] else None, words[name])
        by_sample.append(samples.assign(data=name, sample=range(len(data))))
        for measure, estimate in _measures(samples, tk.linked_groups(data), seed).items():
            rows[name, measure] = estimate

    table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["data", "measure"]))
    columns = ["data", "sample", "label", "original", "edited", "was_right", "is_right", "changed", "kl"]
    return SideEffects(table, pd.concat(by_sample, ignore_index=True)[columns])


def _words(name: str, data: vs.Samples, label: str, answers: Mapping[Any, Any]) -> tk.Words:
    if not isinstance(data, vs.Samples):
        raise TypeError(f"The {name} data must be vs.Samples, not {type(data).__name__}.")
    if label not in data:
        return {}
    for row, cell in enumerate(data.cells(label)):
        if not pd.api.types.is_scalar(cell):
            raise ValueError(
                f"Sample {row} of the {name} data has several labels. Give one, and its words in answers=."
            )
        if pd.isna(cell) or cell == "":
            raise ValueError(f"Sample {row} of the {name} data has no {label}. Make those rows a set of their own.")

    classes = list(dict.fromkeys(data.cells(label)))
    return tk.words_for(classes, _default_words(classes) | dict(answers))


def _default_words(classes: list[Any]) -> tk.Words:
    """Choose the words of each class. A set of controls may have only one class, or spell one in several ways."""
    words = tk.words_for(classes, None)
    truths = {label: truth_of(label) for label in classes}
    if not all(truths.values()):
        return words
    # A label of 0 or 1 may be a count as well as a truth.
    counts = {label: tk.words_for([label], None)[label] for label in classes if str(label)[0].isdigit()}
    return {label: (truths[label], *counts.get(label, ())) for label in classes}


def _replies(edited: vs.Model, original: vs.Model, data: vs.Samples, max_new_tokens: int) -> pd.DataFrame:
    texts = {}
    for name, model in [("original", original), ("edited", edited)]:
        generated = tk.without_thinking(model, data).generate(vs.Graph(), data, max_new_tokens=max_new_tokens)
        texts[name] = generated["text"].values.tolist()
    # Both models are fed the original's answer, so that they are compared on the same tokens.
    read = vs.Read("logits", tokens.last | tokens.response, ops.KL(vs.Run(model=original)))
    by_token = edited.run(vs.Graph(kl=read), data.assign(response=texts["original"]))["kl"]
    return pd.DataFrame(texts | {"kl": by_token.mean("token").values})


def _classes(edited: vs.Model, original: vs.Model, data: vs.Samples, _: int) -> pd.DataFrame:
    best = vs.Read("logits", op=ops.TopK(1))
    before = original.run(vs.Graph(best=best), data)["best"]
    after = edited.run(vs.Graph(best=best, kl=vs.Read("logits", op=ops.KL(vs.Run(model=original)))), data)
    columns = {"kl": after["kl"].values.ravel()}
    for name, read in [("original", before), ("edited", after["best"])]:
        columns |= {name: read["word"].values.ravel(), f"{name} number": read["index"].values.ravel()}
    return pd.DataFrame(columns)


def _judged(samples: pd.DataFrame, labels: Any, words: tk.Words) -> pd.DataFrame:
    """Add whether each answer has changed, and whether it was and is right."""
    before, after = (samples[name].str.lower().str.findall(_WORD) for name in ("original", "edited"))
    samples = samples.assign(changed=before != after, label=labels, was_right=None, is_right=None)
    if labels is None:
        return samples
    for column, name in [("was_right", "original"), ("is_right", "edited")]:
        if f"{name} number" in samples and pd.api.types.is_integer_dtype(samples["label"]):
            samples[column] = samples[f"{name} number"] == samples["label"]
        else:
            samples[column] = [_names(text, cell, words) for text, cell in zip(samples[name], labels, strict=True)]
    return samples


def _names(text: str, label: object, words: tk.Words) -> bool:
    """Return whether the text's answer is the label, and not one of the others that it could have given."""
    right = {word.lower() for word in words[label]}
    possible = {word.lower() for spellings in words.values() for word in spellings}
    if right & {"yes", "no"}:
        possible |= {"yes", "no"}
    return tk.named(text, {"right": tuple(right), "wrong": tuple(possible - right)}) == 0


def _measures(samples: pd.DataFrame, groups: np.ndarray, seed: int) -> dict[str, tk.Estimate]:
    def share(column: str) -> tk.Estimate:
        value = samples[column].mean()
        return tk.Estimate(value, *wilson(value, effective_groups(groups)))

    measures = {}
    if samples["label"].notna().all():
        change = samples["is_right"].to_numpy(float) - samples["was_right"].to_numpy(float)
        measures = {
            "original accuracy": share("was_right"),
            "edited accuracy": share("is_right"),
            "change in accuracy": paired_change(change, groups),
        }
    kl = tk.Bootstrap(groups, seed).mean(samples["kl"].to_numpy(float))
    return measures | {"changed answers": share("changed"), "KL": kl._replace(low=max(kl.low, 0.0))}


@dataclass(frozen=True, repr=False)
class SideEffects(tk.Finding):
    """An edited model beside its original, from `side_effects`.

    Attributes:
        table: By `data` and `measure`, a `value` with its 95% interval. The measures are `original accuracy`, `edited
            accuracy`, `change in accuracy`, `changed answers` and `KL`, which is in nats for each token.
        samples: A row for each sample, with both answers.
    """

    table: pd.DataFrame
    samples: pd.DataFrame

    title = "What the edit changes"
    panels = 3

    @property
    def size(self) -> tuple[float, float]:
        return 9, 1.4 + 0.4 * self.samples["data"].nunique()

    def statements(self) -> Iterator[str]:
        for name, samples in self.samples.groupby("data", sort=False):
            rows = {measure: tk.Estimate.of(row) for measure, row in self.table.loc[name].iterrows()}
            which = "the target data" if name == TARGET else f"“{name}”"
            changes = f"{samples['changed'].sum()} of {len(samples)} answers change"
            yield f"On {which}, {changes}, and the KL divergence is {rows['KL'].value:.2g}."
            change = rows.get("change in accuracy")
            if change:
                direction = "rises" if change.value > 0 else "falls"
                verb = direction if change.excludes_zero else "is not shown to change"
                counts = f"{samples['was_right'].sum()} right before and {samples['is_right'].sum()} after"
                points = tk.Estimate(*(100 * number for number in change))
                yield f"Accuracy {verb}: {counts}, a change in points of {points:+.0f}."

    def draw(self, axes: list[Axes]) -> None:
        names = list(self.samples["data"].unique())
        series = [
            (axes[0], "original accuracy", -0.13, tk.CONTROL, "original"),
            (axes[0], "edited accuracy", 0.13, tk.EFFECT, "edited"),
            (axes[1], "changed answers", 0, tk.EFFECT, None),
            (axes[2], "KL", 0, tk.EFFECT, None),
        ]
        for ax, measure, offset, colour, legend in series:
            rows = self.table.reindex([(name, measure) for name in names])
            places = np.arange(len(names)) + offset
            ax.hlines(places, rows["low"], rows["high"], color=colour)
            ax.plot(rows["value"], places, "o", ms=5, color=colour, label=legend, clip_on=False)
        for ax, label in zip(axes, ["accuracy", "changed answers", "KL divergence (nats per token)"], strict=True):
            ax.set_yticks(range(len(names)), list(map(printable, names)) if ax is axes[0] else [])
            ax.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
        for ax in axes[:2]:
            ax.set_xlim(-0.03, 1.03)
            ax.xaxis.set_major_formatter(PercentFormatter(1))
        axes[2].set_xlim(left=0)
        tk.legend_below(axes)
