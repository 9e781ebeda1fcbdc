"""The planner changes no result, and saves what it says. Savings are counted at torch's own linear layers."""

import os
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import xarray as xr

import vlmscope as vs
from support import families
from support.oracle import picture
from support.planning import assert_alike, counted, memory_for, rows
from support.random_graphs import Dice, samples
from support.subjects import shared
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens
from vlmscope.anatomy.feeding import feed
from vlmscope.engine.plan import budget, packing

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 4)))
V = torch.linspace(-1, 1, 32)
DOSES = Sweep("dose", [0, 0.5, 1, 2])
ANSWER = Read("logits", tokens.last)


@pytest.mark.parametrize("name", [*families.VLMS, *families.ENCODERS])
def test_planned_and_plain_runs_agree_on_random_graphs_with_the_cache_cold_warm_and_invalidated(name, monkeypatch):
    subject = shared(name)
    monkeypatch.setattr(packing, "_LEAST_SAVING", -9)
    for seed in SEEDS:
        generating = subject.oracle.is_vlm and seed % 4 == 3
        dice = Dice(subject, f"{name} {seed}", generating)
        graph, options = dice.graph(), {"max_new_tokens": 3} if generating else {}
        call = partial(subject.model.generate if generating else subject.model.run, graph, dice.data, **options)
        plain, size = call(batch_size=4, planner=False), dice.rng.choice([1, 2, 4, None])
        monkeypatch.setitem(budget.TOKENS_PER_PASS, "cpu", dice.rng.choice([20, 100_000]))
        print(seed, size, graph)
        # The first seed finds the cache empty, and the others find what other graphs have left there.
        for _ in ("cold", "warm"):
            assert_alike(call(batch_size=size), plain)
        if seed % 2:
            with changed_weight(subject, dice.rng.choice(dice.towers)):
                assert_alike(call(batch_size=size), call(batch_size=4, planner=False))


@contextmanager
def changed_weight(subject, tower):
    weight = next(
        one for one in subject.oracle.hf.get_submodule(subject.oracle.paths[tower].blocks).parameters() if one.ndim > 1
    )
    weight.data *= -1
    try:
        yield
    finally:
        weight.data *= -1


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("generating", [False, True])
def test_each_distinct_image_is_encoded_once(llava, size, generating):
    a, b = picture(40, 40, 0), picture(40, 40, 1)
    data = vs.Samples(image=[a, b, a.copy(), b, a], prompt=["A cat.", "A dog.", "What is this?", "A cat.", "A dog."])
    graph = Graph(Edit("llm.1", tokens.visual, ops.Add(V, DOSES)), answer=ANSWER)
    with counted(llava) as seen:
        if generating:
            llava.model.generate(graph, data, batch_size=size, max_new_tokens=3)
        else:
            llava.model.run(graph, data, batch_size=size)
    assert rows(seen["vision"]) == 2 * 3


def test_donors_that_are_also_samples_are_not_encoded_again(llava):
    data = vs.Samples(image=[picture(40, 40, seed) for seed in range(4)], prompt="A cat.")
    graph = Graph(Edit("llm.1", tokens.visual, ops.Patch(data[::-1])), answer=ANSWER)
    with counted(llava) as seen:
        planned = llava.model.run(graph, data, batch_size=1)
    assert rows(seen["vision"]) == 4 * 3
    assert_alike(planned, llava.model.run(graph, data, planner=False))


def test_a_donor_runs_once_for_all_its_samples_and_points(encoder):
    data = vs.Samples(image=[picture(40, 40, seed) for seed in range(3)])
    donors = vs.Samples(image=[picture(40, 40, 9)] * 3)
    graph = Graph(Edit("vision.1", tokens.all, ops.Patch(donors, dose=DOSES)), x=Read("vision.2"))
    with counted(encoder) as seen:
        encoder.model.run(graph, data, batch_size=1)
    assert rows(seen["vision"]) == 2 + 3 * (2 + 4)


def test_rows_with_one_picture_and_different_masks_are_kept_apart(llava):
    masks = [np.eye(2), 1 - np.eye(2), np.eye(2)]
    data = vs.Samples(image=[picture(40, 40, 0)] * 3, prompt="A cat.", region=masks)
    donors = data.assign(image=[picture(40, 40, 1)] * 3)
    for site in ("vision.0", "llm.0"):
        graph = Graph(Edit(site, tokens.mask("region"), ops.Patch(donors)), answer=ANSWER)
        planned = llava.model.run(graph, data)
        assert_alike(planned, llava.model.run(graph, data, planner=False))
        llava.assert_different(planned["answer"][0], planned["answer"][1])


def test_points_resume_at_their_first_edited_block_and_are_stacked(llava):
    graph = Graph(Edit(Sweep("layer", ["llm.0", "llm.2"]), tokens.all, ops.Add(V, DOSES)), answer=ANSWER)
    with counted(llava) as seen:
        llava.model.run(graph, llava.data[0])
    assert [count for count, _ in seen["llm"]] == [1, 1, 1, 4, 4, 8]


def test_points_resume_in_the_vision_tower_too(llava):
    graph = Graph(Edit("vision.1", tokens.all, ops.Add(llava.vector("vision.1"), DOSES)), answer=ANSWER)
    with counted(llava) as seen:
        llava.model.run(graph, llava.data[0])
    assert rows(seen["vision"]) == 2 + 4
    assert [count for count, _ in seen["llm"]] == [4] * 4


@pytest.mark.parametrize("generating", [False, True])
def test_an_edit_of_the_last_token_reuses_the_keys_of_the_others(llava, generating):
    graph = Graph(Edit("llm.0", tokens.last, ops.Add(V, DOSES)), answer=ANSWER)
    length = len(llava.model.token_table("llm.0", llava.data[0]))
    with counted(llava) as seen:
        if generating:
            llava.model.generate(graph, llava.data[0], max_new_tokens=2, min_new_tokens=2)
        else:
            llava.model.run(graph, llava.data[0])
    assert Counter(seen["llm"]) == {(1, length): 4, (4, 1): 3 + 4 * generating}


@pytest.mark.parametrize("name", ["paligemma", "gemma3"])
def test_where_attention_is_not_causal_every_token_runs_again(name):
    subject = shared(name)
    graph = Graph(Edit("llm.0", tokens.last, ops.Add(V, DOSES)), answer=ANSWER)
    with counted(subject) as seen:
        subject.model.run(graph, subject.data[0])
    assert len({length for _, length in seen["llm"]}) == 1


def test_reused_keys_keep_to_a_sliding_window():
    subject = shared("mistral3")
    graph = Graph(Edit("llm.0", tokens.last | tokens.at(-2), ops.Add(V, DOSES)), answer=ANSWER)
    unbounded = subject.model.run(graph, subject.data)
    with mock.patch.object(subject.oracle.hf.config.text_config, "sliding_window", 5):
        for call in (subject.model.run, subject.model.generate):
            planned = call(graph, subject.data)
            assert_alike(planned, call(graph, subject.data, planner=False))
    subject.assert_different(planned["answer"], unbounded["answer"])


def test_a_users_hook_sees_the_rows_and_tokens_that_it_expects(llava):
    def steer_first_row(module, args, output):
        output[0, 3] += V

    graph = Graph(Edit("llm.1", tokens.last, ops.Add(V, DOSES)), answer=ANSWER)
    unhooked = llava.model.run(graph, llava.data[0])
    with llava.oracle.hf.model.language_model.layers[2].mlp.register_forward_hook(steer_first_row):
        planned = llava.model.run(graph, llava.data[0])
        assert_alike(planned, llava.model.run(graph, llava.data[0], planner=False))
        assert "layers.2.mlp has a hook" in llava.model.explain(graph, llava.data[0])
    llava.assert_different(planned["answer"], unhooked["answer"])


def test_a_sweep_on_a_processors_padded_batch_equals_the_plain_one(any_vlm):
    batch = any_vlm.oracle.encode(any_vlm.data, [0, 1], padding=True, padding_side="right")
    graph = Graph(Edit("llm.2", tokens.last, ops.Add(any_vlm.vector("llm.2"), Sweep("dose", [0, 1]))), answer=ANSWER)
    planned, plain = (any_vlm.model.generate(graph, batch, max_new_tokens=2, planner=on) for on in (True, False))
    any_vlm.assert_same(planned["answer"], plain["answer"])
    xr.testing.assert_equal(planned["text"], plain["text"])


def test_a_keyword_for_the_image_encoder_reaches_it(llava):
    graph, options = Graph(Edit("llm.1", tokens.last, ops.Add(V, DOSES)), answer=ANSWER), {"max_new_tokens": 2}
    usual = llava.model.generate(graph, llava.data, **options)
    options["vision_feature_layer"] = -1
    planned = llava.model.generate(graph, llava.data, **options)
    assert_alike(planned, llava.model.generate(graph, llava.data, planner=False, **options))
    llava.assert_different(planned["answer"], usual["answer"])


def test_prompts_with_no_image_are_planned_too(vlm):
    data = vs.Samples(image=[None, picture(40, 40, 0), None], prompt=["A cat.", "A dog.", "What is this?"])
    graph = Graph(Edit(Sweep("layer", ["llm.embed", "llm.2.mlp"]), tokens.last, ops.Add(V, DOSES)), answer=ANSWER)
    for call in (vlm.model.run, vlm.model.generate):
        assert_alike(call(graph, data), call(graph, data, planner=False))


@pytest.mark.parametrize("name", ["llava", "vit"])
def test_explain_counts_the_blocks_that_run_and_the_size_of_the_result(name):
    subject = shared(name)
    data, donors = samples(subject)
    layers = Sweep("layer", ["vision.0", subject.site])
    graph = Graph(Edit(layers, tokens.visual, ops.Patch(donors, dose=DOSES)), x=Read(subject.model.sites()[-2]))
    with counted(subject) as seen:
        explanation = subject.model.explain(graph, data, batch_size=2)
        assert not seen["vision"]
        result = subject.model.run(graph, data, batch_size=2)["x"]
    assert " and ".join(f"{rows(calls)} {tower}" for tower, calls in seen.items()) + " block" in explanation
    assert f"of {4 * (8 + 1) * 3} vision" in explanation
    assert " x ".join(f"{size} {dim}" for dim, size in result.sizes.items()) in explanation
    assert f"{result.nbytes / 1000:.3g} kB" in explanation


@pytest.mark.parametrize("most", [1, 3, 9])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory (MPS allocated: 17.54 GiB)")]
)
@pytest.mark.slow
def test_a_run_halves_its_passes_until_they_fit_in_memory(llava, most, error):
    data, donors = samples(llava)
    graph = Graph(Edit("llm.1", tokens.visual, ops.Patch(donors, dose=DOSES)), answer=ANSWER)
    with memory_for(most, error) as widest:
        planned = llava.model.run(graph, data)
    assert most / 2 < max(widest) <= most
    assert_alike(planned, llava.model.run(graph, data, planner=False))


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: can't allocate memory",
        "DefaultCPUAllocator: not enough memory",
        "Invalid buffer size: 9 GB",
    ],
)
def test_a_later_call_begins_with_the_size_that_worked(llava, message):
    data, graph = samples(llava)[0], Graph(Edit("llm.1", tokens.visual, ops.Add(V, DOSES)), answer=ANSWER)
    with memory_for(3, RuntimeError(message)):
        llava.model.run(graph, data)
    with memory_for(3, AssertionError("The pass that failed was tried again.")):
        llava.model.run(graph, data)
    llava.model.cache.clear()
    with memory_for(99, None) as widest:
        llava.model.run(graph, data)
    assert max(widest) > 3


def test_a_pass_that_cannot_be_halved_says_so(llava):
    with memory_for(0, torch.OutOfMemoryError("CUDA")), pytest.raises(torch.OutOfMemoryError, match="made smaller"):
        llava.model.run(Graph(answer=ANSWER), llava.data)


def test_the_next_batch_is_decoded_during_a_forward_pass(encoder):
    data, decoded, opened = vs.Samples(image=[picture(40, 40, n) for n in range(2)]), threading.Event(), feed.open_image

    def noting(image):
        if image is data.cells("image")[1]:
            decoded.set()
        return opened(image)

    @vs.op
    def wait(hidden):
        assert decoded.wait(30)
        return hidden

    with mock.patch.object(feed, "open_image", noting):
        encoder.model.run(Graph(x=Read("vision.0", tokens.all, wait)), data, batch_size=1)


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_generation_resumes_at_the_edited_block(name):
    subject = shared(name)
    graph = Graph(Edit("llm.2", tokens.all, ops.Add(V, DOSES)))
    with counted(subject) as seen:
        planned = subject.model.generate(graph, subject.data[0], max_new_tokens=2, min_new_tokens=2)
    assert [count for count, length in seen["llm"] if length > 1] == [1, 1, 1, 4]
    assert_alike(
        planned, subject.model.generate(graph, subject.data[0], max_new_tokens=2, min_new_tokens=2, planner=False)
    )


def test_a_common_edit_runs_once_so_that_every_point_and_read_sees_one_draw(llava):
    noise = vs.op(lambda hidden: torch.randn(hidden.shape))
    edits = Edit("llm.1", tokens.last, noise), Edit("llm.2.attn", tokens.last, ops.Zero() >> ops.Add(V, DOSES))
    reads = {site[4:]: Read(site, tokens.last) for site in ("llm.1", "llm.2.attn", "llm.2.mlp", "llm.2")}
    result = llava.model.run(Graph(*edits, **reads), llava.data[0])
    llava.assert_same(result["2"], result["1"].values + result["2.attn"].values + result["2.mlp"].values)
