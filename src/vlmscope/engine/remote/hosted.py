"""A model that a server holds."""

from __future__ import annotations

import json
import pkgutil
import warnings
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

import nnsight
import torch
from nnsight.util import to_import_path

from vlmscope.anatomy import Anatomy, Feed, Hosting
from vlmscope.anatomy.loading.checkpoints import TASKS, load_structure, task_of
from vlmscope.engine.plan.sandbox import whole_call
from vlmscope.engine.remote.connection import Connection, RemoteError, Report
from vlmscope.engine.runtime import interpreter
from vlmscope.engine.runtime.job import Job, Values


def load_remote(
    name: str | Path,
    host: bool | str,
    dtype: Any,
    processor_kwargs: dict[str, Any],
    chat_options: dict[str, Any] | None,
    kwargs: dict[str, Any],
) -> tuple[Anatomy, Remote]:
    """Connect to a deployed model. One small job tries the key, and reports how the server holds the model."""
    connection = Connection(host)
    deployment = _deployment(connection, str(name), kwargs)
    key = deployment["model_key"]
    backend = connection.backend(key, {})
    root = nnsight.NNsight(torch.nn.Module())
    with root.session(backend=backend):
        facts = nnsight.save(_inspect(root._module))
    facts = backend.result["facts"]
    connection.packages = facts["packages"]

    model, processor, revision = load_structure(name, deployment["task"], processor_kwargs, kwargs)
    # A sandbox shows no modules.
    unknown = [path for path, _ in model.named_modules() if facts["modules"] and path not in facts["modules"]]
    if unknown:
        raise RemoteError(
            f"The server's {name} has no module {unknown[0]}. It runs transformers {facts['versions']['transformers']} "
            f"and this is {metadata.version('transformers')}: install the server's version."
        )
    hosting = Hosting(facts["dtype"] is None, facts["versions"])
    anatomy = Anatomy(model, processor, revision, hosting=hosting, chat_options=chat_options)
    if anatomy.family.is_measured:
        raise ValueError(
            f"{name} has no family in vlmscope, and discovering its parts takes its weights. Run it locally."
        )
    remote = Remote(connection, key, model, anatomy)
    served = (facts["dtype"] or remote.observed_dtype(anatomy)).removeprefix("torch.")
    if dtype not in (None, "auto") and str(dtype).removeprefix("torch.") != served:
        raise ValueError(f"The server holds {name} in {served}, which a client cannot change. Leave out dtype.")
    model.to(getattr(torch, served))
    return anatomy, remote


def _deployment(connection: Connection, name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    keys, cold = connection.deployments()
    revision = kwargs.get("revision")
    named = [json.loads(key.partition(":")[2]) | {"model_key": key} for key in keys]
    named = [entry for entry in named if entry.get("task") in TASKS]
    for candidate in sorted(named, key=lambda entry: list(TASKS).index(entry["task"])):
        if (candidate["repo_id"].lower(), candidate["revision"] or "main") == (name.lower(), revision or "main"):
            return candidate
    for repo in (repo for repo in cold if repo.lower() == name.lower()):
        wanted = {"repo_id": repo, "revision": revision, "task": task_of(name, kwargs)}
        return wanted | {"model_key": f"{to_import_path(nnsight.TransformersModel)}:{json.dumps(wanted)}"}
    offered = sorted({entry["repo_id"] + (f" at {entry['revision']}" if entry["revision"] else "") for entry in named})
    raise RemoteError(
        f"{name}{f' at {revision}' if revision else ''} is not deployed on {connection.host}. "
        f"Its models are: {', '.join(offered) or 'none'}."
    )


def _inspect(model: Any) -> dict[str, Any]:
    """Describe the model on the server. In a sandbox, it is missing or has no weights."""
    has_weights = model is not None and model.device.type != "meta"
    return {
        "dtype": str(model.dtype) if has_weights else None,
        "modules": None if model is None else {path for path, _ in model.named_modules()},
        "packages": {module.name for module in pkgutil.iter_modules()},
        "versions": {name: metadata.version(name) for name in ("nnsight", "transformers", "torch")},
    }


def _observe(model: Any, call: str, inputs: dict[str, Any], path: str) -> str:
    """Return the dtype of one module's input, from a pass on the server."""
    seen = []
    with model.trace(**inputs, fn=call):
        seen.append(str(model.get(path).input.dtype))
    return seen[0]


class Remote:
    def __init__(self, connection: Connection, key: str, model: Any, anatomy: Anatomy) -> None:
        self.connection = connection
        self.key = key
        self.attention = anatomy.model.config._attn_implementation
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Module .* has a submodule named")
            self.root = nnsight.NNsight(model)
        self.traced = self.root if anatomy.model is model else self.root.vision_model

    def observed_dtype(self, anatomy: Anatomy) -> str:
        """Return the dtype of the activations in one pass, for a sandbox, which shows no weights."""
        inputs = Feed(anatomy, anatomy.example((224, 224))).encode([0]).inputs
        if anatomy.family.llm:
            inputs["use_cache"] = False
        model = self.traced
        call = whole_call(anatomy)
        path = anatomy.sites[f"{anatomy.towers[-1]}.embed"].path
        backend = self.connection.backend(self.key, {})
        with model.session(backend=backend):
            dtype = nnsight.save(_observe(model, call, inputs, path))  # noqa: F841 - it comes back by this name
        return backend.result["dtype"]

    def run_job(self, job: Job, keys: Collection[str], report: Report) -> Values:
        """Run a job on the server, and return the values of `keys`.

        All others stay there, and go with the job's end.
        """
        # The setting outlasts a request, so each states its own.
        eager = any(entry["kind"] == "pass" and entry["needs_eager"] for entry in job)
        backend = self.connection.backend(
            self.key, {"attn_implementation": "eager" if eager else self.attention}, report
        )
        model = self.traced
        serve = interpreter.serve
        with model.session(backend=backend):
            values = nnsight.save(serve(model, job, keys))  # noqa: F841 - it comes back by this name
        return backend.result["values"]
