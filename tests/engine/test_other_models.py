"""Language models, and runs of one model inside another's graph."""

import copy

import numpy as np
import peft
import pytest
import torch

import vlmscope as vs
from support import families, tiny
from support.oracle import Oracle, Paths, picture
from support.planning import assert_alike, encodings
from vlmscope import Edit, Graph, Read, Run, Sweep, ops, tokens
from vlmscope.anatomy.families import text
from vlmscope.check import check

TEXTS = vs.Samples(prompt=["What is this?", "Describe the cat and the dog. Is there a pedestrian ahead?"])
DATA = TEXTS.assign(image=[picture(60, 30, 0), picture(30, 30, 1)])
LOGITS = Read("logits", tokens.last)
V = torch.linspace(-1, 1, 32)


@pytest.mark.parametrize("kind", text.TYPES)
def test_a_language_model_equals_hooks_and_passes_its_checks(kind, tmp_path):
    hf, words = tiny.language_model(kind)
    for part in (hf, words):
        part.save_pretrained(tmp_path)
    model, oracle = vs.load(tmp_path), Oracle(hf, words, {"llm": Paths("model.layers", "model.norm")})
    steps = tokens.last | tokens.generated
    graph = Graph(Edit("llm.1", steps, ops.Add(V, Sweep("scale", [0, 3]))), x=LOGITS)
    result = model.generate(graph, TEXTS, max_new_tokens=4, min_new_tokens=4)

    def steer(hidden):
        hidden[:, -1] += 3 * V
        return hidden

    chat = [{"role": "user", "content": TEXTS.cells("prompt")[0]}]
    inputs = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with oracle.hook("llm.1", steer):
        np.testing.assert_allclose(result["x"][0, 1], oracle.output(inputs), atol=1e-4)
        ids = hf.generate(**inputs, max_new_tokens=4, min_new_tokens=4, do_sample=False)[0, -4:]
    assert result["text"][0, 1] == words.decode(ids, skip_special_tokens=True).strip()
    assert [str(verdict) for verdict in check(model) if verdict.passed is False] == []


def test_a_base_model_needs_no_template_and_no_padding_token():
    hf, words = tiny.language_model()
    words.chat_template = words.pad_token = None
    result = vs.wrap(hf, words).run(Graph(x=LOGITS), TEXTS)["x"]
    expected = hf(**words(TEXTS.cells("prompt")[0], return_tensors="pt")).logits[0, -1].detach()
    np.testing.assert_allclose(result[0], expected, atol=1e-4)
    assert words.pad_token is None


def test_a_language_model_refuses_pictures_and_patches_a_vlms_text(vlm):
    backbone = vs.wrap(*tiny.language_model())
    with pytest.raises(ValueError, match=r"data\.assign\(image=None\)"):
        vlm.model.run(Graph(Edit("llm.1", tokens.last, ops.Patch(Run(model=backbone))), x=LOGITS), DATA)
    patch = Edit("llm.1", tokens.last, ops.Patch(Run(DATA.assign(image=None), model=backbone)))
    patched = vlm.model.run(Graph(patch, x=Read("llm.1", tokens.last)), DATA)["x"]
    vlm.assert_same(patched, backbone.run(Graph(x=Read("llm.1", tokens.last)), TEXTS)["x"])
    with pytest.raises(ValueError, match="do not line up"):
        vlm.model.run(Graph(Edit("llm.1", tokens.all, patch.op), x=LOGITS), DATA)


def with_adapter(**settings):
    hf, processor = tiny.idefics3()
    config = peft.LoraConfig(target_modules=r".*text_model.*(q|v)_proj", init_lora_weights=False, **settings)
    return peft.get_peft_model(hf, config).eval(), processor


def test_an_adapters_off_is_patched_into_its_on_and_the_picture_is_encoded_once(vlm):
    tuned = vs.wrap(*with_adapter(modules_to_save=["lm_head"]))
    base = tuned.without_adapters()
    vlm.assert_same(base.run(Graph(x=LOGITS), DATA)["x"], vlm.model.run(Graph(x=LOGITS), DATA)["x"])
    assert {weight.data_ptr() for weight in base.hf_model.parameters()} < {
        weight.data_ptr() for weight in tuned.hf_model.parameters()
    }

    tuned.cache.limit = 0
    graph = Graph(Edit("llm.3", tokens.last, ops.Patch(Run(model=base), dose=Sweep("dose", [0, 1]))), x=LOGITS)
    with encodings() as seen:
        patched = tuned.run(graph, DATA)["x"]
    with encodings() as alone:
        on = tuned.run(Graph(x=LOGITS), DATA)["x"]
    assert seen == alone
    vlm.assert_same(patched[:, 0], on)
    vlm.assert_same(patched[:, 1], vlm.model.run(Graph(x=LOGITS), DATA)["x"])
    vlm.assert_different(patched[:, 0], patched[:, 1])


def test_a_merged_adapter_cannot_be_taken_off():
    hf, processor = with_adapter()
    hf.merge_adapter()
    with pytest.raises(ValueError, match="Unmerge"):
        vs.wrap(hf, processor).without_adapters()


@pytest.mark.parametrize(
    "changed", ["model.text_model.layers.0.mlp.up_proj", "model.connector.modality_projection.proj"]
)
def test_a_fine_tune_shares_image_features_only_if_its_tower_is_the_same(vlm, changed):
    hf = copy.deepcopy(vlm.model.hf_model)
    hf.get_submodule(changed).weight.data *= 1.5
    tuned, read = vs.wrap(hf, vlm.model.processor), Read("llm.1", tokens.visual)
    graph = Graph(Edit("llm.1", tokens.visual, ops.Patch(Run(model=tuned))), x=read)
    with encodings() as seen:
        patched = vlm.model.run(graph, DATA[0])["x"]
    assert len(seen) == (1 if "text_model" in changed else 2)
    vlm.assert_same(patched, tuned.run(Graph(x=read), DATA[0])["x"])
    vlm.assert_different(patched, vlm.model.run(Graph(x=read), DATA[0])["x"])


def test_a_store_notices_a_change_of_the_other_model(vlm, tmp_path):
    hf, processor = tiny.idefics3(seed=1)
    other = vs.wrap(hf, processor)

    def stored(model):
        graph = Graph(x=Read("logits", tokens.last, ops.KL(Run(model=model))))
        return vlm.model.run(graph, DATA, store=tmp_path / "run.zarr")

    assert_alike(stored(other), stored(other))
    with pytest.raises(ValueError, match="another"):
        stored(other.edited(Graph(Edit("llm.1", tokens.last, ops.Zero()))))
    hf.lm_head.weight.data *= 2
    with pytest.raises(ValueError, match="another"):
        stored(other)


def test_a_run_has_sweeps_reads_and_donors_of_its_own(vlm, tmp_path):
    inner = Graph(
        Edit("llm.1", tokens.last, ops.Add(vs.Ref("x"), Sweep("scale", [0, 2]))),
        Edit("llm.0", tokens.top(vs.Baseline(Read("llm.1", tokens.visual, ops.Norm())), 2), ops.Zero()),
        Edit("llm.2", tokens.last, ops.Patch(DATA[::-1], dose=0.5)),
        x=Read("llm.0", tokens.visual, ops.Mean()),
    )
    # The outer graph has a read of the same name.
    graph = Graph(Edit("llm.3", tokens.last, ops.Patch(Run(graph=inner))), x=LOGITS)
    graph.save(tmp_path)
    patched = vlm.model.run(Graph.load(tmp_path), DATA)["x"]
    vlm.assert_same(patched, vlm.model.run(inner + Graph(out=LOGITS), DATA)["out"])


def test_models_must_have_the_same_width_and_a_graph_file_holds_none(vlm, tmp_path):
    encoder = vs.wrap(*families.ENCODERS["vit"].build())
    graph = Graph(Edit("llm.1", tokens.last, ops.Patch(Run(model=encoder))), x=LOGITS)
    with pytest.raises(ValueError, match=r"donors' model: There is no site 'llm\.1'"):
        vlm.model.run(graph, DATA)
    with pytest.raises(TypeError, match="holds no weights"):
        graph.save(tmp_path)
    with pytest.raises(TypeError, match=r"vs\.load or vs\.wrap"):
        Run(model=encoder.hf_model)


def test_an_edited_model_carries_baselines_one_donor_and_values_into_transformers(llava):
    norms = vs.Baseline(Read("llm.2", tokens.visual, ops.Norm()))
    data = DATA.assign(image=[picture(32, 32, 0), picture(32, 32, 1)])
    graph = Graph(
        Edit("llm.0", tokens.top(norms, 3), ops.Patch(data[0].assign(image=picture(32, 32, 5)))),
        Edit("llm.1", tokens.last, ops.Patch(Run(), site="llm.2", dose=0.5)),
    )
    expected = llava.model.run(graph + Graph(x=LOGITS), data)["x"]
    inputs = llava.model.encode(data)
    with llava.model.edited(graph) as hf, torch.no_grad():
        llava.assert_same(hf(**inputs).logits[:, -1], expected)
    in_step = llava.model.edited(Graph(Edit("llm.1", tokens.generated, graph.edits[1].op)))
    with in_step as hf, pytest.raises(ValueError, match="edited model's generate"):
        hf.generate(**inputs, max_new_tokens=2)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_that_began_by_changing_the_weights_cannot_be_taken_off(start):
    hf, processor = tiny.idefics3()
    config = peft.LoraConfig(target_modules=r".*text_model.*q_proj", init_lora_weights=start)
    with pytest.raises(ValueError, match=f"init_lora_weights='{start}' has changed"):
        vs.wrap(peft.get_peft_model(hf, config).eval(), processor).without_adapters()


def test_trained_rows_of_the_embedding_are_taken_off(vlm):
    ids = vlm.model.encode(vlm.data[0])["input_ids"][0, -2:].tolist()
    hf, processor = with_adapter(trainable_token_indices={"embed_tokens": ids})
    graph = Graph(x=Read("logits", tokens.last))
    base = vs.wrap(hf, processor).without_adapters()
    np.testing.assert_allclose(base.run(graph, vlm.data)["x"], vlm.model.run(graph, vlm.data)["x"], atol=1e-5)
