"""Simulate every verdict against a planted truth: its false positives, its power, and its intervals' coverage.

Activations are 576 wide, with eigenvalues 1/k in a random basis. The studies' own ops, directions and tests run on
them, with a planted reader in place of a model.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from threadpoolctl import threadpool_limits

import vlmscope as vs
from vlmscope import ops
from vlmscope.fit.readability import held_out_outputs
from vlmscope.fit.significance import CONTROLS
from vlmscope.fit.splits import plan_split
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.ablation import ERRORS, judge_removal
from vlmscope.studies.causal.directions import MEANS, Concept, Following
from vlmscope.studies.causal.frame_order import order_test
from vlmscope.studies.causal.patching import judge_carry
from vlmscope.studies.causal.steering import Steerer, judge_steering
from vlmscope.studies.probing.diagnosis import judge
from vlmscope.studies.probing.profile import profile_of
from vlmscope.studies.representations.reading import scored
from vlmscope.studies.texts.judging import paired_test

WIDTH, SIZES, SITES = 576, (40, 80, 400), 4
LEVEL, POWER, COVERAGE = 0.05, 0.8, 0.92
FALSE, TRUE, COVERS = "False positives", "Power", "Coverage"


@cache
def covariance_root() -> np.ndarray:
    return stats.ortho_group.rvs(WIDTH, random_state=0) / np.sqrt(np.arange(1, WIDTH + 1))[:, None]


class World:
    """Labelled samples, and activations in which a concept lies `distance` deviations apart along one direction.

    Twins share nine tenths of their variance. `spread` draws the direction evenly, and not from the covariance, so that
    it lies mostly where the activations vary little.
    """

    def __init__(
        self,
        size: int,
        seed: int,
        distance: float = 3,
        twins: bool = False,
        positive: float = 0.5,
        spread: bool = False,
    ) -> None:
        self.rng, self.size, self.seed, self.twins = np.random.default_rng([size, seed]), size, seed, twins
        self.labels = (
            np.arange(size) % 2 if twins else self.rng.permutation(np.arange(size) < positive * size).astype(int)
        )
        self.groups = np.arange(size) // (2 if twins else 1)
        self.u = unit(self.rng.normal(size=WIDTH) if spread else self.noise(1)[0])
        self.deviation = np.linalg.norm(covariance_root() @ self.u)
        self.signal = distance * self.deviation * np.outer(self.labels - 0.5, self.u)
        self.acts = self.activations() + self.signal
        self.design = tk.Design(self.labels, self.groups, seed=seed)

    def noise(self, count: int) -> np.ndarray:
        return self.rng.normal(size=(count, WIDTH)) @ covariance_root()

    def activations(self) -> np.ndarray:
        own = self.noise(self.size)
        return np.sqrt(0.9) * self.noise(self.size)[self.groups] + np.sqrt(0.1) * own if self.twins else own

    def blind_reader(self) -> np.ndarray:
        """It responds to what varies, as a trained model does, and not at all to the concept's direction."""
        drawn = self.noise(1)[0]
        return unit(drawn - (drawn @ self.u) * self.u)

    def concept(self) -> tuple[Concept, np.ndarray]:
        split = plan_split(self.labels, None, self.groups, self.seed, validate=True)
        probes, train = vs.fit_probes(self.acts, self.labels, split, self.groups, shuffles=0), split == "train"
        return Concept.of(self.acts[train], self.design[train], probes, "0"), split


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def edited(acts: np.ndarray, op: ops.Op) -> np.ndarray:
    return op(torch.from_numpy(acts)).numpy()


def readable(size: int, seed: int, questions: float = 0, repeats: int = 1, **planted: Any) -> bool:
    """Over several sites, of which only the last can hold the concept.

    With `questions`, one of two questions goes with the label that often, and the LLM's activations show it. With
    `repeats`, each picture is asked so many paraphrases.
    """
    world = World(size // repeats, seed, **planted)
    features = {f"vision.{n}": world.activations() for n in range(SITES - 1)} | {"llm.0": world.acts}
    asked = (world.labels ^ (world.rng.random(world.size) > questions)) * bool(questions)
    rows = np.arange(world.size).repeat(repeats)
    asked = asked[rows] + 2 * np.tile(range(repeats), world.size)
    features = {site: values[rows] for site, values in features.items()}
    features["llm.0"] = features["llm.0"] + 2 * world.noise(2 * repeats)[asked]
    design = tk.Design(world.labels[rows], world.groups[rows], asked, rows, seed=seed)
    folds, everyone = tk.folds_of(design.groups, None, seed), np.full(len(rows), "all")
    return profile_of({("all", "average"): features.get}, list(features), design, folds, everyone).significant


def readable_in_clips(size: int, seed: int) -> bool:
    """Activations drift through clips of eight frames, in each of which the label changes once, by chance."""
    world, clips = World(size, seed, distance=0), size // 8
    steps = world.noise(size).reshape(clips, 8, -1)
    features = {"vision.0": steps.cumsum(1).reshape(size, -1) / 4 + world.noise(1)}
    labels = (np.arange(8) >= world.rng.integers(1, 8, (clips, 1))) ^ (world.rng.random((clips, 1)) < 0.5)
    design = tk.Design(labels.ravel(), np.arange(size) // 8, seed=seed)
    folds, everyone = tk.folds_of(design.groups, None, seed), np.full(size, "all")
    return profile_of({("all", "average"): features.get}, list(features), design, folds, everyone).significant


def counts_called_absent(size: int, seed: int) -> bool:
    """Five counts lie along one direction, each ten deviations from the next, and are answered at random."""
    world, labels = World(size, seed, distance=0), np.arange(size) % 5
    last, said = world.acts + 10 * world.deviation * np.outer(labels, world.u), world.rng.integers(5, size=size)
    features, folds = {"last_token": last, "probe": np.hstack([world.activations(), last])}, tk.folds_of(world.groups)
    return (
        judge(tk.Design(labels, world.groups), folds, features, {"model": said, "greedy": said}).verdict == "perceptual"
    )


def used(size: int, seed: int, is_used: bool, noisy: bool = False, denies: bool = False, **planted: Any) -> bool:
    """As the study does it: the direction is estimated on training rows, and tested on others.

    A blind reader's answer follows the label by another route. A noisy answer's classes lie one deviation apart.
    """
    world = World(size, seed, **planted)
    reader = world.u if is_used else world.blind_reader()
    deviation = np.linalg.norm(covariance_root() @ reader)
    rest = world.rng.normal(size=size) * np.sqrt(8) * noisy + 3 * world.labels * (not is_used)
    concept, split = world.concept()

    test = np.flatnonzero(split == "test")

    def run(rows: np.ndarray, edits: list[ops.Op]) -> dict[str, np.ndarray]:
        answers = [edited(world.acts[test[rows]], op) @ reader / deviation + rest[test[rows]] for op in edits]
        return {"answer": np.transpose(answers)}

    concept = replace(concept, follows=Following.of(world.design, world.acts @ reader / deviation + rest))
    result = judge_removal(world.design[test], concept, run, {MEANS: []}, ERRORS)
    return result.is_negligible if denies else result.significant and not result.is_negligible


def steerable(size: int, seed: int, is_used: bool, **planted: Any) -> bool:
    world = World(size, seed, **planted)
    reader, (concept, _) = world.u if is_used else world.blind_reader(), world.concept()
    errors = concept.errors(CONTROLS)
    steerer = Steerer("0", {"visual": vs.Direction(concept.difference)}, lambda _, number: errors[number], "errors")

    def answers(rows: np.ndarray, numbers: list[int], strengths: list[float]) -> np.ndarray:
        steered = [[edited(world.acts[rows], steerer.op("visual", n, s)) @ reader for s in strengths] for n in numbers]
        return np.moveaxis(steered, -1, 0)

    grid = [-2.0, 0.0, 2.0]
    return judge_steering(answers(np.arange(4), [0], grid)[:, 0], grid, answers, CONTROLS)[0] <= LEVEL


def carried(size: int, seed: int, blocks: str) -> bool:
    world = World(size, seed)
    (concept, split), rng = world.concept(), world.rng
    weights = [
        (rng.normal(size=(WIDTH, WIDTH)), rng.normal(size=(WIDTH, WIDTH))) for _ in range(4 * (blocks == "untrained"))
    ]
    rotation = stats.ortho_group.rvs(WIDTH, random_state=seed) if blocks == "rotating" else None

    def forward(hidden: np.ndarray) -> np.ndarray:
        for first, second in weights:
            normed = hidden / hidden.std(-1, keepdims=True)
            hidden = hidden + 0.2 * np.maximum(normed @ first, 0) @ second / WIDTH
        if blocks in ("overwriting", "amplifying"):
            return hidden + (-1 if blocks == "overwriting" else 2) * np.outer(hidden @ world.u, world.u)
        return hidden / 2 if rotation is None else hidden @ rotation

    recipients, donors = (world.acts[(split == "test") & (world.labels == label)][:5] for label in (0, 1))
    u = concept.directions[MEANS]

    def sizes(along: Any) -> np.ndarray:
        patched = (forward(edited(recipients, ops.Displace(u, r, donors))) for r in along)
        return np.array([np.linalg.norm(hidden - forward(recipients)) for hidden in patched])

    return judge_carry(sizes, u, concept.residuals, seed)[0] <= LEVEL


def diagnosed(size: int, seed: int, verdict: str, holder: str, accuracy: float = 0.5, **planted: Any) -> bool:
    """The concept is in the `holder`: the last token, the last block's visual tokens, or nothing.

    With an `accuracy` of 1, the answers are the best that any linear reader could give.
    """
    world = World(size, seed, **planted)
    last, visual = (world.acts if holder == part else world.activations() for part in ("last", "visual"))
    best = (last @ np.linalg.solve(covariance_root().T @ covariance_root(), world.u) > 0).astype(int)
    said = best if accuracy == 1 else world.rng.integers(2, size=size)
    features, folds = {"last_token": last, "probe": np.hstack([visual, last])}, tk.folds_of(world.groups, None, seed)
    return judge(world.design, folds, features, {"model": said, "greedy": said}).verdict == verdict


def faintly_present(size: int, seed: int) -> bool:
    """The best possible kappa is 0.95, and every whitened feature holds an equal part of it."""
    world = World(size, seed, distance=0)
    shift = 2 * stats.norm.ppf(0.975) * unit(world.rng.normal(size=WIDTH)) @ covariance_root()
    last, said = world.acts + np.outer(world.labels, shift), world.rng.integers(2, size=size)
    features, folds = {"last_token": last, "probe": np.hstack([world.activations(), last])}, tk.folds_of(world.groups)
    return judge(world.design, folds, features, {"model": said, "greedy": said}).verdict == "perceptual"


def reading_vector(size: int, seed: int, distance: float) -> bool:
    world = World(size, seed, distance, twins=True)
    negative, positive = world.acts[::2], world.acts[1::2]
    split = plan_split(np.arange(size / 2), seed=seed, task="regression", validate=True)
    train = split == "train"
    vector = vs.reading_vector(positive[train], negative[train]).vector
    seen = np.vstack([side[train] - side[train].mean(0) for side in (positive, negative)])
    along = torch.cat([vector[None], tk.control_directions(seen, 100, seed)]).numpy().T
    return (
        scored((positive @ along)[:, None], (negative @ along)[:, None], split, np.arange(size // 2), seed)["p"]
        <= LEVEL
    )


def covers(estimate: tk.Estimate, truth: float) -> bool:
    return bool(estimate.low <= truth <= estimate.high)


def r2_interval(size: int, seed: int) -> bool:
    """On the test samples, for an exponential target."""
    rng, count = np.random.default_rng([size, seed]), round(0.3 * size)
    output = rng.exponential(size=count)
    rows = tk.metrics.scored(
        "regression", output + rng.normal(0, 0.7, count), [output], tk.Bootstrap(np.arange(count)), False
    )
    return covers(tk.Estimate(*rows[1][1:4]), 1 / 1.49)


def mean_interval(size: int, seed: int) -> bool:
    """Of an eighth as many groups, which begins at the fewest that get one."""
    values = np.random.default_rng([size, seed]).normal(size=size // 8)
    return covers(tk.Bootstrap(np.arange(len(values)), seed).mean(values), 0)


def separation_interval(size: int, seed: int, **planted: Any) -> bool:
    world = World(round(0.3 * size), seed, **planted)
    return covers(world.design.contrast(world.acts @ world.u / world.deviation), 3)


def accuracy_interval(size: int, seed: int, **planted: Any) -> bool:
    world = World(size, seed, **planted)
    return covers(world.design.accuracy(world.labels ^ (world.rng.random(size) < 0.15)), 0.7)


def score_interval(size: int, seed: int) -> bool:
    """The truth is what a probe that was fitted to all the samples scores on 2,000 new ones."""
    world = World(size, seed, distance=1.5)
    labels = np.r_[world.labels, np.arange(2000) % 2]
    fresh = world.noise(2000) + 1.5 * world.deviation * np.outer(labels[size:] - 0.5, world.u)
    outputs = held_out_outputs(np.vstack([world.acts, fresh]), 1.0 * labels, np.r_[[-1] * size, [0] * 2000])
    truth = 2 * stats.mannwhitneyu(outputs[1::2], outputs[::2]).statistic / 1000**2 - 1
    found = tk.readability([("site", world.acts)], world.design, tk.folds_of(world.groups, None, seed), 1)
    return covers(tk.Estimate(*found.iloc[0][["value", "low", "high"]]), truth)


def judged_texts(size: int, seed: int, fewer: float) -> bool:
    """Each picture has a rate of false mentions of its own, of which the last of three points removes a share."""
    rng = np.random.default_rng([size, seed])
    rates = rng.beta(1, 3, (size, 1))

    def counts(kept: list[float]) -> np.ndarray:
        mentions = rng.poisson(6, (size, 3))
        return np.stack([rng.binomial(mentions, rates * kept), mentions]).astype(float)

    return paired_test(counts([1, 1, 1 - fewer]), [counts([1, 1, 1])], np.arange(size), seed)[0] <= LEVEL


def order_helps(size: int, seed: int, others: int, gain: float) -> bool:
    """Each clip has a difficulty of its own, and so many other orders. The original's log-odds are higher by `gain`."""
    rng = np.random.default_rng([size, seed])
    log_odds = rng.normal(2, 1, (size, 1)) + rng.normal(0, 1, (size, 1 + others))
    log_odds[:, 0] += gain
    orders = np.column_stack([np.zeros(size, int), rng.integers(1, 1 + others, (size, 4))])
    scores = np.take_along_axis(stats.logistic.cdf(log_odds), orders, 1)
    return order_test(scores, orders.tolist(), np.arange(size), seed) <= LEVEL


class Case(NamedTuple):
    kind: str
    claim: str
    truth: str
    simulate: Callable[[int, int], bool]


ABSENT, TWINS, RARE = {"distance": 0}, {"twins": True}, {"positive": 0.1}
CASES = [
    Case(FALSE, "Readable", "Noise", partial(readable, **ABSENT)),
    Case(FALSE, "Readable", "Noise, in twins", partial(readable, **ABSENT, **TWINS)),
    Case(FALSE, "Readable", "Noise, with 10% positives", partial(readable, **ABSENT, **RARE)),
    Case(FALSE, "Readable", "The question gives the label away", partial(readable, **ABSENT, questions=1)),
    Case(FALSE, "Readable", "The question predicts 80% of labels", partial(readable, **ABSENT, questions=0.8)),
    Case(FALSE, "Readable", "Noise, with two questions a picture", partial(readable, **ABSENT, repeats=2)),
    Case(FALSE, "Readable", "Drifting clips, in which the label changes", readable_in_clips),
    Case(FALSE, "Perceptual", "Five counts along one direction", counts_called_absent),
    Case(FALSE, "Not used", "The reader reads the direction", partial(used, is_used=True, denies=True)),
    Case(FALSE, "Used", "The reader is blind to the direction", partial(used, is_used=False)),
    Case(FALSE, "Used", "A blind reader, in twins", partial(used, is_used=False, **TWINS)),
    Case(FALSE, "Used", "A blind reader, with 20% positives", partial(used, is_used=False, positive=0.2)),
    Case(FALSE, "Used", "A blind reader, with a noisy answer", partial(used, is_used=False, noisy=True)),
    Case(FALSE, "Steerable", "The reader is blind to the direction", partial(steerable, is_used=False)),
    Case(FALSE, "Steerable", "There is no concept", partial(steerable, is_used=False, **ABSENT)),
    *(
        Case(FALSE, "Carried", f"{b.capitalize()} blocks", partial(carried, blocks=b))
        for b in ("untrained", "rescaling", "rotating")
    ),
    Case(FALSE, "Perceptual", "Present with kappa 0.95, spread over all features", faintly_present),
    Case(
        FALSE,
        "Cognitive",
        "Only in the last block's visual tokens",
        partial(diagnosed, verdict="cognitive", holder="visual"),
    ),
    Case(
        FALSE,
        "Cognitive",
        "The model reads all there is",
        partial(diagnosed, verdict="cognitive", holder="last", accuracy=1, distance=0.7),
    ),
    Case(FALSE, "Reading vector", "The two sides do not differ", partial(reading_vector, distance=0)),
    Case(TRUE, "Readable", "Classes 3 deviations apart", readable),
    Case(TRUE, "Readable", "The same, along an evenly drawn direction", partial(readable, spread=True)),
    Case(TRUE, "Readable", "An evenly drawn direction, in twins", partial(readable, spread=True, **TWINS)),
    Case(TRUE, "Readable", "Classes 3 deviations apart, with 10% positives", partial(readable, **RARE)),
    Case(TRUE, "Used", "The reader reads the direction", partial(used, is_used=True)),
    Case(TRUE, "Used", "The reader reads it, with a noisy answer (d' = 1)", partial(used, is_used=True, noisy=True)),
    Case(TRUE, "Steerable", "The reader reads the direction", partial(steerable, is_used=True)),
    *(
        Case(TRUE, "Carried", f"{b.capitalize()} blocks", partial(carried, blocks=b))
        for b in ("overwriting", "amplifying")
    ),
    Case(TRUE, "Perceptual", "Absent from the last layer", partial(diagnosed, verdict="perceptual", holder="nothing")),
    Case(
        TRUE,
        "Cognitive",
        "In the last token, and answered at random",
        partial(diagnosed, verdict="cognitive", holder="last"),
    ),
    Case(TRUE, "Reading vector", "Pairs 3 deviations apart", partial(reading_vector, distance=3)),
    Case(FALSE, "Texts differ", "The edit changes no rate, at three points", partial(judged_texts, fewer=0)),
    Case(TRUE, "Texts differ", "One of three points halves the false mentions", partial(judged_texts, fewer=0.5)),
    Case(FALSE, "Order helps", "Any order is as good, of 2 frames", partial(order_helps, others=1, gain=0)),
    Case(FALSE, "Order helps", "Any order is as good, of 4 frames", partial(order_helps, others=23, gain=0)),
    Case(TRUE, "Order helps", "The original gains half a deviation", partial(order_helps, others=23, gain=0.5)),
    Case(COVERS, "A probe's R²", "An exponential target", r2_interval),
    Case(COVERS, "A mean", "5, 10 and 50 groups", mean_interval),
    Case(COVERS, "A separation or loss", "Balanced classes", separation_interval),
    Case(COVERS, "A separation or loss", "Twins", partial(separation_interval, **TWINS)),
    Case(COVERS, "A separation or loss", "20% positives", partial(separation_interval, positive=0.2)),
    Case(COVERS, "Chance-corrected accuracy", "10% positives", partial(accuracy_interval, **RARE)),
    Case(COVERS, "A cross-validated score", "Classes 1.5 deviations apart", score_interval),
]


def rate(number: int, size: int, runs: int) -> float:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        return float(np.mean([CASES[number].simulate(size, seed) for seed in range(runs)]))


def misses(kind: str, size: int, found: float, runs: int) -> bool:
    """A rate of false positives misses if its excess over the level is significant at 1%."""
    if kind == FALSE:
        return bool(stats.binom.sf(round(found * runs) - 1, runs, LEVEL) < 0.01)
    return found < COVERAGE if kind == COVERS else size >= 80 and found < POWER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="For 40 and 80 samples. 400 samples get a quarter.")
    parser.add_argument("--only", default="", help="The claims that begin so.")
    options = parser.parse_args()

    def runs(case: Case, size: int) -> int:
        is_cheap = (case.kind == COVERS and case.simulate is not score_interval) or case.claim == "Order helps"
        return 5 * options.runs if is_cheap else options.runs // (4 if size > 80 else 1)

    work = [
        (n, size, runs(case, size))
        for n, case in enumerate(CASES)
        if case.claim.startswith(options.only)
        for size in SIZES
    ]
    with multiprocessing.get_context("spawn").Pool() as pool:
        rates = pool.starmap(rate, work, chunksize=1)
    table = pd.DataFrame(work, columns=["case", "size", "runs"]).assign(rate=rates)
    table["misses"] = [misses(CASES[row.case].kind, row.size, row.rate, row.runs) for row in table.itertuples()]
    for kind, rows in table.groupby([CASES[number].kind for number in table["case"]], sort=False):
        print(f"\n## {kind}\n\n| Claim | Truth | {' | '.join(map(str, SIZES))} |\n|---|---|---|---|---|")
        for number, own in rows.groupby("case"):
            cells = (f"**{row.rate:.1%}**" if row.misses else f"{row.rate:.1%}" for row in own.itertuples())
            print(f"| {CASES[number].claim} | {CASES[number].truth} | {' | '.join(cells)} |")
    raise SystemExit(int(table["misses"].any()))


if __name__ == "__main__":
    main()
