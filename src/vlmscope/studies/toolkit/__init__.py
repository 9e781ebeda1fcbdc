"""What the built-in studies are made of, and yours can be: splits, controls, tests, answers, findings and plots."""

from vlmscope.data.images import open_image
from vlmscope.display.figures import as_png, canvas, printable
from vlmscope.display.looking import lens_edit
from vlmscope.display.overlays import overlay_rows
from vlmscope.fit import metrics
from vlmscope.fit.design import Design
from vlmscope.fit.readability import ceiling, decided, folds_of, held_out_outputs, readability
from vlmscope.fit.rows import TOKEN_DRAWS, aligned, by_amount
from vlmscope.fit.significance import ALPHA, CONTROLS, FIRST_CONTROLS, control_directions, rank_test, sign_test
from vlmscope.fit.splits import plan_split, task_of
from vlmscope.fit.stats import FEWEST_GROUPS, Bootstrap, Estimate, weighted_mean, wilson
from vlmscope.fit.training import check_solver
from vlmscope.ops.direction import is_same_model
from vlmscope.ops.mixing import ALIGNMENTS, effective_count, entropy, principal
from vlmscope.studies.finding import Finding, Study, Test, run_sections
from vlmscope.studies.toolkit.answers import answer_log_probs, matched_words, spellings
from vlmscope.studies.toolkit.duration import MOST_FOR_SPECTRA, duration
from vlmscope.studies.toolkit.plots import (
    CONTROL,
    EFFECT,
    SECOND,
    THIRD,
    band,
    control_lines,
    label_sites,
    legend_below,
    mark_parts,
)
from vlmscope.studies.toolkit.sites import PARTS, at_site, block_of, blocks_after, part_of, spaced, visual_sites
from vlmscope.studies.toolkit.splits import (
    classes_of,
    design_of,
    held_out,
    linked_groups,
    paired,
    picture_digests,
    split_of,
    subsets_of,
)
from vlmscope.studies.toolkit.thinking import without_thinking
from vlmscope.studies.toolkit.wording import Words, instruction_for, named, words_for

__all__ = [
    "ALIGNMENTS", "ALPHA", "CONTROL", "CONTROLS", "EFFECT", "FEWEST_GROUPS", "FIRST_CONTROLS", "MOST_FOR_SPECTRA",
    "PARTS", "SECOND", "THIRD", "TOKEN_DRAWS", "Bootstrap", "Design", "Estimate", "Finding", "Study", "Test", "Words",
    "aligned", "answer_log_probs", "as_png", "at_site", "band", "block_of", "blocks_after", "by_amount", "canvas",
    "ceiling", "check_solver", "classes_of", "control_directions", "control_lines", "decided", "design_of", "duration",
    "effective_count", "entropy", "folds_of", "held_out", "held_out_outputs", "instruction_for", "is_same_model",
    "label_sites", "legend_below", "lens_edit", "linked_groups", "mark_parts", "matched_words", "metrics", "named",
    "open_image", "overlay_rows", "paired", "part_of", "picture_digests", "plan_split", "principal", "printable",
    "rank_test", "readability", "run_sections", "sign_test", "spaced", "spellings", "split_of", "subsets_of", "task_of",
    "visual_sites", "weighted_mean", "wilson", "without_thinking", "words_for",
]  # fmt: skip
