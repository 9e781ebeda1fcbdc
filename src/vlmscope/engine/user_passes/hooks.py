"""A graph's edits as functions of whole activations, for a forward pass that someone else runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jaxtyping import Float
from torch import Tensor

from vlmscope import tokens
from vlmscope.anatomy import Site
from vlmscope.engine.plan.budget import Budget
from vlmscope.engine.plan.jobs import build_job
from vlmscope.engine.plan.resources import Resources
from vlmscope.engine.plan.schedule import Schedule
from vlmscope.engine.plan.strategy import Strategy
from vlmscope.engine.program.execution import Execution
from vlmscope.engine.program.lowering import Call, lower
from vlmscope.engine.running.batches import run_alone
from vlmscope.engine.runtime.checks import raise_failed
from vlmscope.engine.runtime.interpreter import new_state
from vlmscope.engine.runtime.job import Operation, Pass, SiteVisit, State, Visit
from vlmscope.engine.runtime.lanes import has_work
from vlmscope.engine.runtime.patterns import visit_whole_pattern
from vlmscope.engine.runtime.sites import visit_hidden
from vlmscope.graph import Graph, Read

_END = "the end of the model"
_NOT_HOOKS = ("pixels", "mid", "q", "k", "v", "result", "router", "experts", "logits")
Hook = Callable[[Float[Tensor, "..."]], Float[Tensor, "..."] | None]


def as_hooks(call: Call, resources: Resources) -> list[tuple[Site, Hook]]:
    """Return each site in order with its function, for the samples as one batch. Donors run now."""
    anatomy = call.anatomy
    graph = call.graph
    if graph.sweeps:
        raise ValueError(
            f"Hooks are one experiment, and this sweeps {graph.sweeps[0].name!r}. Loop over graph.points()."
        )
    if not (graph.edits or anatomy.edits.edits):
        raise ValueError("The graph has no edits to make hooks of.")
    state = one_pass(call, resources)
    plan = state["plan"]
    hooks: list[tuple[Site, Hook]] = []
    if any(visit["kind"] == "drop" for visit in plan["visits"]):
        raise ValueError("A Drop cannot be a hook, since it changes the mask of the later blocks.")
    for visit in (visit for visit in plan["visits"] if visit["kind"] == "site"):
        if visit["on_scores"] or visit["tap"] in _NOT_HOOKS:
            raise ValueError(
                f"An edit of {visit['site']} cannot be a hook: TransformerLens would apply it differently."
            )
        hooks.append((anatomy.sites[visit["site"]], partial(_apply, visit, state)))
    return hooks


def one_pass(call: Call, resources: Resources) -> State:
    """Run all that the edits need, and return the state of a pass that makes them and runs to the model's end."""
    # The caller may read anything, so an edit is idle only if it reaches no token at the model's end.
    anatomy = call.anatomy
    graph = call.graph
    spaces = ("llm",) if anatomy.family.llm else ("vision", "cls")
    edited = anatomy.expand([edit.site for edit in (*anatomy.edits.edits, *graph.edits)])
    if "logits" in edited and not anatomy.family.llm:
        raise ValueError("A classifier's logits can be edited in a graph, and not in a call of the model itself.")
    last_sites = {site.space: name for name, site in anatomy.sites.items() if site.space in spaces}
    reads = graph._needed_by(graph.edits)
    if not call.generation:
        reads[_END] = Read(list(last_sites.values()), tokens.all)
    program = lower(replace(call, graph=Graph(*graph.edits, **reads), planned=False))
    if program.runs[-1].in_step:
        raise ValueError(
            "An edit needs another run at the generated tokens, which has no place in transformers' own generate. "
            "Use the edited model's generate."
        )
    experiment = Execution(program, resources).experiment()
    strategy = Strategy(experiment, resources)
    samples = list(range(len(experiment)))
    batch, *others = Schedule(strategy, samples, Budget(len(samples), strategy.budget.tokens, is_fixed=True))
    if others:
        raise ValueError("Hooks are for one batch, whose samples must have equally many images.")
    *donors, plan = build_job(strategy, batch)
    assert plan["kind"] == "pass"

    visits: list[Visit] = []
    for visit in plan["visits"]:
        if visit["kind"] == "drop":
            visits.append(visit)
        elif visit["kind"] == "site":
            operations = [one for one in visit["operations"] if not _reads_the_end(one)]
            # The caller decides which tokens get logits.
            of_edits: SiteVisit = {**visit, "operations": operations, "columns": None}
            if has_work(of_edits):
                visits.append(of_edits)
    values = run_alone(resources, donors, experiment.runs[-1].keys.references) if donors else {}
    whole: Pass = {**plan, "visits": visits, "stops": False, "returns": True}
    return new_state(resources.traces[0], whole, values, [])


def _reads_the_end(operation: Operation) -> bool:
    return any(key.startswith(_END) for key in operation["result_keys"])


def _apply(visit: SiteVisit, state: State, tensor: Float[Tensor, "..."]) -> Float[Tensor, "..."] | None:
    is_pattern = visit["tap"] == "probabilities"
    if visit["in_llm"] and len(tensor) != visit["rows"]:
        raise ValueError(f"These hooks are for a batch of {visit['rows']} samples, and were given {len(tensor)}.")
    if visit["in_llm"] and tensor.shape[-2 if is_pattern else 1] == 1 and visit["length"] > 1:
        raise ValueError("Hooks serve a forward pass over the whole prompt. To steer generation, use model.generate.")
    for operation in visit["operations"]:  # A hook may be called any number of times.
        for key in operation["result_keys"]:
            state["values"].pop(key, None)
    if is_pattern:
        edited = visit_whole_pattern(visit, tensor, 0, state)
    else:
        edited = visit_hidden(visit, tensor.flatten(-2) if visit["heads"] and tensor.ndim == 4 else tensor, state)
    raise_failed(state["checks"])
    if edited is None:
        return None
    # LLaVA takes its features from hidden states that were collected before a bridge's hook.
    is_collected = not visit["in_llm"] and visit["tap"] == "output"
    return tensor.copy_(edited.reshape(tensor.shape)) if is_collected else edited.reshape(tensor.shape)
