"""The same experiments with plain PyTorch hooks, one unpadded sample at a time. Nothing here uses vlmscope's engine."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.video_utils import VideoMetadata


@dataclass
class Paths:
    blocks: str
    norm: str | None
    attn: str = "self_attn"
    out: str = "o_proj"
    mlp: str = "mlp"


def picture(width, height, seed):
    """Coloured blobs with noise on top, so that no two patches are alike."""
    rng = np.random.default_rng(seed)
    blobs = Image.fromarray(rng.integers(0, 256, (4, 5, 3), dtype=np.uint8)).resize((width, height))
    noisy = np.asarray(blobs) * 0.8 + rng.integers(0, 50, (height, width, 3))
    return Image.fromarray(noisy.astype(np.uint8))


def frames(count, width=60, height=40, seed=0):
    return [picture(width, height, 100 * seed + number) for number in range(count)]


def config_of(hf, site):
    return getattr(hf.config, "vision_config" if site.startswith("vision") else "text_config", hf.config)


def heads_of(hf, site):
    return getattr(config_of(hf, site), "num_attention_heads", None) or config_of(hf, site).num_heads


class Oracle:
    def __init__(self, hf, processor, paths):
        self.hf, self.processor, self.paths = hf, processor, paths
        self.is_vlm = "llm" in paths

    def encode(self, data, rows, unpadded=True, **options):
        images = [data._stills(row) for row in rows]
        clips = [data.clip(row) for row in rows if data.clip(row)]
        if clips:
            # These have their frames in memory, at an even rate.
            options["videos"] = [np.stack(clip.path) for clip in clips]
            options["video_metadata"] = [
                VideoMetadata(n, clip.fps, duration=n / clip.fps, frames_indices=list(range(n)))
                for clip in clips
                for n in [len(clip.path)]
            ]
            options["do_sample_frames"] = False
        if not self.is_vlm:
            return self.processor(images=[image for (image,) in images], return_tensors="pt").to(self.hf.dtype)
        texts = []
        for row, own in zip(rows, images, strict=True):
            content = [{"type": "image"}] * len(own) + [{"type": "video"}] * bool(data.clip(row))
            content += [{"type": "text", "text": data.cells("prompt")[row]}]
            chat = [{"role": "user", "content": content}]
            if self.processor.chat_template:
                texts.append(self.processor.apply_chat_template(chat, add_generation_prompt=True))
            else:
                texts.append("<image>" * len(own) * (self.hf.config.model_type == "paligemma") + content[-1]["text"])
        images = images if any(images) else None
        inputs = self.processor(text=texts, images=images, return_tensors="pt", add_special_tokens=False, **options)
        inputs.pop("labels", None)
        inputs.pop("video_metadata", None)
        for pixels, places in [("pixel_values", "image_position_ids"), ("pixel_values_videos", "video_position_ids")]:
            if unpadded and places in inputs:  # Gemma 4 pads every picture's patches.
                patches = (inputs[places][..., 0] >= 0).sum(-1).max()
                inputs.update({name: inputs[name][..., :patches, :] for name in (pixels, places)})
        return inputs.to(self.hf.dtype)

    @torch.no_grad()
    def output(self, inputs):
        return self.differentiable(inputs)

    def differentiable(self, inputs):
        """The last token's logits, or an encoder's first token after its final norm."""
        if self.is_vlm:
            return self.hf(**inputs).logits[0, -1].float()
        seen = []
        norm = self.hf.get_submodule(self.paths["vision"].norm)
        with norm.register_forward_hook(lambda module, args, output: seen.append(output)):
            self.hf(**inputs)
        return seen[0].flatten(0, -2)[0].float()

    @contextmanager
    def hook(self, site, fn):
        """Pass a site's activation to `fn`, and replace it unless that returns None. Heads are `[head, ..., d]`."""

        ranks = []

        def apply(value):
            # Ovis2's table and BLIP-2's norm are called again on something else, which has fewer axes.
            ranks.append(value.ndim)
            if value.ndim != ranks[0]:
                return value
            changed = fn(value.to(torch.promote_types(value.dtype, torch.float32), copy=True))
            return value if changed is None else changed.to(value.dtype)

        def on_output(module, args, output):
            return (apply(output[0]), *output[1:]) if isinstance(output, tuple) else apply(output)

        def on_input(module, args, kwargs):
            if args:
                return (apply(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": apply(kwargs["hidden_states"])}

        def on_heads(module, args):
            heads = apply(rearrange(args[0], "... (h d) -> h ... d", h=heads_of(self.hf, tower)))
            return rearrange(heads, "h ... d -> ... (h d)")

        tower, _, rest = site.partition(".")
        block, _, part = rest.partition(".")
        paths, find = self.paths[tower], self.hf.get_submodule
        with ExitStack() as stack:
            if site == "projector" or block == "norm":
                handle = find(paths if site == "projector" else paths.norm).register_forward_hook(
                    on_output, prepend=True
                )
            elif block == "embed":
                handle = find(f"{paths.blocks}.0").register_forward_pre_hook(on_input, with_kwargs=True)
            elif part == "heads":
                handle = find(f"{paths.blocks}.{block}.{paths.attn}.{paths.out}").register_forward_pre_hook(on_heads)
            elif part == "pattern":
                handle = self._hook_softmax(find(f"{paths.blocks}.{block}.{paths.attn}"), apply, stack)
            else:
                child = {"": "", "attn": f".{paths.attn}", "mlp": f".{paths.mlp}"}[part]
                handle = find(f"{paths.blocks}.{block}{child}").register_forward_hook(on_output, prepend=True)
            stack.callback(handle.remove)
            yield

    def _hook_softmax(self, attention, apply, stack):
        stack.callback(self.hf.set_attn_implementation, self.hf.config._attn_implementation)
        self.hf.set_attn_implementation("eager")
        softmax = torch.nn.functional.softmax
        patch = mock.patch("torch.nn.functional.softmax", lambda *args, **kwargs: apply(softmax(*args, **kwargs)))

        def enter(*_):
            patch.start()

        def leave(*_):
            patch.stop()

        stack.callback(attention.register_forward_hook(leave, always_call=True).remove)
        return attention.register_forward_pre_hook(enter)

    def record(self, inputs, *sites):
        """Each site's activation on each call of its module."""
        seen = {site: [] for site in sites}
        with ExitStack() as stack:
            for site in sites:
                stack.enter_context(self.hook(site, seen[site].append))
            self.output(inputs)
        return seen


def token_text(tokenizer, token):
    """Decode one token of a tiny model. A lone byte that makes no character is escaped."""
    text = tokenizer.decode(token)
    if text != "\N{REPLACEMENT CHARACTER}":
        return text
    letter = tokenizer.convert_ids_to_tokens(int(token))
    return next(f"\\x{byte:02x}" for byte, its_letter in bytes_to_unicode().items() if its_letter == letter)
