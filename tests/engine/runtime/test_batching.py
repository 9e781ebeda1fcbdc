"""Ops that run once for many rows and points give what they give for each alone, and leave the device in peace."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import vlmscope as vs
from support.oracle import picture
from support.planning import encodings
from support.releases import needs_pretend_device
from vlmscope import Edit, Graph, Read, Ref, Sweep, ops, tokens
from vlmscope.engine.plan import budget

VECTORS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
DATA = vs.Samples(
    image=[picture(90, 50, 0), picture(40, 70, 1), picture(50, 50, 2)],
    prompt=["What is this?", "Describe the cat and the dog.", "A cat."],
)
ALONE = {
    "mean": (ops.Mean(), lambda h: h.mean(0)),
    "project": (ops.ProjectOut(VECTORS[0]) >> ops.Norm() >> ops.Mean(), None),
    "top": (ops.TopK(2), lambda h: h.topk(2).values),
    "max": (ops.Reduce("t d -> d", "max"), lambda h: h.amax(0)),
    "gram": (ops.Einsum("t d, r d -> t r", VECTORS), lambda h: h @ VECTORS.T),
}


@pytest.mark.parametrize("name", ALONE)
def test_a_ragged_selection_reads_as_each_row_does_on_a_bare_tensor(vlm, name):
    op, alone = ALONE[name]
    result = vlm.model.run(Graph(x=Read("llm.1", tokens.text, op), whole=Read("llm.1", tokens.text)), DATA)
    for row in range(len(DATA)):
        hidden, read = torch.tensor(result["whole"][row].dropna("token").values), result["x"][row]
        vlm.assert_same(read.dropna("token") if "token" in read.dims else read, (alone or op)(hidden))


def test_swept_tensors_selectors_and_answers_equal_the_loop_of_single_runs(vlm):
    where, answers = Sweep("where", [tokens.text, tokens.left()]), Sweep("word", ["Yes", "cat"])
    graph = Graph(
        Edit(
            "llm.1", where, ops.ProjectOut(Sweep("u", VECTORS), 0.5, center=Ref("mean")) >> ops.Add(Sweep("u", VECTORS))
        ),
        mean=Read("llm.0", tokens.text, ops.Mean()),
        x=Read("logits", tokens.last, ops.LogitDiff(answers, "No")),
    )
    looped = [
        [vlm.model.run(point, DATA[row], planner=False)["x"].item() for point in graph.points()] for row in range(3)
    ]
    vlm.assert_same(vlm.model.run(graph, DATA)["x"].values.reshape(3, -1), looped)


def test_a_ragged_subspace_from_a_ref_is_each_rows_own(vlm):
    some = tokens.word("cat") | tokens.word("this") | tokens.at(0)
    reads = {"span": Read("llm.0", some), "h": Read("llm.1", tokens.last)}
    result = vlm.model.run(Graph(**reads, x=Read("llm.1", tokens.last, ops.ProjectOut(Ref("span")))), DATA)
    for row in range(len(DATA)):
        span, hidden = result["span"][row].dropna("token").values.astype(float), result["h"][row].values
        vlm.assert_same(result["x"][row], hidden - hidden @ np.linalg.pinv(span) @ span)
    with pytest.raises(ValueError, match="direction is zero"):
        zero = Read("llm.0", tokens.last, ops.Zero())
        vlm.model.run(Graph(zero=zero, x=Read("llm.1", tokens.last, ops.ProjectOut(Ref("zero")))), DATA)


def test_a_users_op_can_take_batches(vlm):
    shapes = []

    def scaled(hidden, by, shift):
        shapes.append((hidden.shape, shift.shape))
        return hidden.amax(-2) * by + shift

    def run(batched):
        op = vs.op(scaled, batched=batched)(Sweep("by", [1, 2]), Ref("mean"))
        return vlm.model.run(
            Graph(mean=Read("llm.0", tokens.all, ops.Mean()), x=Read("llm.1", tokens.text, op)), DATA[[0, 1, 0]]
        )

    together = run(batched=True)["x"]
    assert sorted(hidden[0] for hidden, _ in shapes) == [1, 1, 2, 2] and all(h[::2] == shift for h, shift in shapes)
    vlm.assert_same(together, run(batched=False)["x"])
    assert together.dims == ("sample", "by", "feature")


@pytest.fixture(scope="module")
def counts():
    command = [sys.executable, "-m", "support.counting"]
    return json.loads(subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.slow
@needs_pretend_device
def test_operations_and_waits_on_a_device_do_not_grow_with_rows_or_points(counts):
    """The script also compares each result with that of the CPU."""
    assert len(counts["work"]) > 4
    for work, (few, many) in ((work, by_size.values()) for work, by_size in counts["work"].items()):
        assert few["operations"] and many == few, work
        assert few["waits"] <= 8, work


@pytest.mark.slow
@needs_pretend_device
def test_the_host_waits_once_in_a_step_of_decoding(counts):
    assert set(counts["steps"].values()) == {1}, counts["steps"]


def batch_size(model, read, data):
    return int(model.explain(Graph(x=read), data).partition("batches of up to ")[2].partition(",")[0])


def test_the_budget_counts_logits_at_every_token(llava):
    data = vs.Samples(image=[picture(8, 8, n) for n in range(40)], prompt="What is this?")
    with mock.patch.object(budget, "memory_of", lambda device: SimpleNamespace(free=8e6)):
        last, every = (
            batch_size(llava.model, Read("logits", at, ops.TopK(1)), data) for at in (tokens.last, tokens.all)
        )
    assert every <= last / 2


def test_large_photographs_are_opened_a_few_at_a_time(llava, tmp_path):
    for number in range(10):
        Image.new("1", (4000, 3000 + number)).save(tmp_path / f"{number}.png")
    data = vs.Samples(image=sorted(tmp_path.iterdir()), prompt="What is this?")
    with encodings() as batches:
        llava.model.run(Graph(x=Read("logits", tokens.last)), data)
    assert batches == [8, 2]
