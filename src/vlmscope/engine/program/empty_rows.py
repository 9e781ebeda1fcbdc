"""Find the rows in which a selector picks nothing, which `skip_empty` leaves out.

That is known in three stages: from the samples alone, once the values that tokens are chosen by have been read, and
once the text has been generated.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from vlmscope.anatomy import Feed
from vlmscope.engine.compile.actions import Action, blamed_on
from vlmscope.engine.compile.compiled import bare_actions, pending_in
from vlmscope.engine.compile.context import Context
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.picking import Found, Known, Picker
from vlmscope.engine.compile.selection import EmptySelectionError, Selection
from vlmscope.graph import Graph
from vlmscope.ops.forms import Ids
from vlmscope.views import progress_bar


@dataclass(frozen=True)
class Written:
    """What was generated at one choice of the sweeps that the edits use."""

    fixed: dict[str, int]
    replies: dict[int, Ids]
    found: Found
    """With the values that were read on those replies."""


def rows_without_tokens(context: Context, graph: Graph, progress: bool) -> dict[int, str]:
    """Look before the ops are compiled, whose own columns may be empty in just such rows."""
    actions = [action for action in bare_actions(context, graph) if not pending_in([action])]
    known = Known(replace(context.horizon, is_lenient=True))
    return empty_rows(context.feed, actions, known, progress)


def empty_rows(feed: Feed, actions: Iterable[Action], known: Known, progress: bool) -> dict[int, str]:
    """Return the reason for each such row, by its number in the data."""
    labels = {action.selection: action.label for action in actions if not action.selection.needs_text}
    empty: dict[int, str] = {}
    if not labels:
        return empty
    with progress_bar("Selecting", len(feed), progress) as bar:
        for place in range(len(feed)):
            picker = Picker(feed, place, known)
            for selection, label in labels.items():
                with blamed_on(label):
                    try:
                        picker.pieces(selection)
                    except EmptySelectionError as error:
                        empty.setdefault(picker.row, _reason(label, str(error)))
            bar.update()
    return _unless_all(empty, len(set(feed.rows)))


def rows_that_lack_text(experiment: Experiment, texts: list[Written], skip_empty: bool) -> dict[int, str]:
    """Return the rows whose text has none of some read's tokens, at any sweep point.

    Where only some points lack them, the read is NaN there. That too needs `skip_empty` if it goes by a word or a
    value, since the points would then be compared on different samples. A text that is merely too short for a read
    keeps its row, with NaN, as it does where the read is made while decoding.
    """
    compiled = experiment.compiled
    places = experiment.scope.places
    present: set[tuple[str, int]] = set()
    absent: dict[tuple[str, int], str] = {}
    too_short: dict[str, str] = {}
    for written in texts:
        labels = _labels_by_read(experiment, written.fixed)
        known = Known(experiment.known.horizon, written.replies, written.found)
        for place in places:
            picker = Picker(compiled.feed, place, known)
            for (name, selection), label in labels.items():
                with blamed_on(label):
                    is_present = bool(picker.pieces(selection))
                if is_present:
                    present.add((name, place))
                    continue
                reason = f"{label}: {_why_absent(picker, selection)}"
                if not selection.needs_text:
                    too_short.setdefault(name, reason)
                elif skip_empty:
                    absent.setdefault((name, place), reason)
                else:
                    raise ValueError(reason)

    for name in too_short.keys() - {name for name, _ in present}:
        raise ValueError(too_short[name].partition(" To leave")[0])

    lacking = {compiled.feed.rows[place]: why for (name, place), why in absent.items() if (name, place) not in present}
    reasons = {row: lacking[row].partition(" To leave")[0] for row in sorted(lacking)}
    return _unless_all(reasons, len(places))


def _labels_by_read(experiment: Experiment, fixed: Mapping[str, int]) -> dict[tuple[str, Selection], str]:
    """Return the selections of the reads that the text may leave empty, at the points of those sweep values."""
    points = [experiment.compiled.points[number] for number in experiment.compiled.point_numbers(fixed)]
    reads = (action for point in points for action in point if action.read in experiment.scope.reads)
    return {
        (str(read.read), read.selection): read.label
        for read in reads
        if (read.selection.takes_generated or read.selection.requires) and read.selection.units is None
    }


def _why_absent(picker: Picker, selection: Selection) -> str:
    if selection in picker.why_absent:
        return picker.why_absent[selection]
    lacking = next(one for one in selection.requires if not picker.pieces(one))
    return _why_absent(picker, lacking)


def _reason(label: str, error: str) -> str:
    return f"{label}: {error.partition(' To leave')[0]}"


def _unless_all(empty: dict[int, str], total: int) -> dict[int, str]:
    if len(empty) == total:
        raise ValueError(f"Every row would be left out. {next(iter(empty.values()))}")
    return empty
