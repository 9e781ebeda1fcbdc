"""Try vlmscope on every type in transformers' image-text-to-text mapping, and print a Markdown table.

Each type is built from its default config, cut down to a few blocks with random weights. It is *executed* if a picture
goes through a real image processor and the plain model: then vlmscope must match that model, edit each tower as a
plain hook does, pool, and generate. Otherwise it is only *inspected*, by a search of its module tree.

    python benchmarks/coverage.py [TYPE ...] [--verbose]
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import inspect
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers as tf
from tokenizers import Tokenizer, models
from transformers.models.auto import image_processing_auto, modeling_auto

import vlmscope as vs
from vlmscope import Edit, Graph, Read, ops, tokens
from vlmscope.data.images import noise_image

TYPES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY, MOST_PARAMETERS = 2000, 1.6e9
DEPTHS = ("num_hidden_layers", "depth", "num_layers")
CAPS = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4)
CAPS |= dict.fromkeys(["num_experts_per_tok", "top_k_experts", "moe_k"], 2) | {"n_group": 1, "topk_group": 1}
CAPS |= dict.fromkeys(["intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"], 64)
CAPS |= {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY}


@dataclass(frozen=True)
class Row:
    support: str
    evidence: str = ""
    note: str = ""


def configs_in(config: Any) -> Iterator[Any]:
    yield config
    for child in vars(config).values():
        if isinstance(child, tf.PreTrainedConfig):
            yield from configs_in(child)


def shrunk(config: Any) -> Any:
    """Fewer blocks, experts and words. Widths stay, since they are tied to one another in each model's own way."""
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    for part in configs_in(config):
        fields = vars(part)
        blocks = (
            4 if {"linear_attention", "conv"} & set(fields.get("layer_types") or ()) else 2
        )  # Enough to reach full attention.
        depth = next((fields[name] for name in DEPTHS if isinstance(fields.get(name), int)), 0)
        for name, value in list(fields.items()):
            if name in DEPTHS and isinstance(value, int):
                fields[name] = min(value, blocks)
            elif name in CAPS and isinstance(value, int):
                fields[name] = min(value, CAPS[name])
            elif isinstance(value, list | tuple) and len(value) == depth > blocks:
                fields[name] = value[:blocks]
            elif isinstance(value, list | tuple) and any(word in name for word in ("layers", "indexes", "indices")):
                fields[name] = [n for n in value if not isinstance(n, int) or n < blocks] or [1]
            elif "token" in name and name.endswith(("_id", "_index", "_ids")) and value is not None:
                fields[name] = np.where(np.less(value, 1000), value, 1000 + np.mod(value, 997)).tolist()
    # Many default configs pair a tower with an LLM of another width, or with rotary sections of another size.
    for name in ("out_hidden_size", *["hidden_size"] * hasattr(vision, "embed_dim")):
        if hasattr(vision, name):
            setattr(vision, name, text.hidden_size)
    rope = getattr(text, "rope_parameters", None) or {}
    if hasattr(config, "vision_start_token_id") or hasattr(config, "image_start_token_id"):
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        pairs = int(head * rope.get("partial_rotary_factor", 1)) // 2
        if "rope_type" in rope and "ernie" not in config.model_type:
            rope.setdefault("mrope_section", [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3])
    if hasattr(config, "mm_tokens_per_image") and hasattr(vision, "image_size"):
        config.mm_tokens_per_image = min(config.mm_tokens_per_image, (vision.image_size // vision.patch_size) ** 2)
    if hasattr(vision, "vision_output_dim") and hasattr(vision, "intermediate_layers_indices"):
        vision.vision_output_dim = vision.hidden_size * (1 + len(vision.intermediate_layers_indices))
    if hasattr(config, "scale_factor") and vision.image_size // vision.patch_size % config.scale_factor:
        config.scale_factor = 1
    if hasattr(config, "visual_indicator_token_ids"):
        config.hidden_size = text.hidden_size
    if getattr(config, "image_token_id", 0) is None:
        config.image_token_id = 999
    return config


def build(config: Any) -> Any:
    """Weights of a scale at which every part matters, with none left at the zero that some start from."""
    torch.manual_seed(0)
    with tf.initialization.no_init_weights():
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    pool = torch.randn(1_000_003)
    for weight in model.parameters():
        noise = pool.roll(int(torch.randint(len(pool), ()))).repeat(weight.numel() // len(pool) + 1)[: weight.numel()]
        noise = noise.view(weight.shape)
        weight.copy_(noise * weight[0].numel() ** -0.5 if weight.squeeze().ndim > 1 else 1 + 0.1 * noise)
    return model


def pixels_for(model: Any) -> dict[str, Any]:
    """From the type's own image processor, or the nearest if it has none, set to the tower's sizes."""
    config, vision = model.config, getattr(model.config, "vision_config", model.config)
    classes = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type) or {}
    accepted = inspect.signature(model.forward).parameters
    borrowed = "Qwen2VLImageProcessor" if "image_grid_thw" in accepted else "CLIPImageProcessor"
    processor = getattr(tf, classes.get("torchvision") or classes.get("pil") or borrowed)()
    edge = np.ravel(getattr(vision, "image_size", None) or 0)[0].item()
    for name in ("patch_size", "temporal_patch_size"):
        if isinstance(getattr(processor, name, None), int) and isinstance(getattr(vision, name, None), int):
            setattr(processor, name, getattr(vision, name))
    for name in ("size", "crop_size", "max_image_size"):
        stored = getattr(processor, name, None)
        size = [] if isinstance(stored, int | None) else [key for key, value in dict(stored).items() if value]
        if edge and size and not hasattr(processor, "merge_size"):
            setattr(processor, name, type(stored)(**dict.fromkeys(size, edge)))
    if hasattr(config, "image_grid_pinpoints"):
        processor.image_grid_pinpoints = config.image_grid_pinpoints = [[edge, edge]]
    processed = processor([noise_image((224, 112), 0)], return_tensors="pt")
    return {name: value for name, value in processed.items() if name in accepted}


def inputs_for(model: Any) -> dict[str, Any]:
    """A prompt with as many placeholders as the model makes image features."""
    pixels, count = pixels_for(model), 1
    if encode := getattr(model.base_model, "get_image_features", None):
        wanted = inspect.signature(encode).parameters
        features = encode(**{name: value for name, value in pixels.items() if name in wanted}, return_dict=True)
        count = sum(part.shape[:-1].numel() for part in features.pooler_output)
    ids = torch.tensor([[11, 12, *[model.config.image_token_id] * count, 13, 14]])
    inputs = pixels | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    is_image = (ids == model.config.image_token_id).long()
    accepted = inspect.signature(model.forward).parameters
    inputs |= {name: is_image for name in ("mm_token_type_ids", "token_type_ids") if name in accepted}
    if not model(**inputs).logits.isfinite().all():
        raise ValueError("the random model's logits are not finite")
    return inputs


def exercise(model: vs.Model, inputs: dict[str, Any]) -> None:
    """Raises unless vlmscope agrees with the plain model under plain hooks."""
    hf, logits = model.hf_model, Read("logits", tokens.last)
    plain = hf(**inputs).logits[0, -1]
    np.testing.assert_allclose(model.run(Graph(x=logits), inputs, progress=False)["x"][0], plain, atol=1e-3)

    def flip(_: Any, args: Any, output: Any) -> Any:
        return (output[0].flip(-1), *output[1:]) if isinstance(output, tuple) else output.flip(-1)

    sites = ["vision.0", "llm.0"]
    graph = Graph(Edit(sites, tokens.all, vs.op(lambda hidden: hidden.flip(-1))), x=logits)
    graph += Graph(pooled=Read("vision.1", tokens.visual, ops.Mean()))
    ours = model.generate(graph, inputs, max_new_tokens=2, progress=False)
    with contextlib.ExitStack() as hooks:
        for site in sites:
            block = hf.get_submodule(model.anatomy.sites[site].path)
            hooks.enter_context(block.register_forward_hook(flip, prepend=True))
        hooked = hf(**inputs).logits[0, -1]
        generated = hf.generate(**inputs, max_new_tokens=2, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    np.testing.assert_allclose(ours["x"][0], hooked, atol=2e-3, equal_nan=False)
    assert not torch.allclose(hooked, plain, atol=1e-2) and np.isfinite(ours["pooled"]).all()
    assert ours["text"][0] == model.anatomy.tokenizer.decode(generated, skip_special_tokens=True)


def try_type(kind: str, verbose: bool) -> Row:
    def reason(error: Exception) -> str:
        if verbose:
            traceback.print_exception(error, limit=-3)
        return " ".join(str(error).split()).split(". ")[0].rstrip(".")[:150].replace("|", "/") or type(error).__name__

    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY + 100)}, unk_token="0"))
    tokenizer = tf.TokenizersBackend(tokenizer_object=words, pad_token="0")
    try:
        with torch.device("meta"):
            skeleton = tf.AutoModelForImageTextToText.from_config(tf.AutoConfig.for_model(kind))
    except Exception as error:
        return Row("not buildable", note=reason(error))
    try:
        support = "generic" if vs.wrap(skeleton).anatomy.discovered else "full"
    except ValueError as error:
        return Row("refused", "inspected", reason(error))
    try:
        config = shrunk(tf.AutoConfig.for_model(kind))
        with torch.device("meta"):
            if tf.AutoModelForImageTextToText.from_config(config).num_parameters() > MOST_PARAMETERS:
                raise MemoryError("too large even when cut down")
        hf = build(config)
        inputs = inputs_for(hf)
    except Exception as error:
        return Row(support, "inspected", f"This script cannot run the plain model: {reason(error)}")
    try:
        exercise(model := vs.wrap(hf, tokenizer), inputs)
    except ValueError as error:
        return Row("refused", "executed", reason(error))
    except Exception as error:
        return Row("FAILED", "executed", reason(error))
    return Row(support, "executed", "" if "projector" in model.sites() else "No `projector` site")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(TYPES))
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    arguments = parser.parse_args()
    tf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)

    print("| Type | Support | Evidence | Note |\n|---|---|---|---|")
    rows = []
    for kind in arguments.types:
        rows.append(row := try_type(kind, arguments.verbose))
        print(f"| `{kind}` | {row.support} | {row.evidence} | {row.note} |", flush=True)
        gc.collect()
    counts = ", ".join(f"{n} {support}" for support, n in Counter(row.support for row in rows).most_common())
    working = [row for row in rows if row.support in ("full", "generic")]
    executed = sum(row.evidence == "executed" for row in working)
    print(f"\n{len(rows)} types in transformers {tf.__version__}: {counts}.")
    print(f"{len(working)} are full or generic, and {executed} of those were executed.")
    raise SystemExit(any(row.support == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
