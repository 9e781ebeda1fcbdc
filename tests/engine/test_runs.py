"""What a run does with threads, overflow, chance, labelled arguments and careless ops."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xarray as xr

import vlmscope as vs
from support import tiny
from support.oracle import picture
from support.subjects import shared
from vlmscope import Edit, Graph, Read, ops, tokens

ANSWER = Read("logits", tokens.last)


def test_threads_that_share_a_model_get_their_own_activations(vlm):
    models = [vlm.model, vs.wrap(vlm.model.hf_model, vlm.model.processor), shared("llava").model]

    def call(n):
        data = vs.Samples(image=picture(40, 40, n), prompt="A cat.")
        return models[n % 3].run(Graph(x=Read("llm.*", tokens.last)), data, progress=False)["x"].values

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(call, range(36)))
    np.testing.assert_allclose(together, list(map(call, range(36))), atol=1e-5)


def test_an_overflow_in_float16_is_an_error_and_not_padding(vlm):
    hf, processor = tiny.idefics3()
    for weight in hf.model.text_model.layers[1].mlp.parameters():
        weight.data *= 1e3
    model = vs.wrap(hf.half(), processor)
    assert model.run(Graph(x=Read("llm.0", tokens.last)), vlm.data)["x"].notnull().all()
    with pytest.raises(ValueError, match=r"'x' at llm.1 met NaN or infinity.*float16.*bfloat16"):
        model.run(Graph(x=Read("llm.*", tokens.all, ops.Mean())), vlm.data)
    with pytest.raises(ValueError, match="overflows in float16"):
        model.generate(Graph(), vlm.data, max_new_tokens=2)


@vs.op
def careless(hidden, vector, more):
    more.append(vector.mul_(2))
    return hidden + more[0].add_(1) + vector * len(more)


def test_an_op_that_writes_to_its_arguments_changes_neither_the_graph_nor_later_rows(encoder):
    graph = Graph(x=Read("vision.0", tokens.at(0), careless(torch.ones(24), [torch.zeros(24)])))
    before, plain = copy.deepcopy(graph), encoder.model.run(Graph(x=Read("vision.0", tokens.at(0))), encoder.data)["x"]
    encoder.assert_same(encoder.model.run(graph, encoder.data)["x"], plain + 5)
    assert graph == before


@pytest.mark.parametrize("name", ["vit", "llava"])
def test_an_op_that_draws_random_numbers_draws_anew_for_each_repeated_row(name):
    subject = shared(name)
    noise = vs.op(lambda hidden: hidden + torch.tensor(np.random.default_rng().normal(size=hidden.shape)))
    results = subject.run(Edit("vision.0", tokens.all, noise), data=subject.data[[0, 0, 0]])
    subject.assert_different(results[0], results[1])
    subject.assert_different(results[1], results[2])


def test_a_labelled_argument_lines_up_by_its_dimensions_names(vlm):
    data, four = vlm.data[0], tokens.at(1) | tokens.at(2) | tokens.at(3) | tokens.at(4)
    square = xr.DataArray(np.arange(32.0**2).reshape(32, 32), dims=["feature", "token"])
    np.testing.assert_array_equal(ops.Replace(square)(torch.zeros(32, 32)), square.T)

    means = vlm.model.run(Graph(x=Read("llm.1.heads", four, ops.Mean())), data)["x"]
    assert means.sizes["head"] == 4
    graph = Graph(Edit("llm.1.heads", four, ops.Replace(means)), x=Read("llm.1.heads", four))
    np.testing.assert_allclose(*xr.broadcast(vlm.model.run(graph, data)["x"], means))


@pytest.mark.parametrize(
    "make", [ops.Replace, ops.ProjectOut, ops.Dot, ops.Patch, lambda x: ops.ProjectOut([1, 1], 1, x)]
)
def test_a_dimension_that_cannot_be_lined_up_is_refused(make):
    with pytest.raises(ValueError, match="has a 'site' dimension with no coordinate"):
        make(xr.DataArray(np.eye(2), dims=["site", "feature"]))
    with pytest.raises(ValueError, match="only while a graph runs"):
        make(xr.DataArray(np.eye(2), dims=["sample", "feature"]))(torch.ones(2, 2))


def test_an_answer_that_is_also_a_column_is_not_taken_for_a_word(vlm):
    data = vlm.data.assign(cat="Yes", dog="No", no=1, a="left", b="right")

    def scored(*answers):
        return vlm.model.run(Graph(x=Read("logits", tokens.last, ops.LogitDiff(*answers))), data)["x"].values

    with pytest.raises(ValueError, match=r"'cat' is also a column.*\['cat'\]"):
        scored("cat", "dog")
    assert np.isfinite([scored(["cat"], ["dog"]), scored("Yes", "No"), scored("a", "No")]).all()


def test_generation_stays_within_the_context_and_needs_a_length(vlm):
    for count in (0, -1, 2.5):
        with pytest.raises(ValueError, match="max_new_tokens must be a whole number of at least 1"):
            vlm.model.generate(Graph(), vlm.data, max_new_tokens=count)
    usual, unset = (vlm.model.generate(Graph(), vlm.data[0], **given) for given in ({}, {"max_new_tokens": None}))
    xr.testing.assert_identical(usual["text"], unset["text"])
    room = vlm.model.hf_model.config.text_config.max_position_embeddings - len(
        vlm.model.token_table("llm.0", vlm.data[0])
    )
    with pytest.raises(ValueError, match=f"past this model's context.*max_new_tokens={room + 1} or fewer"):
        vlm.model.generate(Graph(), vlm.data[0], max_new_tokens=room + 2)


def test_sampling_with_no_seed_draws_anew_and_follows_torchs_seed(vlm):
    def texts():
        torch.manual_seed(3)
        calls = (vlm.model.generate(Graph(), vlm.data[0], do_sample=True, max_new_tokens=6) for _ in range(3))
        return [call["text"].item() for call in calls]

    assert len(set(texts())) == 3 and texts() == texts()
