"""What the built-in studies are made of, and yours can be: splits, controls, tests, answers, findings and plots."""

from vlmscope.data.images import open_image
from vlmscope.display.circuits import Arrow, draw_graph
from vlmscope.display.default_maps import answered, lens_edit, lens_reads
from vlmscope.display.figures import as_png, canvas, printable
from vlmscope.display.overlays import overlay_rows
from vlmscope.fit import metrics
from vlmscope.fit.columns import groups_for
from vlmscope.fit.design import Design
from vlmscope.fit.readability import ceiling, decided, folds_of, held_out_outputs, nearest_class, readability
from vlmscope.fit.rows import TOKEN_DRAWS, aligned, by_amount
from vlmscope.fit.significance import ALPHA, CONTROLS, FIRST_CONTROLS, control_directions, rank_test, sign_test
from vlmscope.fit.splits import plan_split, task_of
from vlmscope.fit.stats import (
    FEWEST_GROUPS,
    Bootstrap,
    Estimate,
    effective_groups,
    paired_change,
    weighted_mean,
    wilson,
)
from vlmscope.fit.training import check_solver
from vlmscope.graph.components import for_kind, kind_of, unit_keyword
from vlmscope.graph.components import name_of as component_name
from vlmscope.ops.direction import is_same_model
from vlmscope.ops.mixing import ALIGNMENTS, effective_count, entropy, principal
from vlmscope.stream import Edges, direct_effects
from vlmscope.studies.finding import Finding, Study, Test, run_sections
from vlmscope.studies.toolkit.answer_words import Words, instruction_for, named, truth_of, words_for
from vlmscope.studies.toolkit.answers import answer_log_probs, answer_read, matched_words, spellings
from vlmscope.studies.toolkit.duration import MOST_FOR_SPECTRA, duration
from vlmscope.studies.toolkit.near_copies import regrouped, with_near_copies
from vlmscope.studies.toolkit.nuisances import Nuisances, Within, find_nuisances, has_twins, holding_fixed, strata_of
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
    mark_parts,
)
from vlmscope.studies.toolkit.sites import (
    PARTS,
    at_site,
    block_of,
    blocks_after,
    part_of,
    pattern_sites,
    spaced,
    visual_sites,
)
from vlmscope.studies.toolkit.splits import (
    classes_of,
    design_of,
    folds_in_turn,
    held_out,
    linked_groups,
    paired,
    picture_digests,
    require_pictures,
    split_of,
    subsets_of,
)
from vlmscope.studies.toolkit.thinking import without_thinking
from vlmscope.views import counted

__all__ = [
    "ALIGNMENTS", "ALPHA", "CONTROL", "CONTROLS", "EFFECT", "FEWEST_GROUPS", "FIFTH", "FIRST_CONTROLS", "FOURTH",
    "MOST_FOR_SPECTRA", "PALETTE", "PARTS", "SECOND", "THIRD", "TOKEN_DRAWS", "Arrow", "Bootstrap", "Design", "Edges",
    "Estimate", "Finding", "Nuisances", "Study", "Test", "Within", "Words", "aligned", "answer_log_probs",
    "answer_read", "answered", "as_png", "at_site", "band", "block_of", "blocks_after", "by_amount", "canvas",
    "ceiling", "check_solver", "classes_of", "component_name", "control_directions", "control_lines", "counted",
    "decided", "design_of", "direct_effects", "draw_graph", "duration", "effective_count", "effective_groups",
    "entropy", "find_nuisances", "folds_in_turn", "folds_of", "for_kind", "groups_for", "has_twins", "held_out",
    "held_out_outputs", "holding_fixed", "instruction_for", "is_same_model", "kind_of", "label_sites", "legend_below",
    "lens_edit", "lens_reads", "linked_groups", "mark_parts", "matched_words", "metrics", "named", "nearest_class",
    "open_image", "overlay_rows", "paired", "paired_change", "part_of", "pattern_sites", "picture_digests",
    "plan_split", "principal", "printable", "rank_test", "readability", "regrouped", "require_pictures", "run_sections",
    "sign_test", "spaced", "spellings", "split_of", "strata_of", "subsets_of", "task_of", "truth_of",
    "unit_keyword", "visual_sites", "weighted_mean", "wilson", "with_near_copies", "without_thinking", "words_for",
]  # fmt: skip
