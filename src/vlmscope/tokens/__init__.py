"""Which tokens an edit or a read applies to. Selectors combine with `&`, `|` and `~`, and never select padding.

Regions are fractions of the original picture, and hold the visual tokens whose centres lie in them. Positions are
absolute, so a selector means the same with and without the KV cache.
"""

from vlmscope.graph.selector import All, Selector
from vlmscope.tokens.by_value import above, top
from vlmscope.tokens.frames import RelativeFrames, during, frame
from vlmscope.tokens.positions import Kind, Last, after, at, first, image, predicting, tile
from vlmscope.tokens.random import matched, some
from vlmscope.tokens.regions import box, left, mask, polygon, right
from vlmscope.tokens.thoughts import Stage
from vlmscope.tokens.words import word

__all__ = [
    "Selector", "above", "after", "all", "answer", "at", "box", "cls", "during", "earlier_frames", "first", "frame",
    "generated", "image", "last", "left", "mask", "matched", "other_frames", "polygon", "predicting", "response",
    "right", "same_frame", "some", "text", "thought", "tile", "top", "visual", "word",
]  # fmt: skip

all = All()
"""Every token, generated ones included."""
visual = Kind("visual")
"""The tokens that stand for pixels: no CLS, register, newline or marker."""
text = Kind("text")
"""The prompt's text, with its chat template."""
cls = Kind("cls")
"""The CLS token of each image."""
last = Last()
"""The prompt's last token, which predicts the first token of the answer. In `generate`, a prefill is prompt too."""
response = Kind("response")
"""The answer supplied in the data's `response` column."""
generated = Kind("generated")
"""The tokens that `generate` feeds back into the model, which is all but the final one."""
thought = Stage("thought")
"""A reasoning model's thought, from the mark that opens it through the one that closes it and any blank lines."""
answer = Stage("answer")
"""The reply's tokens after its thought, or all of them if it has none. A thought that never ends leaves none."""
same_frame = RelativeFrames("same_frame")
"""As `keys=`: the visual tokens of each query's own frame."""
earlier_frames = RelativeFrames("earlier_frames")
"""As `keys=`: the visual tokens of the frames before each query's."""
other_frames = RelativeFrames("other_frames")
"""As `keys=`: the visual tokens of every frame but each query's own."""
