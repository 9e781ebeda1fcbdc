"""What an action cannot do on a given model, whatever the data."""

from __future__ import annotations

from collections.abc import Mapping

from vlmscope import ops, tokens
from vlmscope.anatomy import Anatomy, Site
from vlmscope.anatomy.observing.user_code import is_users_hook
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.picking import Found, Horizon
from vlmscope.engine.compile.selection import Pending, Selection
from vlmscope.engine.compile.value_runs import VALUES, ValueRun
from vlmscope.graph import Grad
from vlmscope.graph.selector import Both, Either, Not, Selector
from vlmscope.ops.forms import largest_id
from vlmscope.ops.steps import ACTIVATION, ATTENDED, TARGETS
from vlmscope.tokens.by_value import ByValue
from vlmscope.tokens.thoughts import Stage
from vlmscope.values import walk

_NOT_YET_WRITTEN = "an edit is made before the text is finished"


def refuse_unreachable(site: Site, is_edit: bool, anatomy: Anatomy) -> None:
    needs_module = site.kind in ("pixels", "q", "k", "v", "scores", "result")
    if anatomy.sandboxed and (needs_module or (is_edit and site.kind in ("mid", "router"))):
        raise ValueError(
            "this server's sandbox hands out copies and no modules, which that site needs. Run it locally."
        )
    if site.kind == "logits" and any(map(is_users_hook, anatomy.model._forward_hooks.values())):
        raise ValueError(
            "the whole model has a forward hook, which runs after this site, so any change that it makes to the logits "
            "would be missed. Remove it, move it to the model's head, or patch the model's forward."
        )
    if anatomy.lacks_weights_for(site):
        raise ValueError(
            "the heads' contributions need the output projection's plain weights, and those are quantised, "
            "offloaded, clipped or under an adapter. Merge any adapter, or use the site that ends in .heads."
        )


def vocabulary_at(site: Site, anatomy: Anatomy) -> int:
    """Return how many logits the lens gives at a site, or refuse it."""
    is_stream = site.name in ("llm.embed", site.block, f"{site.block}.mid")
    if site.space != "llm" or not is_stream or "logits" not in anatomy.sites:
        raise ValueError("Lens reads the residual stream of an LLM that has a head, at llm.embed, llm.N or llm.N.mid.")
    if not anatomy.has_lens:
        raise ValueError(
            "this model does more between its last block and its logits than a norm and a head. "
            "studies.toolkit.lens_reads decodes a block through the model itself."
        )
    return anatomy.sites["logits"].width


def refuse_other_vocabulary(donor: Anatomy, recipient: Anatomy) -> None:
    """Added tokens may differ, as a VLM's do from those of its backbone."""
    theirs = donor.tokenizer
    ours = recipient.tokenizer
    if theirs is ours or theirs is None or ours is None:
        return
    added = {*theirs.added_tokens_decoder, *ours.added_tokens_decoder}
    first, second = ({text: id_ for text, id_ in one.get_vocab().items() if id_ not in added} for one in (theirs, ours))
    if first != second:
        raise ValueError(
            f"The Run of {donor.name} is fed the tokens of {recipient.name} or gives it logits, and the two have "
            "different vocabularies. Compare them at the prompt's tokens, before the logits."
        )


def refuse_gradient(anatomy: Anatomy) -> None:
    if anatomy.sandboxed:
        raise ValueError("this server's sandbox hands out copies, through which no gradient flows. Run it locally.")


def refuse_wrong_steps(action: Action) -> None:
    site = action.site
    references = action.references
    if action.has_lens and (action.is_edit or action.outcome is not None):
        raise ValueError("Lens makes logits of activations, so it belongs in a vs.Read. An edit can take a Ref to it.")
    if ATTENDED in references and not site.has_keys:
        raise ValueError("ops.VALUES exists only at sites that end in .pattern.")
    if ATTENDED in references and site.is_output:
        raise ValueError("a bridge does not show the values beside its pattern. Load the model with vs.load.")
    if ACTIVATION in references and action.outcome is None:
        raise ValueError("its op multiplies a gradient, so it belongs in a vs.Grad.")
    if TARGETS in references and not action.selection.predicts:
        raise ValueError("LogLikelihood takes the logits themselves, so it must be the first op, or follow Lens.")
    if action.selection.role != "answer":
        return
    if action.outcome is not None or action.site.space != "llm":
        raise ValueError("an answer of several tokens is scored on a language model's logits, in a vs.Read.")
    vocabulary = max(step["vocabulary"] for step in action.steps) or site.width
    if vocabulary and largest_id(action.selection.answers) >= vocabulary:
        raise ValueError(f"Token id {largest_id(action.selection.answers)} is outside the vocabulary of {vocabulary}.")
    for step in action.steps[: action.answer_step]:
        if step["refs"] or (step["takes"], step["gives"]) != (["feature"], ["feature"]):
            raise ValueError(
                f"each token of an answer of several tokens has logits of its own, and {step['name']} does not treat "
                "those one by one. Put it after the answer's op."
            )


def refuse_foresight(selection: Selection, runs: list[ValueRun]) -> None:
    """Refuse an edit whose tokens are chosen by tokens that come after them."""
    if selection.role != "step":
        return
    goes_by_stages = selection.waits and selection.sees_stages
    for selector in (selection.tokens, selection.keys):
        if goes_by_stages and selector is not None and _looks_ahead(selector):
            raise ValueError(
                f"{_NOT_YET_WRITTEN}, and {selector} goes by tokens that come later. An edit can join tokens.thought "
                "and tokens.answer with positions, by &, |, ~, tokens.first and tokens.after."
            )
    for selector in (part for part in walk([selection.tokens, selection.keys]) if isinstance(part, ByValue)):
        if not (isinstance(selector.values, Pending) and runs[selector.values.run].reads_text):
            continue
        read = runs[selector.values.run].graph.reads[VALUES]
        looks_ahead = any(isinstance(part, tokens.word | ops.LogLikelihood | ops.Mean) for part in walk(read))
        if isinstance(selector, tokens.top) or isinstance(read, Grad) or looks_ahead:
            raise ValueError(
                f"{_NOT_YET_WRITTEN}, and {selector} goes by a read at {read.site} that takes generated tokens too. "
                "Give that read its tokens & ~tokens.generated, or use tokens.above with a value of each token's own."
            )


def _looks_ahead(selector: Selector) -> bool:
    """Say whether a selector that is shown the generated text may go by tokens after the one that it picks."""
    if isinstance(selector, Both | Either | Not | tokens.first | tokens.after):
        return any(map(_looks_ahead, selector._field_values().values()))
    return not isinstance(selector, Stage) and any(isinstance(part, Stage | tokens.word) for part in walk(selector))


def refuse_later_value(action: Action, source: Action, requests: Mapping[str, Action], horizon: Horizon) -> None:
    """Refuse an edit that refers to a value which depends on tokens after its own."""
    if action.selection.role != "step" or not horizon.generates:
        return
    whole = [one for one in (source, requests.get(source.outcome or "")) if one and one.selection.role != "step"]
    if any(one.selection.takes_generated for one in whole) or source.selection.predicts:
        raise ValueError(
            f"{_NOT_YET_WRITTEN}, and its Baseline at {source.site.name} needs the tokens that come later. Give that "
            "read its tokens & ~tokens.generated."
        )


def refuse_wrong_values(action: Action, found: Found, order: dict[str, int]) -> None:
    """Refuse tokens that are chosen by a Ref to a later site."""
    for given in action.selection.values:
        values = found.get(given) if isinstance(given, Pending) else given
        if values is None or not values.is_ref or values.site not in order or action.is_donor:
            continue
        if order[values.site] + action.is_edit > order[action.site.name]:
            raise ValueError(
                f"{action.label}: its tokens are chosen by a Ref to {values.site}, which is not earlier. A read comes "
                "after the edits at its own site. For its value in the unedited run, use vs.Baseline."
            )


def refuse_idle_edits(edits: list[Action], anatomy: Anatomy) -> None:
    used = {edit.number for edit in edits if not edit.site.unused}
    for edit in edits:
        if edit.number not in used:
            raise ValueError(f"Editing {edit.site.name} cannot change the output: {edit.site.unused}.")
        if edit.site.name != "projector" or not any(step["overwrites"] for step in edit.steps):
            continue
        routes = [name for name in anatomy.sites if name.startswith("deepstack")]
        if anatomy.family.has_hidden_route:
            routes = ["another route, which the vision sites feed"]
        open_routes = [route for route in routes if all(other.site.name != route for other in edits)]
        if open_routes:
            raise ValueError(
                f"Overwriting projector does not replace the image, which also reaches this LLM through "
                f"{', '.join(open_routes)}. Edit those too, or to cut this one route alone, edit llm.embed."
            )
