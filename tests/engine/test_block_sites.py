"""The sites inside a block, against plain hooks and a patched attention kernel, on every family."""

import numpy as np
import pytest
import torch
import transformers

import vlmscope as vs
from support import tiny
from support.oracle import picture
from support.planning import assert_alike
from support.sites import PARTS, hooked
from support.subjects import shared
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens
from vlmscope.anatomy import BlockSite
from vlmscope.anatomy.structure import blocks


def second_blocks(subject):
    return dict.fromkeys(["vision.1", subject.site])


def flat(read):
    return read.values[~np.isnan(read.values)]


def test_every_read_equals_a_hook(subject):
    sites = [f"{block}.{part}" for block in second_blocks(subject) for part in PARTS if part != "result"]
    result = subject.model.run(Graph(**{site: Read(site) for site in sites}), subject.data[:2])
    seen = {site: [] for site in sites}
    for site in sites:
        with hooked(subject.oracle, site, lambda hidden, site=site: seen[site].append(hidden) or hidden):
            subject.oracle.output(subject.inputs(1))
        calls = seen[site] if site.endswith("scores") else [torch.cat(seen[site], dim=-2)]
        if site.endswith("scores") and calls[0].shape[1] > 1:  # A read has the tiles before the heads.
            calls = calls[0].unbind(1)
        subject.assert_same(flat(result[site][1]), torch.cat([call.flatten() for call in calls]))


@vs.op
def bend(hidden):
    return hidden + hidden.sin()


def test_every_edit_equals_a_hook(subject):
    data = subject.data[: 1 if subject.is_real else 2]
    sites = [f"{block}.{part}" for block in second_blocks(subject) for part in PARTS if part != "result"]
    edited, plain = subject.run(Edit(Sweep("at", sites), tokens.all, bend), data=data), subject.run(data=data)
    for number, site in enumerate(sites):
        with hooked(subject.oracle, site, lambda hidden: hidden + hidden.sin()):
            subject.assert_same(edited[-1, number], subject.oracle.output(subject.inputs(len(data) - 1)))
        assert np.abs(edited[:, number] - plain).max() > subject.tolerance, site


def test_queries_and_keys_do_not_depend_on_the_batch(any_vlm):
    graph = Graph(q=Read("llm.1.q", tokens.last), k=Read("llm.1.k", tokens.last))
    alone = any_vlm.model.run(graph, any_vlm.data, batch_size=1)
    assert_alike(any_vlm.model.run(graph, any_vlm.data), alone)
    generated = any_vlm.model.generate(graph, any_vlm.data, max_new_tokens=1)
    assert_alike({name: generated[name] for name in alone}, alone)


def is_clipped(subject, site):
    """Gemma 4's vision tower clips the sum of its heads."""
    return subject.oracle.hf.config.model_type == "gemma4" and site == "vision.1.result"


def test_a_dose_of_zero_changes_nothing_at_all(subject):
    sites = [f"{block}.{part}" for block in second_blocks(subject) for part in PARTS]
    sites = [site for site in sites if not is_clipped(subject, site)]
    edit = Edit(sites, tokens.all, ops.Patch(subject.data, dose=0))
    np.testing.assert_array_equal(subject.run(edit, planner=False), subject.run(planner=False))


def test_a_heads_contribution_is_what_the_stream_loses_without_it(subject):
    for block in second_blocks(subject):
        run, mid = subject.model.run, Read(f"{block}.mid", tokens.at(1))
        if is_clipped(subject, f"{block}.result"):
            with pytest.raises(ValueError, match="clipped"):
                run(Graph(parts=Read(f"{block}.result")), subject.data)
            continue
        whole = run(Graph(parts=Read(f"{block}.result", tokens.at(1)), mid=mid), subject.data)
        sites, heads = Sweep("at", [f"{block}.heads", f"{block}.result"]), Sweep("heads", [[1], None])
        without = run(Graph(Edit(sites, tokens.all, ops.Zero(), heads=heads), mid=mid), subject.data)["mid"]
        subject.assert_same(without[:, 1, 0], without[:, 0, 0])
        subject.assert_same(whole["mid"] - without[:, 0, 1], whole["parts"].sum("head"))
        if subject.oracle.hf.config.model_type not in (
            "gemma3",
            "gemma4",
        ):  # Its norm then scales the other heads anew.
            subject.assert_same(whole["mid"] - without[:, 0, 0], whole["parts"].sel(head=1))


def test_steering_inside_blocks_is_the_same_with_and_without_the_cache(any_vlm):
    steps = tokens.at(2) | tokens.last | tokens.generated
    edits = [Edit(f"llm.1.{part}", steps, bend) for part in PARTS]
    graph = Graph(*edits, logits=Read("logits", tokens.last | tokens.generated), keys=Read("llm.1.k", steps))
    options = {"max_new_tokens": 4, "suppress_tokens": [any_vlm.oracle.hf.config.image_token_id]}
    cached, uncached = (any_vlm.model.generate(graph, any_vlm.data, use_cache=c, **options) for c in (True, False))
    assert cached["text"].values.tolist() == uncached["text"].values.tolist()
    for name in ("logits", "keys"):
        any_vlm.assert_same(cached[name], uncached[name])


def test_the_mask_applies_after_an_edit_of_the_scores(llava):
    graph = Graph(Edit("llm.1.scores", tokens.all, ops.Replace(-1e9)), x=Read("llm.1.pattern"))
    pattern = llava.model.run(graph, llava.data[0])["x"].values[0, 0]
    uniform = np.tril(np.ones_like(pattern))
    np.testing.assert_allclose(pattern, uniform / uniform.sum(1, keepdims=True), atol=1e-6)


def test_neurons_are_picked_like_heads(llava):
    def silence(hidden):
        hidden[..., [7, 3]] = 0
        return hidden

    whole = llava.model.run(Graph(x=Read("llm.1.neurons", tokens.last)), llava.data)["x"]
    some = llava.model.run(Graph(x=Read("llm.1.neurons", tokens.last, neurons=[7, 3])), llava.data)["x"]
    llava.assert_same(some.sel(feature=3), whole[:, 3])
    edited = llava.run(Edit("llm.*.neurons", tokens.all, ops.Zero(), neurons=[(1, 7), (1, 3)]))
    with hooked(llava.oracle, "llm.1.neurons", silence):
        llava.assert_same(edited, llava.plain())


def test_heads_are_swept_as_pairs_and_as_sets_of_pairs(llava):
    def ablated(*pairs):
        return llava.run(*(Edit(f"llm.{layer}.heads", tokens.all, ops.Zero(), heads=head) for layer, head in pairs))

    heads = Sweep("circuit", [(1, 2), (3, 0), [(0, 1), (2, 3), (2, 0)], []])
    graph = Graph(Edit("llm.*.heads", tokens.all, ops.Zero(), heads=heads), output=llava.output)
    swept = llava.model.run(graph, llava.data)["output"]
    expected = [ablated((1, 2)), ablated((3, 0)), ablated((0, 1), (2, 3), (2, 0)), ablated()]
    llava.assert_same(swept, np.stack(expected, 1))
    assert swept["circuit_value"].values[0] == "(1, 2)"
    llava.assert_same(llava.model.run(next(graph.points()), llava.data)["output"], expected[0])
    read = llava.model.run(Graph(x=Read("llm.*.heads", tokens.last, heads=[(3, 1), (0, 2)])), llava.data)["x"]
    assert read["head_number"].sel(site=["llm.0.heads", "llm.3.heads"]).values.tolist() == [[2], [1]]


@pytest.mark.parametrize(
    "path",
    [
        "model.language_model.layers.1.self_attn.q_proj",
        "model.language_model.layers.2.input_layernorm",
        "model.language_model.layers.1.mlp.act_fn",
        "model.language_model.layers.1.mlp",
        "model.vision_tower.encoder.layers.1.mlp.fc1",
        "model.vision_tower.embeddings",
        "model.multi_modal_projector.linear_1",
    ],
)
def test_any_module_that_runs_once_on_tokens_is_a_site(llava, path):
    graph = Graph(Edit(f"module:{path}", tokens.all, bend >> ops.Patch(llava.data, dose=Sweep("dose", [0, 1]))))
    graph += Graph(output=llava.output, own=Read(f"module:{path}", tokens.at(1)), last=Read("llm.1.q", tokens.last))
    result = llava.model.run(graph, llava.data)
    assert_alike(result, llava.model.run(graph, llava.data, planner=False))
    llava.assert_same(result["output"][:, 1], llava.plain())
    with llava.oracle.hf.get_submodule(path).register_forward_hook(lambda *call: call[2] + call[2].sin(), prepend=True):
        llava.assert_same(result["output"][:, 0], llava.plain())
    assert f"module:{path}" not in llava.model.sites()


@pytest.mark.parametrize(
    ("name", "path", "message"),
    [
        ("llava", "model.language_model.layers.1.self_atn", "Did you mean 'module:.*self_attn'"),
        ("llava", "model.language_model.embed_tokens", "not one vector for each"),
        ("llava", "lm_head", "Use llm.embed, llm.norm or logits"),
        ("llava", "model.vision_tower.embeddings.patch_embedding", "not one vector for each"),
        ("qwen2_5_vl", "model.visual.patch_embed", "in their order"),
        ("qwen3_vl", "model.language_model.layers.1.self_attn.q_norm", "not one vector for each"),
        ("llava", "model.language_model.layers", "runs 0 times"),
    ],
)
def test_other_modules_are_refused(name, path, message):
    with pytest.raises(ValueError, match=message):
        shared(name).model.run(Graph(x=Read(f"module:{path}")), shared(name).data)


def test_a_package_adds_a_kind_of_site(llava, monkeypatch):
    def gate(block):
        return BlockSite("mlp.gate_proj", before="neurons") if hasattr(block.mlp, "gate_proj") else None

    monkeypatch.setattr(blocks, "added_kinds", lambda: {"gate": gate})
    model, seen = vs.wrap(*tiny.llava()), []
    read = model.run(Graph(x=Read("llm.*.gate", tokens.last), y=Read("llm.*.neurons")), llava.data[0])["x"]
    with model.hf_model.get_submodule("model.language_model.layers.2.mlp.gate_proj").register_forward_hook(
        lambda *call: seen.append(call[2].detach())
    ):
        model.hf_model(**llava.inputs(0))
    llava.assert_same(read.sel(site="llm.2.gate")[0], seen[0][0, -1])


@pytest.mark.parametrize(("name", "before", "cause"), [("gate", "neuron", "not 'neuron'"), ("mid", "mlp", "built in")])
def test_a_packages_site_with_a_typo_or_a_taken_name_is_refused(name, before, cause, monkeypatch):
    monkeypatch.setattr(blocks, "added_kinds", lambda: {name: lambda block: BlockSite("mlp", before)})
    with pytest.raises(ValueError, match=cause):
        vs.wrap(*tiny.llava())


PICTURES = vs.Samples(image=[picture(40, 50, seed) for seed in range(3)])


def test_a_classifier_has_logits_with_its_own_classes():
    config = transformers.ViTConfig(**tiny.PATCHES, id2label={0: "tabby, tabby cat", 1: "dog", 2: "car"})
    model = vs.wrap(tiny.randomised(transformers.ViTForImageClassification, config, 0), tiny.vit()[1])
    graph = Graph(
        Edit("vision.1", tokens.left(), ops.Replace(Sweep("value", [vs.UNEDITED, 0.0]))),
        all=Read("logits"),
        cat=Read("logits", tokens.last, ops.LogitDiff("Tabby cat", "dog")),
        best=Read("logits", op=ops.TopK(1)),
        damage=Read("logits", op=ops.KL()),
    )
    result, plain = model.run(graph, PICTURES), model.hf_model(**model.encode(PICTURES)).logits.detach()
    np.testing.assert_allclose(result["all"][:, 0].sel(feature="car"), plain[:, 2], atol=1e-5)
    np.testing.assert_allclose(result["cat"][:, 0], plain[:, 0] - plain[:, 1], atol=1e-5)
    assert result["best"]["word"][:, 0, 0].values.tolist() == [config.id2label[n] for n in plain.argmax(1).tolist()]
    assert (result["damage"][:, 0] < 1e-6).all() and (result["damage"][:, 1] > 1e-5).all()


@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
def test_a_dual_encoder_has_logits_for_given_texts(name):
    words, texts = tiny.tokenizer(), ["A cat.", "Describe the dog.</s>"]
    text = tiny.VISION | {"vocab_size": len(words), "max_position_embeddings": 16, "eos_token_id": 2, "bos_token_id": 1}
    config = getattr(transformers, f"{name}Config")(text_config=text | {"pad_token_id": 0}, vision_config=tiny.PATCHES)
    hf, images = tiny.randomised(getattr(transformers, f"{name}Model"), config, 0), tiny.clip()[1]
    model = vs.wrap(hf, transformers.CLIPProcessor(images, words)).zero_shot(texts)
    ids = words(texts, padding="max_length", max_length=16, return_tensors="pt")["input_ids"]
    plain = hf(input_ids=ids, **model.encode(PICTURES)).logits_per_image.detach()
    result = model.run(Graph(all=Read("logits"), cat=Read("logits", op=ops.LogitDiff(*texts))), PICTURES)
    np.testing.assert_allclose(result["all"], plain, atol=1e-4)
    np.testing.assert_allclose(result["cat"], plain[:, 0] - plain[:, 1], atol=1e-4)
