"""Routers and experts, against the models' own routing with other weights, and against plain hooks."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import families, tiny
from support.subjects import shared
from vlmscope import Edit, Grad, Graph, Read, Sweep, ops, tokens

ANSWER = Read("logits", tokens.last, ops.LogitDiff(10, 11))
BAN = ops.Replace(-torch.inf)


@pytest.fixture(params=families.MIXTURES)
def mixture(request):
    subject = shared(request.param)
    return type(subject)(**vars(subject) | {"data": subject.data[:2]})


def router_of(subject):
    block = subject.oracle.hf.get_submodule(f"{subject.oracle.paths['llm'].blocks}.1")
    return next(module for module in block.modules() if type(module).__name__.endswith("Router"))


@contextmanager
def logits_changed(subject, change):
    """The router's own code goes on from what its matrix product gives."""
    router, linear = router_of(subject), torch.nn.functional.linear
    weight = getattr(router, "proj", router).weight

    def product(hidden, matrix, bias=None):
        is_router = matrix.data_ptr() == weight.data_ptr()
        return change(linear(hidden, matrix, bias)) if is_router else linear(hidden, matrix, bias)

    with mock.patch.object(torch.nn.functional, "linear", product):
        yield


def weights_in(output):
    if len(output) == 2:
        return output[0]
    return torch.zeros_like(output[0]).scatter(1, output[2], output[1].to(output[0]))


def read(subject, site, *edits):
    values = subject.model.run(Graph(*edits, x=Read(site)), subject.data[0])["x"]
    return values.values[0]


def test_the_reads_are_the_routers_logits_and_its_choice(mixture):
    logits, outputs = [], []
    with (
        logits_changed(mixture, lambda given: logits.append(given) or given),
        router_of(mixture).register_forward_hook(lambda *call: outputs.append(call[2])),
    ):
        mixture.oracle.output(mixture.inputs(0))
    weights = read(mixture, "llm.1.experts")
    mixture.assert_same(read(mixture, "llm.1.router"), logits[0])
    mixture.assert_same(weights, weights_in(outputs[0]))
    # The model really chooses: no token has all the experts, and the tokens do not all have the same ones.
    assert (weights == 0).any(1).all() and len(np.unique(weights > 0, axis=0)) > 1


def test_an_edit_of_the_logits_reroutes_as_the_model_would(mixture):
    push = 2 * torch.randn(read(mixture, "llm.1.router").shape[1], generator=torch.Generator().manual_seed(0))
    plain = mixture.plain()
    with logits_changed(mixture, lambda logits: logits + push):
        expected = mixture.plain()
    edit = Edit("llm.1.router", tokens.all, ops.Add(push, Sweep("scale", [0, 1])))
    unchanged, pushed = mixture.run(edit).transpose(1, 0, 2)
    mixture.assert_same(pushed, expected)
    mixture.assert_same(unchanged, plain)
    mixture.assert_different(expected, plain)


def test_a_banned_experts_tokens_go_to_others_and_a_forced_one_gets_them_all(mixture):
    before = read(mixture, "llm.1.experts") > 0
    busiest, idlest = before.sum(0).argmax(), before.sum(0).argmin()
    banned = read(mixture, "llm.1.experts", Edit("llm.1.router", tokens.all, BAN, experts=int(busiest))) > 0
    assert not banned[:, busiest].any() and (banned.sum(1) == before.sum(1)).all()
    forced = read(mixture, "llm.1.experts", Edit("llm.1.router", tokens.last, ops.Replace(100), experts=int(idlest)))
    assert forced[-1].argmax() == idlest and ((forced > 0) == before)[:-1].all()
    with pytest.raises(ValueError, match="rules out every expert"):
        mixture.run(Edit("llm.1.router", tokens.last, BAN))


def test_a_ban_holds_against_a_large_bias():
    hf, processor = tiny.glm4v_moe()
    hf.model.language_model.layers[1].mlp.gate.e_score_correction_bias[3] = 5
    graph = Graph(Edit("llm.1.router", tokens.all, BAN, experts=3), x=Read("llm.1.experts"))
    weights = vs.wrap(hf, processor).run(graph, shared("glm4v_moe").data[0])["x"]
    assert ((weights > 0).sum("feature") == 2).all() and not weights.isel(feature=3).any()


@contextmanager
def weights_changed(subject, change):
    """Every expert is run, with its weight."""

    def hook(module, args, output):
        weights = change(weights_in(output))
        everyone = torch.arange(weights.shape[1]).expand_as(weights)
        return (weights, output[1]) if len(output) == 2 else (output[0], weights, everyone)

    with router_of(subject).register_forward_hook(hook):
        yield


@pytest.mark.parametrize("weight", [0.0, 0.7])
def test_an_experts_weight_can_be_set_whether_or_not_it_was_chosen(mixture, weight):
    by_weight = read(mixture, "llm.1.experts").sum(0).argsort()
    experts = by_weight[[0, 1, -1]].tolist()
    with weights_changed(mixture, lambda weights: weights.index_fill(1, torch.tensor(experts), weight)):
        expected = mixture.plain()
    mixture.assert_same(mixture.run(Edit("llm.1.experts", tokens.all, ops.Replace(weight), experts=experts)), expected)
    mixture.assert_different(expected, mixture.plain())


@pytest.mark.parametrize(("site", "changed"), [("llm.1.router", logits_changed), ("llm.1.experts", weights_changed)])
def test_gradients_are_those_of_autograd(mixture, site, changed):
    offset = torch.zeros(read(mixture, site).shape, requires_grad=True)
    with changed(mixture, lambda values: values + offset):
        output = mixture.oracle.differentiable(mixture.inputs(0))
    (expected,) = torch.autograd.grad(output[10] - output[11], offset)
    found = mixture.model.run(Graph(answer=ANSWER, x=Grad(site, of="answer")), mixture.data[0])["x"]
    mixture.assert_same(found[0], expected)


def test_a_ban_holds_while_generating(mixture):
    ban = Edit("llm.*.router", tokens.all, BAN, experts=[0, 3])
    graph = Graph(ban, x=Read("llm.*.experts", tokens.generated))
    cached, uncached = (
        mixture.model.generate(graph, mixture.data[0], max_new_tokens=4, min_new_tokens=4, use_cache=use)
        for use in (True, False)
    )
    mixture.assert_same(cached["x"], uncached["x"])
    assert cached["x"].sizes["token"] == 3 and not cached["x"].isel(feature=[0, 3]).any()


def test_a_router_with_another_rule_is_not_rerouted_by_ours():
    hf, processor = tiny.qwen3_5_moe()
    gate = hf.model.language_model.layers[1].mlp.gate
    graph = Graph(Edit("llm.1.router", tokens.all, BAN, experts=0), x=ANSWER)
    own = type(gate).forward

    def halved(self, hidden):
        logits, weights, indices = own(self, hidden)
        return logits, weights / 2, indices

    with mock.patch.object(type(gate), "forward", halved), pytest.raises(ValueError, match="rule of its class"):
        vs.wrap(hf, processor).run(graph, shared("qwen3_5_moe").data[0])


def test_experts_are_picked_only_where_there_are_some(tmp_path):
    subject = shared("qwen3_5_moe")
    with pytest.raises(ValueError, match="experts= applies only"):
        subject.run(Edit("llm.1.mlp", tokens.all, ops.Zero(), experts=0))
    graph = Graph(x=Read("llm.*.experts", tokens.last, experts=[(0, 1), (2, 5)]))
    graph.save(tmp_path)
    assert subject.model.run(Graph.load(tmp_path), subject.data[0])["x"]["expert_number"].values.tolist() == [[1], [5]]
