"""Learned arguments: their gradients, and `model.fit`."""

import numpy as np
import pytest
import torch

import vlmscope as vs
from support.oracle import picture
from support.planning import counted
from support.subjects import shared
from vlmscope import Edit, Graph, Learn, Read, ops, tokens

ANSWER = Read("logits", tokens.last, ops.LogitDiff(100, 200))
DATA = vs.Samples(image=[picture(40, 40, seed) for seed in range(10)], prompt=["A cat.", "What is this?"] * 5)


@vs.op
def scaled(hidden, by):
    return hidden * by


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (ops.Add, (6,)),
        (lambda w: ops.Add(torch.ones(6), w), ()),
        (ops.ProjectOut, (2, 6)),
        (lambda w: ops.ProjectOut(torch.ones(6), center=w), (6,)),
        (lambda w: ops.Patch(torch.ones(3, 6), w), (2, 6)),
        (ops.Patch, (3, 6)),
        (ops.Replace, (6,)),
        (ops.Dot, (6,)),
        (lambda w: ops.Einsum("t d, d -> t", w), (6,)),
        (scaled, (6,)),
    ],
)
def test_ops_keep_their_arguments_gradients(make, shape):
    generator = torch.Generator().manual_seed(0)
    hidden, argument = (torch.randn(size, generator=generator, dtype=torch.float64) for size in ((3, 6), shape))
    assert torch.autograd.gradcheck(lambda w: make(w)(hidden), argument.requires_grad_())


def test_orthonormal_rows_have_a_finite_gradient():
    basis = torch.eye(6)[:2].requires_grad_()
    ops.ProjectOut(basis)(torch.arange(6.0)).square().sum().backward()
    assert basis.grad.isfinite().all() and basis.grad.any()


def test_an_edited_model_passes_gradients_to_an_argument_and_follows_its_steps(llava):
    vector, inputs = torch.zeros(32, requires_grad=True), llava.inputs(0)
    edited = llava.model.edited(Graph(Edit("llm.1", tokens.all, ops.Add(vector))))
    for _ in range(2):
        with edited as hf:
            (found,) = torch.autograd.grad(hf(**inputs).logits[0, -1, 5], vector)
        with llava.oracle.hook("llm.1", lambda hidden: hidden + vector):
            output = llava.oracle.differentiable(inputs)
        llava.assert_same(found, torch.autograd.grad(output[5], vector)[0])
        llava.assert_same(edited.run(Graph(x=llava.output), llava.data[0])["x"][0], output.detach())
        vector.data += found


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "mllama", "blip-2", "vit"])
@pytest.mark.parametrize("site", ["vision.1", None])
def test_fit_takes_the_steps_of_a_hand_written_loop(name, site):
    """With all rows in one batch, some of them equal, and donors."""
    subject = shared(name)
    site = site or subject.site
    rows, start = [0, 0, 1], torch.stack([subject.vector(site, seed) for seed in (1, 2)])
    data, donor = subject.data[rows], 3 * subject.vector(site, 3)
    target = 5 if subject.oracle.is_vlm else 0
    loss = Read(subject.output.site, subject.output.tokens, pick(target))
    graph = Graph(Edit(site, tokens.all, ops.Patch(donor, Learn(start))))
    fitted = subject.model.fit(graph, data, loss, epochs=3, learning_rate=0.01)

    rows_of_basis, losses = start.clone().requires_grad_(), []
    optimiser = torch.optim.Adam([rows_of_basis], 0.01 * float(start.square().mean().sqrt()), eps=1e-12)
    for _ in range(3):
        projector = torch.linalg.pinv(rows_of_basis) @ rows_of_basis
        with subject.oracle.hook(site, lambda hidden, p=projector: hidden + (donor - hidden) @ p):
            losses.append(torch.stack([subject.oracle.differentiable(subject.inputs(r))[target] for r in rows]).mean())
        (rows_of_basis.grad,) = torch.autograd.grad(losses[-1], rows_of_basis)
        optimiser.step()
    np.testing.assert_allclose(fitted.training["train"], torch.stack(losses).detach(), atol=20 * subject.tolerance)
    assert losses[-1] < losses[0]


@vs.op
def pick(hidden, feature):
    return hidden[:, feature]


def steering(**options):
    return Graph(Edit("llm.1", tokens.last, ops.Add(Learn(**options))), answer=ANSWER)


def test_a_learned_vector_steers_and_the_graph_saves(llava, tmp_path):
    fitted = llava.model.fit(steering(initial=torch.zeros(32)), DATA, "answer", maximize=True, epochs=10)
    fitted.save(tmp_path)
    plain, steered = (llava.model.run(graph, DATA)["answer"] for graph in (Graph(answer=ANSWER), Graph.load(tmp_path)))
    assert (steered > plain + 1).all()
    assert all(weight.grad is None and weight.requires_grad for weight in llava.oracle.hf.parameters())
    assert "replay" not in {kind for kind, _ in llava.model.cache._entries}


def test_the_seed_decides_and_the_cache_does_not(llava):
    def vector(seed):
        return llava.model.fit(steering(shape=32), DATA, "answer", epochs=3, batch_size=3, seed=seed).edits[0].op.vector

    state, first = torch.get_rng_state(), vector(0)
    llava.assert_same(vector(0), first)
    llava.assert_different(vector(1), first)
    limit, llava.model.cache.limit = llava.model.cache.limit, 0
    try:
        np.testing.assert_allclose(vector(0), first, atol=1e-3)
    finally:
        llava.model.cache.limit = limit
    assert torch.equal(state, torch.get_rng_state())


def test_training_stops_early_and_keeps_the_epoch_that_validates_best(llava):
    """The validation rows want the opposite of the training rows, and the test row could not run."""
    data = DATA.assign(split=["train"] * 6 + ["val"] * 3 + ["test"], sign=[1] * 6 + [-1] * 3 + [None])
    graph = steering(initial=torch.zeros(32))
    loss = Read("logits", tokens.last, ops.LogitDiff(100, 200) >> scaled(vs.Column("sign")))
    fitted = llava.model.fit(graph, data, loss, patience=2)
    assert fitted.training.index.tolist() == [1, 2, 3]
    kept = -float(llava.model.run(fitted, data[6:9])["answer"].mean())
    assert kept == pytest.approx(fitted.training["validation"][1], abs=1e-4)


def test_later_epochs_run_only_what_follows_the_learned_edit(llava):
    def blocks_run(epochs):
        llava.model.cache.clear()
        with counted(llava) as seen:
            llava.model.fit(graph, DATA[:4], ANSWER, epochs=epochs)
        return [length for _, length in seen["llm"]]

    graph = Graph(Edit("llm.1", tokens.last, ops.Patch(DATA[4:8], Learn(shape=(2, 32)))))
    once, twice = blocks_run(1), blocks_run(2)
    # Two blocks on one token, for the step and for its check.
    assert twice[len(once) :] == [1] * 4


def test_a_step_is_divided_when_memory_runs_out(llava):
    def run_out(module, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError("out of memory")

    options = {"graph": steering(initial=torch.ones(32)), "data": DATA, "loss": "answer", "epochs": 2}
    whole = llava.model.fit(**options)
    with llava.oracle.hf.get_submodule("model.language_model.layers.3").register_forward_pre_hook(run_out):
        np.testing.assert_allclose(llava.model.fit(**options).training, whole.training, atol=1e-4)


@pytest.mark.parametrize(
    ("graph", "loss", "message"),
    [
        (Graph(answer=ANSWER), "answer", "nothing to train"),
        (steering(shape=32), "anwser", r"one of the names \['answer'\]"),
        (steering(shape=31), "answer", "width 31"),
        (steering(shape=(2, 32)), "answer", "this is a subspace"),
        (steering(shape=32), Read("logits", tokens.last), "one number for each sample"),
        (steering(shape=32), Read("llm.0", tokens.last, ops.Norm()), "cannot change any result"),
        (steering(shape=32) + Graph(x=Read("llm.2", op=ops.Dot(Learn(shape=32)))), "answer", "cannot be trained"),
        (Graph(Edit("llm.1", op=ops.Add(vs.Sweep("start", [Learn(shape=32)])))), ANSWER, "graph.points"),
    ],
)
def test_what_cannot_be_fitted_is_refused(llava, graph, loss, message):
    with pytest.raises(ValueError, match=message):
        llava.model.fit(graph, DATA, loss)


def test_a_graph_must_be_fitted_before_it_runs(llava):
    for use in (lambda graph: llava.model.run(graph, DATA), llava.model.edited):
        with pytest.raises(ValueError, match=r"model\.fit"):
            use(steering(shape=32))
