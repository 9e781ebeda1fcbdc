"""Score answers of several tokens, from the logits of all the sequences of a sample.

Each pass files the log-probabilities of the edges at its own nodes. The pass that has a sample's main sequence then
adds them up along each form, and the op goes on from there as it would from logits. Autograd follows all of it.
"""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.engine.runtime.apply import apply_in_buckets, check_finite, read
from vlmscope.engine.runtime.indexing import collect, on_device, take
from vlmscope.engine.runtime.job import Answers, Operation, Pieces, State
from vlmscope.engine.runtime.values import by_sample, file

_EDGES = "the edges of "
_LEAST_SHARE = 1e-12
"""Of a form's probability that is its own, however sure the model is to go on to a longer one."""


def read_answers(operation: Operation, answers: Answers, nodes: Pieces, logits: Tensor, state: State) -> None:
    keys = [_EDGES + key for key in operation["result_keys"]]
    edges = _edge_log_probs(operation, answers, nodes, logits, state)
    of_edges = answers["edge_nodes"]
    file(state["values"], keys, edges, nodes["member"][of_edges], nodes["main"][of_edges])
    if answers["scored"] is not None:
        forms = _form_log_probs(keys, answers, answers["scored"], logits.device, state)
        scoring: Operation = {**operation, "steps": operation["steps"][answers["step"] :]}
        read(scoring, answers["scored"], forms, state, checked=False)


def _edge_log_probs(
    operation: Operation, answers: Answers, nodes: Pieces, logits: Tensor, state: State
) -> Float[Tensor, " edge"]:
    taken = take(logits, nodes, state)
    check_finite(operation, taken, state)
    if answers["step"]:
        earlier: Operation = {**operation, "steps": operation["steps"][: answers["step"]]}
        taken = apply_in_buckets(earlier, nodes, logits, state)
    by_node = taken[:, 0].to(torch.promote_types(taken.dtype, torch.float32))
    edge_nodes = on_device(answers["edge_nodes"], by_node.device, state)
    slots = on_device(answers["edge_nodes"] * by_node.shape[1] + answers["edge_tokens"], by_node.device, state)
    return by_node.flatten().index_select(0, slots) - by_node.logsumexp(-1).index_select(0, edge_nodes)


def _form_log_probs(
    keys: list[str], answers: Answers, scored: Pieces, device: torch.device, state: State
) -> Float[Tensor, "piece token form"]:
    """Add up each form's edges. What goes on to be a longer form, as "1" may to "10", is not the shorter one."""
    tables = {member: by_sample(state["values"][keys[member]]) for member in set(scored["member"].tolist())}
    by_piece = [tables[member][main] for member, main in np.stack([scored["member"], scored["main"]], 1).tolist()]
    entries = [entry for of_piece in by_piece for entry in of_piece]
    sources = {id(source): source for source, _ in entries}
    numbers = {name: number for number, name in enumerate(sources)}
    which = np.array([numbers[id(source)] for source, _ in entries])
    edges = collect(list(sources.values()), which, np.array([edge for _, edge in entries]), device, state)
    # The last two are where IMPOSSIBLE and CERTAIN point.
    edges = torch.cat([edges, edges.new_full((1,), -torch.inf), edges.new_zeros(1)])
    starts = np.cumsum([0, *map(len, by_piece[:-1])])

    log_probs = _along(answers["paths"], edges, starts, state)
    if (answers["parents"] < 0).all():
        return log_probs
    goes_on = _along(answers["beyond_parent"], edges, starts, state).exp()
    parents = on_device(answers["parents"].clip(0), device, state)[:, None].expand_as(goes_on)
    taken = torch.zeros_like(goes_on).scatter_add(-1, parents, goes_on)
    return log_probs + (1 - taken).clamp(min=_LEAST_SHARE).log()


def _along(
    paths: Int[np.ndarray, "piece token form step"],
    edges: Float[Tensor, " edge"],
    starts: Int[np.ndarray, " piece"],
    state: State,
) -> Float[Tensor, "piece token form"]:
    """Add up the log-probabilities along each path."""
    slots = np.where(paths >= 0, paths + starts[:, None, None, None], len(edges) + paths)
    return edges.index_select(0, on_device(slots.ravel(), edges.device, state)).view(paths.shape).sum(-1)
