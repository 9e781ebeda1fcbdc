"""TransformerLens as both a place to run and an independent judge."""

import re
import sys
from functools import cache

import nnsight
import numpy as np
import pytest
import torch
import xarray as xr

import vlmscope as vs
from support import families
from support.oracle import picture
from support.random_graphs import Dice
from support.subjects import SMOLVLM, VIT, shared
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens

TINY = ["idefics3", "llava", "gemma3", "qwen2_5_vl", "qwen3_vl", "vit"]
REAL = [pytest.param(name, marks=pytest.mark.real) for name in ("real-smolvlm", "real-vit")]


@pytest.fixture(scope="module")
def bridged(tmp_path_factory):
    """Each subject's checkpoint, loaded again by TransformerLens."""
    from transformer_lens.model_bridge import TransformerBridge

    @cache
    def load(name):
        source = {"real-smolvlm": SMOLVLM, "real-vit": VIT}.get(name) or tmp_path_factory.mktemp(name)
        for part in () if "real" in name else families.CASES[name].build():
            part.save_pretrained(source)
        return TransformerBridge.boot_transformers(str(source), device="cpu")

    return load


def run_with_hooks(bridge, inputs, hooks):
    first = inputs.pop("input_ids" if "input_ids" in inputs else "pixel_values")
    with torch.no_grad():
        return bridge.run_with_hooks(first, fwd_hooks=hooks, **inputs)


@pytest.mark.parametrize("name", TINY + REAL)
def test_exported_hooks_give_the_logits_that_the_graph_gives(name, bridged):
    subject, bridge = shared(name), bridged(name)
    model, data, site = subject.model, subject.data[:2], subject.site
    patterns = subject.oracle.is_vlm and "qwen" not in name
    donors = data.assign(image=[picture(90, 50, 7), picture(40, 70, 8)])
    edits = Graph(
        Edit("vision.0", tokens.left(), ops.Patch(donors, dose=0.5)),
        Edit(site, tokens.visual, ops.ProjectOut(vs.Ref("mean"))),
        Edit(f"{site}.mlp", tokens.right(), ops.Add(subject.vector(site))),
        Edit(f"{site}.heads", tokens.all, ops.Zero(), heads=[1]),
        *[Edit("llm.2.pattern", tokens.last, ops.Zero(), keys=tokens.visual)] * patterns,
        mean=Read(site.replace("1", "0"), tokens.visual, ops.Mean()),
    )
    expected = model.run(edits + Graph(output=subject.output), data)["output"].values
    hooks, final = vs.lens.fwd_hooks(vs.wrap(bridge, model.processor) if patterns else model, edits, data), []
    watch = ("ln_final.hook_out", lambda tensor, hook: final.append(tensor))
    logits = run_with_hooks(bridge, model.encode(data), [*hooks, watch])
    subject.assert_same(logits[:, -1] if subject.oracle.is_vlm else final[0][:, 0], expected)
    subject.assert_different(expected, subject.run(data=data))
    if name == "real-vit":
        subject.assert_same(logits, model.hf_model.classifier(torch.tensor(expected)).detach())


@pytest.mark.parametrize("name", TINY)
def test_a_wrapped_bridge_runs_graphs_as_the_plain_model_does(name, bridged):
    subject = shared(name)
    wrapped = vs.wrap(bridged(name), subject.model.processor)
    assert {*wrapped.sites()} == {s for s in subject.model.sites() if not re.search(r"\.([qkv]|scores|result|mid)$", s)}
    assert wrapped.anatomy.fingerprint() == subject.model.anatomy.fingerprint()
    for seed in range(3):
        generating = subject.oracle.is_vlm and seed == 2
        dice = Dice(subject, f"bridge {name} {seed}", generating, wrapped.anatomy)
        options = {"max_new_tokens": 3} if generating else {}
        graph = dice.graph() + Graph(patterns=Read([s for s in wrapped.sites() if s.endswith("1.pattern")][-1]))
        ours, theirs = (
            (m.generate if generating else m.run)(graph, dice.data, **options) for m in (subject.model, wrapped)
        )
        for read in ours:
            xr.testing.assert_allclose(ours[read], theirs[read], atol=1e-4)


@pytest.mark.parametrize("name", TINY)
def test_every_hook_name_holds_what_transformer_lens_caches_under_it(name, bridged):
    subject, bridge = shared(name), bridged(name)
    model, inputs = subject.model, subject.model.encode(subject.data[:2])
    with torch.no_grad():
        theirs = bridge.run_with_cache(inputs.pop("input_ids" if "input_ids" in inputs else "pixel_values"), **inputs)[
            1
        ]
    hooks = [hook for names in model.anatomy.hook_names.values() for hook in names if hook in theirs.cache_dict]
    hooks = [hook for hook in hooks if not hook.endswith("scores")]  # Theirs are masked.
    ours = vs.lens.activation_cache(model, Graph(**{hook: Read(hook) for hook in hooks}), subject.data[:2])
    assert {"blocks.1.hook_resid_post", "blocks.1.attn.hook_z", "blocks.1.attn.hook_pattern"} <= set(hooks)
    assert {"blocks.1.hook_resid_mid", "blocks.1.mlp.hook_post", "blocks.1.hook_mlp_out"} <= set(hooks)
    for hook in hooks:
        assert ours[hook].shape == theirs[hook].shape, hook
        real = ~ours[hook].isnan()
        assert real.float().mean() > 0.4
        np.testing.assert_allclose(ours[hook][real], theirs[hook][real], atol=1e-4, err_msg=hook)
    assert ours["resid_post", 1] is ours["blocks.1.hook_out"]


def test_an_edit_of_the_block_that_llava_takes_its_features_from_reaches_the_projector(bridged):
    subject, bridge = shared("llava"), bridged("llava")
    edit, data = Edit("vision.1", tokens.left(), ops.Zero()), subject.data[:2]
    wrapped = vs.wrap(bridge, subject.model.processor).run(Graph(edit, output=subject.output), data)["output"]
    hooked = run_with_hooks(bridge, subject.model.encode(data), vs.lens.fwd_hooks(subject.model, Graph(edit), data))
    for logits in (wrapped, hooked[:, -1]):
        subject.assert_same(logits, subject.run(edit, data=data))


def test_a_bridge_brings_its_processor_and_keeps_its_hooks(bridged):
    bridge, data = bridged("idefics3"), shared("idefics3").data[:1]
    with bridge.hooks(fwd_hooks=[("blocks.1.hook_resid_post", lambda tensor, hook: 0 * tensor + 3)]):
        assert (vs.wrap(bridge).run(Graph(x=Read("blocks.1.hook_resid_post")), data)["x"] == 3).all()


def test_hook_names_are_sites_of_any_model(vlm):
    assert vlm.model.sites("blocks.*.hook_resid_post") == vlm.model.sites("llm.*")
    assert vlm.model.sites(["blocks.0.hook_resid_pre", "blocks.2.attn.hook_z"]) == ["llm.embed", "llm.2.heads"]
    for name, hook in [
        ("idefics3", "hook_embed"),
        ("gemma3", "blocks.1.attn.hook_q"),
        ("qwen3_vl", "blocks.1.hook_in"),
    ]:
        with pytest.raises(ValueError, match="No site of this model holds exactly"):
            shared(name).model.sites(hook)


@pytest.mark.parametrize(
    ("export", "graph", "message"),
    [
        ("fwd_hooks", Graph(Edit(Sweep("at", ["llm.0", "llm.1"]), op=ops.Zero())), "graph.points"),
        ("fwd_hooks", Graph(Edit("vision.0.pattern", op=ops.Zero())), "discards edits"),
        ("fwd_hooks", Graph(x=Read("llm.0")), "no edits"),
        ("activation_cache", Graph(x=Read("llm.0", tokens.visual)), "whole activations"),
        ("activation_cache", Graph(x=Read("logits")), "no hook at"),
    ],
)
def test_what_transformer_lens_cannot_hold_is_refused(vlm, bridged, export, graph, message):
    with pytest.raises(ValueError, match=message):
        getattr(vs.lens, export)(vlm.model, graph, vlm.data[:2])


def test_a_pattern_edit_that_the_bridge_would_discard_is_refused(bridged):
    subject, graph = shared("qwen2_5_vl"), Graph(Edit("llm.1.pattern", op=ops.Zero()))
    with pytest.raises(ValueError, match="discards edits"):
        vs.lens.fwd_hooks(vs.wrap(bridged("qwen2_5_vl"), subject.model.processor), graph, subject.data[0])


def test_hooks_refuse_another_batch(vlm, bridged):
    hooks = vs.lens.fwd_hooks(vlm.model, Graph(Edit("llm.1", tokens.visual, ops.Zero())), vlm.data[0])
    for rows, message in [([1], "where the token table has"), ([0, 1], "batch of 1")]:
        with pytest.raises(ValueError, match=message):
            run_with_hooks(bridged("idefics3"), vlm.model.encode(vlm.data[rows]), hooks)


def test_without_the_extra_the_error_says_how_to_get_it(vlm, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_lens", None)
    for export in (vs.lens.fwd_hooks, vs.lens.activation_cache):
        with pytest.raises(ImportError, match='pip install "transformer-lens'):
            export(vlm.model, Graph(), vlm.data)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "llava_next"])
def test_ops_and_selectors_work_in_a_trace_of_ones_own(name):
    subject = shared(name)
    model, data, remove = subject.model, subject.data[:2], ops.ProjectOut(subject.vector("vision.1"))
    left, seen = model.select("vision.1", tokens.left(), data), model.select("llm.2", tokens.visual, data)
    traced, found = nnsight.NNsight(model.hf_model), {}
    with torch.no_grad(), traced.trace(**model.encode(data)):
        block = traced.get(left.path)
        block.output = left.edit(block.output, remove)
        hidden = traced.get(seen.path).output
        found.update(means=torch.stack(seen.read(hidden, ops.Mean())), count=seen.mask(hidden).sum())
    graph = Graph(Edit("vision.1", tokens.left(), remove), means=Read("llm.2", tokens.visual, ops.Mean()))
    subject.assert_same(found["means"], model.run(graph, data)["means"])
    assert found["count"] == (model.token_table("llm.2", data)["kind"] == "visual").sum()
    with pytest.raises(ValueError, match=r"model\.encode"):
        seen.mask(torch.zeros(1, 5, 32))
