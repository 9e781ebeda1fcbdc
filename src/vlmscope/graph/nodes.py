"""What a graph can do at a site: edit it, read it, or take a gradient there."""

from __future__ import annotations

from dataclasses import field
from typing import Any, Self

import numpy as np

from vlmscope.graph.selector import All, as_selector
from vlmscope.graph.sites import is_plural
from vlmscope.graph.sweep import Sweep
from vlmscope.ops.base import as_op
from vlmscope.values import Placeholder, Value

UNITS = ("heads", "neurons", "experts")
KEYWORDS = ("heads", "keys", "neurons", "experts", "of")


class Node(Value):
    site: Any
    """A site, a range such as `llm.9:`, or a list."""
    tokens: Any = All()
    """At a pattern site, the queries."""
    op: Any = None
    heads: Any = None
    """At head and pattern sites: a head, a list of heads or a list of (layer, head) pairs, rather than all of them."""
    keys: Any = None
    """At a pattern site: a selector for the keys, rather than all of them."""
    neurons: Any = None
    """At a neurons site: which of them, in the same forms as `heads`."""
    experts: Any = field(default=None, kw_only=True)
    """At a router or experts site: which of them, likewise."""

    def _field_values(self) -> dict[str, Any]:
        # A graph that names no experts has the same file, and finds the same store, in every release.
        return {
            name: value for name, value in super()._field_values().items() if name != "experts" or value is not None
        }

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        node = super()._from_fields(**fields)
        # What a sweep's tuples mean was settled when the node was first made.
        node._set(**{name: fields[name] for name in UNITS if isinstance(fields.get(name), Sweep)})
        return node

    def __post_init__(self) -> None:
        site = tuple(np.asarray(self.site, dtype=object)) if isinstance(self.site, list | np.ndarray) else self.site
        names = site if isinstance(site, tuple) else (site,)
        if not names or not all(isinstance(name, str | Placeholder) for name in names):
            raise TypeError(f"A site is a name such as 'llm.8', or a list of names, not {self.site!r}.")
        self._set(
            site=site,
            tokens=as_selector(self.tokens),
            op=None if self.op is None else as_op(self.op),
            heads=_units(self.heads, site),
            neurons=_units(self.neurons, site),
            experts=_units(self.experts, site),
            keys=None if self.keys is None else as_selector(self.keys),
        )

    def __repr__(self) -> str:
        shown = [repr(part) for part in (self.site, self.tokens, self.op) if part is not None]
        shown += [f"{name}={part!r}" for name in KEYWORDS if (part := getattr(self, name, None)) is not None]
        return f"{type(self).__name__}({', '.join(shown)})"


class Edit(Node):
    """An intervention: replace the selected tokens' activations by a function of them.

    An edit that could reach no read and no generated text is an error. Any argument can be a `Sweep`.

    Args:
        site: A site such as "llm.8", a range such as "llm.9:", or a list of those.
        tokens: A selector from `vlmscope.tokens`. At a pattern site it picks the queries.
        op: From `[token, feature]` to the same shape, with `head` in front at sites that have heads.
        heads: At a site with heads: a head, a list of heads or a list of (layer, head) pairs. By default, all of them.
        keys: At a pattern or scores site: a selector for the keys. By default, all of them.
        neurons: At a neurons site: which of them, in the same forms as `heads`.
        experts: At a router or experts site: which of them, likewise.

    Example:
        >>> head = vs.Sweep("head", range(9))
        >>> ablate = vs.Edit("llm.20.heads", tokens.last, ops.Zero(), heads=head)
        >>> model.run(vs.Graph(ablate, damage=vs.Read("logits", tokens.last, ops.KL())), data)["damage"].shape
        (2, 9)
    """

    def __post_init__(self) -> None:
        if self.op is None:
            raise TypeError("An edit needs an op: Edit(site, tokens, op).")
        super().__post_init__()


class Read(Node):
    """A recording of the selected tokens' activations, or of a function of them.

    Args:
        site: A site such as "llm.8", a range such as "llm.9:", or a list of those.
        tokens: A selector from `vlmscope.tokens`. At a pattern site it picks the queries.
        op: It reduces one sample's `[token, feature]` on the model's device. With none, the activations are recorded.
        heads: At a site with heads: a head, a list of heads or a list of (layer, head) pairs. By default, all of them.
        keys: At a pattern or scores site: a selector for the keys. By default, all of them.
        neurons: At a neurons site: which of them, in the same forms as `heads`.
        experts: At a router or experts site: which of them, likewise.

    Example:
        >>> model.run(vs.Graph(pooled=vs.Read("llm.:4", tokens.visual, ops.Mean())), data)["pooled"].sizes
        Frozen({'sample': 2, 'site': 4, 'feature': 576})
    """


class Grad(Read):
    """A recording of a gradient with respect to the selected tokens' activations.

    It is taken with the graph's edits in place, and with respect to what a `Read` at that site would see. A gradient is
    a slope at one point, so it predicts the effect of a large edit only roughly.

    Args:
        site: A site such as "llm.8", a range such as "llm.9:", or a list of those. "pixels" is the model's input.
        tokens: A selector from `vlmscope.tokens`. At a pattern site it picks the queries.
        op: It reduces one sample's gradient, `[token, feature]`, as `ops.TimesActivation() >> ops.Sum("feature")` does.
        heads: At a site with heads: a head, a list of heads or a list of (layer, head) pairs. By default, all of them.
        keys: At a pattern or scores site: a selector for the keys. By default, all of them.
        neurons: At a neurons site: which of them, in the same forms as `heads`.
        of: The name of another read of the graph, which gives one number for each sample.
        experts: At a router or experts site: which of them, in the same forms as `heads`.

    Example:
        >>> graph = vs.Graph(
        ...     answer=vs.Read("logits", tokens.last, ops.LogitDiff("Yes", "No")),
        ...     saliency=vs.Grad("llm.20", tokens.visual, ops.Norm(), of="answer"),
        ... )
        >>> model.run(graph, data)["saliency"].dims
        ('sample', 'token')
    """

    of: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.of, str | Placeholder):
            raise TypeError(
                'A gradient is that of one of the graph\'s reads, by name: Grad(site, tokens, of="answer").'
            )
        super().__post_init__()


def _units(given: Any, site: Any) -> Any:
    """Over several layers, a swept tuple of two numbers is a (layer, unit) pair, and so becomes a list of one."""
    if isinstance(given, Sweep) and not isinstance(site, Placeholder) and is_plural(site):
        has_pairs = any(isinstance(value, tuple) and len(value) == 2 for value in given.values)
        return (given,) if has_pairs else given
    given = given.tolist() if hasattr(given, "tolist") else given
    return tuple(given) if isinstance(given, list | range) else given
