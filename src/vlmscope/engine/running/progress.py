"""One progress bar for all the runs of a call."""

from __future__ import annotations

from tqdm.auto import tqdm

_TICKS = 10_000
"""Of the bar, for one run."""


class Meter:
    """A stretch of a bar, which is full after `work` units of work. With no bar it shows nothing."""

    def __init__(self, bar: tqdm | None = None, ticks: float = 0, work: float = 1) -> None:
        self._bar = bar
        self._left = ticks
        self._ticks_per_unit = ticks / max(work, 1e-9)

    @classmethod
    def total_for(cls, runs: int) -> int:
        return runs * _TICKS

    @classmethod
    def of_run(cls, bar: tqdm, samples: int) -> Meter:
        return cls(bar, _TICKS, samples)

    def part(self, units: float, work: float) -> Meter:
        """Hand so many of its units to a meter that is full after `work` units of its own."""
        ticks = min(units * self._ticks_per_unit, self._left)
        self._left -= ticks
        return Meter(self._bar, ticks, work)

    def advance(self, units: float) -> None:
        """Work that is done again, as after memory has run out, does not move it past its end."""
        ticks = min(units * self._ticks_per_unit, self._left)
        self._left -= ticks
        if self._bar is not None:
            self._bar.update(min(ticks, self._bar.total - self._bar.n))

    def finish(self) -> None:
        if self._left:
            self.advance(self._left / self._ticks_per_unit)

    def note(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(text)
