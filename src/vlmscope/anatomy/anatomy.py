"""A loaded model, as the engine needs to know it."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from vlmscope.anatomy.families import family_of
from vlmscope.anatomy.sites import find_sites, module_path


class Anatomy:
    def __init__(self, model: Any, processor: Any, revision: str | None = None) -> None:
        self.model, self.processor, self.revision = model, processor, revision
        self.family = family_of(model.config.model_type)
        self.sites = find_sites(model, self.family)
        self.name: str = model.name_or_path or type(model).__name__
        self.tokenizer = getattr(processor, "tokenizer", None)
        self.towers = {
            space: module_path(model, tower.path)
            for space, tower in {"vision": self.family.vision, "llm": self.family.llm}.items()
            if tower
        }

    def fingerprint(self) -> str | None:
        """A digest of the signs of some weights of every block: the same in any dtype, under any name or head."""
        digest = hashlib.sha256()
        for name, site in self.sites.items():
            if name.rpartition(".")[2].isdigit():
                for weight in self.model.get_submodule(site.path).parameters():
                    if weight.is_meta:
                        return None
                    if weight.ndim > 1:
                        sample = weight.detach().flatten()[:: max(weight.numel() // 257, 1)]
                        digest.update(torch.signbit(sample).cpu().numpy().tobytes())
        return digest.hexdigest()[:16]
