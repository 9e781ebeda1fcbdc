"""A loaded model, as the engine needs to know it."""

from __future__ import annotations

import copy
import fnmatch
import hashlib
import inspect
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from vlmscope.anatomy.discovery.confirmation import discover
from vlmscope.anatomy.families import family_of
from vlmscope.anatomy.families.encoders import DUAL_ENCODERS
from vlmscope.anatomy.family import Family, Processed
from vlmscope.anatomy.inputs import thinking
from vlmscope.anatomy.inputs.prompts import reply_ids
from vlmscope.anatomy.inputs.templates import with_options
from vlmscope.anatomy.inputs.text_processor import TextProcessor
from vlmscope.anatomy.loading.remote_code import Encode, known_code, processor_for
from vlmscope.anatomy.observing.memory import memory_of, place
from vlmscope.anatomy.observing.observe import input_device
from vlmscope.anatomy.observing.user_code import is_patched
from vlmscope.anatomy.options import Observations, Options
from vlmscope.anatomy.structure.blocks import unwrapped
from vlmscope.anatomy.structure.hook_names import hook_names, sites_of_hook
from vlmscope.anatomy.structure.site import Site
from vlmscope.anatomy.structure.sites import Structure, find_sites
from vlmscope.data import Clip, Samples
from vlmscope.data.images import noise_image
from vlmscope.graph import Graph
from vlmscope.graph.sites import MODULE, expand
from vlmscope.ops.direction import QUANTISED

_LOCKS: weakref.WeakKeyDictionary[torch.nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Hosting:
    """How a server holds the model, when the weights are there and not here."""

    sandboxed: bool
    versions: dict[str, str]


@dataclass(frozen=True)
class Given:
    """What the user has handed over, from which a changed model is wrapped again."""

    model: Any
    processor: Any
    encode: Encode | None
    chat_options: dict[str, Any]


class Anatomy:
    """A model with its processor, its `structure`, the `options` of one use, and the `observations` that all share."""

    def __init__(
        self,
        model: PreTrainedModel,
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
        self.name: str = model.name_or_path or type(model).__name__
        self.revision = revision
        self.hosting = hosting
        self.sandboxed = bool(hosting and hosting.sandboxed)
        self.dual_encoder: Any = model if model.config.model_type in DUAL_ENCODERS else None
        """The whole CLIP or SigLIP model, of which `model` is then the vision half."""
        self.model = model if self.dual_encoder is None else model.vision_model

        known = known_code(model)
        self._paths = paths or (known.paths if known else None)
        self.own_generate = partial(known.generate, model) if known and encode is None else None
        """What stands in for `generate`, where a checkpoint's own code gives that other arguments."""
        self.options = Options()
        self.observations = _first_observations(self.model, self._paths)

        processor = processor_for(model, processor, encode)
        if self.family.vision is None and _is_tokenizer(processor):
            processor = TextProcessor(processor)
        # An encoder needs only the image half of a processor, and a checkpoint's own code may have only the text half.
        self.tokenizer: Any = processor if _is_tokenizer(processor) else getattr(processor, "tokenizer", None)
        if self.family.llm is None:
            processor = getattr(processor, "image_processor", processor)
        self.chat_options = thinking.options_against_thinking(processor) | self.given.chat_options
        self.processor: Any = with_options(None if _is_tokenizer(processor) else processor, self.chat_options)
        self._built_on = self._foundation()

    def with_options(self, **changes: Any) -> Anatomy:
        """Return the same model with some of its `Options` changed."""
        twin = copy.copy(self)
        twin.options = replace(self.options, **changes)
        return twin

    @property
    def structure(self) -> Structure:
        return self.observations.structure

    @property
    def family(self) -> Family:
        return self.structure.family

    @property
    def sites(self) -> dict[str, Site]:
        return self.options.sites or self.structure.sites

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of an image classifier's logits."""
        if self.options.labels or self.family.llm or "logits" not in self.structure.sites:
            return self.options.labels
        names = self.model.config.id2label
        return tuple(str(names[number]) for number in sorted(names))

    @property
    def edits(self) -> Graph:
        return sum(self.options.edit_layers, Graph())

    @property
    def blocks(self) -> list[Site]:
        """The blocks of both towers, in the order in which they run."""
        return [site for site in self.sites.values() if site.is_block]

    @property
    def llm_parts(self) -> list[torch.nn.Module]:
        """The LLM and its head, on which no image feature depends. Of an LLM with no path, only the blocks count."""
        if self.family.llm is None:
            return []
        llm = self.model.get_submodule(self.family.llm.path or self.family.llm.blocks[0])
        head = self.model.get_output_embeddings()
        return [llm] if head is None else [llm, head]

    @property
    def pixel_dtype(self) -> torch.dtype:
        return torch.float32 if self.options.widens else self.model.dtype

    @property
    def hides_thoughts(self) -> bool:
        """Whether the model can think, and the user has not asked to read inside its thought."""
        return self.chat_options.get(thinking.OPTION) is not True and thinking.can_think(self.processor)

    def spell(self, text: str) -> tuple[int, ...] | None:
        """Return the token ids of a reply that begins with the text, or None if no chat template shows its spacing."""
        return reply_ids(self.processor, text) if self.family.llm and self.processor else None

    def site_named(self, spec: str) -> str | None:
        """Return the name of the site that is the output of `module:PATH`, if there is one."""
        path = spec.removeprefix(MODULE)
        return next((name for name, site in self.sites.items() if (site.path, site.kind) == (path, "output")), None)

    @cached_property
    def hook_names(self) -> dict[str, list[str]]:
        """For each site, the TransformerLens hooks that are known to hold exactly its activation."""
        return hook_names(self.model, self.family, self.structure.sites if self.family.has_usual_wiring else {})

    def sites_of_hook(self, hook: str) -> list[str]:
        """Return the sites that an autoencoder's `hook_name` can mean."""
        return sites_of_hook(hook, hook_names(self.model, self.family, self.structure.sites), self.sites)

    @cached_property
    def is_bridged(self) -> bool:
        return any(unwrapped(module) is not module for module in self.model.modules())

    def expand(self, spec: str | Sequence[str]) -> list[str]:
        """Return the sites that a name, a range, a TransformerLens hook or a list of those means."""
        if not isinstance(spec, str):
            return list(dict.fromkeys(name for item in spec for name in self.expand(item)))
        built_in = self.site_named(spec) if spec.startswith(MODULE) else None
        if built_in:
            return [built_in]
        if "hook_" not in spec:
            return expand(spec, list(self.sites))
        hooked = [site for site, names in self.hook_names.items() if fnmatch.filter(names, spec)]
        if hooked:
            return hooked
        examples = [hook for hooks in self.hook_names.values() for hook in hooks if hook.startswith("blocks.0.")]
        raise ValueError(
            f"No site of this model holds exactly what the hook {spec!r} does. Those of its first block are "
            f"{', '.join(examples)}. Any other module's output is '{MODULE}PATH'."
        )

    def placeholders(self, with_clips: bool = True) -> list[int]:
        """Return the token ids that visual tokens replace. With no clip, a video's own is a token like any other."""
        family = self.family
        if family.placeholder_ids is not None:
            return list(family.placeholder_ids)
        if not (family.llm and family.vision):
            return []
        ids = [self.model.config.image_token_id]
        if with_clips and family.video and family.video.is_apart:
            ids.append(self.model.config.video_token_id)
        return ids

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
        """The lock that a call holds, since a trace sees every pass through the model, whichever thread makes it."""
        return _LOCKS.setdefault(self.model, threading.RLock())

    def encoder_keywords(self, encoder: str) -> set[str]:
        return set(inspect.signature(getattr(self.model.base_model, encoder)).parameters)

    def forget_shapes(self) -> None:
        """Forget what the processor has made of pictures of each size, and where their tokens were measured to lie."""
        self.observations.processed_shapes.clear()
        self.observations.geometry.clear()

    def learn_from(self, batch: Processed) -> None:
        """Refine the structure by a batch, if it is one that batches can still show something about."""
        if self.structure.refined:
            self.observations.structure = self.structure.refined(batch)

    @property
    def quantisation(self) -> Any:
        return getattr(self.model.config, "quantization_config", None)

    @property
    def mixes_rows(self) -> bool:
        """Whether the rows of a pass affect each other, as LLM.int8() picks its 16-bit features from all of them."""
        settings = self.quantisation
        return bool(getattr(settings, "load_in_8bit", False) and getattr(settings, "llm_int8_threshold", 0))

    def lacks_weights_for(self, site: Site) -> bool:
        """Say whether a site needs weights that cannot be read. The heads' contributions need their projection's."""
        if site.kind != "result":
            return False
        projection = self.model.get_submodule(site.path)
        return not self.is_plain_linear(projection)

    @property
    def has_lens(self) -> bool:
        """Whether the logits are known to come of the last block's output through a norm and a head alone."""
        has_head = bool(self.family.llm) and "logits" in self.sites and bool(self.sites["logits"].width)
        return has_head and self.family.has_lens

    def is_plain_linear(self, module: nn.Module) -> bool:
        """Say whether the module is `x W^T + b`, with weights that the interpreter can read."""
        # compressed-tensors keeps the class, and replaces the weight and the instance's forward.
        if type(module) is not torch.nn.Linear or hasattr(module, "quantization_scheme") or is_patched(module):
            return False
        return bool(self.hosting) or not module.weight.is_meta

    def templated(self, options: Mapping[str, Any]) -> Anatomy:
        """Return the same model with further options of its chat template."""
        twin = copy.copy(self)
        twin.given = replace(self.given, chat_options=self.given.chat_options | dict(options))
        twin.chat_options = self.chat_options | dict(options)
        twin.processor = with_options(self.processor, dict(options))
        return twin

    def has_other_modules(self) -> bool:
        """Say whether anything that the sites and the trace are built on has changed since the model was wrapped."""
        return self._foundation() != self._built_on

    def _foundation(self) -> list[Any]:
        """Return the modules with their classes and shapes, the configuration, and last the processor's parts."""
        parts: list[Any] = []
        for module in self.given.model.modules():
            shapes = [weight.shape for weight in module._parameters.values() if weight is not None]
            parts.append((module, type(module), type(module).forward, tuple(module._modules), shapes))
        config = self.model.config
        for owner in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            settings = getattr(owner, "__dict__", {})
            plain = {name: value for name, value in settings.items() if isinstance(value, int | str | list | tuple)}
            parts.append(repr(plain))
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
        twin.options = Options(self.options.edit_layers)
        if is_same_model:
            twin.name = self.name
        if self.chat_options and not replacements and self._processor_parts() == self._built_on[-1]:
            twin.processor = self.processor  # The user may have changed this copy itself.
        return twin

    def randomised(self, seed: int) -> Anatomy:
        """Build the same architecture with new weights, on a device that has room for it."""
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
        twin.options = Options(self.options.edit_layers)
        return twin

    def fingerprint(self) -> str | None:
        """Digest the signs of some weights of each block and the projector, which are the same in any dtype.

        Quantised weights have lost some of their signs, so their codes are digested, and the digest is marked.
        """
        paths = [site.path for site in self.sites.values() if site.is_block or site.name == "projector"]
        modules = [self.model.get_submodule(path) for path in paths]
        weights = [weight for module in modules for weight in module.parameters()]
        if self.quantisation:
            weights += [codes for module in modules for codes in module.buffers()]
        if any(weight.is_meta for weight in weights):
            return None

        digest = hashlib.sha256()
        matrices = [weight.data for weight in weights if weight.ndim > 1]
        # Neighbours on one device are copied to the host together.
        for _, group in groupby(matrices, attrgetter("device", "dtype")):
            samples = torch.cat([matrix.flatten()[:: max(matrix.numel() // 257, 1)] for matrix in group]).cpu()
            if samples.is_floating_point():
                samples = torch.signbit(samples.float())
            digest.update(samples.numpy().tobytes())
        mark = QUANTISED if self.quantisation else ""
        return mark + digest.hexdigest()[:16]


def _first_observations(model: PreTrainedModel, paths: Mapping[str, str] | None) -> Observations:
    """Take the model's declared family, or discover one if it has none or if the user has given paths."""
    geometries: dict[Any, Any] = {}
    family = None if paths else family_of(model)
    if family is None:
        return Observations(discover(model, paths or {}, geometries), geometries)
    return Observations(Structure(family, find_sites(model, family)), geometries)


def _is_tokenizer(processor: Any) -> bool:
    return hasattr(processor, "convert_tokens_to_ids")


def decompress(model: PreTrainedModel) -> None:
    """Unpack a compressed-tensors model now. It would do so in a hook on its first pass, which fails in a trace."""
    handle = getattr(model, "ct_decompress_hook", None)
    if handle:
        model._forward_pre_hooks[handle.id](model, ())


def _without_adapter_shell(model: Any) -> Any:
    """Return the model inside a PEFT wrapper.

    Adapters like LoRA are in that model's layers, and so stay active. Others act in the wrapper's own forward.
    """
    if not hasattr(model, "get_base_model"):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError(
            f"This {config.peft_type} adapter acts outside the model's layers, where vlmscope cannot follow."
        )
    return model.get_base_model()
