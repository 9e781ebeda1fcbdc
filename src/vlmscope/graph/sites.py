"""Site names: `llm.12`, `vision.4.attn`, and the ranges `llm.*`, `llm.9:`, `llm.2:20:3`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

MODULE = "module:"
_BLOCKS = re.compile(r"(?P<tower>\w+)\.(?P<which>\*|-?\d+|(-?\d+)?:(-?\d+)?(:([1-9]\d*)?)?)(?P<part>\.\w+)?")


def is_plural(spec: str | Sequence[str]) -> bool:
    """Say whether results get a `site` dimension, which goes by how the sites are written and not by their number."""
    return not isinstance(spec, str) or "*" in spec or ":" in spec.removeprefix(MODULE)


def expand(spec: str | Sequence[str], sites: Sequence[str]) -> list[str]:
    """Return the names in `sites` that `spec` means. Ranges and negative numbers count blocks as Python does."""
    if not isinstance(spec, str):
        return list(dict.fromkeys(name for item in spec for name in expand(item, sites)))
    if spec in sites:
        return [spec]
    match = _BLOCKS.fullmatch(spec)
    if not match or not (blocks := _blocks(match["tower"], match["part"] or "", sites)):
        raise ValueError(f"There is no site {spec!r}. {_advice(spec, sites)}")

    which = match["which"].replace("*", ":")
    numbers = range(len(_blocks(match["tower"], "", sites)))
    if ":" in which:
        numbers = numbers[slice(*(int(bound) if bound else None for bound in which.split(":")))]
    else:
        numbers = numbers[int(which) :][:1] if int(which) >= -len(numbers) else range(0)
    # Not every block has every part: a cross-attention block has no pattern.
    names = [name for number in numbers if (name := f"{match['tower']}.{number}{match['part'] or ''}") in blocks]
    if not names:
        raise ValueError(f"There is no site {spec!r}. This model has {_listed(blocks)}. Did you mean {blocks[-1]!r}?")
    return names


def _listed(blocks: list[str]) -> str:
    in_a_row = blocks[-1].split(".")[1] == str(len(blocks) - 1)
    return f"{blocks[0]} to {blocks[-1]}" if in_a_row else ", ".join(blocks)


def _blocks(tower: str, part: str, sites: Sequence[str]) -> list[str]:
    return [site for site in sites if re.fullmatch(rf"{tower}\.\d+{re.escape(part)}", site)]


def _advice(spec: str, sites: Sequence[str]) -> str:
    # Names are compared with the block number taken out, so that the suggestion keeps the user's number.
    number = re.search(r"[-\d:*]+", spec)
    shapes = list(dict.fromkeys(re.sub(r"\d+", "N", site) for site in sites))
    typed = re.sub(r"(layers?|blocks?)[._]?", "", re.sub(r"[-\d:*]+", "N", spec.lower(), count=1))
    nearest = difflib.get_close_matches(typed, shapes, n=1, cutoff=0)[0].replace("N", number[0] if number else "0")
    if nearest not in sites and not is_plural(nearest):
        nearest = difflib.get_close_matches(nearest, sites, n=1, cutoff=0)[0]
    return f"Did you mean {nearest!r}? This model has {', '.join(shapes)}."
