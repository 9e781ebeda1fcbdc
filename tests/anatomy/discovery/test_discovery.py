"""Models with no family. Discovery is judged against the families, on models where both can be had."""

import json

import numpy as np
import pytest
import torch
import transformers as tf

import vlmscope as vs
from support import families, tiny
from support.oracle import picture
from support.planted import lit
from support.subjects import shared
from vlmscope import Edit, Graph, Read, ops, studies, tokens
from vlmscope.anatomy.families import FAMILIES
from vlmscope.check import check


@pytest.fixture
def no_families(monkeypatch):
    def forget():
        for name in list(FAMILIES):
            monkeypatch.delitem(FAMILIES, name)

    return forget


@pytest.mark.parametrize("name", [name for name in families.VLMS if name not in ("mllama", "blip-2")])
def test_discovery_agrees_with_the_family(name, no_families):
    subject = shared(name)
    no_families()
    found = vs.wrap(*subject.case.build())
    assert found.anatomy.family.is_measured
    assert {site for site in ("vision.1", "vision.2") if found.anatomy.sites[site].unused} == set(
        subject.case.unused
    ) - {"vision.norm"}
    graph = Graph(
        Edit("vision.1.attn", tokens.visual, ops.Add(subject.vector("vision.1"))),
        Edit("llm.1", tokens.last | tokens.generated, ops.Add(subject.vector("llm.1"))),
        pooled=Read("vision.1", tokens.visual, ops.Mean()),
        whole=Read(["projector", "llm.2"], tokens.all, ops.Mean()),
        logits=Read("logits", tokens.last | tokens.generated),
    )
    ours, theirs = (model.generate(graph, subject.data[:2], max_new_tokens=3) for model in (found, subject.model))
    for read in graph.reads:
        subject.assert_same(ours[read], theirs[read])


def test_tokens_that_ignore_the_pixels_are_not_visual(no_families):
    subject = shared("llava_next")
    no_families()
    data = vs.Samples(image=picture(64, 64, 0), prompt="A cat.")
    for site in ("vision.0", "llm.0"):
        found, known = (model.token_table(site, data).kind for model in (vs.wrap(*tiny.llava_next()), subject.model))
        assert (found == "visual").equals(known == "visual") and not (known == "visual").all()


def test_an_unknown_family_equals_a_hook():
    subject = shared("qwen3_vl_moe")
    for site in ("vision.1", "projector", "llm.1.mlp", "llm.1.heads"):
        with subject.oracle.hook(site, lambda hidden, site=site: hidden + subject.vector(site)):
            expected = subject.plain()
        subject.assert_same(subject.run(Edit(site, tokens.all, ops.Add(subject.vector(site)))), expected)


def test_without_a_processor_the_first_input_confirms_the_model():
    subject = shared("qwen3_vl_moe")
    bare = vs.wrap(tiny.qwen3_vl_moe()[0])
    graph = Graph(x=Read(["projector", "llm.1"], tokens.visual, ops.Mean()))
    subject.assert_same(bare.run(graph, subject.inputs(0))["x"], subject.model.run(graph, subject.data[0])["x"])
    with pytest.raises(ValueError, match="one sample at a time"):
        bare.run(graph, subject.oracle.encode(subject.data, [0, 1], padding=True))


def test_attention_is_refused_where_its_matrices_are_unknown(no_families):
    no_families()
    read = Graph(x=Read("vision.0.pattern", tokens.all, ops.SpectralGap()))
    with pytest.raises(ValueError, match="windows"):
        vs.wrap(*tiny.qwen2_5_vl()).run(read, vs.Samples(image=picture(90, 50, 0), prompt="?"))


PATHS = {"vision": "model.vision_model.encoder.layers", "llm": "model.text_model.layers"}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ({"vision": PATHS["llm"], "llm": PATHS["vision"]}, "refutes"),
        (PATHS | {"projector": "lm_head"}, "lm_head is no projector"),
        (PATHS | {"projector": "model.text_model.embed_tokens"}, "is no projector"),
        (PATHS | {"llm": "model.text_model.layer"}, "Did you mean 'model.text_model.layers'"),
        (PATHS | {"llm": "model.text_model"}, "such as 'model.text_model.layers'"),
    ],
)
def test_wrong_paths_are_refuted(paths, message):
    with pytest.raises(ValueError, match=message):
        vs.wrap(*tiny.idefics3(), paths=paths)


def test_a_decoy_tower_is_refuted(no_families):
    no_families()
    hf, processor = tiny.idefics3()
    hf.model.vision_model.spare = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(9))
    with pytest.raises(ValueError, match="do not run exactly once"):
        vs.wrap(hf, processor)


def test_a_convolutional_encoder_is_refuted():
    hf = tiny.randomised(tf.ConvNextModel, tf.ConvNextConfig(num_stages=2, hidden_sizes=[6, 12], depths=[1, 1]), 0)
    with pytest.raises(ValueError, match="last axis is not features"):
        vs.wrap(hf, tiny.vit()[1])


def test_a_language_model_with_no_family_is_refused():
    with pytest.raises(ValueError, match="no vision tower"):
        vs.wrap(tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=9)))


OWN_CODE = """
import torch, transformers as tf

class OwnConfig(tf.PreTrainedConfig):
    model_type = "own"

class Own(tf.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.eye = tf.SiglipVisionModel(tf.SiglipVisionConfig(**config.eye))
        self.bridge = torch.nn.Linear(24, 32)
        self.mouth = tf.LlamaForCausalLM(tf.LlamaConfig(**config.mouth))
        self.post_init()

    def embed(self, input_ids, pixel_values):
        words = self.mouth.get_input_embeddings()(input_ids.clamp(min=0))
        return words.masked_scatter((input_ids < 0)[..., None], self.bridge(self.eye(pixel_values).last_hidden_state))

    def forward(self, input_ids, attention_mask, pixel_values):
        return self.mouth(inputs_embeds=self.embed(input_ids, pixel_values), attention_mask=attention_mask)

    def generate(self, input_ids, pixel_values, **kwargs):
        return self.mouth.generate(inputs_embeds=self.embed(input_ids, pixel_values), **kwargs)
"""


def test_own_code_that_does_not_load_is_named_with_its_native_version(tmp_path):
    (folder := tmp_path / "InternVL3_5-2B").mkdir()
    (folder / "own.py").write_text(
        OWN_CODE.replace('"own"', '"internvl_chat"').replace("self.post_init()", "self.gone")
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.Own"}
    config = {"model_type": "internvl_chat", "auto_map": auto_map, "eye": tiny.PATCHES, "mouth": tiny.TEXT}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.tokenizer().save_pretrained(folder)
    for options, cause in [({}, "trust_remote_code=True"), ({"trust_remote_code": True}, "no attribute 'gone'")]:
        with pytest.raises(ValueError, match=f"{cause}. Load .*InternVL3_5-2B-HF instead"):
            vs.load(folder, **options)


@pytest.mark.slow
def test_a_checkpoint_with_its_own_code_runs_once_its_modules_are_named(tmp_path):
    words = tiny.tokenizer()
    (tmp_path / "own.py").write_text(OWN_CODE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    tf.PreTrainedConfig(eye=tiny.PATCHES, mouth=tiny.text_config(words), auto_map=auto_map).save_pretrained(tmp_path)
    config = tf.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    hf = tiny.randomised(lambda c: tf.AutoModelForCausalLM.from_config(c, trust_remote_code=True), config, 0)
    hf.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)

    with pytest.raises(ValueError, match="only with trust_remote_code=True"):
        vs.load(tmp_path)
    with pytest.raises(ValueError, match="Name the modules yourself"):
        vs.load(tmp_path, trust_remote_code=True)
    model = vs.load(
        tmp_path, trust_remote_code=True, paths={"vision": "eye.encoder.layers", "llm": "mouth.model.layers"}
    )
    ids = torch.tensor([[1, *[-300] * 16, 70, 80]])
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "pixel_values": torch.linspace(-1, 1, 3072).view(1, 3, 32, 32),
    }
    graph = Graph(Edit("projector", tokens.visual, ops.Add(torch.ones(32))), x=Read("logits", tokens.last))
    result = model.generate(graph, inputs, max_new_tokens=4)
    with hf.bridge.register_forward_hook(lambda module, args, output: output + 1), torch.no_grad():
        np.testing.assert_allclose(result["x"][0], hf(**inputs).logits[0, -1], atol=1e-4)
        assert result["text"][0] == words.decode(hf.generate(**inputs, max_new_tokens=4)[0]).strip()

    def encode(image, prompt):
        pixels = tf.SiglipImageProcessor(size=tiny.SQUARE)(image, return_tensors="pt")["pixel_values"]
        return {"input_ids": torch.tensor([[1, *[-300] * 16, *words.encode(prompt)]]), "pixel_values": pixels}

    model = vs.wrap(hf, words, {"vision": "eye.encoder.layers", "llm": "mouth.model.layers"}, encode=encode)
    assert [str(verdict) for verdict in check(model) if not verdict.passed] == []
    assert model.token_table("llm.0", lit()[0]).loc[2, "x0":"y1"].tolist() == pytest.approx([8, 0, 16, 8], abs=0.5)
    assert not studies.concept_study(model, lit(twins=6)).skipped
