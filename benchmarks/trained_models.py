"""Run the public studies, site choice included, on tiny VLMs that were trained to a known truth.

It prints the concept study's verdicts, how often each other study makes its claim, and how well patching, attribution
and knockout find a planted circuit.
"""

import argparse
import multiprocessing
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

import vlmscope as vs
from known_truths import (
    CHANNELS,
    TRUTHS,
    answer_ids,
    clips,
    samples,
    speckled,
    tinted,
    trained,
    untrained,
    watching,
    with_circuit,
)
from vlmscope import ops, studies, tokens
from vlmscope.fit.significance import CONTROLS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.sites import block_of

MODELS, SIZE, SITE = 4, 80, "llm.0"
ANSWER = ops.LogitDiff("Yes", "No")
STRENGTHS = (0.4, 0.8, 1.6, 3.2, 6.4)
"""These models' classes lie opposite one another, so a change of the answer takes more than a token's norm."""
LEVEL, POWER = 0.05, 0.9


def verdicts(truth: str, size: int, seed: int) -> dict[str, Any]:
    study = studies.concept_study(trained(seed % MODELS), samples(truth, size, seed), seed=seed)
    found = {name: entry["verdict"] for name, entry in study.verdicts.items() if name != "carried"}
    return found | {"failure": study.diagnosis.verdicts[0].verdict if study.diagnosis else "skipped"}


@contextmanager
def refusal_of(reason: str) -> Iterator[None]:
    """A study that refuses makes no claim."""
    try:
        yield
    except ValueError as error:
        if not re.search(reason, str(error)):
            raise


def probed(model: vs.Model, data: vs.Samples, seed: int) -> tuple[vs.Probes, Any]:
    acts = model.run(vs.Graph(acts=vs.Read("llm.*", tokens.visual, ops.Mean())), data)["acts"]
    return vs.fit_probes(acts, "label", seed=seed), acts


def profile(truth: str, seed: int) -> bool:
    return studies.layer_profile(trained(seed % MODELS), samples(truth, SIZE, seed), seed=seed).significant


def dose(truth: str, seed: int) -> bool:
    model, data = trained(seed % MODELS), samples(truth, SIZE, seed)
    probes, acts = probed(model, data, seed)
    return studies.dose_response(model, data, probes, SITE, acts, ANSWER, doses=[], seed=seed).significant


def steering(truth: str, seed: int) -> bool:
    """A difference of means, against errors of that estimate."""
    model, data = trained(seed % MODELS), samples(truth, SIZE, seed)
    acts, design = probed(model, data, seed)[1].sel(site=SITE).values, tk.design_of(data, "label", seed=seed)
    direction = vs.Direction(torch.tensor(design.difference(acts)).float(), site=SITE)
    controls = design.errors(acts, CONTROLS)
    return studies.steering(model, data[:4], direction, ANSWER, controls=controls, max_new_tokens=1).significant


def steering_against_random(truth: str, seed: int) -> bool:
    model, data = trained(seed % MODELS), samples(truth, SIZE, seed)
    direction = probed(model, data, seed)[0].direction(SITE).unit()
    return studies.steering(model, data[:4], direction, ANSWER, max_new_tokens=1, seed=seed).significant


def probe_steering(truth: str, seed: int) -> bool:
    model = trained(seed % MODELS)
    flow = studies.concept_flow(model, samples(truth, SIZE, seed), pooling="average", seed=seed)
    return studies.probe_steering(model, flow, "projector", strengths=STRENGTHS, max_new_tokens=1).significant


def probe_steering_in_white_noise(truth: str, seed: int) -> bool:
    model, rng = trained(seed % MODELS), np.random.default_rng(seed)
    labels = rng.permutation(SIZE) % 2 == 1
    data = speckled(rng, np.tile(labels[:, None, None], (2, 2)), CHANNELS[truth])
    flow = studies.concept_flow(model, data.assign(label=np.where(labels, "yes", "no")), pooling="average", seed=seed)
    return studies.probe_steering(model, flow, "vision.embed", max_new_tokens=1).significant


def dense_in_white_noise(truth: str, seed: int) -> bool:
    """The masks mark the tinted quarters."""
    rng = np.random.default_rng(seed)
    masks = rng.random((SIZE, 2, 2)) < 0.5
    data = speckled(rng, masks, CHANNELS[truth]).assign(mask=list(masks))
    found = studies.dense_profile(trained(seed % MODELS), data, "mask", seed=seed)
    return studies.dense_ablation(found, "vision.embed", doses=[]).significant


def alignment(truth: str, seed: int) -> bool:
    model, data = trained(seed % MODELS), samples(truth, SIZE, seed)
    with refusal_of("No two samples|nearly every sample"):
        return studies.alignment_search(model, data, ANSWER, "llm.2", ranks=[1, 4], seed=seed).significant
    return False


def decay(seed: int) -> bool:
    model, data = untrained(seed), samples("uses", SIZE, seed)
    return studies.patch_decay(model, data, probed(model, data, seed)[0], SITE, seed=seed).significant


def trained_answer(model: vs.Model) -> ops.Op:
    """A circuit is planted for two tokens. The words' other spellings are untrained, and depend on any head."""
    no, yes = answer_ids(model.processor)
    return ops.LogitDiff(yes, no)


def circuit(is_planted: bool, seed: int) -> bool:
    model = with_circuit(seed % MODELS)[0] if is_planted else untrained(seed)
    rng = np.random.default_rng(seed)
    clean, other = tinted(rng, [is_planted] * 16), tinted(rng, [False] * 16)
    with refusal_of("differ by only"):
        ranking = studies.head_patching(model, clean[:8], other[:8], trained_answer(model))
        return studies.circuit_faithfulness(ranking, clean[8:], other[8:], seed=seed).significant
    return False


def evaluated(is_planted: bool, seed: int) -> bool:
    """Where nothing is planted, the circuit is a random one of a model that does answer by the colour."""
    model, planted = with_circuit(seed % MODELS)
    found = vs.Circuit.of(model, [(f"llm.{block}.heads", head) for block, head in planted])
    rng = np.random.default_rng(seed)
    clean, other = tinted(rng, [True] * 8), tinted(rng, [False] * 8)
    tested = found if is_planted else found.random([seed, 1, 1])
    return studies.evaluate_circuit(model, tested, clean, other, trained_answer(model), seed=seed).significant


def dense(study: str, seed: int) -> bool:
    """The masks mark random quarters. One feature of the vision tower is massive, as in real models."""
    model, rng = untrained.__wrapped__(seed), np.random.default_rng(seed)
    model.hf_model.model.vision_model.embeddings.patch_embedding.weight.data[0] *= 50
    data = tinted(rng, rng.random(40) < 0.5).assign(mask=list(rng.random((40, 2, 2)) < 0.5))
    found = studies.dense_profile(model, data, "mask", seed=seed)
    if study == "retention":
        return studies.retention(found, "vision.0").significant
    return studies.dense_ablation(found, "vision.0", doses=[]).significant


def reading(differ: bool, seed: int) -> bool:
    rng = np.random.default_rng(seed)
    positive, negative = tinted(rng, [differ] * (SIZE // 2)), tinted(rng, [False] * (SIZE // 2))
    return studies.reading_vectors(trained(seed % MODELS), positive, negative, seed=seed).significant


def texts(share_of_red: float, seed: int) -> bool:
    """Half of the pictures are red. The edit puts others in their place, so it changes many texts either way."""
    rng = np.random.default_rng(seed)
    data, donors = tinted(rng, rng.random(SIZE) < 0.5), tinted(rng, rng.random(SIZE) < share_of_red)
    graph = vs.Graph(vs.Edit("llm.embed", tokens.visual, ops.Patch(donors)))
    judged = studies.judge_texts(trained(seed % MODELS), data, graph, says_yes, seed=seed, max_new_tokens=1)
    return judged.significant


def says_yes(text: str, row: Any) -> bool:
    return "Yes" in text


def order(matters: bool, seed: int) -> bool:
    """The model always reads the order. The label is that order, or a coin flip."""
    rng = np.random.default_rng(seed)
    red = rng.random((SIZE, 2)) < 0.5
    is_yes = red[:, 1] & ~red[:, 0] if matters else rng.random(SIZE) < 0.5
    data = clips(rng, red).assign(label=np.where(is_yes, "yes", "no"))
    return studies.frame_order(watching(seed % 2), data, seed=seed).significant


class Case(NamedTuple):
    study: str
    truth: str
    is_true: bool
    claims: Callable[[int], bool]
    is_plain: bool = True
    """Whether a true claim should nearly always be made."""


def cases_of(study: str, claims: Any, *truths: str) -> list[Case]:
    return [Case(study, TRUTHS[truth], truth == "uses", partial(claims, truth)) for truth in truths]


CASES = [
    *cases_of("`layer_profile`", profile, "uses", "blind", "nuisance", "copies", "clips"),
    *cases_of("`dose_response`", dose, "uses", "ignores", "nuisance"),
    *cases_of("`steering`, against its errors", steering, "uses", "blind"),
    *cases_of("`steering`, against random directions", steering_against_random, "blind"),
    *cases_of("`probe_steering`, in white noise", probe_steering_in_white_noise, "uses", "ignores", "blind"),
    # Here a probe's weights need not be the direction that the model reads, and in one of the models they flip nothing.
    Case("`probe_steering`, in smooth noise", TRUTHS["uses"], True, partial(probe_steering, "uses"), is_plain=False),
    *cases_of("`probe_steering`, in smooth noise", probe_steering, "blind"),
    *cases_of("`alignment_search`", alignment, "uses", "ignores", "nuisance"),
    Case("`patch_decay`", "The blocks are untrained", False, decay),
    Case("`circuit_faithfulness`", "A circuit is planted", True, partial(circuit, True)),
    Case("`circuit_faithfulness`", "Noise against noise, in an untrained model", False, partial(circuit, False)),
    Case("`evaluate_circuit`", "The circuit is the planted one", True, partial(evaluated, True)),
    Case("`evaluate_circuit`", "The circuit is drawn at random", False, partial(evaluated, False)),
    *cases_of("`dense_ablation`, in white noise", dense_in_white_noise, "uses", "ignores", "blind"),
    Case("`dense_ablation`", "The masks are random, and one feature is massive", False, partial(dense, "ablation")),
    Case("`retention`", "The masks are random, and one feature is massive", False, partial(dense, "retention")),
    Case("`reading_vectors`", "One side is red", True, partial(reading, True)),
    Case("`reading_vectors`", "The two sides do not differ", False, partial(reading, False)),
    Case("`judge_texts`", "The edit takes Yes from 50% to 80%", True, partial(texts, 0.8)),
    Case("`judge_texts`", "The edit changes texts, and not the rate of Yes", False, partial(texts, 0.5)),
    Case("`frame_order`", "The answer needs the order", True, partial(order, True)),
    Case("`frame_order`", "The labels are coin flips", False, partial(order, False)),
]


def circuit_scores(seed: int) -> dict[str, float]:
    """Return each method's AUROC for the planted heads, or for their blocks."""
    model, planted = with_circuit(seed)
    answer = trained_answer(model)
    rng = np.random.default_rng(seed)
    clean, other = tinted(rng, [True] * 8), tinted(rng, [False] * 8)

    def of_heads(found: Any) -> float:
        heads = zip(found.table["site"].map(block_of), found.table["unit"], strict=True)
        return roc_auc_score([head in planted for head in heads], found.table["value"].abs())

    def of_sources(steps: int | None) -> float:
        """Each head is scored by the largest edge that leaves it."""
        table = studies.edge_attribution(model, clean, other, answer, steps=steps, verify=0).table
        edges = table[table["source"].str.endswith("heads")]
        return roc_auc_score(
            [(block_of(site), unit) in planted for site, unit in edges.groupby(["source", "source_unit"]).groups],
            edges["value"].abs().groupby([edges["source"], edges["source_unit"]]).max(),
        )

    def of_blocks(**routes: Any) -> float:
        table = studies.attention_knockout(model, clean, answer, other, window=1, **routes).table
        lost = table["value"].abs().groupby(table["first"]).max()
        return roc_auc_score(lost.index.isin(dict(planted)), lost)

    return {
        "`head_patching`": of_heads(studies.head_patching(model, clean, other, answer)),
        "`head_patching`, at the last token": of_heads(
            studies.head_patching(model, clean, other, answer, tokens=tokens.last)
        ),
        "`attribution`": of_heads(studies.attribution(model, clean, other, answer, verify=0)),
        "`attribution(steps=8)`": of_heads(studies.attribution(model, clean, other, answer, steps=8, verify=0)),
        "`edge_attribution`, a head's largest edge": of_sources(5),
        "`edge_attribution(steps=None)`, the same": of_sources(None),
        "`attention_knockout(window=1)`, of blocks": of_blocks(),
    }


def on_one_thread(work: Callable[[], Any]) -> Any:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        return work()


def print_verdicts(pool: Any, runs: int) -> None:
    work = [(truth, SIZE, seed) for truth in TRUTHS for seed in range(runs)]
    work += [("ignores", 400, seed) for seed in range(runs // 2)]
    table = pd.DataFrame(pool.map(on_one_thread, [partial(verdicts, *one) for one in work], chunksize=1))
    print("\n| Truth | Samples | Readable | Used | Steerable | Failure |\n|---|---|---|---|---|---|")
    for (truth, size), rows in table.groupby(pd.Series([one[:2] for one in work]), sort=False):
        counts = (rows[name].value_counts().items() for name in table)
        cells = ("; ".join(f"{verdict} {count}" for verdict, count in column) for column in counts)
        print(f"| {TRUTHS[truth]} | {size} | {' | '.join(cells)} |", flush=True)


def print_claims(pool: Any, runs: int, only: str) -> bool:
    """Return whether a count is too high for the level, or too low for the power, by a binomial test at 1%."""
    print(f"\n| Study | Truth | The claim is | Made in {runs} runs |\n|---|---|---|---|")
    missed = False
    for case in (case for case in CASES if re.search(only, case.study)):
        count = sum(pool.map(on_one_thread, [partial(case.claims, seed) for seed in range(runs)], chunksize=1))
        p = stats.binom.cdf(count, runs, POWER) if case.is_true else stats.binom.sf(count - 1, runs, LEVEL)
        misses = case.is_plain and p < 0.01
        cell = f"**{count}**" if misses else count
        print(f"| {case.study} | {case.truth} | {str(case.is_true).lower()} | {cell} |", flush=True)
        missed |= misses
    return missed


def print_circuits(pool: Any) -> None:
    table = pd.DataFrame(pool.map(on_one_thread, [partial(circuit_scores, seed) for seed in range(MODELS)]))
    print("\n| Method | Mean AUROC | Lowest |\n|---|---|---|")
    for method, scores in table.items():
        print(f"| {method} | {scores.mean():.2f} | {scores.min():.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=40, help="Of each truth with 80 samples. 400 samples get half.")
    parser.add_argument("--tables", nargs="+", default=["verdicts", "claims", "circuits"])
    parser.add_argument("--only", default="", help="In the table of claims, the studies whose names match this.")
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool() as pool:
        if "verdicts" in options.tables:
            print_verdicts(pool, options.runs)
        missed = "claims" in options.tables and print_claims(pool, options.runs, options.only)
        if "circuits" in options.tables:
            print_circuits(pool)
    raise SystemExit(int(missed))


if __name__ == "__main__":
    main()
