"""Models of real size with random weights, built from their real classes and processors with nothing downloaded.

    python benchmarks/random_models.py FOLDER --blocks 2

saves one with Qwen2.5-VL-3B's widths, vocabulary size, processor and generation settings, for `vlmscope study`.
"""

import argparse
import itertools
import json
import string
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_CORPUS = (
    "Yes No yes no Yes No user assistant system You are a helpful assistant. Describe this picture. Answer yes or no. "
    "You are driving along this street. Look at the road in front of the car. Is there a pedestrian ahead in the image?"
)
_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}"
    "{% for part in m.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}"
    "{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
_MARKS = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
VOCABULARY = 151_936


def tokenizer() -> Any:
    """A few real words, and made-up ones up to the vocabulary's size."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end", *_MARKS.values())]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([_CORPUS, "Yes", "No", "yes", "no"], trainer)
    state, made_up = json.loads(core.to_str()), itertools.product(string.ascii_lowercase, repeat=4)
    known = state["model"]["vocab"]
    known |= {f"Ġq{''.join(next(made_up))}": number for number in range(len(known), VOCABULARY)}
    core = Tokenizer.from_str(json.dumps(state))
    return tf.TokenizersBackend(tokenizer_object=core, pad_token="<|endoftext|>", eos_token="<|im_end|>")


def qwen(blocks: int | None, dtype: torch.dtype, device: str = "cpu", narrowing: int = 1) -> tuple[Any, Any]:
    """Qwen2.5-VL-3B, with so many `blocks` in each tower if not all. `narrowing` divides its heads and its widths."""
    words = tokenizer()
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12_845_056})
    processor = tf.Qwen2_5_VLProcessor(images, words, tf.Qwen2VLVideoProcessor(), chat_template=_TEMPLATE)
    width, heads, depth = 2048 // narrowing, 16 // narrowing, blocks or 32
    text = {"hidden_size": width, "intermediate_size": 11_008 // narrowing, "num_hidden_layers": blocks or 36}
    text |= {"num_attention_heads": heads, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    text |= {"max_position_embeddings": 128_000, "bos_token_id": 0, "eos_token_id": 2}
    vision = {"hidden_size": 1280 // narrowing, "intermediate_size": 3420 // narrowing, "num_heads": heads}
    vision |= {"depth": depth, "out_hidden_size": width, "fullatt_block_indexes": list(range(depth - 1, -1, -8))}
    ids = {f"{role}_token_id": words.convert_tokens_to_ids(f"<|{mark}|>") for role, mark in _MARKS.items()}
    config = tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)
    torch.manual_seed(0)
    with torch.device(device):
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    shipped = {"do_sample": True, "repetition_penalty": 1.05, "temperature": 1e-6}
    model.generation_config.update(**shipped, eos_token_id=[2, 0], pad_token_id=0)
    return model, processor


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int)
    options = parser.parse_args()
    for part in qwen(options.blocks, torch.bfloat16):
        part.save_pretrained(options.folder)
