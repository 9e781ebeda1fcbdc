"""`vs.Grad`, against plain autograd through plain hooks, one unpadded sample at a time."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import families
from support.oracle import picture
from support.planning import assert_alike
from support.sites import PARTS, hooked
from support.subjects import shared
from vlmscope import Edit, Grad, Graph, Read, Sweep, ops, tokens

ANSWER = Read("logits", tokens.last, ops.LogitDiff(100, 200))


def outcome_of(subject):
    """A read, and the same number from the oracle's output."""
    if subject.oracle.is_vlm:
        return ANSWER, lambda output: output[100] - output[200]
    vector = subject.vector("vision.norm") / 5
    return Read("vision.norm", tokens.at(0), ops.Dot(vector)), lambda output: output @ vector


def any_hook(oracle, site, fn):
    return hooked(oracle, site, fn) if site.rpartition(".")[2] in PARTS else oracle.hook(site, fn)


def autograd(subject, site, row, edits=()):
    """The gradient at each call of the site's module. `edits` are pairs of a site and a function."""
    offsets = []

    def tap(hidden):
        offsets.append(torch.zeros_like(hidden, requires_grad=True))
        return hidden + offsets[-1]

    with ExitStack() as stack:
        # A hook that finds its module by a pass of its own comes first, so that the edits do not see that pass.
        for where, fn in [(site, tap), *edits]:
            stack.enter_context(any_hook(subject.oracle, where, fn))
        value = outcome_of(subject)[1](subject.oracle.differentiable(subject.inputs(row)))
    return torch.autograd.grad(value, offsets, materialize_grads=True)


def flattened(site, calls):
    """In the order of a read, which has the tiles before the heads."""
    if site.endswith("scores"):
        calls = calls[0].unbind(1) if calls[0].shape[1] > 1 else calls
    elif not site.endswith("pattern"):
        calls = [torch.cat(calls, dim=-2)]
    return torch.cat([call.flatten() for call in calls]).numpy()


def real(read):
    return read.values[~np.isnan(read.values)]


@vs.op
def bend(hidden):
    return hidden + hidden.sin() / 2


def test_gradients_equal_autograd_in_a_padded_batch_and_under_edits(subject):
    parts = ["", ".attn", ".heads", ".pattern", ".mlp", *(f".{part}" for part in PARTS if part != "result")]
    sites = [block + part for block in dict.fromkeys(["vision.1", subject.site]) for part in parts]
    sites += ["vision.embed", "projector", "llm.embed"] if subject.oracle.is_vlm else ["vision.embed"]
    sites = ["vision.1", f"{subject.site}.heads", f"{subject.site}.neurons"] if subject.is_real else sites
    edited = ["vision.0.mlp", "llm.3.attn" if subject.oracle.is_vlm else "vision.2.attn"]
    grads = {site: Grad(site, of="answer") for site in sites}
    graph = Graph(Edit(edited, tokens.all, bend), answer=outcome_of(subject)[0], **grads)
    result = subject.model.run(graph, subject.data[:2])
    for number, site in enumerate(sites):
        row, edits = number % 2, [(where, lambda hidden: hidden + hidden.sin() / 2) for where in edited]
        expected = flattened(site, autograd(subject, site, row, edits))
        assert np.abs(expected).max() > 1e-5, site
        np.testing.assert_allclose(real(result[site][row]), expected, atol=1e-4 * np.abs(expected).max(), err_msg=site)


@pytest.mark.parametrize("name", [*families.VLMS, *families.ENCODERS])
def test_planned_gradients_equal_plain_ones(name):
    """Rows share a picture, points are stacked, and the second call starts from the cache."""
    subject = shared(name)
    last = subject.model.sites(f"{subject.site.partition('.')[0]}.-1")[0]
    data = subject.data[[0, 0, 0, 1]].assign(prompt=["A cat.", "A cat.", "A dog. What is this?", "A cat."])
    doses, read = Sweep("dose", [0, 1, 3]), tokens.at(-1 if subject.oracle.is_vlm else 0)
    for early in ([], ["vision.1"]):
        graph = Graph(
            Edit(Sweep("at", [subject.site, f"{last}.attn"]), tokens.all, ops.Add(subject.vector(last) / 5, doses)),
            answer=outcome_of(subject)[0],
            whole=Grad([*early, subject.site], subject.seen if not early else tokens.all, of="answer"),
            tail=Grad(f"{last}.heads", read, ops.TimesActivation() >> ops.Sum("feature"), of="answer"),
        )
        plain = subject.model.run(graph, data, planner=False, batch_size=1)
        for _ in range(1 if early else 2):
            assert_alike(subject.model.run(graph, data), plain, atol=10 * subject.tolerance)


def require_pixels(subject):
    if subject.oracle.hf.config.model_type == "gemma4":
        with pytest.raises(ValueError, match="not known which pixels"):
            subject.model.sites("pixels")
        pytest.skip("Its patches are embedded by a linear layer, so it has no such site.")


def test_the_gradient_at_the_pixels_is_autograds_patch_by_patch(subject):
    require_pixels(subject)
    outcome, of_output = outcome_of(subject)
    graph = Graph(answer=outcome, gradient=Grad("pixels", of="answer"), pixels=Read("pixels"))
    result, inputs = subject.model.run(graph, subject.data[:2]), subject.inputs(1)
    pixels = inputs["pixel_values"].requires_grad_()
    (expected,) = torch.autograd.grad(of_output(subject.oracle.differentiable(inputs)), pixels)
    found, scale = real(result["gradient"][1]), float(expected.abs().max())
    largest = [np.sort(np.ravel(values))[-50:] for values in (found, expected)]
    np.testing.assert_allclose(*largest, atol=1e-3 * scale)
    product = float((result["gradient"] * result["pixels"])[1].sum())
    assert product == pytest.approx(float((expected * pixels.detach()).sum()), abs=0.02 * scale, rel=1e-3)


def test_each_token_has_its_own_pixels(subject):
    """An edit of some tokens' pixels changes those tokens' embeddings, and no others."""
    require_pixels(subject)
    edit = Edit("pixels", tokens.box(0, 0, 0.6, 0.4), ops.Add(ramp(subject)))
    graph = Graph(everything=Read("vision.embed"), chosen=Read("vision.embed", edit.tokens))
    plain, edited = (subject.model.run(one, subject.data) for one in (graph, Graph(edit) + graph))
    moved = abs(edited["everything"] - plain["everything"]).max("feature") > 1e-4
    for row in range(len(subject.data)):
        chosen = plain["chosen"]["position"].values[row]
        assert np.flatnonzero(moved[row]).tolist() == chosen[chosen >= 0].tolist()


def ramp(subject):
    width = subject.model.run(Graph(x=Read("pixels", tokens.at(1))), subject.data[0])["x"].sizes["feature"]
    return torch.linspace(-1, 2, width)


def test_a_heads_result_has_the_slope_of_its_edit(subject):
    site, vector = f"{subject.site}.result", subject.vector(subject.site)
    outcome, data = outcome_of(subject)[0], subject.data[:1]
    slope = Grad(site, tokens.all, ops.Dot(vector) >> ops.Sum(), heads=1, of="answer")
    edit = Edit(site, tokens.all, ops.Add(vector, Sweep("step", [-1e-3, 1e-3])), heads=1)
    expected = subject.model.run(Graph(edit, answer=outcome), data)["answer"].diff("step").item() / 2e-3
    found = subject.model.run(Graph(answer=outcome, slope=slope), data)["slope"].item()
    assert found == pytest.approx(expected, rel=0.03, abs=0.02)


def test_attribution_is_the_gradient_times_the_donors_difference(llava):
    data = vs.Samples(image=[picture(40, 40, seed) for seed in range(2)], prompt=["A cat.", "What is this?"])
    donors, site = data.assign(image=[picture(40, 40, seed) for seed in (5, 6)]), "llm.*.heads"
    reduced = ops.Attribution(donors) >> ops.Sum("token", "feature")
    graph = Graph(answer=ANSWER, g=Grad(site, of="answer"), h=Read(site), by_head=Grad(site, op=reduced, of="answer"))
    found, theirs = llava.model.run(graph, data), llava.model.run(Graph(h=Read(site)), donors)["h"]
    llava.assert_same(found["by_head"], (found["g"] * (theirs - found["h"])).sum(["token", "feature"]))


def test_one_pass_serves_several_outcomes(llava):
    swept = Read("logits", tokens.last, ops.LogitDiff(Sweep("id", [100, 7]), 200))
    norm = Read("llm.2", tokens.all, ops.Norm() >> ops.Mean())
    both = Graph(a=swept, b=norm, of_a=Grad("llm.1", of="a"), of_b=Grad("llm.1", of="b"))
    found = llava.model.run(both, llava.data)
    for name, read, together in [("a", ANSWER, found["of_a"][:, 0]), ("b", norm, found["of_b"][:, 1])]:
        llava.assert_same(together, llava.model.run(Graph(**{name: read}, x=Grad("llm.1", of=name)), llava.data)["x"])
    llava.assert_different(*np.nan_to_num(found["of_a"].values).swapaxes(0, 1))


def test_a_gradient_flows_through_a_ref(llava):
    def dosed(hidden):
        return hidden + seen[0][0, -1].norm() * vector

    vector, seen = llava.vector("llm.2") / 9, []
    graph = Graph(
        Edit("llm.2", tokens.all, ops.Add(vector, vs.Ref("size"))),
        size=Read("llm.1", tokens.last, ops.Norm()),
        answer=ANSWER,
        x=Grad("llm.0", of="answer"),
    )
    (expected,) = autograd(llava, "llm.0", 0, [("llm.1", seen.append), ("llm.2", dosed)])
    llava.assert_same(llava.model.run(graph, llava.data[0])["x"], expected)


def test_no_weight_gets_a_gradient_and_the_backward_pass_stops_at_the_site(llava):
    hf, tracked = llava.oracle.hf, []
    with ExitStack() as stack:
        for block in hf.get_submodule(llava.case.paths["llm"].blocks):
            stack.enter_context(block.register_forward_hook(lambda *call: tracked.append(call[2].requires_grad)))
        with torch.inference_mode():
            edit = Edit("llm.3", tokens.all, ops.ProjectOut(llava.vector("llm.3")))
            graph = Graph(edit, answer=ANSWER, x=Grad("llm.2.mlp", tokens.last, of="answer"))
            assert llava.model.run(graph, llava.data[0])["x"].std() > 0
    assert tracked[-4:] == [False, False, True, True]  # The check against finite differences comes first.
    assert all(weight.grad is None and weight.requires_grad for weight in hf.parameters())


def test_tokens_can_be_chosen_by_a_gradient(llava):
    saliency = Grad("llm.0", tokens.visual, ops.Norm(), of="answer")
    graph = Graph(answer=ANSWER, saliency=saliency, top=Read("llm.1", tokens.top(vs.Baseline("saliency"), 2)))
    found = llava.model.run(graph, llava.data[0])
    by_size = found["saliency"]["position"].values[0][np.argsort(-found["saliency"].values[0])]
    assert set(found["top"]["position"].values[0]) == set(by_size[:2])


def test_a_graph_of_gradients_saves_and_stores(llava, tmp_path):
    graph = Graph(answer=ANSWER, x=Grad("llm.*", tokens.last, ops.Attribution(0) >> ops.Sum("feature"), of="answer"))
    graph.save(tmp_path / "graph")
    assert Graph.load(tmp_path / "graph") == graph
    assert_alike(llava.model.run(graph, llava.data, store=tmp_path / "store"), llava.model.run(graph, llava.data))


@vs.op
def detached(hidden):
    return hidden.detach()


@pytest.mark.parametrize(
    ("reads", "message"),
    [
        ({"x": Grad("llm.1", of="anwser")}, r"must name a vs.Read. The graph's are \['answer'\]"),
        ({"x": Grad("llm.1", of="y"), "y": Read("logits", tokens.last)}, "one number for each sample"),
        ({"x": Grad("llm.1", of="y"), "y": Read("llm.2", tokens.last, detached)}, "one number for each sample"),
        ({"x": Grad("llm.1", of="y"), "y": Read("llm.2:", tokens.last, ops.Norm())}, "a read of one site"),
        ({"x": Grad("llm.2", of="y"), "y": Read("llm.1", tokens.last, ops.Norm())}, "is read earlier"),
        ({"x": Grad("llm.1", of="y"), "y": Read("llm.2", tokens.last, detached >> ops.Norm())}, "has no gradient"),
        ({"x": Read("llm.1", op=ops.TimesActivation())}, "belongs in a vs.Grad"),
        ({"x": Grad("llm.1", tokens.last, of="answer"), "y": Read("llm.2", op=ops.Dot(vs.Ref("x")))}, "is a gradient"),
    ],
)
def test_what_has_no_gradient_is_refused(llava, reads, message):
    with pytest.raises(ValueError, match=message):
        llava.model.run(Graph(answer=ANSWER, **reads), llava.data)
    assert all(weight.requires_grad for weight in llava.oracle.hf.parameters())


def test_a_discovered_model_has_gradients():
    subject = shared("qwen3_vl_moe")
    found = subject.model.run(Graph(answer=ANSWER, x=Grad("vision.1", of="answer")), subject.data[0])["x"]
    subject.assert_same(real(found), flattened("vision.1", autograd(subject, "vision.1", 0)))


def test_gradients_are_laid_out_for_select(llava):
    data = llava.data[:2]
    hidden, gradient = llava.model.gradients("llm.1", ANSWER, data)["llm.1"]
    assert hidden.shape == gradient.shape == (*llava.model.encode(data)["input_ids"].shape, 32)
    for row, own in enumerate(llava.model.select("llm.1", tokens.all, data).read(gradient)):
        llava.assert_same(own, autograd(llava, "llm.1", row)[0][0])


def test_a_gradient_that_is_zero_by_construction_is_refused_as_the_edit_is(idle):
    for node in ({"x": Grad("llm.3", tokens.visual, of="answer")}, {"x": Grad("llm.1", tokens.response, of="answer")}):
        with pytest.raises(ValueError, match="zero by construction"):
            idle.model.run(Graph(answer=ANSWER, **node), idle.data.assign(response="A cat."))


def test_a_gradient_flows_through_a_ref_into_its_own_sweep_point(vlm):
    graph = Graph(
        Edit("llm.2", tokens.last, ops.Add(vs.Ref("mean"), vs.Sweep("scale", [0.5, 1, 2]))),
        mean=Read("llm.1", tokens.visual, ops.Mean()),
        answer=Read("logits", tokens.last, ops.LogitDiff(10, 11)),
        slope=Grad("llm.0", tokens.visual, of="answer"),
    )
    swept = vlm.model.run(graph, vlm.data[:2])["slope"]
    for number, point in enumerate(graph.points()):
        vlm.assert_same(swept[:, number], vlm.model.run(point, vlm.data[:2])["slope"])
