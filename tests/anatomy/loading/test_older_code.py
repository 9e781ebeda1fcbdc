"""A checkpoint whose own code has the traits that keep Ovis2.5's from loading under transformers 5."""

import json

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import vlmscope as vs
from support import tiny
from support.oracle import picture
from vlmscope import Graph, Read, tokens
from vlmscope.anatomy.loading.older_code import attend_within_windows, rotate

CONFIGURATION = """
import transformers as tf

class Config(tf.PreTrainedConfig):
    model_type = "ovis2_5"
"""
CODE = """
import numpy as np, torch, transformers as tf
from flash_attn import flash_attn_varlen_func
from flash_attn.layers.rotary import apply_rotary_emb
from .configuration import Config

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(24, 72), torch.nn.Linear(24, 24)
        self.register_buffer("angles", torch.arange(64.0).view(16, 4), persistent=False)

    def forward(self, hidden):
        q, k, v = self.qkv(hidden).view(16, 3, 3, 8).unbind(1)
        q, k = (apply_rotary_emb(one[None], self.angles.cos(), self.angles.sin())[0] for one in (q, k))
        bounds = torch.tensor([0, 16], dtype=torch.int32)
        return hidden + self.out(flash_attn_varlen_func(q, k, v, bounds, bounds, 16, 16).flatten(1))

def holding(**parts):
    return torch.nn.ModuleDict(parts)

class Ovis(tf.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.llm = tf.Qwen3ForCausalLM(tf.Qwen3Config(**config.llm_config))
        self.words = tf.AutoTokenizer.from_pretrained(config.name_or_path, config=self.llm.config)
        encoder = holding(layers=torch.nn.ModuleList(Block() for _ in range(3)))
        self.visual_tokenizer = holding(vit=holding(vision_model=holding(encoder=encoder)))
        self.patches, self.vte = torch.nn.Linear(192, 24), torch.nn.Linear(24, 32)
        self.is_parallelizable = self.llm.is_parallelizable

    def tie_weights(self):
        self.llm.tie_weights()

    def _init_weights(self, module):
        isinstance(module, NoSuchClass)

    def preprocess_inputs(self, messages, enable_thinking):
        image, text = (part[part["type"]] for part in messages[0]["content"])
        pixels = torch.tensor(np.array(image.resize((32, 32))) / 255.0).float()
        pixels = pixels.view(4, 8, 4, 8, 3).transpose(1, 2).reshape(16, 192)
        return torch.tensor([[1, *[-300] * 16, *self.words.encode(text)]]), pixels, torch.tensor([[1, 4, 4]])

    def merge_multimodal(self, input_ids, pixel_values, grid_thws):
        hidden = self.patches(pixel_values)
        for block in self.visual_tokenizer.vit.vision_model.encoder.layers:
            hidden = block(hidden)
        embedded = self.llm.get_input_embeddings()(input_ids.clamp(min=0))
        return embedded.masked_scatter((input_ids < 0)[..., None], self.vte(hidden))

    def forward(self, input_ids, attention_mask, pixel_values, grid_thws, **kwargs):
        embedded = self.merge_multimodal(input_ids, pixel_values, grid_thws)
        return self.llm(inputs_embeds=embedded, attention_mask=attention_mask, **kwargs)

    def generate(self, inputs, **kwargs):
        raise NotImplementedError("It takes its own options.")

tf.AutoConfig.register("ovis2_5", Config)
"""


def test_it_loads_with_its_buffers_and_its_tied_head(tmp_path):
    words = tiny.tokenizer()
    text = tiny.text_config(words, tie_word_embeddings=True)
    # The same code, run outside transformers' loader, is the judge.
    judge = {"flash_attn_varlen_func": attend_within_windows, "apply_rotary_emb": rotate, "__name__": __name__}
    left_out = ("from ", "tf.AutoConfig.register", "        self.is_parallelizable")
    exec(CONFIGURATION + "\n".join(line for line in CODE.splitlines() if not line.startswith(left_out)), judge)
    words.save_pretrained(tmp_path)
    expected = tiny.randomised(judge["Ovis"], judge["Config"](llm_config=text, name_or_path=tmp_path), 0)
    weights = {name: weight for name, weight in expected.state_dict().items() if "lm_head" not in name}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "own.py").write_text(CODE)
    (tmp_path / "configuration.py").write_text(CONFIGURATION)
    auto_map = {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "own.Ovis"}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "ovis2_5", "auto_map": auto_map, "llm_config": text})
    )

    with pytest.raises(ValueError, match="trust_remote_code=True"):
        vs.load(tmp_path)
    model, data = vs.load(tmp_path, trust_remote_code=True), vs.Samples(image=picture(90, 50, 0), prompt="A cat.")
    with torch.no_grad():
        logits = expected(**model.encode(data)).logits[0, -1]
    np.testing.assert_allclose(model.run(Graph(x=Read("logits", tokens.last)), data)["x"][0], logits, atol=1e-4)
    assert model.generate(Graph(), data, max_new_tokens=1)["text"].item() == words.decode(logits.argmax()).strip()


def test_the_stand_ins_for_flash_attention_equal_transformers_own_functions():
    q, k, v = torch.randn(3, 7, 2, 8, generator=torch.Generator().manual_seed(0))
    window, bounds = torch.tensor([0, 0, 0, 1, 1, 1, 1]), torch.tensor([0, 3, 7])
    scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(window[:, None] != window, -torch.inf) / 8**0.5
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
    torch.testing.assert_close(attend_within_windows(q, k, v, bounds, bounds, 4, 4), expected)

    angles = torch.arange(28.0).view(7, 4)
    whole = angles.repeat(1, 2)[None]
    rotated = tf.models.llama.modeling_llama.apply_rotary_pos_emb(q[None], k[None], whole.cos(), whole.sin(), 2)[0]
    torch.testing.assert_close(rotate(q[None], angles.cos(), angles.sin()), rotated)
