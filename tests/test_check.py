"""`vlmscope check` must fail where something is broken on purpose, and a gradient that is wrong is refused."""

from unittest import mock

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from typer.testing import CliRunner

import vlmscope as vs
from support import tiny
from support.oracle import picture
from vlmscope import Grad, Graph, Read, ops, tokens
from vlmscope.anatomy.families import encoders
from vlmscope.anatomy.geometry import WHOLE
from vlmscope.check import _geometry_holds, check
from vlmscope.cli import app
from vlmscope.engine.runtime import features, resume, sites

DATA = vs.Samples(image=picture(60, 40, 0), prompt="What is this?")
ANSWER = Read("logits", tokens.last, ops.LogitDiff(5, 6))


def failures(model):
    return {verdict.name: verdict.detail for verdict in check(model) if verdict.passed is False}


def with_result(module, name, change):
    function = getattr(module, name)
    return mock.patch.object(module, name, lambda *args: change(function(*args)))


def in_reverse(outputs):
    for output in outputs.values():
        output.pooler_output = tuple(part.flip(-2) for part in output.pooler_output)
    return outputs


BREAKAGES = {
    "shared images, in the wrong order": lambda: with_result(features, "_encoder_outputs", in_reverse),
    "resuming, with the tokens out of order": lambda: with_result(sites, "joined", lambda hidden: hidden.roll(1, -2)),
    "stacking, with the rows out of order": lambda: with_result(resume, "_repeated", lambda mask: mask.flip(0)),
    "KV reuse, with positions that stand still": lambda: with_result(
        resume, "_fitted_positions", lambda angles: angles[..., :1, :].expand_as(angles)
    ),
    "KV reuse, with one key lost": lambda: with_result(
        resume, "_after", lambda keys: keys.index_fill(-2, torch.tensor([keys.shape[-2] - 2]), 0)
    ),
    "packing, with the positions out of order": lambda: with_result(resume, "packed_positions", lambda at: at.flip(-2)),
    "generation, with the cache of skipped blocks left wrong": lambda: with_result(
        resume, "_unpacked", lambda keys: keys.roll(1, -1)
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("breakage", BREAKAGES)
def test_the_trial_fails_on_each_broken_shortcut(breakage, dtype):
    hf, processor = tiny.idefics3()
    model = vs.wrap(hf.to(dtype), processor)
    with BREAKAGES[breakage]():
        error, allowed = model._planner_error()
    assert error > 3 * allowed


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma4"])
def test_a_sound_model_passes_in_bfloat16_and_one_with_wrong_positions_fails(family):
    hf, processor = getattr(tiny, family)()
    model = vs.wrap(hf.bfloat16(), processor)
    assert failures(model) == {}
    if family != "gemma4":
        with BREAKAGES["KV reuse, with positions that stand still"]():
            assert list(failures(model)) == ["Planned runs equal plain ones"]


class PassesGradientsThrough(torch.autograd.Function):
    """A kernel that has the right forward pass, and a backward pass that takes it for the identity."""

    @staticmethod
    def forward(ctx, hidden):
        return hidden * hidden.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


WITHOUT_BACKWARD = {
    "none": lambda hidden: torch.nn.functional.silu(hidden.detach()),
    "wrong": PassesGradientsThrough.apply,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backward", WITHOUT_BACKWARD)
def test_a_gradient_through_a_layer_with_no_true_backward_is_refused(backward, dtype):
    def gradient_at(site):
        return model.run(Graph(y=ANSWER, x=Grad(site, tokens.last, of="y")), DATA)["x"]

    hf, processor = tiny.llava()
    model = vs.wrap(hf.to(dtype), processor)
    expected = gradient_at("llm.2")
    gradient_at("llm.0")
    with mock.patch.object(hf.model.language_model.layers[2].mlp.act_fn, "forward", WITHOUT_BACKWARD[backward]):
        with pytest.raises(ValueError, match=r"backward pass of llm\.2 is .* off a finite difference"):
            gradient_at("llm.0")
        with pytest.raises(ValueError, match=r"backward pass of llm\.2"):
            model.fit(Graph(vs.Edit("llm.0", tokens.last, ops.Add(vs.Learn(shape=(32,))))), DATA, ANSWER)
        np.testing.assert_allclose(gradient_at("llm.2"), expected, atol=0.05)
    gradient_at("llm.0")


def detaching_late_tokens(module, args, output):
    return torch.cat([output[:, :10], output[:, 10:].detach()], dim=1)


@pytest.mark.parametrize(
    "detach",
    [
        lambda block: block.register_forward_hook(lambda _, args, output: args[0] + (output - args[0]).detach()),
        lambda block: block.mlp.register_forward_hook(detaching_late_tokens),
        lambda block: setattr(block.mlp, "act_fn", type("Late", (torch.nn.SiLU,), {"forward": silu_of_late_tokens})()),
    ],
)
@pytest.mark.parametrize("has_other_hook", [False, True])
def test_a_hook_or_patch_that_detaches_a_part_is_refused(detach, has_other_hook):
    hf, processor = tiny.llava()
    if has_other_hook:
        hf.model.language_model.layers[3].register_forward_hook(lambda *_: None)
    detach(hf.model.language_model.layers[1])
    with pytest.raises(ValueError, match=r"backward pass of llm\.1 is"):
        vs.wrap(hf, processor).run(Graph(y=ANSWER, x=Grad("llm.0", of="y")), DATA)


def silu_of_late_tokens(self, hidden):
    return detaching_late_tokens(None, None, torch.nn.functional.silu(hidden))


def test_a_hook_that_fits_only_the_users_own_batch_is_checked_on_that():
    hf, processor = tiny.llava()
    model, data = vs.wrap(hf, processor), DATA[[0, 0]].assign(prompt=["A cat. " * 9, "A dog. " * 9])
    factors = torch.rand(*model.encode(data)["input_ids"].shape, 1, generator=torch.Generator().manual_seed(0))
    hf.model.language_model.layers[1].register_forward_hook(
        lambda _, args, output: output * factors.view_as(output[..., :1])
    )
    assert model.run(Graph(y=ANSWER, x=Grad("llm.0", tokens.last, of="y")), data)["x"].any()


def test_the_command_fails_on_a_layer_with_no_backward(tmp_path):
    hf, processor = tiny.llava()
    for part in (hf, processor):
        part.save_pretrained(tmp_path)
    norm = type(hf.model.language_model.norm)
    with mock.patch.object(norm, "forward", torch.no_grad()(norm.forward)):
        result = CliRunner().invoke(app, ["check", str(tmp_path)])
    failed = [line for line in result.output.splitlines() if line.startswith("FAILED")]
    assert result.exit_code == 1 and len(failed) == 1 and "finite difference" in failed[0]


def compressed(scheme, folder):
    widths = {"hidden_size": 128, "intermediate_size": 128}
    with mock.patch.dict(tiny.TEXT, widths, num_attention_heads=16):
        hf, processor = tiny.llava()
    ignore = ["lm_head", "re:.*vision_tower.*", "re:.*projector.*"]
    apply_quantization_config(hf, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=ignore))
    for module in hf.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.fill_(module.weight.abs().max().item() / (7 if scheme == "W4A16" else 448))
    compressor = ModelCompressor.from_pretrained_model(hf)
    compressor.compress_model(hf)
    for part in (hf, processor):
        part.save_pretrained(folder)
    compressor.update_config(folder)
    return vs.load(folder)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "W4A16"])
def test_a_compressed_checkpoint_runs_at_once_and_has_true_gradients_or_none(scheme, tmp_path):
    model = compressed(scheme, tmp_path)
    found = model.run(Graph(x=Read("logits", tokens.last)), DATA)
    with pytest.raises(ValueError, match="those are quantised"):
        model.run(Graph(x=Read("llm.1.result")), DATA)
    with torch.no_grad():
        np.testing.assert_allclose(found["x"][0], model.hf_model(**model.encode(DATA)).logits[0, -1], atol=1e-4)
    graph = Graph(y=ANSWER, x=Grad("llm.0", tokens.visual, ops.Norm(), of="y"))
    if scheme == "W4A16":
        assert (model.run(graph, DATA)["x"] > 0).all()
    else:
        with pytest.raises(ValueError, match="no true gradient"):
            model.run(graph, DATA)


def test_a_geometry_that_ignores_a_centre_crop_fails(monkeypatch):
    photo = picture(640, 300, 0)
    assert _geometry_holds(vs.wrap(*tiny.llava()), photo)[0]
    monkeypatch.setattr(encoders, "covered", lambda *_: WHOLE)
    assert _geometry_holds(vs.wrap(*tiny.llava()), photo)[0] is False
