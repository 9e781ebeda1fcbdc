"""Fit the visits of a step to a stream's rows as they are now: copied for lanes, joined, and fewer as texts end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from vlmscope.engine.runtime.indexing import subset
from vlmscope.engine.runtime.job import DropVisit, Operation, Pass, SiteVisit, Stream, Visit
from vlmscope.engine.runtime.operations import waits

Origins = Int[np.ndarray, " row"]
"""For each row of a stream, which row of one run's pass it continues, or -1 if it is another run's."""


def visits_of(stream: Stream) -> list[Visit]:
    """Return the visits of all the stream's runs in the model's order, and at each site in the order of the runs."""
    length = max(_prompt_length(plan) for plan in stream["plans"])
    merged: dict[tuple[str, str], tuple[float, Any]] = {}
    for run, plan in enumerate(stream["plans"]):
        origins = np.where(stream["runs"] == run, stream["origins"], -1)
        padding = length - _prompt_length(plan)
        for position, visit in _later_visits(plan):
            name = (visit["path"], visit["tap"] if visit["kind"] == "site" else visit["kind"])
            earlier = merged[name][1] if name in merged else None
            if visit["kind"] == "drop":
                merged[name] = position, _moved_drop(visit, earlier, origins, padding)
            else:
                merged[name] = position, _moved_visit(visit, earlier, origins, padding, stream["is_cached"])
    visits = [visit for _, visit in sorted(merged.values(), key=_position)]
    return [visit for visit in visits if visit["kind"] == "drop" or has_work(visit)]


def has_work(visit: SiteVisit) -> bool:
    return bool(visit["operations"] or visit["on_scores"] or visit["is_source"])


def lanes_that_refer(streams: list[Stream], donor: Stream) -> list[int]:
    """Return the lanes in which some op of the streams, none of which are joined yet, takes a read of the donor's."""
    offered = {key for operation in _operations(donor["plans"][0]) for key in operation["result_keys"]}
    lanes: set[int] = set()
    for stream in streams:
        for operation in _operations(stream["plans"][0]):
            pieces = operation["pieces"]
            for ref in (ref for step in operation["steps"] for ref in step["refs"].values()):
                members = [number for number, key in enumerate(ref["keys"]) if key in offered]
                rows = pieces["decoding_row"][np.isin(pieces["member"], members)]
                lanes.update(stream["lanes"][np.isin(stream["origins"], rows)].tolist())
    return sorted(lanes)


def keeps_history(stream: Stream) -> bool:
    """Say whether earlier tokens are edited again at each step, and so need the values that they had."""
    taps = (visit["tap"] for visit in stream["visits"] if visit["kind"] == "site")
    return not stream["is_cached"] or any(tap in ("k", "v") for tap in taps)


def _later_visits(plan: Pass) -> list[tuple[float, SiteVisit | DropVisit]]:
    assert plan["decoding"] is not None
    return plan["decoding"]["visits"]


def _prompt_length(plan: Pass) -> int:
    return plan["inputs"]["input_ids"].shape[1]


def _operations(plan: Pass) -> Iterator[Operation]:
    for _, visit in _later_visits(plan):
        if visit["kind"] == "site":
            yield from visit["on_scores"] + visit["operations"]


def _position(placed: tuple[float, Visit]) -> float:
    return placed[0]


def _moved_visit(visit: SiteVisit, earlier: Any, origins: Origins, padding: int, is_cached: bool) -> SiteVisit:
    # A KV cache keeps keys and values unedited, so there the prompt's edits are made again at every step.
    has_prompt = not is_cached or visit["tap"] in ("k", "v")
    moved: Any = {**visit, "rows": len(origins), "length": visit["length"] + padding}
    for name, operations in [("on_scores", visit["on_scores"]), ("operations", visit["operations"])]:
        moved[name] = list(earlier[name]) if earlier else []
        for operation in operations:
            is_needed = operation["pieces"]["generated"] is not None or (has_prompt and operation["is_edit"])
            if waits(operation) or (is_needed and np.isin(operation["pieces"]["decoding_row"], origins).any()):
                moved[name].append(_moved_operation(operation, origins, padding))
    moved["is_source"] = visit["is_source"] or bool(earlier and earlier["is_source"])
    return moved


def _moved_operation(operation: Operation, origins: Origins, padding: int) -> Operation:
    pieces = operation["pieces"]
    matches = pieces["decoding_row"][:, None] == origins
    if waits(operation):
        # Its chunks must keep their shape. A finished piece takes some other row, which is cut off at the end.
        chosen = np.arange(len(matches))
        rows = matches.argmax(1)
    else:
        chosen, rows = np.nonzero(matches)
    moved = subset(pieces, chosen)
    moved["row"] = moved["decoding_row"] = rows
    moved["columns"] = np.where(moved["columns"] >= 0, moved["columns"] + padding, -1)
    if moved["keys"] is not None:
        moved["keys"] = np.where(moved["keys"] >= 0, moved["keys"] + padding, -1)
    return {**operation, "pieces": moved}


def _moved_drop(visit: DropVisit, earlier: Any, origins: Origins, padding: int) -> DropVisit:
    gone = np.pad(visit["gone"][origins] & (origins >= 0)[:, None], [(0, 0), (padding, 0)])
    return {**visit, "gone": gone | earlier["gone"] if earlier else gone}
