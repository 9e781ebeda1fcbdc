"""`load`, `wrap` and the model that they return: the one facade."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import pandas as pd
import torch
import xarray as xr

from vlmscope import calls, engine, export
from vlmscope.anatomy import Anatomy, Feed
from vlmscope.anatomy.added_sites.modules import with_sites
from vlmscope.anatomy.checks.derivatives import Stretch
from vlmscope.anatomy.checks.idle_sites import with_idle_sites_marked
from vlmscope.anatomy.feeding.labels import token_labels
from vlmscope.anatomy.feeding.video import with_frames
from vlmscope.anatomy.inputs import thinking
from vlmscope.anatomy.loading.adapters import without_adapters
from vlmscope.anatomy.loading.checkpoints import load_checkpoint
from vlmscope.anatomy.loading.remote_code import Encode
from vlmscope.anatomy.observing.precision import rounding_of
from vlmscope.anatomy.observing.reruns import Small
from vlmscope.data import Samples
from vlmscope.graph import Grad, Graph, Read, Sweep
from vlmscope.graph.edited_model import standing_edits
from vlmscope.graph.selector import All, Selector
from vlmscope.graph.sweep import alternatives
from vlmscope.ops import Sum, TopK
from vlmscope.tokens import last
from vlmscope.trials import WORTH_A_TRIAL, Trial, with_earned_shortcuts
from vlmscope.values import walk
from vlmscope.views import table_view

P = ParamSpec("P")
T = TypeVar("T")


def load(
    id_or_folder: str | Path,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    remote: bool | str = False,
    processor_kwargs: dict[str, Any] | None = None,
    paths: dict[str, str] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    quantization: str | None = None,
    encode: Encode | None = None,
    **kwargs: Any,
) -> Model:
    """Load a vision-language model, an image encoder or a language model from a Hugging Face checkpoint.

    Args:
        id_or_folder: A name on the Hugging Face Hub, or a local folder.
        dtype: By default float32 on a CPU and the checkpoint's on a GPU, but bfloat16 where float32 weights would fill
            over 70% of the memory.
        device: By default a GPU, if there is one.
        remote: True for the NDIF server in nnsight's configuration, or "http://host:port". No weights are loaded then.
        processor_kwargs: Settings of the processor, such as `do_image_splitting`. It keeps its own defaults otherwise.
        paths: Where discovery fails on a model with no family: the module paths of the lists of blocks, as "vision" and
            "llm", and perhaps of the "projector". A forward pass confirms them.
        chat_template_kwargs: Options of the chat template, such as `enable_thinking`. Results record them.
        quantization: "nf4" or "int8", by bitsandbytes.
        encode: For a checkpoint that has a tokenizer and no transformers processor, a function
            `encode(picture, prompt)` that returns the inputs of its `forward`. vlmscope has one for Ovis2.5 and
            InternVL.
        **kwargs: For `from_pretrained`, such as `revision`, `device_map` and `trust_remote_code`.

    Returns:
        The model, ready to run graphs.
    """
    if remote:
        if device is not None or paths or quantization or encode:
            raise ValueError("A remote model takes neither device nor paths, quantization or encode.")
        return Model(
            *engine.load_remote(id_or_folder, remote, dtype, processor_kwargs or {}, chat_template_kwargs, kwargs)
        )
    loaded = load_checkpoint(id_or_folder, dtype, device, quantization, processor_kwargs or {}, kwargs)
    return Model(Anatomy(*loaded, paths, chat_options=chat_template_kwargs, encode=encode))


def wrap(
    hf_model: Any,
    processor: Any = None,
    paths: dict[str, str] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    encode: Encode | None = None,
) -> Model:
    """Run graphs on a transformers model, or a TransformerLens bridge, that you have already loaded.

    Args:
        hf_model: The model or the `TransformerBridge`. It is used as it is, and not copied.
        processor: Its processor, or for a language model or with `encode` its tokenizer. With none, the model takes
            only processed inputs.
        paths: Where discovery fails on a model with no family: the module paths of the lists of blocks, as "vision" and
            "llm", and perhaps of the "projector". A forward pass confirms them.
        chat_template_kwargs: Options of the chat template, such as `enable_thinking`. Results record them.
        encode: For a checkpoint that has a tokenizer and no transformers processor, a function
            `encode(picture, prompt)` that returns the inputs of its `forward`. vlmscope has one for Ovis2.5 and
            InternVL.

    Returns:
        The model, ready to run graphs.
    """
    plain, bridge = _without_bridge(hf_model)
    processor = processor or getattr(bridge, "processor", None)
    model = Model(Anatomy(plain, processor, paths=paths, chat_options=chat_template_kwargs, encode=encode))
    model.bridge = bridge
    return model


def _without_bridge(hf_model: Any) -> tuple[Any, Any]:
    """Return the transformers model, and the TransformerLens bridge around it if there is one."""
    if hasattr(type(hf_model), "original_model"):
        return hf_model.original_model, hf_model
    if not (isinstance(hf_model, torch.nn.Module) and hasattr(hf_model, "base_model_prefix")):
        raise TypeError(f"wrap takes a loaded transformers model, not {type(hf_model).__name__}. For a name, use load.")
    return hf_model, None


def _in_turn(method: Callable[Concatenate[Model, P], T]) -> Callable[Concatenate[Model, P], T]:
    """Run the method on the model as it is now, with the edits that `hf_model` may be carrying set aside.

    Threads that share a model take turns with it.
    """

    @wraps(method)
    def waiting(self: Model, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.anatomy.lock, engine.suspended(self.anatomy):
            self._follow_changes()
            return method(self, *args, **kwargs)

    return waiting


class Model:
    """A model that intervention graphs run on. `vs.load` and `vs.wrap` make one.

    It follows what you do to the transformers model or its processor afterwards: a new adapter, another block, a patch
    of a class or a function.

    Attributes:
        cache: The unedited work that it keeps between calls.
        is_remote: Whether the weights are on an NDIF server.
    """

    def __init__(self, anatomy: Anatomy, remote: Any = None) -> None:
        self.is_remote = remote is not None
        self.cache = engine.Cache()
        self.bridge: Any = None
        self._traced = remote
        self._stores: Path | None = None
        self._carrier: engine.Carrier | None = None
        self._small = Small()
        with anatomy.lock:
            self._adopt(anatomy)

    @property
    def name(self) -> str:
        """The checkpoint's name."""
        return self.anatomy.name

    @property
    def hf_model(self) -> Any:
        """The plain transformers model. Assign another, such as a PEFT model, to run on that from now on."""
        return self.anatomy.model

    @hf_model.setter
    def hf_model(self, hf_model: Any) -> None:
        if self.is_remote:
            raise ValueError("A remote model's weights are on the server, so its hf_model cannot be replaced.")
        if hf_model is not self.hf_model:
            plain, bridge = _without_bridge(hf_model)
            self._rewrap(model=plain)
            self.bridge = bridge

    @property
    def processor(self) -> Any:
        """Its processor. Assign another to use that from now on."""
        return self.anatomy.processor

    @processor.setter
    def processor(self, processor: Any) -> None:
        if processor is not self.processor:
            self._rewrap(processor=processor)

    @property
    def can_generate(self) -> bool:
        """Whether it answers in words, as an image encoder does not."""
        return self.anatomy.family.llm is not None and "logits" in self.anatomy.sites

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        """The options that its chat template is applied with."""
        return dict(self.anatomy.chat_options)

    @property
    def has_gradients(self) -> bool:
        """Whether `vs.Grad` and `fit` work, as they do everywhere but in a server's sandbox."""
        return not self.anatomy.sandboxed

    @property
    def has_lens(self) -> bool:
        """Whether `ops.Lens` works: it does unless more than a norm and a head follows the LLM's last block."""
        return self.anatomy.has_lens

    @property
    def rounding(self) -> float:
        """The relative spacing of the numbers that the model computes with, or 0 if they have at least 32 bits.

        A server decides its own dtype, and is taken to use bfloat16.
        """
        spacing = torch.finfo(torch.bfloat16).eps if self.is_remote else rounding_of(self.anatomy.model)
        return spacing if spacing > torch.finfo(torch.float32).eps else 0.0

    def sites(self, spec: Any = None, *, used: bool = False) -> list[str]:
        """List the places where a graph can read or edit, in the order in which the model reaches them.

        Args:
            spec: A site, a range such as "llm.4:8" or "llm.*.heads", or a list of those. By default, every site.
            used: Whether to leave out the vision blocks past the one that feeds the projector.

        Returns:
            The sites' names.

        Example:
            >>> model.sites("llm.:2.mlp")
            ['llm.0.mlp', 'llm.1.mlp']
        """
        anatomy = self._anatomy_for(spec)
        names = list(anatomy.sites) if spec is None else anatomy.expand(spec)
        return [name for name in names if not (used and anatomy.sites[name].unused)]

    def unit_counts(self, spec: Any) -> dict[str, int | None]:
        """Count the heads, neurons or experts of some sites.

        Args:
            spec: The sites, such as "llm.*.heads".

        Returns:
            Each site's count, in the model's order, or None if it has no such units.
        """
        anatomy = self._anatomy_for(spec)
        named = set(anatomy.expand(spec))
        sites = (site for name, site in anatomy.sites.items() if name in named)
        return {site.name: site.width if site.unit else site.heads for site in sites}

    @_in_turn
    def run(
        self,
        graph: Graph,
        data: Any,
        batch_size: int | None = None,
        store: str | Path | None = None,
        *,
        planner: bool = True,
        progress: bool = True,
        skip_empty: bool = False,
    ) -> engine.Results:
        """Run the samples with the graph's edits in place, and record its reads.

        Args:
            graph: The experiment. It is checked against the model and every sample before anything runs.
            data: `Samples`, or what the processor returned for one batch.
            batch_size: The samples in one batch. By default it follows from their token counts and the free memory.
            store: A Zarr folder that the values are written to as they come. The same call resumes a run that was cut
                short.
            planner: Whether to run only once what sweep points and rows share. With False, each point is an ordinary
                pass.
            progress: Whether to show a progress bar.
            skip_empty: Whether to leave out a row in which a selector picks nothing, which is otherwise an error. The
                result's `left_out` lists such rows.

        Returns:
            A dict with an array for each read, `[sample, *sweeps, site, head, token, feature]`, less the dimensions
            that do not apply. The data's columns are its coordinates. With a `store`, the arrays stay on disk until
            they are indexed.

        Example:
            >>> ablate = vs.Edit(vs.Sweep("block", ["llm.8", "llm.16"]), tokens.visual, ops.Zero())
            >>> answer = vs.Read("logits", tokens.last, ops.LogitDiff("Yes", "No"))
            >>> model.run(vs.Graph(ablate, answer=answer), data)["answer"].dims
            ('sample', 'block')
        """
        call = engine.Call(self.anatomy, graph, data, planned=planner, skip_empty=skip_empty, progress=progress)
        return self._results(call, batch_size, store)

    @_in_turn
    def generate(
        self,
        graph: Graph,
        data: Any,
        *,
        batch_size: int | None = None,
        store: str | Path | None = None,
        seed: int | None = None,
        planner: bool = True,
        progress: bool = True,
        skip_empty: bool = False,
        **generate_kwargs: Any,
    ) -> engine.Results:
        """Generate text with the graph's edits applied at every step, and record its reads.

        Whatever can be read in `run` can be read at the generated tokens: a gradient, a `KL`, a word that the model
        wrote. A row's `response` is a prefill. The text is what follows it, and `tokens.last` is its last token.

        Args:
            graph: The experiment. To edit every step, select `tokens.last | tokens.generated`.
            data: `Samples`, or what the processor returned for one batch.
            batch_size: The samples in one batch. By default it follows from their token counts and the free memory.
            store: A Zarr folder that the values are written to as they come. The same call resumes a run that was cut
                short.
            seed: For sampling, which leaves the global random state alone. With none, each call takes a new one from
                torch's global generator.
            planner: Whether to run only once what sweep points and rows share. With False, each point is an ordinary
                pass.
            progress: Whether to show a progress bar.
            skip_empty: Whether to leave out a row in which a selector picks nothing, which is otherwise an error. The
                result's `left_out` lists such rows. If a row's text lacks a word at only some sweep points, its read is
                NaN there.
            **generate_kwargs: For transformers' `generate`. By default decoding is greedy and 32 tokens long.

        Returns:
            The reads as from `run`, and `text`, `[sample, *sweeps]`.

        Example:
            >>> push = ops.Add(torch.ones(576), scale=vs.Sweep("scale", [0, 2]))
            >>> steer = vs.Graph(vs.Edit("llm.20", tokens.last | tokens.generated, push))
            >>> model.generate(steer, data, max_new_tokens=3)["text"].dims
            ('sample', 'scale')
        """
        generation = engine.Generation(self.anatomy, seed, generate_kwargs)
        call = engine.Call(
            self.anatomy, graph, data, generation, planned=planner, skip_empty=skip_empty, progress=progress
        )
        return self._results(call, batch_size, store)

    @_in_turn
    def fit(
        self,
        graph: Graph,
        data: Samples,
        loss: str | Read,
        *,
        maximize: bool = False,
        epochs: int = 50,
        batch_size: int = 8,
        learning_rate: float = 0.05,
        patience: int = 5,
        seed: int = 0,
        progress: bool = True,
    ) -> Graph:
        """Train the graph's `vs.Learn` arguments with Adam, while the model stays frozen.

        A fitted argument shows what the model can be made to do, and not what it does unedited.

        Args:
            graph: The edits to train. With sweeps, each point is trained by itself.
            data: Its `split` column is followed, and test rows are never run. Where no row is for validation, a fifth
                of the training rows are set aside for that, with twins and copies of a picture kept together.
            loss: A read that gives one number for each sample, or the name of one in the graph. Its mean is minimised.
            maximize: Whether to maximise that mean instead.
            epochs: The most passes over the training rows.
            batch_size: The rows of one step.
            learning_rate: The size of a step, as a share of an argument's scale. That is the activations' root mean
                square for what is added to them or replaces them, 1 for a dose, and otherwise that of the start.
            patience: Training ends after so many epochs with no better validation loss.
            seed: It decides the random starts, the validation rows and the batches.
            progress: Whether to show a progress bar.

        Returns:
            The graph with the values of the epoch that validated best. Its `training` has each epoch's losses.
        """
        data = self.sample_frames(data)
        settings = (loss, maximize, epochs, batch_size, learning_rate, patience, seed)

        def fitted(point: Graph) -> Graph:
            training = engine.Training(point, data, *settings)
            with self._prepared(engine.Call(self.anatomy, training.graph, data, progress=progress)) as prepared:
                return engine.fit(training, *prepared)

        if not (isinstance(graph, Graph) and graph.sweeps and graph._learned):
            return fitted(graph)
        if isinstance(loss, Read) and any(isinstance(part, Sweep) for part in walk(loss)):
            raise ValueError("A loss that has a sweep must be one of the graph's reads, and be given by its name.")
        points = [fitted(point) if point._learned else None for point in graph.points()]
        return engine.joined_fits(graph, points)

    @_in_turn
    def explain(
        self,
        graph: Graph,
        data: Any,
        batch_size: int | None = None,
        *,
        skip_empty: bool = False,
        generate: bool = False,
        **generate_kwargs: Any,
    ) -> str:
        """Say what `run` or `generate` would do and what it would cost, after all its checks.

        The model runs only for what those depend on: the small rerun by which the cache is checked, a read in the
        prompt that tokens are chosen by, or a new `module:` site.

        Args:
            graph: The experiment.
            data: `Samples`, or what the processor returned for one batch.
            batch_size: The samples in one batch. By default it follows from their token counts and the free memory.
            skip_empty: Whether to leave out a row in which a selector picks nothing, which is otherwise an error. The
                result's `left_out` lists such rows.
            generate: Whether to explain `generate`, and not `run`. Any setting of it says so too.
            **generate_kwargs: As for `generate`, such as `max_new_tokens`.

        Returns:
            A text on the runs that it takes, what is shared and cached, the block evaluations that are saved, and the
            size of the result.
        """
        generation = None
        if generate or generate_kwargs:
            generation = engine.Generation(self.anatomy, generate_kwargs.pop("seed", None) or 0, generate_kwargs)
        call = engine.Call(self.anatomy, graph, data, generation, skip_empty=skip_empty)
        with self._prepared(call, batch_size) as (call, resources):
            return engine.explain(engine.lower(call), resources)

    def edited(self, graph: Graph) -> Model:
        """Make some edits permanent, so that every pass has them: those of donors, baselines and studies too.

        Inside `with model.edited(graph) as hf_model:`, the plain transformers model carries the edits in its own
        `forward` and `generate`, as an evaluation harness needs.

        Args:
            graph: It has no sweeps, and any donors are one row for all. Only the reads that its edits refer to are
                kept. A baseline in it is the model as it was before these edits.

        Returns:
            A model that shares this one's weights. This one stays unedited.
        """
        anatomy = self._anatomy_for(calls.sites_named(graph))
        layer = standing_edits(graph, len(anatomy.edits.edits))
        anatomy = anatomy.with_options(edit_layers=(*anatomy.options.edit_layers, layer))
        edited_sites = [edit.site for edit in graph.edits]
        anatomy.expand(edited_sites)
        with anatomy.lock, engine.suspended(anatomy):
            return self._with(with_idle_sites_marked(anatomy, edited_sites))

    @_in_turn
    def save_pretrained(self, folder: str | Path, adapter: bool = False, overwrite: bool = False) -> export.Export:
        """Build an edited model's edits into its weights, and save those for plain transformers.

        Weights can hold an edit that is affine and acts on all tokens, at the projector or at a block's heads, neurons,
        experts, attention or MLP. An edit that adds a constant needs a layer with a bias. Any other is refused, with
        the nearest that would do. What was written is loaded again, and kept only if it equals the edited model. This
        model stays as it is.

        Args:
            folder: It gets the weights, the processor, a model card and the graph.
            adapter: Whether to write a PEFT LoRA, and not a whole checkpoint. A quantised model can have only that.
            overwrite: Whether to replace an earlier export in the folder. No other file is ever replaced.

        Returns:
            Which weights have changed, and how near the reloaded model is to the edited one.
        """

        def run(anatomy: Anatomy, graph: Graph, data: Samples) -> engine.Results:
            model = self._with(anatomy) if anatomy.model is self.hf_model else Model(anatomy)
            model._stores = None
            return model.run(graph, data, progress=False, planner=False)

        with torch.inference_mode(False), calls.running(self.anatomy):
            return export.save_pretrained(self.anatomy, run, Path(folder).expanduser(), adapter, overwrite)

    def __enter__(self) -> Any:
        if not self.anatomy.edits.edits:
            raise ValueError("Only an edited model is a context: with model.edited(graph) as hf_model.")
        anatomy, _ = self._as_it_is()
        carrier = engine.Carrier(anatomy, self._as_it_is)
        carrier.__enter__()
        self._carrier = carrier
        return self.anatomy.dual_encoder or self.hf_model

    def __exit__(self, *_: object) -> None:
        if self._carrier:
            self._carrier.__exit__()

    @_in_turn
    def zero_shot(self, texts: Sequence[str]) -> Model:
        """Make a CLIP or SigLIP model a zero-shot classifier.

        Args:
            texts: One for each class, such as "a photo of a cat".

        Returns:
            The same model with the site `logits`, which compares each picture with each text.
        """
        return self._with(engine.as_classifier(self.anatomy, texts))

    def templated(self, **chat_template_kwargs: Any) -> Model:
        """Change options of the chat template.

        Args:
            **chat_template_kwargs: The options, such as `enable_thinking=False`.

        Returns:
            A model that shares this one's weights, and formats its prompts with those options.
        """
        return self._with(self.anatomy.templated(chat_template_kwargs))

    def storing(self, folder: str | Path) -> Model:
        """Keep every run on disk, so that a whole study can resume.

        Args:
            folder: Each run gets a store of its own there, named for its model, graph and data.

        Returns:
            A model that shares this one's weights.
        """
        model = copy.copy(self)
        model._stores = Path(folder)
        return model

    @_in_turn
    def encode(self, data: Samples) -> dict[str, Any]:
        """Process the samples into one left-padded batch, for calling `hf_model` yourself.

        Args:
            data: The samples.

        Returns:
            The keywords of the model's `forward`, such as `input_ids`, `[sample, token]`.
        """
        return Feed(self.anatomy, data).encode(list(range(len(data)))).inputs

    def sample_frames(self, data: Samples) -> Samples:
        """Choose the frames of each video that was given as a bare path, as this checkpoint's own sampling does.

        Every call does so by itself. This is for looking at the frames, or for giving another model the same ones.

        Args:
            data: The samples.

        Returns:
            A copy in which every clip has its `times`.
        """
        return with_frames(self.anatomy, data, progress=False) if isinstance(data, Samples) else data

    @_in_turn
    def select(self, site: str, tokens: Selector, data: Any) -> engine.Selected:
        """Apply a token selector in an nnsight trace or a PyTorch hook of your own, which runs on `encode(data)`.

        Args:
            site: One site, with no axis of heads.
            tokens: The selector.
            data: `Samples`, or what the processor returned for one batch.

        Returns:
            An object that masks, reads or edits those tokens in the site's whole activation.
        """
        sites = self.sites(site)
        if len(sites) > 1:
            raise ValueError(f"select takes one site, and {site!r} is {len(sites)}.")
        return engine.Selected(self._anatomy_for(site), sites[0], tokens, data)

    @_in_turn
    def gradients(self, sites: Any, outcome: Read, data: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Take whole activations and their gradients, laid out for `select`. In a graph, use `vs.Grad`.

        Args:
            sites: One or several sites, with no axis of heads.
            outcome: The read whose sum is differentiated.
            data: `Samples`, or what the processor returned for one batch.

        Returns:
            For each site, the activation and the gradient, both `[row, token, d]` with zeros for padding.
        """
        selected = {site: self.select(site, All(), data) for site in self.sites(sites)}
        reads = {
            "outcome": outcome._from_fields(
                **outcome._field_values() | {"op": outcome.op >> Sum() if outcome.op else Sum()}
            )
        }
        for site in selected:
            reads |= {site: Read(site), f"gradient at {site}": Grad(site, of="outcome")}
        # Among several sites, one that the outcome does not depend on rightly has zeros.
        call = engine.Call(self.anatomy, Graph(**reads), data, is_strict=len(selected) == 1, progress=True)
        arrays = self._results(call, None, None)
        results = {name: read.values for name, read in arrays.items()}
        return {
            site: (selection._scattered(results[site]), selection._scattered(results[f"gradient at {site}"]))
            for site, selection in selected.items()
        }

    @_in_turn
    def _tensors(self, graph: Graph, data: Samples) -> engine.Tensors:
        """Run a graph on a local model, and leave its reads on the device. A gradient that is bound to be zero is."""
        call = engine.Call(self.anatomy, graph, data, is_strict=False, progress=True, on_device=True)
        with self._prepared(call) as (call, resources):
            return engine.Execution(engine.lower(call), resources).tensors()

    @_in_turn
    def _current_anatomy(self) -> Anatomy:
        """Return the anatomy of the model as it is now, after whatever has been done to it."""
        return self.anatomy

    @_in_turn
    def _hooks(self, graph: Graph, data: Any) -> list[Any]:
        """Return each site with a function of its activation, for `vs.lens.fwd_hooks` to name and export."""
        with self._prepared(engine.Call(self.anatomy, graph, data, planned=False)) as prepared:
            return engine.as_hooks(*prepared)

    @_in_turn
    def token_table(self, site: str | list[str], data: Any) -> pd.DataFrame:
        """List every token at a site, with the pixels that it stands for.

        Args:
            site: A site, or several that have the same tokens.
            data: `Samples`, or what the processor returned for one batch.

        Returns:
            A row for each token: `sample, position, kind, image, tile, x0, y0, x1, y1, frame, t0, t1, token_id,
            token_text`. Boxes are pixels of the original picture; for a processor's output, of the picture as it was
            resized. `t0` and `t1` are the seconds of the first and the last frame that a token covers, and `frame` is
            the number of the first. A token that belongs to no image, tile or frame has -1 there.

        Example:
            >>> table = model.token_table("llm.0", data[0])
            >>> float(table.query("kind == 'visual'")["x1"].max())
            512.0
        """
        feed = Feed(self.anatomy, data)
        space = self._space(site)
        tables = {row: feed.layouts(row)[space].table() for row in range(len(feed))}
        return pd.concat(tables, names=["sample"]).reset_index("sample").reset_index(drop=True)

    @_in_turn
    def token_labels(
        self, site: str, data: Samples, column: str, reduce: str | None = None, invalid: Any = None
    ) -> xr.DataArray:
        """Turn a column of masks or other per-pixel maps into a label for each visual token, for dense probes.

        Args:
            site: It decides the tokens and their boxes.
            data: The samples.
            column: The column of maps.
            reduce: How the pixels in a token's box become one label: "any" that is not zero, the "majority" class, or
                the "mean". By default a column named for depth or disparity is averaged, and any other must be masks.
            invalid: Values to leave out, beside NaN and infinity. In a depth column that is 0 by default.

        Returns:
            The labels, `[sample, token]`. A token with no valid pixel gets NaN.
        """
        return token_labels(Feed(self.anatomy, data), self._space(site), column, reduce, invalid)

    def randomised(self, seed: int = 0) -> Model:
        """Build the same architecture with newly initialised weights, as a control for what training has added.

        Args:
            seed: For the weights.

        Returns:
            A local model with this one's processor, and with its edits if it is an edited model.
        """
        anatomy, _ = self._as_it_is()
        return Model(anatomy.randomised(seed))

    @_in_turn
    def without_adapters(self) -> Model:
        """Take off the PEFT adapters, to set the base model beside its fine-tune, as in `vs.Run(model=...)`.

        Returns:
            A model that shares this one's base weights, and takes no more memory. This one keeps its adapters.
        """
        if self.is_remote:
            raise ValueError("A remote model's weights are on the server, so its adapters cannot be taken off.")
        anatomy = self.anatomy.rewrapped(model=without_adapters(self.anatomy.given.model), same_layout=True)
        anatomy.name = f"{self.name} without adapters"
        base = Model(anatomy)
        base.cache = self.cache
        return base

    @_in_turn
    def _planner_error(self) -> tuple[float, float]:
        """Say how far planned runs are from plain ones in a short trial, and how far rounding may take them."""
        verdicts = []
        for generates in [False, True] if self.can_generate else [False]:
            with calls.running(self.anatomy):
                anatomy = self._subject.with_rerun(None, generates)
                if anatomy.family.needs_trial:
                    anatomy = with_earned_shortcuts(anatomy, self._traced, generates, WORTH_A_TRIAL)
                trial = Trial(anatomy, self._traced, generates)
                verdicts.append((trial.error(anatomy.options.earned), trial.tolerance))
        return max(verdicts, key=lambda verdict: verdict[0] / verdict[1])

    @_in_turn
    def _checked_derivatives(self, data: Samples) -> list[Stretch]:
        """Say how each part's backward pass compares with a finite difference."""
        with calls.running(self.anatomy):
            return engine.checked_stretches(self._subject.with_rerun(data, generates=False))

    @_in_turn
    def _require_answer_first(self, data: Samples) -> None:
        """Refuse a model whose reply to the first sample opens with a thought. It is asked once for each prompt."""
        anatomy = self.anatomy
        if not (self.can_generate and thinking.can_think(anatomy.processor)):
            return
        sample = data[0].assign(response=None)
        question = repr([anatomy.processor.chat_template, sample._texts(0)])
        if question not in anatomy.observations.first_thoughts:
            unstored = copy.copy(self)
            unstored._stores = None
            call = engine.Call(anatomy, Graph(first=Read("logits", last, TopK(1))), sample)
            first = unstored._results(call, None, None)["first"]
            ids = Feed(anatomy, sample).prompt(0).layouts["llm"].ids
            assert ids is not None
            prompt = anatomy.tokenizer.decode(ids[-16:])
            opening = prompt[-thinking.RECENT_CHARACTERS :] + anatomy.tokenizer.decode(first["index"].item())
            anatomy.observations.first_thoughts[question] = thinking.open_thought(opening)
        mark = anatomy.observations.first_thoughts[question]
        if mark:
            raise thinking.thinking_error(self.name, mark)

    def _adopt(self, anatomy: Anatomy) -> None:
        if anatomy.family.is_measured and anatomy.processor:
            # This confirms the structure before any graph names a site, and notes the code that it was measured on.
            Feed(anatomy, anatomy.example((336, 224))).encode([0])
            engine.runs_other_patches(anatomy, engine.follow_processor(anatomy))
        anatomy = with_sites(anatomy, calls.sites_named(anatomy.edits))
        traced = self._traced if self.is_remote else engine.Traced(anatomy.model)
        self.anatomy = anatomy
        self._traced = traced

    def _rewrap(self, **replacements: Any) -> None:
        with self.anatomy.lock, engine.suspended(self.anatomy):
            anatomy = self.anatomy.rewrapped(**replacements)
            labels = self.anatomy.options.labels
            self._adopt(engine.as_classifier(anatomy, labels) if labels else anatomy)

    def _as_it_is(self) -> tuple[Anatomy, Any]:
        """Return the anatomy and the trace, which are built anew if the model's modules have changed."""
        with self.anatomy.lock:
            if engine.has_other_structure(self.anatomy):
                self._rewrap()
            return self.anatomy, self._traced

    def _follow_changes(self) -> None:
        self._as_it_is()
        self._small = engine.follow_processor(self.anatomy)
        if engine.runs_other_patches(self.anatomy, self._small):
            self._rewrap()

    @property
    def _subject(self) -> calls.Subject:
        return calls.Subject(self.anatomy, self._traced, self._small)

    def _space(self, site: str | list[str]) -> str:
        spaces = {self._anatomy_for(site).sites[name].space for name in self.sites(site)}
        if len(spaces) > 1:
            raise ValueError(f"The sites {site} have different tokens. Ask for one of them.")
        return spaces.pop()

    def _with(self, anatomy: Anatomy) -> Model:
        model = copy.copy(self)
        model.anatomy = anatomy
        return model

    def _anatomy_for(self, specs: Any, data: Any = None) -> Anatomy:
        """Return the anatomy, extended with any `pixels` or `module:` site that `specs` names."""
        with self.anatomy.lock, engine.suspended(self.anatomy):
            anatomy, _ = self._as_it_is()
            return with_sites(anatomy, alternatives(specs), data)

    def _results(self, call: engine.Call, batch_size: int | None, store: str | Path | None) -> engine.Results:
        call = replace(call, in_memory=store is None and self._stores is None)
        with self._prepared(call, batch_size) as (call, resources):
            program = engine.lower(call)
            if program.could_answer_in_thought:
                self._require_answer_first(call.data)
            return engine.Results(engine.Execution(program, resources, self._stores).results(store))

    @contextmanager
    def _prepared(
        self, call: engine.Call, batch_size: int | None = None
    ) -> Iterator[tuple[engine.Call, engine.Resources]]:
        """Hold this model and those of the call's `Run`s ready, as they are now."""
        if not isinstance(call.graph, Graph):
            raise TypeError(
                f"The first argument is a vs.Graph and the second the data, not {type(call.graph).__name__}."
            )
        with ExitStack() as stack:
            others = {}
            for other in calls.models_named([call.graph, self.anatomy.edits]):
                stack.enter_context(other.anatomy.lock)
                stack.enter_context(engine.suspended(other.anatomy))
                other._follow_changes()
                others[id(other)] = other._subject
            yield stack.enter_context(calls.prepared(call, self._subject, others, self.cache, batch_size))

    def _repr_html_(self) -> str:
        rows: dict[str, dict[str, Any]] = {}
        for name, site in self.anatomy.sites.items():
            row = rows.setdefault(re.sub(r"\d+", "N", name), {"first": name})
            row |= {"last": name * (name != row["first"]), "width": site.width or "", "heads": site.heads or ""}
        return table_view(repr(self).partition(": ")[0].removeprefix("Model("), list(rows.values()), most=len(rows))

    def __repr__(self) -> str:
        ranges = {re.sub(r"\d+", "0", name): name for name in self.sites() if not re.search(r"\d\.", name)}
        sites = [first if first == name else f"{first} to {name}" for first, name in ranges.items()]
        held = str(self.hf_model.dtype).removeprefix("torch.") + (", remote" if self.is_remote else "")
        held += ", edited" if self.anatomy.edits.edits else ""
        return f"Model({self.name}, {held}: {', '.join(sites)})"
