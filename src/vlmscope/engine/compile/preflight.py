"""Check a job's actions against every sample's token table before the model runs, and note what the planner needs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from vlmscope.anatomy import Feed
from vlmscope.engine.compile.actions import Action, Point, blamed_on
from vlmscope.engine.compile.answers import Tail, fewest_tails, own_tail, wanted_tails
from vlmscope.engine.compile.compiled import Donor
from vlmscope.engine.compile.dropped import Use, refuse_use_of_dropped, uses_after_drops
from vlmscope.engine.compile.picking import Known, Picker
from vlmscope.engine.compile.pointless import Pointless
from vlmscope.engine.compile.refusals import refuse_other_vocabulary
from vlmscope.engine.compile.selection import Selection
from vlmscope.engine.compile.sequences import Row, SequencePicker, Sequences
from vlmscope.engine.compile.sharing import Keys, Sample, Shape, pictures_key, treats_tokens_alone
from vlmscope.views import progress_bar

Encoders = dict[int, str]
"""For each other model's anatomy, by its id, what sets its image features apart from those of the call's own."""


class Extent(NamedTuple):
    """The most that a selection takes in any sample."""

    tiles: int
    tokens: int
    keys: int


@dataclass(eq=False)
class RunTables:
    """What is known of one run of a job: a donor's, or last the recipient's."""

    sequences: Sequences
    actions: list[Action]
    keys: Keys
    labels: dict[Selection, str]
    """The selections that can be evaluated, each with the label of an action that has it."""
    after_drops: list[Use]
    has_all_sequences: bool = False
    """Whether it has all of a sample's sequences, and not only the main one."""
    is_continued: bool = False
    """Whether it is fed the generated text."""
    samples: dict[int, Sample] = field(default_factory=dict)
    """The keys of each of its sequences."""
    tails: dict[Selection, int] = field(default_factory=dict)
    """The most tokens of a sequence that follow the first one selected, itself included."""

    @property
    def feed(self) -> Feed:
        return self.sequences.feed


@dataclass(frozen=True)
class _Checked:
    """What samples with the same token tables have in common."""

    count: int
    """Of a sample's sequences."""
    tails: list[tuple[Tail, ...]]
    shapes: list[list[Shape]]
    """For each run, those of its sequences."""


class Preflight:
    """The checks of one experiment.

    With `decodes` the recipient generates. If `strict`, every edit must reach a read.
    """

    def __init__(
        self, points: list[Point], feed: Feed, donors: list[Donor], known: Known, decodes: bool, strict: bool
    ) -> None:
        self.rows: list[range] = []
        """The numbers of each sample's sequences."""
        self.extents: dict[Selection, Extent] = {}
        self.runs = []
        for donor in donors:
            # Where a guess at the text is given, the donors are fed that.
            follows = decodes and not known.replies and any(map(is_read_at_steps, donor.actions))
            self.runs.append(_tables(donor.feed, donor.recipient, [donor.actions], known, True, follows))
        self.runs.append(_tables(feed, feed, points, known, is_donor=False, decodes=decodes))
        self._settle_sequences()
        # The parts of an experiment have been checked as a whole.
        if not known.replies:
            self._require_one_vocabulary(known.horizon.generates)

        self._known = known
        self._pointless = Pointless(points, self.runs[-1].labels, feed, known.horizon, strict)
        self._by_row = bool(known.replies) or any(one.by_row for run in self.runs for one in run.labels)
        self._least_count = 1
        self._checked: dict[object, _Checked] = {}
        self._mirrors = {run: self._mirrors_of(run) for run in self.runs}
        self._donors_of = {run: self._patched_into(run) for run in self.runs}

    @property
    def tiled(self) -> bool:
        """Whether a vision pattern is selected beyond any sample's first attention matrix."""
        return any(extent.tiles > 1 for one, extent in self.extents.items() if not one.is_relative)

    def check_all(self, places: list[int], encoders: Encoders, progress: bool) -> None:
        if any(run.has_all_sequences and run.feed.samples is None for run in self.runs):
            # A processor's output runs only as a whole, so all its samples must have equally many sequences.
            self._least_count = max(self._check_tables(place).count for place in places)
        with progress_bar("Checking", len(places), progress) as bar:
            for place in places:
                self._add(place, self._check(place), encoders)
                bar.update()
        self._pointless.refuse_idle_actions()

    def _check(self, place: int) -> _Checked:
        """Check one sample, unless another with the same token tables has been checked."""
        prompts = (run.feed.prompt_key(place) for run in self.runs)
        key = place if self._by_row else (self._pointless.lacks_question(place), *prompts)
        if key not in self._checked:
            self._checked[key] = self._check_tables(place)
        return self._checked[key]

    def _require_one_vocabulary(self, generates: bool) -> None:
        """Refuse a donor with other token ids than the recipient's, if it is fed those or gives its logits."""
        *donors, recipient = self.runs
        for run in donors:
            is_fed = run.has_all_sequences or (run.is_continued and generates)
            if is_fed or any(action.is_donor and action.has_logits for action in run.actions):
                refuse_other_vocabulary(run.feed.anatomy, recipient.feed.anatomy)

    def _settle_sequences(self) -> None:
        """Decide which runs are fed what follows the prompt. A donor that needs none of it can serve many samples."""
        for run in self.runs:
            has_answers = any(selection.role == "answer" for selection in run.labels)
            run.has_all_sequences = has_answers and not run.sequences.decodes
            is_needed = any(action.is_donor and action.selection.takes_generated for action in run.actions)
            run.is_continued = is_needed or (run is self.runs[-1] and not run.sequences.decodes)
        if not any(run.has_all_sequences for run in self.runs):
            return
        may_cut = any(run.feed.has_responses for run in self.runs)
        for run in (run for run in self.runs[:-1] if not run.sequences.decodes):
            steps = [one.selection for one in run.actions if one.is_donor and one.selection.role == "step"]
            run.has_all_sequences |= any(one.takes_generated or (may_cut and one.space == "llm") for one in steps)

    def _mirrors_of(self, run: RunTables) -> list[tuple[RunTables, Action]]:
        """Return the donors' reads that must line up with the run's own tokens, one for each selection."""
        mirrors = {}
        for donor in self.runs[:-1]:
            if donor.feed is run.feed:
                continue
            for read in donor.actions:
                if read.mirrors and read.key in run.keys.references and read.selection in donor.labels:
                    mirrors[donor, read.selection] = donor, read
        return list(mirrors.values())

    def _patched_into(self, run: RunTables) -> list[list[tuple[RunTables, bool]]]:
        """Return the donors that the run uses before the LLM, and all that it uses, each with whether in its LLM."""
        groups = []
        for references in (run.keys.early_references, run.keys.references):
            donors = [donor for donor in self.runs[:-1] if donor is not run]
            used = {donor: [read for read in donor.actions if read.key in references] for donor in donors}
            groups.append([(donor, reads[-1].in_llm) for donor, reads in used.items() if reads])
        return groups

    def _add(self, place: int, checked: _Checked, encoders: Encoders) -> None:
        """Number a sample's sequences, and give each its keys for sharing in every run."""
        start = self.rows[-1].stop if self.rows else 0
        rows = range(start, start + checked.count)
        self.rows.append(rows)
        for run, tails, shapes in zip(self.runs, checked.tails, checked.shapes, strict=True):
            encoder = encoders.get(id(run.feed.anatomy), "")
            pictures = pictures_key(run.feed.pictures(place), encoder)
            frames = tuple(pictures_key(name, encoder) for name in run.feed.frame_names(place))
            for number, (row, shape) in enumerate(zip(rows[-len(tails) :], shapes, strict=True)):
                donors = [
                    [_key_of(donor.samples.get(row) or donor.samples[rows[-1]], in_llm) for donor, in_llm in group]
                    for group in self._donors_of[run]
                ]
                run.sequences.rows[row] = Row(place, tails, number)
                run.samples[row] = run.keys.sample(shape, pictures, frames, place, row, donors)

    def _check_tables(self, place: int) -> _Checked:
        """Evaluate every selection on one sample, and work out which sequences its answers need."""
        pickers = {run: run.sequences.sample_picker(place) for run in self.runs}
        recipient = pickers[self.runs[-1]]
        for run in reversed(self.runs):
            for selection, label in run.labels.items():
                with blamed_on(label):
                    self._measure(selection, pickers[run])
            for use in run.after_drops:
                refuse_use_of_dropped(use, pickers[run], run is self.runs[-1] and self._known.horizon.generates)
            for donor, read in self._mirrors[run]:
                with blamed_on(f"The patch at {read.site.name}"):
                    pickers[run].check_donor(pickers[donor], read.selection)
        self._pointless.check(recipient)

        wanted = set()
        for run in (run for run in self.runs if run.has_all_sequences):
            for selection in (one for one in run.labels if one.role == "answer"):
                wanted |= wanted_tails(pickers[run], selection)
        own = own_tail(recipient)
        every = fewest_tails(own, wanted)
        # Where all samples need equally many sequences, the first is repeated.
        every = every[:1] * (self._least_count - len(every)) + every
        tails = []
        for run in self.runs:
            single = own if run.is_continued else Tail(None, ())
            tails.append(every if run.has_all_sequences else (single,))
        shapes = [self._shapes(run, pickers[run], of_run) for run, of_run in zip(self.runs, tails, strict=True)]
        return _Checked(len(every), tails, shapes)

    def _measure(self, selection: Selection, picker: Picker) -> None:
        """Widen the selection's extents to hold this sample's pieces."""
        for piece in picker.pieces(selection):
            most = self.extents.get(selection, Extent(0, 0, 0))
            sizes = (piece.tile + 1, len(piece.tokens), 0 if piece.keys is None else len(piece.keys))
            self.extents[selection] = Extent(*map(max, most, sizes))

    def _shapes(self, run: RunTables, sample: Picker, tails: tuple[Tail, ...]) -> list[Shape]:
        shapes = []
        for number in range(len(tails)):
            picker = SequencePicker(run.sequences, sample, Row(sample.place, tails, number))
            for selection, label in run.labels.items():
                if selection.space != "llm":
                    continue
                with blamed_on(label):
                    pieces = picker.pieces(selection)
                if pieces:
                    tail = picker.length - int(pieces[0].tokens[0])
                    run.tails[selection] = max(run.tails.get(selection, 1), tail)
            if picker.dropped:
                _refuse_cut_pieces(run.actions, picker)
            shapes.append(run.keys.shape(picker))
        return shapes


def is_read_at_steps(action: Action) -> bool:
    """Say whether it is a donor's read that an edit needs at generated tokens."""
    return action.is_donor and action.selection.role == "step" and action.selection.takes_generated


def _tables(feed: Feed, recipient: Feed, points: list[Point], known: Known, is_donor: bool, decodes: bool) -> RunTables:
    actions = list(dict.fromkeys(action for point in points for action in point))
    # Before the text is generated, what goes by it cannot be checked.
    actions = [action for action in actions if known.replies or not action.selection.needs_text]
    labels: dict[Selection, str] = {}
    for action in actions:
        if not action.in_llm and feed.calls_tower_twice:
            raise ValueError(
                f"{action.label} is before the LLM, and this model calls its vision tower once for a sample's pictures "
                "and once more for its video. Use llm.embed or a later site, or give only one of the two."
            )
        labels.setdefault(action.selection, action.label)
    after_drops = uses_after_drops(points) if any(action.is_drop for action in actions) else []
    after_drops = [use for use in after_drops if use.drop.selection in labels and use.action.selection in labels]
    return RunTables(Sequences(feed, recipient, known, decodes), actions, Keys(actions, is_donor), labels, after_drops)


def _key_of(donor: Sample, in_llm: bool) -> str:
    return donor.whole if in_llm else donor.vision


def _refuse_cut_pieces(actions: list[Action], picker: SequencePicker) -> None:
    """Refuse an op that mixes tokens, if it would give another result on those that are left of the response."""
    for action in actions:
        if action.selection.role != "step" or not action.in_llm or treats_tokens_alone(action):
            continue
        tokens = picker.sample.tokens(action.selection)
        is_cut = (tokens >= picker.given_length) & (tokens < picker.given_length + picker.dropped)
        if is_cut.any() and tokens[0] < picker.given_length:
            raise ValueError(
                f"{action.label} may mix the response's tokens into earlier ones, and an answer of several tokens "
                "takes the response's place. Select its tokens & ~tokens.response, or score the answer on "
                "data.assign(response=None)."
            )
