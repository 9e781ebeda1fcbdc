"""A loaded model, as the engine needs to know it."""

from __future__ import annotations

import copy
import fnmatch
import hashlib
import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

from vlmscope.anatomy.discovery.confirmation import Discovered
from vlmscope.anatomy.families import family_of
from vlmscope.anatomy.families.encoders import DUAL_ENCODERS
from vlmscope.anatomy.family import Processed
from vlmscope.anatomy.inputs import thinking
from vlmscope.anatomy.inputs.prompts import reply_ids
from vlmscope.anatomy.inputs.tables import has_images
from vlmscope.anatomy.inputs.templates import with_options
from vlmscope.anatomy.inputs.text_processor import TextProcessor
from vlmscope.anatomy.loading.remote_code import Encode, known_code, processor_for
from vlmscope.anatomy.observing.memory import memory_of, place
from vlmscope.anatomy.observing.observe import Point, input_device
from vlmscope.anatomy.observing.user_code import is_patched
from vlmscope.anatomy.structure.blocks import unwrapped
from vlmscope.anatomy.structure.hook_names import hook_names, sites_of_hook
from vlmscope.anatomy.structure.site import Site
from vlmscope.anatomy.structure.sites import find_sites
from vlmscope.data import Clip, Samples
from vlmscope.data.images import noise_image
from vlmscope.graph import Graph
from vlmscope.graph.sites import MODULE, expand
from vlmscope.ops.direction import QUANTISED

if TYPE_CHECKING:
    from vlmscope.anatomy.checks.rerun import Rerun

_LOCKS: weakref.WeakKeyDictionary[torch.nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Hosting:
    """How a server holds the model, when the weights are there and not here."""

    sandboxed: bool
    versions: dict[str, str]


@dataclass(frozen=True)
class ModuleCalls:
    """What one forward pass showed."""

    shapes: dict[Point, list[torch.Size | None]]
    """Of each module's output on each call, in the order of the first calls."""
    tokens: Counter[str]
    modules_of_text: set[str]


@dataclass(frozen=True)
class Given:
    """What the user has handed over, from which a changed model is wrapped again."""

    model: Any
    processor: Any
    encode: Encode | None
    chat_options: dict[str, Any]


class Anatomy:
    def __init__(
        self,
        model: Any,
        processor: Any,
        revision: str | None = None,
        paths: Mapping[str, str] | None = None,
        hosting: Hosting | None = None,
        chat_options: Mapping[str, Any] | None = None,
        encode: Encode | None = None,
    ) -> None:
        model = _without_adapter_shell(model)
        decompress(model)
        self.given = Given(model, processor, encode, dict(chat_options or {}))
        processor = processor_for(model, processor, encode)
        known = known_code(model)
        paths = paths or (known.paths if known else None)
        self.own_generate = known and encode is None and partial(known.generate, model)
        self.earned = frozenset[str]()
        """Of a discovered model, the shortcuts that a trial has confirmed for this call."""
        self.rerun: Rerun | None = None
        """The small rerun of this call, which shows what code the model runs now."""
        self.widens = False
        """Whether this call computes in float32, whatever the model's dtype."""
        self.checked_derivatives: dict[str, Any] = {}
        """How the backward pass has fared, and on what code."""
        self.effects: dict[str, bool] = {}
        """Whether a change there moves anything, for each site that has been disturbed."""
        self.first_thoughts: dict[str, str | None] = {}
        """For each chat template, the mark with which the model's reply opens a thought, if it does."""
        self.name: str = model.name_or_path or type(model).__name__
        self.dual_encoder: Any = model if model.config.model_type in DUAL_ENCODERS else None
        """The whole CLIP or SigLIP model, of which `model` is then the vision half."""
        self.model = model if self.dual_encoder is None else model.vision_model
        self.revision = revision
        self._paths = paths
        self.hosting = hosting
        self.sandboxed = bool(hosting and hosting.sandboxed)

        family = None if paths else family_of(self.model)
        self.discovered = None if family else Discovered(self.model, paths or {})
        self.family = family or self.discovered.family  # type: ignore[union-attr]
        self._sites = find_sites(self.model, family) if family else {}
        if self.family.vision is None and hasattr(processor, "convert_tokens_to_ids"):
            processor = TextProcessor(processor)
        # An encoder needs only the image half of a processor, and a checkpoint's own code may have only the text half.
        is_tokenizer = hasattr(processor, "convert_tokens_to_ids")
        self.tokenizer: Any = processor if is_tokenizer else getattr(processor, "tokenizer", None)
        if self.family.llm is None:
            processor = getattr(processor, "image_processor", processor)
        self.chat_options = thinking.options_against_thinking(processor) | self.given.chat_options
        self.processor: Any = with_options(None if is_tokenizer else processor, self.chat_options)
        self.processed_shapes: dict[Any, Any] = {}
        """What the image processor makes of pictures of each size, without their pixels."""
        self.module_calls: dict[tuple[str, ...], ModuleCalls] = {}
        self.added_sites: dict[str, Site] = {}
        """All sites, in a copy that has more than the model's own."""
        self.edit_layers: tuple[Graph, ...] = ()
        """The edits of each `model.edited`, which are made in every pass, with the reads that they refer to."""
        names = self.model.config.id2label if "logits" in self._sites and not self.family.llm else {}
        self.classes: tuple[str, ...] = tuple(str(names[number]) for number in sorted(names))
        self.zero_shot: dict[str, torch.Tensor] = {}
        """What turns a dual encoder's pooled output into the logits of those classes."""
        self.built_on = self.structure()
        self.last_seen: dict[str, Any] = {}
        """What the small reruns of the last call have shown, as far as something remembered here rests on that."""

    @property
    def sites(self) -> dict[str, Site]:
        return self.added_sites or (self.discovered.sites if self.discovered else self._sites)

    @property
    def edits(self) -> Graph:
        return sum(self.edit_layers, Graph())

    @property
    def blocks(self) -> list[Site]:
        """Those of both towers, in the order in which they run."""
        return [site for site in self.sites.values() if site.name == site.block]

    @property
    def llm_parts(self) -> list[torch.nn.Module]:
        """The LLM and its head, on which no image feature depends. Of a discovered LLM, only the blocks are known."""
        if self.family.llm is None:
            return []
        llm = self.model.get_submodule(self.family.llm.path or self.family.llm.blocks[0])
        head = self.model.get_output_embeddings()
        return [llm] if head is None else [llm, head]

    @property
    def pixel_dtype(self) -> torch.dtype:
        return torch.float32 if self.widens else self.model.dtype

    @property
    def hides_thoughts(self) -> bool:
        """Whether the model can think, and the user has not asked to read inside its thought."""
        return self.chat_options.get(thinking.OPTION) is not True and thinking.can_think(self.processor)

    def spell(self, text: str) -> tuple[int, ...] | None:
        """Return the token ids of a reply that begins with the text, or None if no chat template shows its spacing."""
        return reply_ids(self.processor, text) if self.family.llm and self.processor else None

    def site_named(self, spec: str) -> str | None:
        """The site that is the output of `module:PATH`."""
        path = spec.removeprefix(MODULE)
        return next((name for name, site in self.sites.items() if (site.path, site.kind) == (path, "output")), None)

    @cached_property
    def hook_names(self) -> dict[str, list[str]]:
        return hook_names(self.model, self.family, self._sites)

    def sites_of_hook(self, hook: str) -> list[str]:
        """Return the sites that an autoencoder's `hook_name` can mean."""
        names = hook_names(self.model, self.family, self.discovered.sites) if self.discovered else self.hook_names
        return sites_of_hook(hook, names, self.sites)

    @cached_property
    def is_bridged(self) -> bool:
        return any(unwrapped(module) is not module for module in self.model.modules())

    def expand(self, spec: Any) -> list[str]:
        """The sites that a name, a range, a TransformerLens hook or a list of those means."""
        if not isinstance(spec, str):
            return list(dict.fromkeys(name for item in spec for name in self.expand(item)))
        if spec.startswith(MODULE) and (name := self.site_named(spec)):
            return [name]
        if "hook_" not in spec:
            return expand(spec, list(self.sites))
        hooked = [site for site, names in self.hook_names.items() if fnmatch.filter(names, spec)]
        if hooked:
            return hooked
        raise ValueError(
            f"No site of this model holds exactly what the hook {spec!r} does. Those of its first block are "
            f"{', '.join(hook for hooks in self.hook_names.values() for hook in hooks if hook.startswith('blocks.0.'))}"
            f". Any other module's output is '{MODULE}PATH'."
        )

    @property
    def placeholders(self) -> list[int]:
        """The token ids that the tokens of an image or a clip replace."""
        if self.discovered:
            return self.discovered.placeholders
        if not (self.family.llm and self.family.vision):
            return []
        is_apart = self.family.video is not None and self.family.video.is_apart
        return [self.model.config.image_token_id, *([self.model.config.video_token_id] if is_apart else [])]

    @property
    def towers(self) -> list[str]:
        return [name for name in ("vision", "llm") if getattr(self.family, name)]

    def example(self, size: tuple[int, int]) -> Samples:
        """Return a sample for trying the model out, with a picture of that size if it takes one."""
        return Samples(image=noise_image(size, 0) if self.family.vision else None, prompt="What is this?")

    def example_clip(self, size: tuple[int, int], count: int = 2) -> Samples:
        return Samples(video=Clip([noise_image(size, seed) for seed in range(count)], fps=1), prompt="What is this?")

    @property
    def context(self) -> int | None:
        """The most tokens that the LLM takes."""
        config = self.model.config.get_text_config()
        return getattr(config, "max_position_embeddings", None) if self.family.llm else None

    @property
    def lock(self) -> threading.RLock:
        """Held during a call, since a trace sees every pass through the model, whichever thread makes it."""
        return _LOCKS.setdefault(self.model, threading.RLock())

    def encoder_keywords(self, encoder: str) -> set[str]:
        return set(inspect.signature(getattr(self.model.base_model, encoder)).parameters)

    def forget_shapes(self) -> None:
        """Forget what the processor has made of pictures of each size, and where their tokens were measured to lie."""
        self.processed_shapes.clear()
        if self.discovered:
            self.discovered.forget_geometry()

    def confirm(self, batch: Processed) -> None:
        """Test a discovered model's sites on the first batch that it is given."""
        if self.discovered and not self.discovered.confirmed:
            if not has_images(batch.inputs):
                raise ValueError("A model with no family is confirmed on its first input, which must have an image.")
            self.discovered.confirm(batch)
        if self.discovered and batch.times and not self.discovered.has_seen_video:
            self.discovered.confirm_video(batch)

    @property
    def quantisation(self) -> Any:
        return getattr(self.model.config, "quantization_config", None)

    @property
    def mixes_rows(self) -> bool:
        """LLM.int8() picks the features that it keeps in 16 bits from all the tokens of a pass."""
        settings = self.quantisation
        return bool(getattr(settings, "load_in_8bit", False) and getattr(settings, "llm_int8_threshold", 0))

    def lacks_weights_for(self, site: Site) -> bool:
        """The heads' contributions are computed from their output projection's plain weights."""
        if site.kind != "result":
            return False
        projection = self.model.get_submodule(site.path)
        return not self.is_plain_linear(projection)

    @property
    def has_lens(self) -> bool:
        """Whether the logits are known to come of the last block's output through a norm and a head alone."""
        has_head = bool(self.family.llm) and "logits" in self.sites and bool(self.sites["logits"].width)
        return has_head and (not self.discovered or self.discovered.has_lens)

    def is_plain_linear(self, module: Any) -> bool:
        """Whether the module is `x W^T + b`, with weights that the interpreter can read."""
        # compressed-tensors keeps the class, and replaces the weight and the instance's forward.
        if type(module) is not torch.nn.Linear or hasattr(module, "quantization_scheme") or is_patched(module):
            return False
        return bool(self.hosting) or not module.weight.is_meta

    def templated(self, options: Mapping[str, Any]) -> Anatomy:
        twin = copy.copy(self)
        twin.given = replace(self.given, chat_options=self.given.chat_options | dict(options))
        twin.chat_options = self.chat_options | dict(options)
        twin.processor = with_options(self.processor, dict(options))
        return twin

    def structure(self) -> list[Any]:
        """Return what the sites and the trace are built on. It changes when the model must be wrapped again."""
        parts: list[Any] = []
        for module in self.given.model.modules():
            shapes = [weight.shape for weight in module._parameters.values() if weight is not None]
            parts.append((module, type(module), type(module).forward, tuple(module._modules), shapes))
        config = self.model.config
        for owner in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            settings = getattr(owner, "__dict__", {})
            parts.append(repr([pair for pair in settings.items() if isinstance(pair[1], int | str | list | tuple)]))
        # Options of the chat template are in a copy of the processor, which must follow its original.
        return [*parts, self._processor_parts()]

    def _processor_parts(self) -> list[int]:
        return [id(part) for part in getattr(self.given.processor, "__dict__", {}).values()]

    def rewrapped(self, same_layout: bool = False, **replacements: Any) -> Anatomy:
        """Wrap the model as it is now, or another `model` or `processor` in its place, and keep the edits.

        With `same_layout`, the other model has its modules where this one does.
        """
        given = replace(self.given, **replacements)
        is_same_model = _without_adapter_shell(given.model) is self.given.model
        revision, paths = (self.revision, self._paths) if is_same_model or same_layout else (None, None)
        twin = Anatomy(given.model, given.processor, revision, paths, self.hosting, given.chat_options, given.encode)
        twin.edit_layers = self.edit_layers
        if is_same_model:
            twin.name = self.name
        if self.chat_options and not replacements and self._processor_parts() == self.built_on[-1]:
            twin.processor = self.processor  # The user may have changed this copy itself.
        return twin

    def randomised(self, seed: int) -> Anatomy:
        config = copy.deepcopy(self.model.config)
        dtype = self.model.dtype
        vars(config).pop("quantization_config", None)
        size = self.model.num_parameters() * dtype.itemsize
        if size > memory_of(torch.device("cpu")).free:
            raise ValueError(f"A copy of {self.name} with random weights takes {size / 1e9:.0f} GB, which is not free.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = type(self.model)._from_config(config, dtype=dtype).eval()
        device = input_device(self.model)
        if device.type != "cpu":
            place(model, device, [block.path for block in self.blocks])
        given = self.given
        twin = Anatomy(model, given.processor, paths=self._paths, chat_options=given.chat_options, encode=given.encode)
        twin.name = f"{self.name} with random weights"
        twin.edit_layers = self.edit_layers
        return twin

    def fingerprint(self) -> str | None:
        """A digest of the signs of some weights of each block and projector: the same in any dtype, under any name.

        Quantised weights have lost some of their signs, so their codes are digested, and the digest is marked.
        """
        paths = [site.path for name, site in self.sites.items() if name in (site.block, "projector")]
        modules = [self.model.get_submodule(path) for path in paths]
        weights = [weight for module in modules for weight in module.parameters()]
        weights += [codes for module in modules for codes in module.buffers()] if self.quantisation else []
        if any(weight.is_meta for weight in weights):
            return None
        digest = hashlib.sha256()
        for _, matrices in groupby(
            (weight.data for weight in weights if weight.ndim > 1), attrgetter("device", "dtype")
        ):
            samples = torch.cat([matrix.flatten()[:: max(matrix.numel() // 257, 1)] for matrix in matrices]).cpu()
            digest.update(
                (torch.signbit(samples.float()) if samples.is_floating_point() else samples).numpy().tobytes()
            )
        return QUANTISED * bool(self.quantisation) + digest.hexdigest()[:16]


def decompress(model: Any) -> None:
    """compressed-tensors unpacks its weights in a hook on the first pass, which works on no traced model."""
    handle = getattr(model, "ct_decompress_hook", None)
    if handle:
        model._forward_pre_hooks[handle.id](model, ())


def _without_adapter_shell(model: Any) -> Any:
    """PEFT puts adapters like LoRA inside the model, so they stay active. Others act in the shell's own forward."""
    if not hasattr(model, "get_base_model"):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError(
            f"This {config.peft_type} adapter acts outside the model's layers, where vlmscope cannot follow."
        )
    return model.get_base_model()
