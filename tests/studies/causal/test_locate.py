"""The logit lens, causal tracing and attention knockout, against plain hooks and masks."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import vlmscope as vs
from support.oracle import picture, token_text
from support.subjects import shared
from vlmscope import Read, ops, studies, tokens
from vlmscope.studies.causal.regions import draw_cells

ANSWER = ops.LogitDiff(10, 11)
CLEAN = vs.Samples(image=[picture(64, 64, n) for n in range(3)], prompt="What is this?")
OTHER = CLEAN.assign(image=[picture(64, 64, n) for n in range(3, 6)])


def answer(subject, data):
    with torch.no_grad():
        return float(
            subject.model.hf_model(**subject.model.encode(data)).logits[0, -1, 10:12] @ torch.tensor([1.0, -1])
        )


def blocks(subject):
    return subject.model.hf_model.get_submodule(subject.oracle.paths["llm"].blocks)


def output_of(subject, block, data):
    seen = []
    with blocks(subject)[block].register_forward_hook(lambda module, args, output: seen.append(output.clone())):
        answer(subject, data)
    return seen[0]


def kinds(subject):
    return subject.model.token_table("llm.0", CLEAN[0])["kind"].to_numpy()


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3"])
def test_the_lens_is_the_head_of_the_norm_of_each_block(name):
    subject = shared(name)
    hf, tokenizer = subject.model.hf_model, subject.model.processor.tokenizer
    lens = studies.logit_lens(subject.model, CLEAN[0], ["llm.3", "llm.0"], words=" Yes")
    for block in (0, 3):
        hidden = output_of(subject, block, CLEAN[0])[0, kinds(subject) == "visual"]
        expected = hf.lm_head(hf.get_submodule(subject.oracle.paths["llm"].norm)(hidden)).log_softmax(-1).detach()
        at = {"picture": "own", "site": f"llm.{block}"}
        subject.assert_same(lens.log_prob.sel(at), expected.max(-1).values)
        subject.assert_same(lens.asked.sel(at), expected[:, tokenizer.encode(" Yes", add_special_tokens=False)[0]])
        assert lens.word.sel(at).values.tolist() == [token_text(tokenizer, token) for token in expected.argmax(-1)]
    assert "Yes gains most" in lens.sentence and len(lens.plot().axes) == 3


def test_the_lens_writes_no_word_that_a_grey_picture_gives(vlm):
    grey = studies.logit_lens(vlm.model, CLEAN[0].assign(image=np.full((64, 64, 3), 128, np.uint8)))
    assert not grey.is_new.any() and not any(ax.texts for ax in grey.plot().axes)
    assert any(ax.texts for ax in studies.logit_lens(vlm.model, CLEAN[0]).plot().axes)


def test_recovery_is_that_of_a_plain_hook(vlm):
    trace = studies.causal_tracing(vlm.model, CLEAN, OTHER, ANSWER, ["llm.0", "llm.2"])
    visual, gains, wholes = torch.tensor(kinds(vlm) == "visual")[:, None], [], []
    for n in range(3):
        low, donor = answer(vlm, OTHER[n]), output_of(vlm, 2, CLEAN[n])
        with blocks(vlm)[2].register_forward_hook(lambda m, a, out, donor=donor: torch.where(visual, donor, out)):
            gains.append(answer(vlm, OTHER[n]) - low)
        wholes.append(answer(vlm, CLEAN[n]) - low)
    found = trace.recovery["patched"].loc["llm.2", "image"]
    assert found == pytest.approx(np.sign(wholes) @ gains / np.abs(wholes).sum(), abs=1e-3)
    assert set(trace.recovery) == {"patched", "control", "attributed"}
    assert trace.plot(plt.subplots(1, 4)[1]).axes[3].get_xlabel() == "patching"


@pytest.mark.parametrize(
    ("name", "sites"),
    [("idefics3", ["vision.1", "llm.embed", "llm.1.mlp"]), ("qwen3_vl", "llm.:3"), ("vit", "vision.:2")],
)
@pytest.mark.usefixtures("any_difference")
def test_attribution_agrees_with_patching_where_the_difference_is_small(name, sites):
    subject, faint = shared(name), np.asarray(CLEAN.cells("image")[0]) // 2 + 60
    clean = vs.Samples(image=faint + np.random.default_rng(0).integers(0, 3, faint.shape, np.uint8), prompt="What?")
    read = ANSWER if subject.oracle.is_vlm else Read("vision.norm", tokens.cls, ops.Dot(subject.vector("vision.0")))
    trace = studies.causal_tracing(subject.model, clean, clean.assign(image=faint), read, sites, regions=(1, 2))
    assert trace.agreement["pearson"] > 0.99 and trace.agreement["slope"] == pytest.approx(1, abs=0.1)
    assert torch.is_grad_enabled() and all(weight.grad is None for weight in subject.model.hf_model.parameters())


def test_only_the_region_that_differs_recovers_the_answer(vlm):
    changed = np.array(CLEAN.cells("image")[0])
    changed[:24, 40:] = 255 - changed[:24, 40:]
    trace = studies.causal_tracing(
        vlm.model, CLEAN[0], CLEAN[0].assign(image=changed), ANSWER, "vision.embed", regions=(2, 2)
    )
    np.testing.assert_allclose(trace.recovery["patched"].iloc[0], [0, 1, 0, 0], atol=0.01)
    drawn = trace.plot_regions().axes[0].images[1].get_array()
    assert drawn[10, 50] > 0.9 > drawn[50, 10]
    with pytest.raises(ValueError, match="no difference to follow"):
        studies.causal_tracing(vlm.model, CLEAN, CLEAN, ANSWER)


def test_a_knockout_is_a_mask_on_the_scores(vlm):
    found = studies.attention_knockout(vlm.model, CLEAN[0], ANSWER, OTHER[0], window=2, stride=2).table
    visual, size = torch.tensor(kinds(vlm) == "visual"), len(kinds(vlm))
    mask = torch.ones(size, size, dtype=torch.bool).tril()
    mask[-1, visual] = False

    def masked(module, args, kwargs):
        return args, kwargs | {"attention_mask": mask[None, None]}

    whole, (first, second) = answer(vlm, CLEAN[0]) - answer(vlm, OTHER[0]), blocks(vlm)[2:]
    with (
        first.register_forward_pre_hook(masked, with_kwargs=True),
        second.register_forward_pre_hook(masked, with_kwargs=True),
    ):
        left = answer(vlm, CLEAN[0]) - answer(vlm, OTHER[0])
    (lost,) = found.query("route == 'image to last token' and first == 2 and last == 3")["value"]
    assert lost == pytest.approx(1 - left / whole, abs=1e-3)


def test_cutting_every_route_in_every_block_loses_the_whole_picture(vlm):
    routes = {"all": (tokens.visual, ~tokens.visual & tokens.after(tokens.at(0)))}
    found = studies.attention_knockout(vlm.model, CLEAN, ANSWER, routes=routes, window=4)
    assert found.table["value"].tolist() == pytest.approx([1], abs=1e-3) and "100% in blocks 0 to 3" in found.sentence
    assert len(found.plot().axes) == 2


@pytest.mark.parametrize(
    ("name", "site"), [("ovis2", "projector"), ("blip-2", "vision.norm"), ("mllama", "vision.embed")]
)
def test_a_gradient_is_the_slope_of_a_small_edit(name, site):
    subject, outcome = shared(name), Read("logits", tokens.last, ANSWER)
    selected = subject.model.select(site, tokens.visual, CLEAN[0])
    (gradient,) = selected.read(subject.model.gradients(site, outcome, CLEAN[0])[site][1])
    vector = gradient.sum(0) / gradient.sum(0).norm()
    edit = vs.Edit(site, tokens.visual, ops.Add(vector, vs.Sweep("step", [-1e-3, 1e-3])))
    slope = subject.model.run(vs.Graph(edit, x=outcome), CLEAN[0])["x"].diff("step").item() / 2e-3
    assert slope == pytest.approx(gradient.sum(0).norm().item(), rel=0.03)


def test_no_control_and_no_question_are_made_up(vlm):
    for other in (CLEAN[[1, 0]], OTHER[[0, 0]]):
        assert "control" not in studies.causal_tracing(vlm.model, CLEAN[:2], other, ANSWER, "llm.0").recovery
    with pytest.raises(ValueError, match="no question follows"):
        studies.attention_knockout(vlm.model, CLEAN.assign(prompt="What is this?<image>"), ANSWER)


def test_regions_are_drawn_over_every_picture_on_a_scale_that_clips_nothing(llava):
    figure = draw_cells(llava.model, llava.data[:2], (1, 2), [2.5, -0.5], "Share", None)
    maps = [ax.images[1] for ax in figure.axes if ax.images]
    assert [image.get_array().shape for image in maps] == [(50, 90), (70, 40)]
    assert all(image.get_clim() == (-2.5, 2.5) for image in maps) and "mean of 2 samples" in figure.get_suptitle()
