"""Find the two sites of a transcoder: the one that it encodes, and the one that it decodes to."""

from __future__ import annotations

from vlmscope.anatomy import Anatomy, Site
from vlmscope.graph import Grad
from vlmscope.graph.nodes import Edit, Node
from vlmscope.ops import Latents
from vlmscope.ops.autoencoders import transcoder_of
from vlmscope.ops.base import Chain


def acting_sites(node: Node, site: Site, anatomy: Anatomy) -> tuple[Site, Site | None]:
    """Return where a node that names `site` acts, and the earlier site whose activation its op takes, if any.

    A node with a transcoder may name either of its sites.
    """
    transcoder = transcoder_of(node.op)
    first_op = node.op.ops[0] if isinstance(node.op, Chain) else node.op
    only_encodes = isinstance(first_op, Latents)
    if transcoder is None:
        return site, None
    if isinstance(node, Grad):
        raise ValueError("a transcoder encodes activations, and not their gradients.")

    def in_this_tower(setting: str) -> str | None:
        hook = transcoder.setting(setting)
        names = [name for name in anatomy.sites_of_hook(hook) if name.startswith(site.space)] if hook else []
        if hook and not names:
            raise ValueError(
                f"the transcoder's {setting} is {hook!r}, which no site of this model holds. If you know that one "
                f"does, set sae.cfg.metadata.{setting} to that site's name."
            )
        return names[0] if names else None

    source = in_this_tower("hook_name") or f"{site.block}.mlp_in"
    if only_encodes and site.name == source:
        return site, None
    target = in_this_tower("hook_name_out") or _default_target(site, anatomy)
    if site.name not in (source, target) or not {source, target} <= anatomy.sites.keys():
        raise ValueError(f"the transcoder encodes {source} and decodes to {target}. Name one of those sites.")
    encoded = anatomy.sites[source]
    decoded = anatomy.sites[target]
    if encoded.block != decoded.block or encoded.heads or decoded.heads:
        raise ValueError(
            f"the transcoder leads from {source} to {target}, and only those within a block are supported."
        )
    if isinstance(node, Edit) and isinstance(node.op, Chain) and site is encoded:
        raise ValueError(
            f"the transcoder's edit is made at {target}, and so would the ops after it be. Name that site."
        )
    return decoded, encoded


def _default_target(site: Site, anatomy: Anatomy) -> str:
    """Return the MLP's output, for a transcoder that names no target. If a norm follows that, the user must say."""
    before_norm = f"{site.block}.mlp"
    after_norm = f"{site.block}.mlp_out"
    if after_norm not in anatomy.sites:
        return before_norm
    if site.name not in (before_norm, after_norm):
        raise ValueError(f"the transcoder does not say where it decodes to. Name {before_norm} or {after_norm}.")
    return site.name
