"""The public API: what the site's reference lists, and what `make lint` holds to its signatures.

Run as a script, it prints every docstring that is missing or that disagrees with its signature.
"""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import docstring_parser

import vlmscope as vs
from vlmscope import anatomy, check, engine, export, report
from vlmscope.anatomy import families, family, geometry
from vlmscope.studies import toolkit

MODULES = [vs, vs.ops, vs.tokens, vs.scenes, vs.studies, toolkit, vs.lens, report]
OTHERS = [engine.Results, engine.Selected, engine.Cache, export.Export, check.check, anatomy.BlockSite]
FAMILY_TYPES = [family.Family, family.Tower, family.Video, family.Processed, geometry.ImageTokens, geometry.Run]
OTHERS += [*FAMILY_TYPES, family.base_path, families.text.decoder, families.encoders.seen_whole]
OTHERS += [geometry.cells, geometry.raster, geometry.patches, geometry.special, geometry.join, geometry.tiled]
RETURNED = (
    *(vs.Model, vs.Probes, vs.Eraser, vs.Explorer, vs.RemoteError, engine.Results, engine.Selected, engine.Cache),
    *(vs.Circuit, export.Export, toolkit.Finding, toolkit.Study, toolkit.Estimate, *FAMILY_TYPES),
)
"""Their constructors are not documented, since users get them from a call, or each field has its own docstring."""
PLUMBING = {
    "Value": "type_name from_fields fields saved_fields",
    "Op": "steps bare_steps step matrix_step scoring_step require_logits sae_step change",
    "Selector": "single by_row has_columns",
    "Model": "hooks tensors current_anatomy unit_counts planner_error checked_derivatives require_answer_first",
    "Graph": "learned needed_by",
    "Learn": "start",
    "Processed": "image_processor tokenizer text_around_images unplaced_tiles",
    "ImageTokens": "in_prompt without_boxes",
    "Run": "without_boxes",
    "Samples": """cells name_of text texts history image_sizes picture_ids maps coordinates check_clips clip film_ids
        for_each_picture frame_span has_clips has_picture picture_id stills turns with_frames""",
    "Clip": "changed columns frames identity is_settled name settled size sources",
    "_OfFrames": "frames",
    "Selected": "scattered",
    "Cache": "forget begin_call get put",
    "Finding": "draw grid size panels png judged statements",
    "Study": "summarised",
    "ConceptFlow": "shuffled_at folds_in_turn profile_for name rows predicted classes",
    "FlowComparison": "columns named",
    "ModelAnswers": "of",
    "DenseProfile": "metric score beats fit editable parts independent_tests residuals at shuffled_direction",
    "AttentionSpectra": "towers",
    "Estimate": "excludes_zero of",
    "Design": "comparable exceptions rarest columns weights centred permuted ranking ranking_interval",
    "toolkit": """aligned answer_read as_png at_site block_of blocks_after by_amount ceiling check_solver classes_of
        decided duration effective_count entropy folds_in_turn held_out_outputs instruction_for is_same_model mark_parts
        matched_words nearest_class open_image part_of picture_digests plan_split principal printable run_sections
        spaced spellings subsets_of require_pictures task_of visual_sites pattern_sites weighted_mean wilson
        Nuisances Within has_twins holding_fixed regrouped with_near_copies groups_for find_nuisances strata_of
        answered counted truth_of effective_groups paired_change
        Arrow Edges direct_effects draw_graph component_name for_kind kind_of unit_keyword""",
}
"""By class, with its subclasses, or by module: names without an underscore that are only for vlmscope's own use."""


def is_plumbing(owner: Any, name: str) -> bool:
    bases = [base.__name__.rpartition(".")[2] for base in getattr(owner, "__mro__", [owner])]
    return name.startswith("_") or any(name in PLUMBING.get(base, "").split() for base in bases)


def members(owner: type) -> dict[str, Any]:
    """A class's public methods and properties. One that has a base's meaning is documented at the base alone."""
    bases = [base for base in owner.__mro__ if base.__module__.startswith("vlmscope")]
    listed = [base for base in bases[1:] if base in (vs.tokens.Selector, toolkit.Finding, toolkit.Study)]
    names = {name for base in bases for name in vars(base) if base is owner or base.__name__ == "Saveable"}
    found = {name: inspect.getattr_static(owner, name) for name in sorted(names) if not is_plumbing(owner, name)}
    found = {name: getattr(member, "__func__", member) for name, member in found.items()}
    return {
        name: member
        for name, member in found.items()
        if (inspect.isfunction(member) or type(member).__name__ in ("property", "cached_property"))
        and (member.__doc__ or name != "table")
        and not any(hasattr(base, name) for base in listed)
    }


def objects() -> dict[str, Any]:
    """Every public function, class, method and property, by its qualified name."""
    exported = [getattr(module, name) for module in MODULES for name in module.__all__ if not is_plumbing(module, name)]
    found = {}
    for value in [*exported, *OTHERS]:
        if inspect.isfunction(value) or inspect.isclass(value):
            name = f"{value.__module__}.{value.__name__}"
            found[name] = value
            found |= (
                {f"{name}.{own}": member for own, member in members(value).items()} if inspect.isclass(value) else {}
            )
    return found


def faults(value: Any) -> Iterator[str]:
    text = inspect.cleandoc(value.__doc__ or "")
    if not text.partition("\n")[0].endswith("."):
        yield "needs a docstring whose first line is a whole sentence"
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return
    parsed = docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)
    arguments, attributes = (
        [own.arg_name for own in parsed.params if own.args[0] == kind] for kind in ("param", "attribute")
    )
    if inspect.isclass(value) and issubclass(value, RETURNED):
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        known = [*fields, *dir(value), *getattr(getattr(value.__init__, "__code__", None), "co_names", ())]
        yield from (f"has no attribute {name}" for name in attributes if name not in known)
        return
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    expected = [str(own.replace(annotation=own.empty, default=own.empty)) for own in signature.parameters.values()]
    if arguments != (expected := [name for name in expected if name not in ("self", "cls")]):
        yield f"documents the arguments {arguments}, and takes {expected}"
    if inspect.isfunction(value) and (signature.return_annotation not in (None, "None")) != bool(parsed.returns):
        yield "must have a Returns or Yields section exactly if it returns something"


if __name__ == "__main__":
    sys.exit("\n".join(f"{name} {fault}." for name, value in objects().items() for fault in faults(value)) or None)
