"""Join the answer trees of a pass's samples and branches into the record that the interpreter scores them by."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from vlmscope.engine.compile.answers import AnswerTree
from vlmscope.engine.plan.token_columns import Member, Placer, ragged
from vlmscope.engine.runtime.job import CERTAIN, IMPOSSIBLE, Answers, Pieces


def answers_of(members: Sequence[Member], placer: Placer) -> Answers:
    """List the edges of some actions' answers. The nodes go by member, then by sequence, and then by position."""
    edge_nodes = []
    edge_tokens = []
    trees = []
    scored = []
    positions = []
    nodes_so_far = 0
    for member, (action, _) in enumerate(members):
        for sample, picker in zip(placer.samples.tolist(), placer.pickers, strict=True):
            if not picker.pieces(action.selection):
                continue
            tree = picker.tree(action.selection)
            first, end = np.searchsorted(tree.node_sequences, [picker.number, picker.number + 1])
            edges = slice(*np.searchsorted(tree.edge_nodes, [first, end]))
            edge_nodes.append(tree.edge_nodes[edges] - first + nodes_so_far)
            edge_tokens.append(tree.edge_tokens[edges])
            nodes_so_far += end - first
            if picker.is_main:
                trees.append(tree)
                scored.append((member, sample))
                positions.append(picker.sample.tokens(action.selection))
    paths, parents, beyond_parent = _stacked(trees)
    return {
        "step": members[0][0].answer_step,
        "edge_nodes": np.concatenate(edge_nodes),
        "edge_tokens": np.concatenate(edge_tokens),
        "scored": _pieces(np.array(scored), ragged(positions)) if scored else None,
        "paths": paths,
        "parents": parents,
        "beyond_parent": beyond_parent,
    }


def _stacked(trees: list[AnswerTree]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pad the trees' tables to one size. A form that a tree does not have is certain, and no answer takes it."""
    size = np.max([(1, 1, 1), *(tree.paths.shape for tree in trees)], axis=0)
    paths, beyond_parent = np.full((2, len(trees), *size), CERTAIN)
    beyond_parent[..., 0] = IMPOSSIBLE
    parents = np.full((len(trees), size[1]), -1)
    for number, tree in enumerate(trees):
        within = (number, *map(slice, tree.paths.shape))
        paths[within] = tree.paths
        beyond_parent[within] = tree.beyond_parent
        parents[number, : len(tree.parents)] = tree.parents
    return paths, parents, beyond_parent


def _pieces(scored: Int[np.ndarray, "piece 2"], positions: Int[np.ndarray, "piece token"]) -> Pieces:
    """Address the table of the forms' log-probabilities, which has a row for each read and a column for each token."""
    members, samples = scored.T
    rows = np.arange(len(scored))
    return {
        "member": members,
        "sample": samples,
        "main": samples,
        "tile": 0 * rows,
        "step": 0 * rows,
        "row": rows,
        "columns": np.where(positions >= 0, np.arange(positions.shape[1]), -1),
        "positions": positions,
        "targets": None,
        "heads": None,
        "neurons": None,
        "key_positions": None,
        "keys": None,
        "generated": None,
        "decoding_row": rows,
    }
