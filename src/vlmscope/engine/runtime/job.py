"""The records that make up a job, and those that the interpreter makes of it.

A job is the work for one batch of samples. It holds only dicts, lists, arrays, tensors and functions, since that is
what reaches a server intact.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypedDict

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmscope.ops.steps import Step

CERTAIN = -1
IMPOSSIBLE = -2
"""In a path of an answer's edges, these stand for the log-probabilities 0 and minus infinity."""


class Pieces(TypedDict):
    """Where an operation applies. A piece is one sequence's selected tokens in one branch, or at a vision pattern in
    one tile, or for an edit in one step. Ragged rows end in -1."""

    member: Int[np.ndarray, " piece"]
    """Which of the operation's actions it is for."""
    sample: Int[np.ndarray, " piece"]
    """Which of the batch's sequences it is in."""
    main: Int[np.ndarray, " piece"]
    """The main sequence of the same sample."""
    tile: Int[np.ndarray, " piece"]
    step: Int[np.ndarray, " piece"]
    """0 for the prompt or for a whole read, and from 1 on for a token after the prompt that is taken alone."""
    row: Int[np.ndarray, " piece"]
    columns: Int[np.ndarray, "piece token"]
    """Of its tokens in the activation, generated ones apart."""
    positions: Int[np.ndarray, "piece selected"]
    """Of its tokens in the sample's token table, generated ones included."""
    targets: Int[np.ndarray, "piece token"] | None
    """The ids of the tokens that they predict, if an op needs those."""
    heads: Int[np.ndarray, "piece head"] | None
    neurons: Int[np.ndarray, "piece neuron"] | None
    key_positions: Int[np.ndarray, "piece key"] | None
    keys: Int[np.ndarray, "piece key"] | None
    generated: Bool[np.ndarray, "piece step"] | None
    """Which generated tokens it has, if any piece has some."""
    decoding_row: Int[np.ndarray, " piece"]
    """Its row among the sequences that are generated, which differs from `row` where prompts are packed."""


class Answers(TypedDict):
    """How answers of several tokens come from the logits at an operation's pieces, each of which is one node."""

    step: int
    """The number of the step that scores them. Those before it apply to each node's logits."""
    edge_nodes: Int[np.ndarray, " edge"]
    edge_tokens: Int[np.ndarray, " edge"]
    scored: Pieces | None
    """The reads whose last nodes are in this pass, if any are. Their rows and columns are those of `paths`."""
    paths: Int[np.ndarray, "piece token form step"]
    """The edges of each form, counted among those of its own piece."""
    parents: Int[np.ndarray, "piece form"]
    beyond_parent: Int[np.ndarray, "piece token form step"]


class Operation(TypedDict):
    """Actions at one site that differ only in their tokens and arguments, and so run as one."""

    label: str
    steps: list[Step]
    axes: list[str]
    pieces: Pieces
    is_edit: bool
    result_keys: list[str]
    """For a read, the key under which each member's value is filed."""
    answers: Answers | None
    is_stepwise: bool
    """Whether it takes each generated token alone, as an edit does."""
    must_repeat: bool
    """Whether it was made while the text was decoded, and must give the same again now that the text is given."""
    holds: Literal["logits", "scores", "activations"]
    single: bool
    """Whether a read's one token needs no axis."""
    returned: bool
    """Whether the values go to the host."""
    referenced: bool
    """Whether they stay on the device, for a later operation."""
    backward: int | None
    """Which of the pass's backward passes gives this gradient, or starts from this read."""
    source: str | None
    """The earlier site whose activation a step takes."""
    is_gradient: bool
    is_idle: bool
    """Whether the model is known to make no use of its site."""


Tap = Literal[
    "pixels", "input", "output", "mid", "q", "k", "v", "result", "router", "experts", "logits", "classes",
    "attention", "eager_attention", "probabilities",
]  # fmt: skip
"""How an activation is had; `sites.py` has each. A pattern is recomputed beside the attention kernel, taken from inside
the eager attention function, or a module's output."""


class Head(TypedDict):
    """How the logits are made: `cap * tanh(scale * linear(h) / cap)`, or with no cap just the scaled product."""

    path: str
    scale: float
    cap: float | None
    is_plain: bool
    """Whether the layer's weights can be read, and say all that it does."""


class Unembedding(TypedDict):
    """What lies between the LLM's last block and its logits."""

    norm: str | None
    head: Head
    dtype: torch.dtype


class SiteVisit(TypedDict):
    kind: Literal["site"]
    site: str
    path: str
    tap: Tap
    in_llm: bool
    heads: int | None
    rows: int
    length: int
    """How many rows and tokens the activation has for the input. Outside the LLM, all tokens count as one row."""
    columns: Int[np.ndarray, " kept"] | None
    """The columns that logits are computed for, if not the last ones."""
    is_flash: bool
    is_packed: bool
    """Whether its attention module takes several images as one sequence."""
    by_interface: bool
    """Whether it is made at the attention kernel by a stand-in in transformers' interface, and not in a trace."""
    patches: Int[np.ndarray, " patch"] | None
    """At the pixels, the token that each patch becomes, or -1."""
    operations: list[Operation]
    in_place: bool
    """Whether an edit of the output is written into the original, which the model may have collected already."""
    on_scores: list[Operation]
    """Those before the softmax, where the others are on the pattern."""
    gain: tuple[str, str, float, float] | None
    routing: str | None
    head: Head | None
    zero_shot: dict[str, Tensor]
    joining: int
    """How many branches begin here, from the trunk's checkpoint."""
    starts_from_checkpoint: bool
    """True at the pass's first fork, where the checkpoint replaces the activation and is not joined to it."""
    keeps: bool
    """Whether the activation becomes a checkpoint."""
    is_source: bool
    """Whether an operation at a later site of the block takes this activation too."""
    keeps_output: bool
    """Whether the module's whole output is kept, to stand in for it when it is skipped."""


class BlockVisit(TypedDict):
    """A change to how a module runs; `resume.py` has each."""

    kind: Literal["skip", "replay", "enter", "compact", "pack", "unpack"]
    site: str
    path: str
    in_llm: bool


ENCODERS = {"encode image": "get_image_features", "encode video": "get_video_features"}


class FeaturesVisit(TypedDict):
    """What the image encoder returns."""

    kind: Literal["features"]
    in_llm: bool
    keys: list[str]
    counts: list[int]
    """How many vectors each sample has. If the samples are one clip's frames, a last count is of any that end it."""
    on_host: bool
    modality: Literal["image", "video"]


class DropVisit(TypedDict):
    """A block that some tokens do not reach."""

    kind: Literal["drop"]
    site: str
    path: str
    in_llm: bool
    gone: Bool[np.ndarray, "row column"]
    is_flash: bool
    is_causal: bool
    shortens: bool
    """Whether the block can be given only the tokens that are left."""


Visit = SiteVisit | BlockVisit | FeaturesVisit | DropVisit


class Packing(TypedDict):
    """Prompts with a common start as one row, in which each distinct prefix has one token."""

    slots: Int[np.ndarray, "row column"]
    """For each token of the padded batch, `pack * length + column` of its packed token."""
    rows: Int[np.ndarray, "pack length"]
    columns: Int[np.ndarray, "pack length"]
    """For each packed token, one token of the padded batch that it stands for."""
    padding: Int[np.ndarray, " row"]


class Trunk(TypedDict):
    """What a trunk leaves for its branches, by site."""

    checkpoints: dict[str, Tensor]
    outputs: dict[str, Any]
    kv_cache: dict[str, tuple[Tensor, Tensor, tuple[Any, ...]]]
    """A block's keys and values, and what else it handed to its KV cache."""


class Beams(TypedDict):
    count: int
    length_penalty: float
    early_stopping: bool | str
    ranks: list[int]
    """For each row, which of its best texts it gives."""


class Loop(TypedDict):
    """How the interpreter's own loop decodes a pass's rows."""

    follows: bool
    """Whether the pass is a donor's, which is fed the tokens that a later pass chooses."""
    steps: int
    seeds: list[int]
    """For each row, if its tokens are drawn at random."""
    beams: Beams | None
    is_plain: bool
    """Whether the LLM is known to treat its rows and its mask as Llama does, and runs no code of the user's."""
    is_inference: bool
    """Whether the steps can run in inference mode, as they cannot if they may leave a tensor in the model."""
    is_padded: bool
    drops_rows: bool
    joins: bool
    """Whether every read that a step refers to comes no later in the model, so that one pass can make both."""
    hides_padding: bool
    """Whether the logits processors must not see the padding."""
    streamer: Any


class Decoding(TypedDict):
    seed: int
    ends: list[int]
    pad: int
    dtype: torch.dtype
    keys: list[str]
    """Under which each branch's token ids are filed."""
    vision: str | None
    """The path of the first vision block, if the model has one."""
    visits: list[tuple[float, SiteVisit | DropVisit]]
    """Those of each step after the first, each with its place in the model's order."""
    loop: Loop | None
    """None if transformers' own loop runs."""


class Pass(TypedDict):
    """One call of the model."""

    kind: Literal["pass"]
    model: int
    """Which of the job's models it calls."""
    call: Any
    """The name of the model's method, a key of `ENCODERS` for its features alone, or a function in place of one."""
    inputs: dict[str, Any]
    options: dict[str, Any]
    samples: list[int]
    """The batch's samples that the rows of the inputs are."""
    copies: int
    """How many times the inputs are repeated, once for each branch that starts from them."""
    features: list[str]
    """For each copy, the key of the image features that stand in for its pixels, if any do."""
    feature_fields: list[str]
    packing: Packing | None
    length: int
    """Of the prompts, as the LLM's blocks get them."""
    start: int
    """How many of those tokens are left to the trunk."""
    trunk: Trunk
    records: bool
    """Whether the keys and values of the blocks that it enters go to the trunk."""
    releases: bool
    """Whether the trunk is of no use afterwards."""
    visits: list[Visit]
    """In the order in which the model reaches them."""
    stops: bool
    """Whether it ends at its last visit, before the model does."""
    returns: bool
    """Whether the model's output is wanted."""
    needs_eager: bool
    chunk: int
    """The most attention probabilities to compute at once."""
    differentiates: bool
    learns: bool
    """Whether it has an argument that is being trained."""
    learned: dict[str, Tensor]
    """The present values of the arguments that are being trained."""
    decoding: Decoding | None
    unembedding: Unembedding | None
    """If some op is a lens."""


class Direct(TypedDict):
    """Visits to one module that need no trace."""

    visits: list[SiteVisit]
    module: Any
    config: Any
    """At an attention module, a copy of its configuration that names our stand-in as the kernel."""


class Stream(TypedDict):
    """Some runs' rows that have been through their prompts, and share a KV cache."""

    model: Any
    owner: Any
    """The module whose `generate` it came from, which each step calls."""
    plans: list[Pass]
    """Of its runs."""
    runs: Int[np.ndarray, " row"]
    origins: Int[np.ndarray, " row"]
    lanes: Int[np.ndarray, " row"]
    """For each row: its run, the row of that run's pass that it continues, and the sequence whose tokens it is fed."""
    ids: Int[Tensor, "row token"]
    kwargs: dict[str, Any]
    """All else that transformers makes a step's inputs of, with the cache."""
    is_cached: bool
    is_plain: bool
    """Whether a step takes nothing but tokens, positions, padding and a cache of keys and values."""
    visits: list[Visit]
    split: tuple[list[Direct], list[Visit]] | None
    """Those visits, once they have been split into direct and traced ones."""
    shown: Int[Tensor, "prompt token"]
    """The prompts, as the logits processors get them."""
    logits: Float[Tensor, "prompt vocab"]
    """At the prompts' last tokens."""
    processors: Any
    criteria: Any


class Noise(TypedDict):
    generators: list[torch.Generator]
    values: Float[Tensor, "generator size"]
    sources: Int[np.ndarray, " row"]
    """Which generator each row has."""


class Reading(TypedDict):
    """What one call of a read's op gave for some pieces."""

    value: Tensor | None
    index: Tensor | None
    on_device: Tensor | None
    axes: list[str]
    shapes: Int[np.ndarray, "piece axis"]
    """Without the padding."""
    tiles: Int[np.ndarray, " piece"]
    steps: Int[np.ndarray, " piece"]
    positions: Int[np.ndarray, "piece token"] | None
    key_positions: Int[np.ndarray, "piece key"] | None


class Features(TypedDict):
    """The image encoder's output for some samples, each of which is a piece."""

    output_type: type
    rest: dict[str, Any]
    fields: dict[str, list[Float[Tensor, "vector d"]]]
    """For each field, one tensor, or one for each deepstack layer."""
    forms: dict[str, Any]
    """What each field was: the trailing shape of a tensor, "tuple" or "layers"."""
    bounds: Int[np.ndarray, " bound"]
    modality: Literal["image", "video"]
    """As which of the two the model takes them back."""
    is_by_frame: bool
    """Whether its pieces are frames, of which a sample has several."""


class Part(TypedDict):
    """The pieces of a `Reading`, of `Features` or of a list of generated token ids that are some samples' value."""

    source: Any
    pieces: Int[np.ndarray, " piece"]
    samples: Int[np.ndarray, " piece"]


Values = dict[str, list[Part]]
"""By the key of the action that they come from."""
Memo = dict[str, dict[str, list[tuple[Any, int]]]]
"""What one job leaves for the next, by a key that is equal for samples with equal values, and then by the action's
key: sources, each with the sample's piece."""


class Share(TypedDict):
    """Remember the values of the `fresh` samples, and copy them to the samples with the same sample key."""

    kind: Literal["share"]
    sample_keys: dict[str, dict[int, str]]
    """For each action's key, the key of each sample."""
    fresh: list[int]
    cached: Memo
    """What earlier calls have left."""
    clips: dict[int, tuple[str, ...]]
    """For each sample whose features are put together from those of its frames, their keys."""


class Release(TypedDict):
    """Let go of some values, such as the donors' image features once the donors have run."""

    kind: Literal["release"]
    keys: list[str]


Job = list[Pass | Share | Release]


class Attention(TypedDict):
    """What an attention kernel was given and has returned, for one window or for the whole call."""

    name: str
    query: Float[Tensor, "row head query d"]
    key: Float[Tensor, "row group key d"]
    value: Float[Tensor, "row group key d"]
    output: Float[Tensor, "row query head d"]
    weights: Float[Tensor, "row head query key"] | None
    """The probabilities, if the kernel is the eager one."""
    scaling: float
    cap: float | None
    mask: Tensor | None
    """Boolean or additive, and broadcast to `[row, head, query, key]`."""
    real: Bool[Tensor, "row query"] | None
    """Which queries are no padding, if the kernel leaves the others out."""
    places: Int[np.ndarray, " query"]
    """Of the queries among the keys."""
    is_causal: bool
    window: int | None
    """What the kernel masks by itself: later keys, and those that are so far away."""


class Deferred(TypedDict):
    """Some consecutive steps whose attention is only read, and so can be computed for all of them at once."""

    visit: SiteVisit
    queries: list[Tensor]
    returned: list[tuple[Tensor, Any]]
    call: tuple[tuple[Any, ...], dict[str, Any], Any]
    """What the kernel was given and has returned at the last of them."""


class Tapped(TypedDict):
    """An activation whose gradient some pieces want."""

    operation: Operation
    pieces: Pieces
    activation: Tensor
    offset: Tensor
    """Zeros that were added to it. Their gradient is the activation's, whatever the model does to that in place."""


class State(TypedDict):
    """Of the interpreter, during one pass."""

    model: Any
    plan: Pass
    """While streams take their steps, these two are the present stream's."""
    values: Values
    checks: list[tuple[Tensor, str]]
    """Numbers that must be finite, each with the error if it is not. They stay on the device until the job ends."""
    tick: Callable[[float], None]
    modules: dict[tuple[int, str], Any]
    """Those that have been looked up, by the model's id and their path."""
    masks: dict[Any, Any]
    """Those that have been made for dropped tokens in the present call of the model."""
    on_device: dict[Any, Any]
    """The indices and arguments that have been put there."""
    step: int
    lanes: Int[np.ndarray, " row"] | None
    """Of the present stream's rows. With none, each row is its own lane."""
    history: dict[int, dict[tuple[str, int], tuple[Reading, int]]]
    """What has been read at generated tokens for edits to use: by lane, and then by the read's key and the step."""
    planned: dict[int, tuple[float, Callable[[Tensor], Tensor], Operation]]
    """By an operation's id: the last step that its plan holds for, and what it then makes of the activation."""
    waiting: dict[int, tuple[Operation, list[Tensor]]]
    """Reads of generated tokens, with their activations so far."""
    deferred: dict[int, Deferred]
    """By the visit's id."""
    attended: tuple[Tensor, int] | None
    """The values of the attention that is being visited, and its number of query heads."""
    tapped: list[Tapped]
    outcomes: dict[int, list[Tensor]]
    """What each backward pass starts from."""
    activation: Tensor | None
    """The one whose gradient is being read."""
    sources: dict[str, Tensor]
    """The activations that a later site of the present block takes, by site."""
    learned: dict[str, Tensor]
