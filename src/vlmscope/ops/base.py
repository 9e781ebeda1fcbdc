"""What every op shares: chaining, being called on a bare tensor, and compiling to plain steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.ops.direction import Direction, as_tensor, by_name, check_same_model
from vlmscope.ops.learn import Learn
from vlmscope.ops.rows import Aligned, ByRow, for_each_row
from vlmscope.ops.steps import ATTENDED, Learned, Reference, Step, apply_steps
from vlmscope.values import Column, Placeholder, Value, brief, substitute, unquoted, walk


class Ref(Placeholder):
    """The same sample's value of an earlier read in the same run, as an op's argument.

    Args:
        name: The name of a read of one site, which the model reaches before the op's. Or the `vs.Read` itself, which
            is then not among the results.
    """

    name: Any


class Baseline(Placeholder):
    """The same sample's value of a read in the unedited run, as an op's argument.

    Args:
        read: The name of one of the graph's reads, or a `vs.Read`, at any site. By default it is the op's own site and
            tokens.
    """

    read: Any = None


class Run(Placeholder):
    """Another run, wherever donors go: on other samples, under other edits, or of another model.

    As an op's argument it stands for that run's activations at the op's own site and tokens, which must line up with
    the recipient's. After the prompt it is fed the recipient's tokens.

    Args:
        data: `Samples` with one row for each sample, or one row for all. By default, the recipient's.
        graph: The edits to make in it, with any reads that they refer to. Its columns are those of the run's own data.
        model: What `vs.load` or `vs.wrap` returned. By default, the recipient's.

    Example:
        >>> blind = vs.Run(graph=vs.Graph(vs.Edit("projector", tokens.visual, ops.Zero())))
        >>> model.run(vs.Graph(seen=vs.Read("logits", tokens.last, ops.KL(blind))), data)["seen"].shape
        (2,)
    """

    data: Any = None
    graph: Any = None
    model: Any = None

    is_scope: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # These classes lie in the layers above this one, so they are known by what they have.
        expected = [
            ("data", "vs.Samples", hasattr(self.data, "pictures") or isinstance(self.data, Mapping)),
            ("graph", "a vs.Graph", hasattr(self.graph, "named_reads")),
            ("model", "what vs.load or vs.wrap returned", hasattr(self.model, "anatomy")),
        ]
        for name, kind, is_valid in expected:
            given = getattr(self, name)
            is_swept = isinstance(given, Placeholder) and not isinstance(given, Column | Ref | Baseline | Run | Learn)
            if not (given is None or is_valid or is_swept):
                raise TypeError(f"The {name} of a Run is {kind}, not {type(given).__name__}.")
        if any(isinstance(part, Learn) for part in walk(self.graph)):
            raise ValueError("A Run is a fixed point of comparison, so it cannot learn. Fit its graph first.")

    def _saved_fields(self) -> dict[str, Any]:
        if self.model is not None:
            raise TypeError("Cannot save a Run of another model, since a graph's file holds no weights.")
        return self._field_values()

    def __repr__(self) -> str:
        shown = {
            "data": self.data if self.data is None else brief(self.data),
            "graph": self.graph if self.graph is None else " ".join(repr(self.graph).split()),
            "model": getattr(self.model, "name", self.model),
        }
        return f"Run({', '.join(f'{name}={text}' for name, text in shown.items() if text is not None)})"


VALUES = Ref(ATTENDED)
"""At a pattern site, as an op's argument: the values `[head, key, d]` that the selected keys offer."""
ANY_PADDING = ["token", "key"]
"""For a step that neither mixes tokens nor minds zeros among the keys of a pattern."""


Spell = Callable[[str], tuple[int, ...] | None]
"""From a text to the token ids of a reply that begins with it, or to None if the chat template does not tell."""


@dataclass(frozen=True)
class Place:
    """Where an op is about to run. On a bare tensor nothing is known."""

    site: str | None = None
    model: str | None = None
    fingerprint: str | None = None
    tokenizer: Any = None
    record: Callable[[Any, str | None], Ref] | None = None
    """Asks for these same tokens' activations on other data, perhaps at another site."""
    spell: Spell | None = None
    classes: tuple[str, ...] = ()
    """What an image classifier's logits stand for."""
    text_columns: Collection[str] = ()
    """The names of the data's columns that hold text, in lower case."""
    width: int = 0
    """Of the activations, if it is known."""
    vocabulary: int = 0
    """How many logits the model has, at a site that they can be decoded from."""
    heads: tuple[int, ...] = ()
    """Those that are picked, at a site that has heads."""
    head_count: int = 0
    sites_of_hook: Callable[[str], list[str]] | None = None
    """The sites that an autoencoder's name for its hook can mean."""
    source: str | None = None
    """The earlier site whose activation a transcoder encodes, where this is the one that it decodes to."""
    predicts_reply: Callable[[], bool] = lambda: True
    """Whether the logits of some selected token choose a token of the reply, and not only the prompt's next."""
    can_continue: bool = False
    """Whether the model can be run again, on the later tokens of an answer."""


class Op(Value):
    """The base class of ops: pure functions of activations whose last two axes are `token` and `feature`.

    Ops chain with `>>`, compute in float32 or better, and can be called on a bare tensor. Write your own with `vs.op`.

    Example:
        >>> (ops.Mean() >> ops.Norm())(torch.tensor([[6.0, 0.0], [0.0, 8.0]]))
        tensor(5.)
    """

    def _steps(self, place: Place) -> list[Step]:
        raise NotImplementedError

    def _bare_steps(self, place: Place) -> list[Step]:
        """Return the op's steps for use outside a graph."""
        op = substitute(self, _by_position)
        if any(isinstance(part, Placeholder) for part in walk(op)):
            raise ValueError(f"{self} holds a Sweep, Ref or other argument that has a value only while a graph runs.")
        return op._steps(place)

    def __call__(self, hidden: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        axes = [*(f"axis_{i}" for i in range(hidden.ndim - 2)), *["token", "feature"][-hidden.ndim :]]
        value = apply_steps(self._bare_steps(Place()), hidden[None], axes)["value"][0]
        return value.to(hidden.dtype) if value.is_floating_point() and hidden.is_floating_point() else value

    def __rshift__(self, then: Op | Placeholder) -> Op:
        return Chain((self, then))

    def __rrshift__(self, first: Placeholder) -> Op:
        return Chain((first, self))

    def _step(
        self,
        place: Place,
        fn: Callable[..., Any],
        args: dict[str, Any] | None = None,
        *,
        takes: Sequence[str] | None = ("feature",),
        gives: Sequence[str] | None = ("feature",),
        prepare: Mapping[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] | None = None,
        **details: Any,
    ) -> list[Step]:
        """Make one step of this op, with `details` for the other fields of `Step`.

        `prepare` has two conversions for an argument: of a value that is known now, and of the pieces of a Ref.
        """
        known: dict[str, Any] = {}
        refs: dict[str, Reference] = {}
        learned: dict[str, Learned] = {}
        for name, arg in (args or {}).items():
            convert, convert_pieces = (prepare or {}).get(name, (None, None))
            if isinstance(arg, Learn):
                learned[name] = {"name": arg.name, "prepare": convert}
                arg = arg._start(seed=0)
            arg = arg if isinstance(arg, Ref) else _plain(arg, Place(None, place.model, place.fingerprint))
            if isinstance(arg, Ref):
                refs[name] = {"keys": [arg.name], "prepare": convert_pieces}
            else:
                known[name] = for_each_row(convert)(arg) if convert and arg is not None else arg
        per_token = [known.get(name) for name in details.get("per_token", ())]
        fits_any_tokens = takes == ("feature",) and all(getattr(arg, "ndim", 0) < 2 for arg in per_token)
        step: Step = {
            "name": type(self).__name__,
            "fn": fn,
            "args": known,
            "varying": {},
            "by_row": {},
            "refs": refs,
            "learned": learned,
            "takes": None if takes is None else list(takes),
            "gives": None if gives is None else list(gives),
            "pattern": None,
            "batching": "vmap",
            "across": None,
            "padding": ["token"] if fits_any_tokens else [],
            "along": [],
            "per_token": [],
            "amounts": [],
            "largest_id": -1,
            "vocabulary": 0,
            "forms": None,
            "labels": None,
            "overwrites": False,
            "custom": False,
        }
        return [cast(Step, step | details)]


class Chain(Op):
    ops: tuple[Any, ...]

    def __post_init__(self) -> None:
        ops = [as_op(op) for op in self.ops]
        self._set(ops=tuple(link for op in ops for link in (op.ops if isinstance(op, Chain) else [op])))

    def _steps(self, place: Place) -> list[Step]:
        return [step for op in self.ops for step in op._steps(place)]

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.ops))


def as_op(op: Any) -> Any:
    """Return an op, or a Sweep that stands for one, and refuse anything else."""
    if isinstance(op, Op | Placeholder) and not isinstance(op, Ref | Baseline | Run | Column | Learn):
        return op
    if isinstance(op, type) and issubclass(op, Op):
        raise TypeError(f"{op.__name__} is a class. Call it to make the op: ops.{op.__name__}(...).")
    raise TypeError(f"{op!r} is not an op. Use one from vlmscope.ops, or mark your function with @vs.op.")


def _by_position(part: object) -> Any:
    """Drop an array's labels, since a bare tensor's heads and neurons have no numbers to go by."""
    return part.array if isinstance(part, Aligned) and not {"sample", "site"} & set(part.array.dims) else part


def _plain(argument: Any, place: Place) -> Any:
    if isinstance(argument, ByRow):
        return argument.map(_plain, place)
    if isinstance(argument, Direction):
        check_same_model("The direction", argument, place)
        argument = argument.vector
    if is_trainable(argument):
        # As it is now, in the form of any other argument. The copy passes gradients back where they are recorded.
        return argument.to("cpu", torch.promote_types(argument.dtype, torch.float32), copy=True)
    return argument


def is_trainable(value: object) -> bool:
    """Say whether a value asks for gradients. An op holds such a tensor itself, to follow an optimiser's steps."""
    return isinstance(value, Tensor) and value.requires_grad


@for_each_row
def direction_argument(value: object) -> Any:
    """Return a checked private copy of a vector or a `[rank, d]` subspace."""
    if isinstance(value, Direction):
        return value
    copy = Direction(unquoted(value)).vector
    return value if is_trainable(value) else copy


def are_probes(value: object) -> bool:
    return hasattr(value, "affine")


def of_site(value: object, place: Place, part: str = "direction") -> Any:
    """Replace probes by their direction, or their center, at the site that is being edited."""
    if not are_probes(value):
        return value
    check_same_model("These probes", value, place)
    return getattr(value, part)(place.site)


@for_each_row
def tensor_argument(value: object, name: str) -> Any:
    """Return a checked private copy of a tensor that may be zero."""
    if isinstance(value, Direction):
        return value
    copy = as_tensor(unquoted(value), name)
    return value if is_trainable(value) else copy


@for_each_row
def activation_argument(value: object, name: str) -> Any:
    """Return a checked copy of a tensor that stands beside the activations, with any named axes in order."""
    return tensor_argument(by_name(value, name, per_token=True), name)


@for_each_row
def number_argument(value: Any, name: str) -> Any:
    if isinstance(value, str) or not hasattr(value, "__float__") or getattr(value, "ndim", 0) > 0:
        raise TypeError(f"The {name} must be one number, not {value!r}. To try several, use vs.Sweep({name!r}, ...).")
    if not math.isfinite(value.detach() if is_trainable(value) else value):
        raise ValueError(f"The {name} must be finite, not {value}.")
    return value if is_trainable(value) else float(value)


@for_each_row
def count_argument(value: Any, name: str) -> Any:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)
