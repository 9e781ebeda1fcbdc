"""What only the pretend accelerator can show. `tests/test_devices.py` runs this, in a process of its own."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import vlmscope as vs
from support import devices, pretend_device, tiny
from support.every_study import CLEAN, STUDIES
from support.planning import counted
from support.subjects import shared
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens
from vlmscope.check import check

ANSWER = Read("logits", tokens.last)


def untiled(wrap):
    hf, processor = tiny.idefics3()
    processor.image_processor.do_image_splitting = False
    return wrap(hf, processor)


@pytest.mark.parametrize("name", STUDIES)
def test_every_study_runs(name):
    found = STUDIES[name](untiled(devices.wrapped))
    assert not getattr(found, "skipped", None)
    if not devices.IS_ROUNDED and hasattr(found, "table"):
        tables = [own.table.select_dtypes(float) for own in (found, STUDIES[name](untiled(vs.wrap)))]
        pd.testing.assert_frame_equal(*tables, atol=2e-3, rtol=2e-3)


def test_check_passes(subject):
    assert [str(verdict) for verdict in check(subject.model) if verdict.passed is False] == []


def test_ops_compute_in_float32(llava):
    u = torch.nn.functional.normalize(llava.vector("llm.3"), dim=0)
    reads = {"along": ops.Dot(u), "left": ops.ProjectOut(u) >> ops.Dot(u), "whole": None}
    found = llava.model.run(Graph(**{name: Read("llm.3", tokens.last, op) for name, op in reads.items()}), llava.data)
    np.testing.assert_allclose(found["along"], found["whole"].values @ u.numpy(), atol=1e-5)
    assert abs(found["left"]).max() < 1e-5


def test_logits_are_read_anywhere(llava):
    found = llava.model.run(Graph(x=Read("logits", tokens.at(1) | tokens.at(-2))), llava.data[0])["x"]
    llava.assert_same(found[0], llava.oracle.hf(**llava.inputs(0)).logits[0, [1, -2]].detach().float())


def test_the_eigenvalues_of_a_large_matrix_are_those_of_a_dense_solver():
    matrix = (3 * torch.randn(2, 200, 200, generator=torch.Generator().manual_seed(0))).softmax(-1)
    expected = torch.linalg.eigvals(matrix.double()).abs().topk(2).values
    np.testing.assert_allclose(ops.Spectrum(2)(matrix.to("pretend:1")).cpu(), expected, atol=1e-4)


def test_passes_are_sized_to_the_free_memory():
    subject, sizes = shared("llava"), []
    graph = Graph(Edit("llm.0", tokens.all, ops.Add(torch.ones(32), Sweep("scale", range(16)))), answer=ANSWER)
    for free in (20e9, 4e5):
        with mock.patch.dict(pretend_device.RULES, free=free), counted(subject) as seen:
            subject.model.cache.clear()
            subject.model.run(graph, subject.data[0])
        sizes.append(max(rows for rows, _ in seen["llm"]))
    assert sizes[0] == 16 > sizes[1]


def test_a_random_twin_that_would_fill_the_device_is_offloaded():
    model = untiled(devices.wrapped)
    with mock.patch.dict(pretend_device.RULES, free=1e5):
        offloaded = model.randomised()
    assert all(weight.is_meta for weight in offloaded.hf_model.model.text_model.layers.parameters())
    # accelerate can load a weight onto the pretend device only once, and the planner takes a small pass of its own.
    found = offloaded.run(Graph(x=ANSWER), CLEAN[0], planner=False)["x"]
    devices.assert_near(found, model.randomised().run(Graph(x=ANSWER), CLEAN[0])["x"])


def test_load_takes_the_accelerator_and_16_bits_where_32_would_not_fit(tmp_path):
    for part in tiny.idefics3():
        part.save_pretrained(tmp_path)
    roomy = vs.load(tmp_path, use_kernels=False).hf_model
    assert (roomy.device.type, roomy.dtype) == ("pretend", torch.float32)
    with mock.patch.dict(pretend_device.RULES, total=roomy.get_memory_footprint()), pytest.warns(match="in bfloat16"):
        assert vs.load(tmp_path, use_kernels=False).hf_model.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="has cpu, pretend:0, pretend:1"):
        vs.load(tmp_path, device="cuda")
