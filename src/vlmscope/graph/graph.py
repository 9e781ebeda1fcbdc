"""A whole experiment."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from vlmscope.graph.nodes import Edit, Read
from vlmscope.graph.sweep import Sweep
from vlmscope.storage import Saveable
from vlmscope.values import brief, substitute, walk
from vlmscope.views import table_view


class Graph(Saveable):
    """`Graph(*edits, **reads)`: an immutable experiment. `a + b` joins two.

    Edits at one site apply in the order given, and a read at that site sees them.
    """

    edits: tuple[Edit, ...]
    named_reads: tuple[tuple[str, Read], ...]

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
        self.sweeps  # noqa: B018 - refuses two sweeps of one name now, not when the graph runs

    @property
    def reads(self) -> dict[str, Read]:
        return dict(self.named_reads)

    @property
    def sweeps(self) -> list[Sweep]:
        """In order of first use, which is the order of the results' dimensions."""
        found: dict[str, Sweep] = {}
        for part in walk(self):
            if isinstance(part, Sweep) and found.setdefault(part.name, part) != part:
                raise ValueError(f"Two sweeps named {part.name!r} have different values. Rename one of them.")
        return list(found.values())

    def points(self) -> Iterator[Graph]:
        """The graph at each combination of its sweeps' values, the last sweep varying fastest."""
        sweeps = self.sweeps
        for values in product(*(sweep.values for sweep in sweeps)):
            chosen = {sweep.name: value for sweep, value in zip(sweeps, values, strict=True)}
            yield substitute(self, partial(_choose, chosen))

    def __add__(self, other: Graph) -> Graph:
        if not isinstance(other, Graph):
            return NotImplemented
        if clash := [name for name, read in other.named_reads if self.reads.get(name, read) != read]:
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
            | {name: repr(part) for name in ("op", "heads", "keys") if (part := getattr(node, name)) is not None}
            for step, node in nodes
        ]
        points = " x ".join(f"{len(sweep.values)} {sweep.name}" for sweep in self.sweeps)
        return table_view("Graph", rows, points and f"Sweeps: {points}")

    def __repr__(self) -> str:
        lines = [*map(repr, self.edits), *(f"{name}={read}" for name, read in self.named_reads)]
        return "Graph(" + "".join(f"\n    {line}," for line in lines) + "\n" * bool(lines) + ")"


def _choose(chosen: dict[str, Any], part: Any) -> Any:
    return chosen[part.name] if isinstance(part, Sweep) else part
