"""A circuit: some of a model's components, as a value that can be edited, compared, drawn and saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vlmscope.display.circuits import draw_components
from vlmscope.graph import Edit, Graph
from vlmscope.graph.components import Component, block_of, for_kind, kind_of, name_of, unit_keyword
from vlmscope.model import Model
from vlmscope.ops import Replace
from vlmscope.ops.direction import is_same_model
from vlmscope.storage import Saveable
from vlmscope.views import table_view

_WHOLE_OF = {"heads": "attn", "result": "attn", "neurons": "mlp", "experts": "mlp"}
"""For a site of units, the site in the same block that holds their sum."""


class Circuit(Saveable):
    """A set of heads, neurons, MLPs and experts from either tower. `ranking.circuit(k)` and `Circuit.of` make one.

    A component is a pair of a site and a unit, such as `("llm.12.heads", 3)`. A site that has no units, such as
    `llm.12.mlp`, is one component, whose unit is None. A circuit also knows the components that it was chosen from,
    which its complement and its random controls come from. Circuits combine with `&`, `|` and `-`, and `~` is the
    complement.

    Attributes:
        units: For each site, those of its units that are in the circuit.
        sizes: For each site that it was chosen from, in the model's order, how many units that has, or None.
        model: The model's name.
        fingerprint: A digest of the model's weights, as in a result's attributes.

    Example:
        >>> circuit = vs.Circuit.of(model, [("llm.12.heads", 3), ("llm.20.heads", 0), "llm.20.mlp"])
        >>> len(circuit), len(~circuit)
        (3, 297)
    """

    units: dict[str, tuple[int | None, ...]]
    sizes: dict[str, int | None]
    model: str | None = None
    fingerprint: str | None = None

    atomic: ClassVar[bool] = True

    @classmethod
    def of(cls, model: Model, components: Iterable[Any], among: Any = None) -> Circuit:
        """Make a circuit of components that you name.

        Args:
            model: The model that has them.
            components: Pairs of a site and a unit. A site alone stands for all its units.
            among: The sites that they were chosen from. By default, all sites of the same kinds in the same towers,
                or for a circuit, its own.

        Returns:
            The circuit.
        """
        pairs = [(given, None) if isinstance(given, str) else tuple(given) for given in components]
        sites_of = {spec: model.sites(spec) for spec, _ in pairs}
        named = {site for sites in sites_of.values() for site in sites}
        if among is None and isinstance(components, Circuit):
            among = list(components.sizes)
        elif among is None:
            kinds = set(map(kind_of, named))
            among = [site for site in model.sites(used=True) if kind_of(site) in kinds]
        counts = model.unit_counts([*sorted(named), *model.sites(among)])
        empty = cls({}, counts, model.name, model.anatomy.fingerprint())

        chosen: list[Component] = []
        for spec, unit in pairs:
            for site in sites_of[spec]:
                chosen += empty._components_at(site) if pd.isna(unit) else [(site, _checked(unit, site, counts[site]))]
        return empty._with(chosen)

    def __iter__(self) -> Iterator[Component]:
        return ((site, unit) for site, units in self.units.items() for unit in units)

    def __len__(self) -> int:
        return sum(map(len, self.units.values()))

    def __contains__(self, component: Any) -> bool:
        site, unit = (component, None) if isinstance(component, str) else component
        return unit in self.units.get(site, ())

    @property
    def total(self) -> int:
        """How many components it was chosen from."""
        return sum(size or 1 for size in self.sizes.values())

    @property
    def table(self) -> pd.DataFrame:
        """A row for each component in the model's order, with its `site`, `unit` and `name`."""
        rows = [(site, unit, name_of(site, unit)) for site, unit in self]
        return pd.DataFrame(rows, columns=["site", "unit", "name"]).astype({"unit": "Int64"})

    def edit(self, tokens: Any, op: Any) -> Graph:
        """Apply an op to all its components.

        An expert's activation is the weight that its router gives it. So `ops.Zero()` removes the expert's output, and
        sends its tokens to no other. `ban` does that.

        Args:
            tokens: A selector. Or a dict with one for each tower, as `{"vision": tokens.all, "llm": tokens.last}`.
            op: An op. Or a dict with one for each tower, each kind of site, such as "heads", or each kind in each
                tower, such as "llm.heads".

        Returns:
            The graph, with an edit for each kind of site in each tower.
        """
        if not self.units:
            raise ValueError("The circuit is empty, so there is nothing to edit.")
        edits = []
        for kind in dict.fromkeys(map(kind_of, self.units)):
            sites = [site for site in self.units if kind_of(site) == kind]
            where = for_kind(tokens, kind, "tokens")
            how = for_kind(op, kind, "op")
            whole = [site for site in sites if len(self.units[site]) == (self.sizes[site] or 1)]
            partial = [site for site in sites if site not in whole]
            if whole:
                edits.append(Edit(whole, where, how))
            if partial:
                pairs = [(block_of(site), unit) for site in partial for unit in self.units[site]]
                edits.append(Edit(partial, where, how, **{unit_keyword(partial[0]): pairs}))
        return Graph(*edits)

    def ban(self, tokens: Any) -> Graph:
        """Rule out its experts, so that their routers send those tokens to the next best.

        Args:
            tokens: A selector.

        Returns:
            The graph that edits the routers.
        """
        if not self.units or any(unit_keyword(site) != "experts" for site in self.units):
            raise ValueError("Only a circuit of experts can be banned. For other components, use edit.")
        routers = list(dict.fromkeys(f"{site.rpartition('.')[0]}.router" for site in self.units))
        pairs = list(dict.fromkeys((block_of(site), unit) for site, unit in self))
        return Graph(Edit(routers, tokens, Replace(-np.inf), experts=pairs))

    def complement(self) -> Circuit:
        """Take the other components among those that it was chosen from.

        Those that overlap the circuit are left out, as an MLP is if one of its neurons is in the circuit.

        Returns:
            Their circuit.
        """
        wholes_of_parts = set(map(_whole_of, self.units))
        others: list[Component] = []
        for site in self.sizes:
            if site not in wholes_of_parts and _whole_of(site) not in self.units:
                taken = set(self.units.get(site, ()))
                others += [(site, unit) for _, unit in self._components_at(site) if unit not in taken]
        return self._with(others)

    __invert__ = complement

    def random(self, seed: Any = 0) -> Circuit:
        """Draw a control, with as many components of each kind in each tower.

        Args:
            seed: For the draw. With one seed, the control of a part of the circuit is a part of the whole's.

        Returns:
            The random circuit.
        """
        counts = self._counts()
        generator = np.random.default_rng(seed)
        drawn: list[Component] = []
        for kind, candidates in self._candidates().items():
            drawn += [candidates[place] for place in generator.permutation(len(candidates))[: counts[kind]]]
        return self._with(drawn)

    def overlap(self, other: Circuit) -> pd.Series:
        """Compare it with another circuit of the same model.

        Args:
            other: The other circuit.

        Returns:
            How many components are `shared`, how many two such `random` circuits would share `by chance`, and the
            `jaccard` index, which is the shared part of their union.
        """
        shared = len(self & other)
        union = len(self | other)
        own_counts = self._counts()
        other_counts = other._counts()
        own_candidates = self._candidates()
        other_candidates = other._candidates()
        by_chance = 0.0
        for kind in own_counts.keys() & other_counts.keys():
            ours = own_candidates[kind]
            theirs = other_candidates[kind]
            in_both = len(set(ours).intersection(theirs))
            by_chance += in_both * own_counts[kind] / len(ours) * other_counts[kind] / len(theirs)
        return pd.Series({"shared": shared, "by chance": by_chance, "jaccard": shared / union if union else np.nan})

    def __and__(self, other: Circuit) -> Circuit:
        return self._joined(other)._with(set(self) & set(other))

    def __or__(self, other: Circuit) -> Circuit:
        return self._joined(other)._with(set(self) | set(other))

    def __sub__(self, other: Circuit) -> Circuit:
        return self._joined(other)._with(set(self) - set(other))

    def plot(self, ax: Any = None) -> Figure:
        """Draw its components by block and kind.

        Args:
            ax: One matplotlib axes. By default, that of a new figure.

        Returns:
            The figure.
        """
        return draw_components(self.units, self._summary(), ax)

    def _with(self, components: Iterable[Component]) -> Circuit:
        by_site: dict[str, set[Any]] = {}
        for site, unit in components:
            by_site.setdefault(site, set()).add(unit)
        units = {site: tuple(sorted(by_site[site])) for site in self.sizes if site in by_site}
        return Circuit(units, self.sizes, self.model, self.fingerprint)

    def _joined(self, other: Circuit) -> Circuit:
        """Return an empty circuit among the components of both."""
        if not isinstance(other, Circuit):
            raise TypeError(f"A circuit combines with another circuit, and not with {type(other).__name__}.")
        if not is_same_model((self.model, self.fingerprint), (other.model, other.fingerprint)):
            weights = " with other weights" if self.model == other.model else ""
            raise ValueError(
                f"The circuit is of {self.model}, and this is {other.model}{weights}. To carry a circuit over on "
                "purpose, use vs.Circuit.of(model, circuit)."
            )
        sizes = self.sizes | other.sizes
        if len(sizes) > len(self.sizes):
            sizes = {site: sizes[site] for site in sorted(sizes, key=_place_in_model)}
        return Circuit({}, sizes, self.model, self.fingerprint)

    def _components_at(self, site: str) -> list[Component]:
        size = self.sizes[site]
        return [(site, None)] if size is None else [(site, unit) for unit in range(size)]

    def _candidates(self) -> dict[str, list[Component]]:
        by_kind: dict[str, list[Component]] = {}
        for site in self.sizes:
            by_kind.setdefault(kind_of(site), []).extend(self._components_at(site))
        return by_kind

    def _counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for site, units in self.units.items():
            counts[kind_of(site)] += len(units)
        return counts

    def _summary(self) -> str:
        return f"{len(self):,} of {self.total:,} components"

    def _repr_html_(self) -> str:
        return table_view(f"Circuit of {self._summary()}", self.table.astype(object).fillna("").to_dict("list"))

    def __repr__(self) -> str:
        names = [name_of(*component) for component, _ in zip(self, range(8), strict=False)]
        more = ", ..." if len(self) > len(names) else ""
        return f"Circuit({self._summary()}: {', '.join(names)}{more})"


def _checked(unit: Any, site: str, count: int | None) -> int:
    if count is None:
        raise ValueError(f"{site} has no heads, neurons or experts, so it is one component. Give the site alone.")
    if unit not in range(count):
        raise ValueError(f"{site} has the {unit_keyword(site)} 0 to {count - 1}, and not {unit!r}.")
    return int(unit)


def _whole_of(site: str) -> str | None:
    block, _, part = site.rpartition(".")
    return f"{block}.{_WHOLE_OF[part]}" if part in _WHOLE_OF else None


def _place_in_model(site: str) -> tuple[bool, float]:
    block = block_of(site)
    return not site.startswith(("pixels", "vision")), -1 if block is None else block
