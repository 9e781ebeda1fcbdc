"""What a site cannot do on a given model, whatever the data."""

from __future__ import annotations

from vlmscope.anatomy import Anatomy, Site
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.selection import Selection


def refuse_unreachable(site: Site, is_edit: bool, anatomy: Anatomy) -> None:
    if is_edit and site.kind == "logits":
        before = "llm.norm" if site.space == "llm" else "vision.norm"
        raise ValueError(f"logits can only be read. Edit {before}, which is what they are computed from.")
    if anatomy.sandboxed and (
        site.kind in ("pixels", "q", "k", "v", "scores", "result") or (is_edit and site.kind == "mid")
    ):
        raise ValueError(
            "this server's sandbox hands out copies and no modules, which that site needs. Run it locally."
        )
    if anatomy.lacks_weights_for(site):
        raise ValueError(
            "the heads' contributions need the output projection's plain weights, and those are quantised, "
            "offloaded, clipped or under an adapter. Merge any adapter, or use the site that ends in .heads."
        )


def refuse_wrong_values(
    selection: Selection, site: Site, is_edit: bool, sites: dict[str, Site], order: dict[str, int]
) -> None:
    """Tokens can be chosen only by values that were read at the same tokens."""
    for values in selection.token_values:
        if values.site not in sites or sites[values.site].space != site.space:
            raise ValueError(f"its tokens are chosen by values at {values.site}, which has other tokens.")
        if values.is_ref and order[values.site] + is_edit > order[site.name]:
            raise ValueError(
                f"its tokens are chosen by a Ref to {values.site}, which is not earlier. A read comes after the edits "
                "at its own site. For its value in the unedited run, use vs.Baseline."
            )


def refuse_idle_edits(edits: list[Action], anatomy: Anatomy) -> None:
    used = {edit.number for edit in edits if not edit.site.unused}
    for edit in edits:
        if edit.number not in used:
            raise ValueError(f"Editing {edit.site.name} cannot change the output: {edit.site.unused}.")
        if edit.site.name != "projector" or not any(step["overwrites"] for step in edit.steps):
            continue
        routes = [name for name in anatomy.sites if name.startswith("deepstack")]
        if anatomy.discovered and anatomy.discovered.bypassed:
            routes = ["another route, which the vision sites feed"]
        if open_routes := [route for route in routes if all(other.site.name != route for other in edits)]:
            raise ValueError(
                f"Overwriting projector does not replace the image, which also reaches this LLM through "
                f"{', '.join(open_routes)}. Edit those too, or to cut this one route alone, edit llm.embed."
            )
