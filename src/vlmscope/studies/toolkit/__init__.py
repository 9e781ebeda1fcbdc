"""What a study of your own is made of: splits, controls, tests, answers, findings and plots."""

from vlmscope.data.images import open_image
from vlmscope.display.default_maps import lens_edit, lens_reads
from vlmscope.display.figures import canvas
from vlmscope.display.overlays import overlay_rows
from vlmscope.fit import metrics
from vlmscope.fit.design import Design
from vlmscope.fit.readability import folds_of, readability
from vlmscope.fit.significance import ALPHA, control_directions, rank_test, sign_test
from vlmscope.fit.stats import Bootstrap, Estimate
from vlmscope.studies.finding import Finding, Study, Test
from vlmscope.studies.toolkit.answer_words import Words, named, words_for
from vlmscope.studies.toolkit.answers import answer_log_probs
from vlmscope.studies.toolkit.plots import (
    CONTROL,
    EFFECT,
    FIFTH,
    FOURTH,
    PALETTE,
    SECOND,
    THIRD,
    band,
    control_lines,
    label_sites,
    legend_below,
)
from vlmscope.studies.toolkit.splits import design_of, held_out, linked_groups, paired, split_of
from vlmscope.studies.toolkit.thinking import without_thinking

__all__ = [
    "ALPHA",
    "CONTROL",
    "EFFECT",
    "FIFTH",
    "FOURTH",
    "PALETTE",
    "SECOND",
    "THIRD",
    "Bootstrap",
    "Design",
    "Estimate",
    "Finding",
    "Study",
    "Test",
    "Words",
    "answer_log_probs",
    "band",
    "canvas",
    "control_directions",
    "control_lines",
    "design_of",
    "folds_of",
    "held_out",
    "label_sites",
    "legend_below",
    "lens_edit",
    "lens_reads",
    "linked_groups",
    "metrics",
    "named",
    "open_image",
    "overlay_rows",
    "paired",
    "rank_test",
    "readability",
    "sign_test",
    "split_of",
    "without_thinking",
    "words_for",
]
