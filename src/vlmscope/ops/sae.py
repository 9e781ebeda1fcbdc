"""A sparse autoencoder as an op holds it: any object with dense `encode` and `decode`, which saves without pickle."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from vlmscope.values import Placeholder, Value, same

_OF_EVERY_MODULE = vars(torch.nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}


def load_sae(release_or_folder: str | Path, sae_id: str | None = None, device: str = "cpu") -> Any:
    """Load a sparse autoencoder through SAELens, which the extra `sae` installs.

    Args:
        release_or_folder: A release in SAELens's directory or a Hugging Face repository; or with no `sae_id`, a folder
            that SAELens has saved.
        sae_id: Which of the release's autoencoders.
        device: Where it computes. That should be the model's device, or activations are copied to and fro.

    Returns:
        The autoencoder, for `ops.Latents` and the other ops on latents.
    """
    if sae_id is None:
        if not Path(release_or_folder, "cfg.json").is_file():
            raise FileNotFoundError(
                f"{release_or_folder} is no folder with a cfg.json. For a release, give its sae_id."
            )
        return _sae_lens().SAE.load_from_disk(release_or_folder, device=device).eval()
    return _sae_lens().SAE.from_pretrained(str(release_or_folder), sae_id, device=device).eval()


class Autoencoder(Value):
    """It holds the object itself. A file holds its numbers, and the names of its classes."""

    sae: Any

    atomic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if isinstance(self.sae, Mapping):
            self._set(sae=_rebuilt(self.sae))
        if not _is_autoencoder(self.sae):
            raise TypeError(f"A sparse autoencoder needs the methods encode and decode, and this is {self.sae!r:.80}.")

    def _saved_fields(self) -> dict[str, Any]:
        if type(self.sae).__module__.startswith("sae_lens.") and hasattr(self.sae, "cfg"):
            config = self.sae.cfg.to_dict() | {"device": "cpu"}
            is_training = isinstance(self.sae, _sae_lens().TrainingSAE)
            return {"sae": {"sae_lens": config, "is_training": is_training, "state": dict(self.sae.state_dict())}}
        return {"sae": _described(self.sae)}

    def setting(self, name: str) -> Any:
        """Return what SAELens's configuration says under that name, such as "hook_name", or None."""
        config = getattr(self.sae, "cfg", None)
        return getattr(getattr(config, "metadata", None), name, None) or getattr(config, name, None)

    @property
    def head(self) -> int | None:
        """The one attention head that it was trained on, if it says so."""
        return getattr(getattr(getattr(self.sae, "cfg", None), "metadata", None), "hook_head_index", None)

    @property
    def is_transcoder(self) -> bool:
        """Whether it decodes to another site than it encodes."""
        return bool(self.setting("hook_name_out") or self.setting("d_out"))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Autoencoder):
            return False
        return self.sae is other.sae or same(self._saved_fields(), other._saved_fields())

    def __hash__(self) -> int:
        return hash(type(self.sae))

    def __repr__(self) -> str:
        return type(self.sae).__name__


def sae_argument(sae: Any) -> Any:
    return sae if isinstance(sae, Autoencoder | Placeholder) else Autoencoder(sae)


def _is_autoencoder(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("encode", "decode"))


def _described(value: object) -> Any:
    """Describe a value for a file: tensors and plain values as they are, and a module by its class and attributes."""
    if isinstance(value, torch.nn.Module) or _is_autoencoder(value):
        if any(getattr(value, hooks, None) for hooks in ("_forward_hooks", "_forward_pre_hooks")):
            raise ValueError("Cannot save an autoencoder that has hooks, since a file holds no code.")
        state = {name: _described(part) for name, part in vars(value).items() if name not in _OF_EVERY_MODULE}
        return {"class": (type(value).__module__, type(value).__qualname__), "state": state}
    if isinstance(value, Mapping):
        return {"items": {key: _described(part) for key, part in value.items()}}
    if isinstance(value, torch.dtype | torch.device):
        return {"dtype": str(value).removeprefix("torch.")} if isinstance(value, torch.dtype) else {"device": "cpu"}
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def _rebuilt(saved: Any) -> Any:
    match saved:
        case {"sae_lens": config, "is_training": is_training, "state": state}:
            sae = (_sae_lens().TrainingSAE if is_training else _sae_lens().SAE).from_dict(dict(config))
            sae.load_state_dict(state)
            return sae.eval()
        case {"class": (module, name), "state": state}:
            # Nothing is imported and no constructor runs, so a file can have none of its own choosing run.
            kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
            if not (isinstance(kind, type) and (issubclass(kind, torch.nn.Module) or _is_autoencoder(kind))):
                raise ValueError(f"The graph uses the class {module}.{name}. Import or define it before loading.")
            rebuilt: Any = object.__new__(kind)
            if isinstance(rebuilt, torch.nn.Module):
                torch.nn.Module.__init__(rebuilt)
            vars(rebuilt).update({key: _rebuilt(part) for key, part in state.items()})
            return rebuilt
        case {"items": items}:
            return {key: _rebuilt(part) for key, part in items.items()}
        case {"dtype": name} if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case {"device": _}:
            return torch.device("cpu")
    return saved


def _sae_lens() -> Any:
    try:
        import sae_lens
    except ImportError:
        raise ImportError("This needs SAELens. Install it with: pip install sae-lens") from None
    return sae_lens
