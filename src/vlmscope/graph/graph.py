"""A whole experiment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from vlmscope.graph.nodes import KEYWORDS, Edit, Grad, Read
from vlmscope.graph.sweep import Sweep, Unedited, alternatives, choices, chosen
from vlmscope.ops import Baseline, Learn, Ref
from vlmscope.storage import Saveable
from vlmscope.values import brief, walk
from vlmscope.views import table_view


class Graph(Saveable):
    """An intervention graph: the edits and reads of one experiment, as an immutable value.

    Edits at one site apply in the order given, and a read at that site sees them. `a + b` joins two graphs.

    Args:
        *edits: What to change.
        **reads: What to record, each under the name that its result will have.

    Example:
        >>> graph = vs.Graph(
        ...     vs.Edit("llm.8", tokens.left(), ops.Scale(vs.Sweep("factor", [0, 0.5]))),
        ...     damage=vs.Read("logits", tokens.last, ops.KL()),
        ... )
        >>> model.run(graph, data)["damage"].shape
        (2, 2)
    """

    edits: tuple[Edit, ...]
    named_reads: tuple[tuple[str, Read], ...]

    training: ClassVar[Any] = None
    """Of a graph that `model.fit` has just returned: a table of each epoch's mean loss. It is not saved."""

    def __init__(self, /, *edits: Edit, **reads: Read) -> None:
        self._set(edits=edits, named_reads=tuple(reads.items()))
        self.__post_init__()

    def __post_init__(self) -> None:
        for edit in self.edits:
            if not isinstance(edit, Edit):
                raise TypeError(f"{edit!r} is not an Edit. Edits come first and reads by name: Graph(edit, name=read).")
        for name, read in self.named_reads:
            if not isinstance(read, Read):
                raise TypeError(f"{name}={read!r} is not a Read. Edits take no name: Graph(edit, name=read).")
        unedited = [sweep for sweep in self.sweeps if any(isinstance(value, Unedited) for value in sweep.values)]
        for name, read in self.named_reads if unedited else ():
            used = [part for part in walk(read) if isinstance(part, Sweep) and part in unedited]
            if used:
                raise ValueError(
                    f"The read {name!r} uses the sweep {used[0].name!r}, which has no value for it at vs.UNEDITED. "
                    "Read all the sites at once, or compare with vs.Baseline."
                )

    @property
    def reads(self) -> dict[str, Read]:
        """The reads, by name."""
        return dict(self.named_reads)

    @property
    def sweeps(self) -> list[Sweep]:
        """The sweeps in order of first use, which is the order of the results' dimensions."""
        by_name: dict[str, Sweep] = {}
        for part in walk(self):
            if isinstance(part, Sweep) and by_name.setdefault(part.name, part) != part:
                raise ValueError(f"Two sweeps named {part.name!r} have different values. Rename one, or sweep tuples.")
        return list(by_name.values())

    @property
    def _learned(self) -> dict[str, Learn]:
        """The arguments that `model.fit` would train, by name."""
        by_name: dict[str, Learn] = {}
        for part in walk(self):
            if isinstance(part, Learn) and by_name.setdefault(part.name, part) != part:
                raise ValueError(f"Two vs.Learn arguments are named {part.name!r} and start differently. Rename one.")
        return by_name

    def points(self) -> Iterator[Graph]:
        """Go through the combinations of the sweeps' values, with the last sweep varying fastest.

        Yields:
            The graph at each combination, which has no sweeps.
        """
        for choice, is_unedited in choices(self.sweeps):
            yield chosen(Graph(**self.reads) if is_unedited else self, choice)

    def _needed_by(self, nodes: Any) -> dict[str, Read]:
        """Return the reads that some edits or reads refer to, directly or through one another."""
        reads = self.reads
        needed: dict[str, Read] = {}
        pending = [nodes]
        while pending:
            for part in walk(pending.pop(), in_scope=True):
                name = part.name if isinstance(part, Ref) else part.read if isinstance(part, Baseline) else None
                for one in alternatives(part.of if isinstance(part, Grad) else name):
                    if isinstance(one, str) and one in reads and one not in needed:
                        pending.append(needed.setdefault(one, reads[one]))
        return {name: read for name, read in reads.items() if name in needed}

    def __add__(self, other: Graph) -> Graph:
        if not isinstance(other, Graph):
            return NotImplemented
        clash = [name for name, read in other.named_reads if self.reads.get(name, read) != read]
        if clash:
            raise ValueError(f"Both graphs have a read named {clash[0]!r}. Rename one of them.")
        return Graph(*self.edits, *other.edits, **self.reads | other.reads)

    def _repr_html_(self) -> str:
        nodes = [*(("edit", edit) for edit in self.edits), *((f"read {name}", read) for name, read in self.named_reads)]
        rows = [
            {
                "step": step,
                "site": node.site if isinstance(node.site, str) else brief(node.site),
                "tokens": repr(node.tokens),
            }
            | {name: repr(part) for name in ("op", *KEYWORDS) if (part := getattr(node, name, None)) is not None}
            for step, node in nodes
        ]
        points = " x ".join(f"{len(sweep.values)} {sweep.name}" for sweep in self.sweeps)
        return table_view("Graph", rows, points and f"Sweeps: {points}")

    def __repr__(self) -> str:
        lines = [*map(repr, self.edits), *(f"{name}={read}" for name, read in self.named_reads)]
        return "Graph(" + "".join(f"\n    {line}," for line in lines) + ("\n" if lines else "") + ")"
