"""What is particular to some models: unused blocks, second routes, other dtypes, adapters and offloading."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as tf

import vlmscope as vs
from support import families, tiny
from support.oracle import Oracle, picture
from support.subjects import shared
from vlmscope import Edit, Graph, Read, ops, tokens
from vlmscope.check import check
from vlmscope.report import write_report

ALL = [*families.VLMS, *families.ENCODERS]


@pytest.mark.parametrize("name", families.VLMS)
def test_an_edit_is_refused_exactly_where_a_hook_has_no_effect(name):
    subject = shared(name)
    sites = [site for site in ["vision.1", "vision.2", "vision.norm"] if site in subject.model.sites()]
    for site in sites[:1] if name == "mllama" else sites:
        with subject.oracle.hook(site, lambda hidden: hidden.flip(-1)):
            hooked = subject.oracle.output(subject.inputs(0))
        assert torch.equal(hooked, subject.oracle.output(subject.inputs(0))) == (site in subject.case.unused)
        if site in subject.case.unused:
            with pytest.raises(ValueError, match=r"cannot change the output.*features from vision\.\d"):
                subject.run(Edit(site, tokens.all, ops.Zero()))
        else:
            subject.run(Edit(site, tokens.all, ops.Zero()))


@pytest.mark.parametrize("name", [*families.VLMS, *families.DISCOVERED])
def test_zeroing_the_projector_removes_the_image_or_says_why_not(name):
    subject = shared(name)
    data = vs.Samples(image=[picture(90, 50, seed) for seed in (0, 1)], prompt="What is this?")
    sites = ["vision.embed" if name == "lfm2_vl" else "projector"]  # Its projector runs once for each tile.
    if name.startswith("qwen3_vl"):
        with pytest.raises(ValueError, match="also reaches this LLM through"):
            subject.run(Edit(sites, tokens.all, ops.Zero()), data=data)
        subject.assert_different(*subject.run(Edit("llm.embed", tokens.visual, ops.Zero()), data=data))
        sites = ["projector", "deepstack.*"] if name == "qwen3_vl" else ["vision.embed"]
    subject.assert_different(*subject.run(data=data))
    subject.assert_same(*subject.run(Edit(sites, tokens.all, ops.Zero()), data=data))


def test_mllamas_cross_attention_block_has_no_pattern_and_needs_an_image():
    model = shared("mllama").model
    assert model.sites("llm.1:.pattern") == ["llm.1.pattern", "llm.3.pattern"]
    with pytest.raises(ValueError, match="skips that block"):
        model.run(Graph(x=Read("llm.2")), vs.Samples(prompt="A cat."))


@pytest.mark.parametrize("name", [name for name in families.VLMS if name not in ("paligemma", "blip-2")])
def test_text_only_rows_mix_with_others(name):
    subject = shared(name)
    data = vs.Samples(image=[None, picture(50, 40, 0), None], prompt=["A cat.", "What is this?", "Describe the dog."])
    expected = [subject.oracle.output(subject.oracle.encode(data, [row])) for row in range(3)]
    subject.assert_same(subject.run(data=data), torch.stack(expected))


@pytest.mark.parametrize("name", families.VLMS)
def test_a_supplied_response_reads_as_it_does_when_generated(name):
    subject = shared(name)
    words, data = subject.model.processor.tokenizer, subject.data[:2]
    forced = words.encode(" the cat and" if subject.model.processor.chat_template else "Describe the cat")
    steps = len(forced)

    def force(_, ids):
        return [forced[min(len(ids) - subject.model.encode(data)["input_ids"].shape[1], steps - 1)]]

    generated = Graph(x=Read("llm.3", tokens.generated))
    generated = subject.model.generate(generated, data, max_new_tokens=steps + 1, prefix_allowed_tokens_fn=force)
    supplied = data.assign(response=[words.decode(forced).strip(), words.decode(forced[:2]).strip()])
    read = subject.model.run(Graph(x=Read("llm.3", tokens.response)), supplied)["x"]
    subject.assert_same(read[0], generated["x"][0])
    subject.assert_same(read[1, :1], generated["x"][1, :1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ALL)
def test_half_precision_edits_equal_a_hook(name, dtype):
    subject = shared(name)
    hf, processor = subject.case.build()
    model, oracle = vs.wrap(hf.to(dtype), processor), Oracle(hf, processor, subject.case.paths)
    vector = subject.vector(subject.site)
    sums = Read(["vision.1.pattern", f"{subject.site}.pattern"], tokens.all, ops.Reduce("h q k -> h q", "sum"))
    result = model.run(
        Graph(Edit(subject.site, tokens.all, ops.Add(vector)), x=subject.output, sums=sums), subject.data[0]
    )
    with oracle.hook(subject.site, lambda hidden: (hidden + vector).to(dtype)):
        expected = oracle.output(oracle.encode(subject.data, [0], unpadded=False))
    np.testing.assert_allclose(result["x"][0], expected.float(), rtol=2 * torch.finfo(dtype).eps, atol=1e-3)
    assert result["x"].dtype == np.float32 and abs(result["sums"] - 1).max() < 0.02


def test_a_lora_adapter_stays_active(vlm):
    hf, processor = tiny.idefics3()
    adapted = peft.get_peft_model(hf, peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False))
    edit, inputs = Edit("llm.1.heads", tokens.all, ops.Add(torch.ones(8))), vlm.inputs(0)
    result = vs.wrap(adapted, processor).run(Graph(edit, x=vlm.output), vlm.data[0])["x"]
    with Oracle(hf, processor, vlm.case.paths).hook("llm.1.heads", lambda heads: heads + 1), torch.no_grad():
        vlm.assert_same(result[0], adapted(**inputs).logits[0, -1])
    vlm.assert_different(result[0], vlm.run(edit)[0])


def test_an_adapter_that_adds_tokens_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="outside the model's layers"):
        vs.wrap(peft.get_peft_model(tiny.llava()[0], config))


@pytest.mark.parametrize("on_disk", ["model.vision_tower", "model.language_model.layers.1"])
def test_an_offloaded_model_gives_the_same_results(tmp_path, on_disk):
    vlm = shared("llava")
    for part in tiny.llava():
        part.save_pretrained(tmp_path)
    parts = [
        "lm_head",
        "model.vision_tower",
        "model.multi_modal_projector",
        *(f"model.language_model.layers.{n}" for n in range(4)),
    ]
    parts += [f"model.language_model.{name}" for name in ("embed_tokens", "norm", "rotary_emb")]
    model = vs.load(
        tmp_path, device_map=dict.fromkeys(parts, "cpu") | {on_disk: "disk"}, offload_folder=tmp_path / "off"
    )
    assert next(model.hf_model.get_submodule(on_disk).parameters()).is_meta
    graph = Graph(
        Edit("vision.1", tokens.left(), ops.Zero()),
        Edit("llm.1.attn", tokens.last | tokens.generated, ops.Add(vlm.vector("llm.1"), vs.Sweep("scale", [0, 1]))),
        x=Read("logits", tokens.last | tokens.generated),
        gap=Read("llm.1.pattern", tokens.all, ops.SpectralGap()),
    )
    offloaded, whole = (one.generate(graph, vlm.data, max_new_tokens=3) for one in (model, vlm.model))
    for name in ("x", "gap"):
        vlm.assert_same(offloaded[name], whole[name])


def test_a_setting_that_the_processor_would_overrule_takes_effect(tmp_path):
    for part in tiny.internvl():
        part.save_pretrained(tmp_path)
    data = vs.Samples(image=picture(90, 30, 0), prompt="?")
    tiles = [
        vs.load(tmp_path, processor_kwargs={"crop_to_patches": on}).token_table("projector", data).tile.nunique()
        for on in (True, False)
    ]
    assert tiles == [4, 1]


def test_a_dual_encoder_is_its_vision_half():
    text = tiny.VISION | {"vocab_size": 10, "bos_token_id": 1, "eos_token_id": 2}
    both = tiny.randomised(tf.CLIPModel, tf.CLIPConfig(vision_config=tiny.PATCHES, text_config=text), 0)
    processor, image = tiny.clip()[1], picture(40, 40, 0)
    read = vs.wrap(both, processor).run(Graph(x=Read("vision.norm", tokens.cls)), vs.Samples(image=image))["x"]
    expected = both.vision_model(**processor(image, return_tensors="pt")).pooler_output
    np.testing.assert_allclose(read[0], expected.detach(), atol=1e-5)


@pytest.mark.parametrize("name", [*ALL, *families.VARIANTS, *families.DISCOVERED])
@pytest.mark.slow
def test_check_passes(name):
    verdicts = list(check(shared(name).model))
    assert len(verdicts) >= 7 and all(verdict.passed for verdict in verdicts), verdicts


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "mllama", "blip-2", "paligemma", "clip", "qwen3_vl_moe"])
def test_the_study_runs_on_unlike_families(name, tmp_path):
    data = vs.Samples(image=[picture(48, 32, n) for n in range(12)], prompt="A cat.", label=["no", "yes"] * 6)
    study = vs.studies.concept_study(shared(name).model, data)
    assert study.spectra.sentence[:20] in write_report(study, tmp_path).read_text()


def test_another_package_adds_a_family_by_its_entry_point(tmp_path, monkeypatch):
    deit = tiny.randomised(tf.DeiTModel, tf.DeiTConfig(**tiny.PATCHES), 0)
    processor = tf.DeiTImageProcessor(size={"height": 40, "width": 40}, crop_size=tiny.SQUARE)
    assert vs.wrap(deit, processor).anatomy.family.is_measured

    example = Path(__file__).parents[2] / "examples" / "deit-family"
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", tmp_path, example]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    model = vs.wrap(deit, processor)
    assert not model.anatomy.family.is_measured and [verdict.passed for verdict in check(model)] == [True] * 7


@pytest.mark.parametrize(("name", "site"), [("llava", "vision.1"), ("internvl", "vision.2"), ("blip-2", "vision.2")])
def test_ablating_cls_is_refused_exactly_where_the_projector_drops_it(name, site):
    subject = shared(name)
    with subject.oracle.hook(site, lambda hidden: hidden.index_fill(1, torch.tensor(0), 0)):
        hooked = subject.plain()
    if np.array_equal(hooked, subject.plain()):
        with pytest.raises(ValueError, match="takes no CLS"):
            subject.run(Edit(site, tokens.cls, ops.Zero()))
    else:
        subject.assert_same(subject.run(Edit(site, tokens.cls, ops.Zero())), hooked)
    subject.assert_different(subject.run(Edit("vision.0", tokens.cls, ops.Zero())), subject.plain())
