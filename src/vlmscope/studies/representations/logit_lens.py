"""Which words do the visual tokens already stand for? Read each block's output as if it were the last."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.display.figures import printable
from vlmscope.studies import toolkit as tk
from vlmscope.studies.representations import instructions
from vlmscope.studies.toolkit.sites import spaced

_MOST_WORDS = 40
_QUESTION = (tokens.after(tokens.visual) & (tokens.text | tokens.response)) | tokens.last


def logit_lens(
    model: vs.Model,
    data: vs.Samples,
    sites: str | Sequence[str] | None = None,
    words: Sequence[str] | str | None = None,
    frame: int | None = None,
) -> LogitLens:
    """Logit lens: decode each visual token as `softmax(head(norm(h)))` (nostalgebraist, 2020; Neo et al., 2024).

    The control is a grey picture: what the lens also shows there comes from the position, not from the pixels. The
    model was never trained to decode its visual tokens, so a word shows what a token resembles, and the lack of one
    shows nothing.

    Args:
        model: The model to study.
        data: One sample, with one picture or a clip.
        sites: Blocks of the LLM, by default three of its second half.
        words: Words whose summed probability is drawn, in place of each token's likeliest word.
        frame: Of a clip, which sampled frame's tokens are decoded, by default the middle one's. The model sees all.

    Returns:
        The words over the picture at each site, and those at the text that follows it at every block.
    """
    data = model.sample_frames(data)
    count = len(data.frame_times(0))
    if len(data) != 1 or not (count or len(data.pictures(0)) == 1):
        raise ValueError("The lens is drawn over one picture. Pick a sample that has one, as with data[0].")
    if frame is not None and frame not in range(-count, count):
        raise ValueError(f"This sample has {count} frames, and no frame {frame!r}.")
    blocks = model.sites("llm.*")
    chosen = spaced(blocks[len(blocks) // 2 :], 3) if sites is None else model.sites(sites)
    wrong = [site for site in chosen if site not in ["llm.embed", *blocks]]
    if wrong:
        raise ValueError(f"The lens reads the LLM's residual stream, and {wrong[0]} is not part of it.")
    table = model.token_table("llm.0", data).query("kind == 'visual'")
    where: tokens.Selector = tokens.visual
    if count:
        # A token may cover several frames, and the table names the first.
        wanted = count // 2 if frame is None else frame % count
        first = int(table["frame"][table["frame"] <= wanted].max())
        where = tokens.frame(range(first, min([*table["frame"][table["frame"] > first], count])))
        table = table[table["frame"] == first]
    if table["x0"].isna().all():
        raise ValueError("This LLM has no visual tokens with a place in the picture, so there is nothing to draw.")
    words = [words] if isinstance(words, str) else list(words or [])
    both = instructions.joined(data, vs.scenes.blanked(data))

    likeliest = ops.LogSoftmax() >> ops.TopK(1)
    reads = {"top": likeliest} | ({"asked": ops.LogProbs([words])} if words else {})
    results = model.run(tk.lens_reads(model, chosen, where, **reads), both)
    at_text = model.run(tk.lens_reads(model, blocks, _QUESTION, top=likeliest), data)["top"][0, ..., 0]
    text = pd.DataFrame(at_text["word"].values.T, pd.Index(at_text["position"].values, name="position"), blocks)
    text.insert(0, "token_text", at_text["token_text"].values)

    def joined(name: str, field: str | None = None) -> xr.DataArray:
        values = (results[name][field] if field else results[name]).values.reshape(2, len(chosen), len(table))
        return xr.DataArray(values, {"picture": ["own", "grey"], "site": chosen}, ("picture", "site", "token"))

    table = table.assign(**dict(zip(chosen, joined("top", "word").values[0], strict=True)))
    return LogitLens(data, table, joined("top", "word"), joined("top"), words, joined("asked") if words else None, text)


@dataclass(frozen=True, repr=False)
class LogitLens(tk.Finding):
    """The words that visual tokens decode to, from `logit_lens`.

    Attributes:
        table: The visual tokens' rows of the token table, with the likeliest word at each site.
        word: The likeliest word, `[picture, site, token]`, in the `own` picture and in the `grey` one.
        log_prob: Its log-probability, likewise.
        asked: The log-probability of any of `words`, likewise.
        text: For each text token after the picture, the likeliest next token at every block.
    """

    data: vs.Samples
    table: pd.DataFrame
    word: xr.DataArray
    log_prob: xr.DataArray
    words: list[str]
    asked: xr.DataArray | None
    text: pd.DataFrame

    title = "The logit lens on visual tokens"

    @property
    def is_new(self) -> xr.DataArray:
        """Whether a token's word is one that no token of the grey picture has at that site."""
        real, grey = self.word.values
        return self.word[0].copy(data=[~np.isin(a, b) for a, b in zip(real, grey, strict=True)])

    @property
    def gain(self) -> xr.DataArray:
        """The probability of `words`, less that in the grey picture."""
        if self.asked is None:
            raise ValueError("This lens was given no words.")
        return np.e ** self.asked[0] - np.e ** self.asked[1]

    def statements(self) -> Iterator[str]:
        yield from self._about_the_picture()
        guesses = self.text.iloc[-1, 1:]
        settled = guesses.index[(guesses == guesses.iloc[-1])[::-1].cummin()[::-1]][0]
        yield f"At the last token, the lens gives the model's own next token, {guesses.iloc[-1]!r}, from {settled} on."

    def _about_the_picture(self) -> Iterator[str]:
        if self.asked is not None:
            site = self.gain.max("token").idxmax("site").item()
            token = self.table.iloc[int(np.argmax(self.gain.sel(site=site).values))]
            place = f"x = {(token.x0 + token.x1) / 2:.0f}, y = {(token.y0 + token.y1) / 2:.0f}"
            yield f"{' or '.join(self.words)} gains most over a grey picture at {site}, in the token at {place}."
            yield f"The gain in probability is {float(self.gain.max()):.2g}."
            return
        for word, new in zip(self.word[0], self.is_new, strict=True):
            common = ", ".join(map(repr, pd.Series(word.values[new.values]).value_counts().index[:5]))
            yield (
                f"At {word['site'].item()}, {float(new.mean()):.0%} of the tokens read as words that a grey picture "
                f"does not give{', most often ' if common else ''}{common}."
            )

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.word.sizes["site"] // 3), min(self.word.sizes["site"], 3)

    @property
    def size(self) -> tuple[float, float]:
        return 1 + 4 * self.grid[1], 4 * self.grid[0]

    @property
    def _picture(self) -> Any:
        return self.data.pictures(0)[self.table["image"].max()]

    def draw(self, axes: list[Axes]) -> None:
        picture = self._picture
        sites = self.word["site"].values
        values: Any = np.exp(self.log_prob[0]) if self.asked is None else self.gain
        top = 1 if self.asked is None else max(float(values.max()), 0.01)
        for ax, site in zip(axes, sites, strict=False):
            shown = values.sel(site=site).values
            vs.overlay(picture, self.table, shown, ax=ax, colorbar=False, vmin=0, vmax=top, alpha=0.45)
            ax.set_title(site)
            if self.asked is None:
                self._write(ax, site)
        for ax in axes:
            ax.set_axis_off()
        gained = f"probability of {' or '.join(self.words)},\nless a grey picture's"
        likeliest = "probability of the likeliest word\n(written unless a grey picture gives it too)"
        label = gained if self.words else likeliest
        axes[0].figure.colorbar(axes[0].images[-1], ax=axes, shrink=0.8, pad=0.01, label=label)

    def _write(self, ax: Axes, site: str) -> None:
        """Write the surest words on the picture, as far as they do not cover one another."""
        words = self.table.assign(word=self.word[0].sel(site=site), sure=self.log_prob[0].sel(site=site))
        words = words[self.is_new.sel(site=site).values].dropna(subset="x0").sort_values("sure", ascending=False)
        apart = max(tk.open_image(self._picture).size) * np.array([0.12, 0.04])
        taken: list[np.ndarray] = []
        for token in words.itertuples():
            centre = np.array([token.x0 + token.x1, token.y0 + token.y1]) / 2
            if len(taken) < _MOST_WORDS and not any((abs(centre - other) < apart).all() for other in taken):
                taken.append(centre)
                word = printable(token.word.strip() or token.word)[:8]
                ax.text(centre[0], centre[1], word, ha="center", va="center", color="white", size=7, weight="bold")
