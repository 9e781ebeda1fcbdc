"""Edges and direct parts, against a model whose heads each get their own copy of the stream, and planted truths."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from scipy.special import roots_sh_legendre

import vlmscope as vs
from support import families, tiny
from support.oracle import picture
from support.planted import planted_path
from support.subjects import shared
from vlmscope import ops, studies, tokens

pytestmark = pytest.mark.usefixtures("any_difference")
ANSWER = ops.LogitDiff(10, 11)
CLEAN = vs.Samples(image=[picture(40, 40, 0), picture(60, 36, 1)], prompt=["What is this?", "Is there a cat ahead?"])
OTHER = CLEAN.assign(image=[picture(40, 40, 2), picture(60, 36, 3)])
KEYS = ["source", "source_unit", "target", "target_unit", "tokens"]


def edge(found, source, source_unit, target, target_unit, group):
    table = found.table.fillna({"source_unit": -1, "target_unit": -1}).set_index(KEYS)
    return table.loc[source, source_unit, target, target_unit, group]


@contextmanager
def second_value_head_reads(block, change):
    """Block 2's second group of values is computed from a stream of its own."""
    seen = []

    def recompute(projection, args, output):
        own = torch.nn.functional.linear(block.input_layernorm.forward(seen[0] + change), projection.weight)
        return torch.cat([output[..., :8], own[..., 8:]], -1)

    with (
        block.input_layernorm.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        block.self_attn.v_proj.register_forward_hook(recompute),
    ):
        yield


def test_an_edge_equals_autograd_and_a_patch_on_a_split_stream(llava, monkeypatch):
    oracle, blocks = llava.oracle, llava.oracle.hf.model.language_model.layers
    inputs = [oracle.encode(data, [0]) for data in (CLEAN, OTHER)]
    clean, other = (oracle.record(one, "llm.embed", "llm.0.heads") for one in inputs)
    is_picture = (inputs[0]["input_ids"] == oracle.hf.config.image_token_id)[..., None]
    heads = clean["llm.0.heads"][0][3] - other["llm.0.heads"][0][3]
    change = is_picture * (heads @ blocks[0].self_attn.o_proj.weight[:, 24:].detach().T)

    def answer(added, dose):
        entry = torch.lerp(other["llm.embed"][0], clean["llm.embed"][0], dose)
        with oracle.hook("llm.embed", lambda _: entry), second_value_head_reads(blocks[2], added):
            output = oracle.differentiable(inputs[1])
        return output[10] - output[11]

    difference = (answer(0, 1.0) - answer(0, 0.0)).item()
    estimate = 0.0
    for dose, weight in zip(*roots_sh_legendre(3), strict=True):
        size = torch.zeros((), requires_grad=True)
        estimate += weight * torch.autograd.grad(answer(size * change, float(dose)), size)[0].item()
    patched = (answer(change, 0.0) - answer(0, 0.0)).item()

    def to_verify(estimates, *_):
        return [(estimates - estimate / difference).abs().idxmin()]

    monkeypatch.setattr("vlmscope.studies.causal.edges.to_verify", to_verify)
    found = studies.edge_attribution(llava.model, CLEAN[0], OTHER[0], ANSWER, steps=3)
    row = edge(found, "llm.0.heads", 3, "llm.2.v", 1, "picture")
    assert row["value"] == pytest.approx(estimate / difference, rel=1e-3)
    assert row["patched"] == pytest.approx(patched / difference, rel=1e-2)


def faintly_changed(data, share=0.1):
    rng = np.random.default_rng(0)
    pictures = [np.asarray(image) // 2 + 60 for image in data.cells("image")]
    changed = [pixels + (rng.random(pixels.shape) < share).astype(np.uint8) for pixels in pictures]
    return data.assign(image=changed), data.assign(image=pictures)


WITH_EDGES = [*(name for name in families.VLMS if name != "mllama"), "qwen3_vl_moe", "glm4v", "lfm2_vl"]


@pytest.mark.parametrize("name", WITH_EDGES)
def test_where_the_difference_is_small_every_estimate_is_its_patch_and_they_add_up(name):
    model = shared(name).model
    # These tiny models are linear for only a few pixels.
    pairs = faintly_changed(CLEAN, 0.0005 if name in ("gemma4", "qwen3_5", "qwen3_vl_moe") else 0.1)
    found = studies.edge_attribution(model, *pairs, ANSWER, ["vision", "llm"], steps=2, verify=24)
    verified = found.table.dropna(subset="patched")
    np.testing.assert_allclose(verified["value"], verified["patched"], atol=0.12 * verified["patched"].abs().max())
    assert found.table.query("source == 'vision.embed'")["value"].sum() == pytest.approx(1, abs=0.03)
    assert np.isnan(found.attributed) if name in ("gemma4", "qwen3_vl_moe") else abs(found.attributed - 1) < 0.03


def test_cross_attention_has_edges_and_a_tower_with_a_norm_inside_has_none():
    model = shared("mllama").model
    verified = studies.edge_attribution(model, *faintly_changed(CLEAN), ANSWER, steps=2).table.dropna(subset="patched")
    np.testing.assert_allclose(verified["value"], verified["patched"], atol=0.06 * verified["patched"].abs().max())
    with pytest.raises(ValueError, match="several stacks of blocks"):
        studies.edge_attribution(model, CLEAN, OTHER, ANSWER, "vision")


def test_the_edges_out_of_a_head_add_up_to_its_attribution(vlm):
    edges = studies.edge_attribution(vlm.model, CLEAN, OTHER, ANSWER, ["vision", "llm"], steps=None, verify=0).table
    nodes = studies.attribution(vlm.model, CLEAN, OTHER, ANSWER, ["vision.*.heads", "llm.*.heads"], verify=0).table
    summed = edges.groupby(["source", "source_unit"])["value"].sum()
    np.testing.assert_allclose(summed[list(zip(nodes["site"], nodes["unit"], strict=True))], nodes["value"], atol=2e-4)


def test_a_planted_path_is_the_three_largest_edges():
    found = studies.edge_attribution(planted_path(), CLEAN, OTHER, ANSWER, steps=8, verify=4)
    summed = found.table.groupby(KEYS[:4], dropna=False)["value"].sum()
    assert summed.pop(("llm.0.heads", 2, "llm.2.v", 0)) == pytest.approx(1, abs=0.02)
    assert summed["llm.2.heads", 1, "logits"].item() == pytest.approx(1, abs=0.02)
    from_picture = summed["projector"]
    assert from_picture.groupby("target").sum().filter(like="llm.0.").sum() == pytest.approx(1, abs=0.02)
    others = summed.drop("projector").drop(("llm.2.heads", 1, "logits"))
    assert others.abs().max() < 1e-3
    assert {("llm.0.heads", 2), ("llm.2.heads", 1)} <= set(found.circuit(4))
    labels = [text.get_text() for text in found.plot_circuit(6).axes[0].texts]
    assert any("llm.2\nhead 1" in label for label in labels) and "logits" in labels and found.plot().axes


def test_the_rows_may_be_split_and_the_tokens_taken_a_few_at_a_time(vlm, monkeypatch):
    whole = studies.edge_attribution(vlm.model, CLEAN, OTHER, ANSWER, steps=2, verify=4).table
    monkeypatch.setattr("vlmscope.stream.edges._MOST_TOKENS", 1)
    monkeypatch.setattr("vlmscope.stream.edges._NUMBERS_AT_ONCE", {"cpu": 20_000, "accelerator": 20_000})
    split = studies.edge_attribution(vlm.model, CLEAN, OTHER, ANSWER, steps=2, verify=4).table
    np.testing.assert_allclose(split[["value", "patched"]], whole[["value", "patched"]], atol=1e-3)


def test_edges_follow_an_adapter():
    import peft

    hf, processor = tiny.llava()
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(hf, config)
    options = {"steps": 2, "verify": 0}
    found = studies.edge_attribution(vs.wrap(adapted, processor), CLEAN, OTHER, ANSWER, **options)
    merged = studies.edge_attribution(vs.wrap(adapted.merge_and_unload(), processor), CLEAN, OTHER, ANSWER, **options)
    np.testing.assert_allclose(found.table["value"], merged.table["value"], atol=1e-3)


def test_a_block_whose_heads_do_not_add_up_is_refused(llava):
    edited = llava.model.edited(vs.Graph(vs.Edit("llm.1.attn", tokens.all, ops.Scale(2))))
    with pytest.raises(ValueError, match=r"heads at llm\.1\.heads do not add up"):
        studies.edge_attribution(edited, CLEAN, OTHER, ANSWER)
    with pytest.raises(ValueError, match="side by side"):
        studies.edge_attribution(shared("aya_vision").model, CLEAN, OTHER, ANSWER)


@pytest.mark.parametrize("name", families.VLMS)
def test_the_direct_parts_add_up_to_the_logit_difference(name):
    subject = shared(name)
    found = studies.direct_attribution(subject.model, subject.data, ANSWER)
    logits = subject.plain()
    linear = found.by_sample.drop("nonlinear", level="site").sum()
    np.testing.assert_allclose(linear, logits[:, 10] - logits[:, 11], atol=20 * subject.tolerance)


def test_a_direct_part_is_what_the_logits_lose_with_the_norm_held_fixed(llava):
    llm, inputs = llava.oracle.hf.model.language_model, llava.oracle.encode(CLEAN, [0])
    seen = llava.oracle.record(inputs, "llm.2.heads", "llm.3")
    written = seen["llm.2.heads"][0][1, 0, -1] @ llm.layers[2].self_attn.o_proj.weight[:, 8:16].T
    deviation = (seen["llm.3"][0][0, -1].square().mean() + llm.norm.variance_epsilon).sqrt()
    logits = llava.oracle.hf.lm_head(llm.norm.weight * written / deviation).detach()
    found = studies.direct_attribution(llava.model, CLEAN[0], ANSWER)
    assert found.by_sample.loc["llm.2.heads", 1].item() == pytest.approx((logits[10] - logits[11]).item(), abs=1e-5)
    assert len(found.circuit(3)) == 3 and found.plot().axes and "add up to" in found.sentence


@pytest.mark.parametrize("site", ["llm.2.attn", "llm.2.mid", "llm.norm"])
def test_direct_parts_that_an_edit_keeps_from_adding_up_are_refused(llava, site):
    def scaled(site):
        return llava.model.edited(vs.Graph(vs.Edit(site, tokens.all, ops.Scale(0.5))))

    with pytest.raises(ValueError, match="miss the answer"):
        studies.direct_attribution(scaled(site), CLEAN, ANSWER)
    found = studies.direct_attribution(scaled(["llm.1.neurons", "llm.2.mlp"]), CLEAN, ANSWER)
    assert found.table["value"].sum() == pytest.approx(found.answer, abs=1e-4)


def test_an_answer_of_several_tokens_has_a_part_that_is_not_linear(llava):
    found = studies.direct_attribution(llava.model, CLEAN, ops.LogitDiff("pedestrian ahead", "Yes"), OTHER)
    read = vs.Graph(x=vs.Read("logits", tokens.last, ops.LogitDiff("pedestrian ahead", "Yes")))
    expected = (llava.model.run(read, CLEAN)["x"].values - llava.model.run(read, OTHER)["x"].values).mean()
    assert found.table["value"].sum() == pytest.approx(expected, abs=1e-3) and "not linear" in found.sentence


@pytest.mark.lens
def test_plain_edge_attribution_is_that_of_transformer_lens(tmp_path):
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    hf, words = tiny.language_model(num_key_value_heads=4)
    for part in (hf, words):
        part.save_pretrained(tmp_path)
    model, bridge = vs.load(tmp_path), TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    clean, other = vs.Samples(prompt="A cat. What is this?"), vs.Samples(prompt="A dog. What is this?")
    found = studies.edge_attribution(model, clean, other, ANSWER, steps=None, verify=0)
    ours = found.table.fillna({"source_unit": -1, "target_unit": -1}).groupby(KEYS[:4])["value"].sum()

    ids = [model.encode(data)["input_ids"] for data in (clean, other)]
    config = EdgeAttributionConfig(granularity="edge", ig_steps=1)
    result = attribution_patch(bridge.eval(), *ids, lambda logits: logits[0, -1, 10] - logits[0, -1, 11], config)
    parts = {
        "attn_head_out": "heads",
        "mlp_out": "mlp",
        "mlp_in": "mlp",
        "q_input": "q",
        "k_input": "k",
        "v_input": "v",
    }

    def named(node):
        site = {"embed": "llm.embed", "logits": "logits"}.get(node.kind) or f"llm.{node.layer}.{parts[node.kind]}"
        return site, -1 if node.head is None else node.head

    theirs = {}
    for (writer, reader), score in result.edge_scores.items():
        key = (*named(writer), *named(reader))
        theirs[key] = theirs.get(key, 0) + score / found.pairs.difference.item()
    assert set(theirs) == set(ours.index)
    np.testing.assert_allclose(ours[list(theirs)], list(theirs.values()), atol=1e-4 * ours.abs().max())
