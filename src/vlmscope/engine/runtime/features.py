"""Image features: file what the encoder returns, and hand it to a later pass in place of its pixels."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.engine.runtime.indexing import collect
from vlmscope.engine.runtime.job import Features, FeaturesVisit, State
from vlmscope.engine.runtime.values import by_sample, file


def file_features(visit: FeaturesVisit, output: Any, state: State) -> None:
    plan = state["plan"]
    left_out = (*plan["feature_fields"], "last_hidden_state", "hidden_states", "attentions")
    features: Features = {
        "output_type": type(output),
        "rest": {name: value for name, value in output.items() if name not in left_out},
        "fields": {},
        "forms": {},
        "bounds": np.cumsum([0, *visit["counts"]]),
        "modality": visit["modality"],
        "is_by_frame": len(visit["counts"]) > len(plan["samples"]),
    }
    for name in plan["feature_fields"]:
        field = output[name]
        is_layered = not isinstance(field, Tensor) and not isinstance(field[0], Tensor)
        layers = [_flat(layer) for layer in (field if is_layered else [field])]
        features["fields"][name] = [layer.cpu() for layer in layers] if visit["on_host"] else layers
        if isinstance(field, Tensor):
            features["forms"][name] = field.shape[1:]
        else:
            features["forms"][name] = "layers" if is_layered else "tuple"
    samples = np.array(plan["samples"])
    for key in visit["keys"]:
        file(state["values"], [key], features, 0 * samples, samples)
        if features["is_by_frame"]:
            # What ends a clip, such as a newline, is kept with every frame, since any may come last in another.
            state["values"][key].append({"source": features, "pieces": 0 * samples + len(samples), "samples": samples})


def model_inputs(state: State) -> dict[str, Any]:
    """Return a pass's inputs. Each is repeated along its first axis, whether that counts rows, images or patches."""
    plan = state["plan"]
    inputs = dict(plan["inputs"])
    if plan["copies"] > 1:
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        inputs.update({name: torch.cat([value] * plan["copies"]) for name, value in tensors.items()})
    if plan["features"]:
        inputs["mm_encoder_outputs"] = _encoder_outputs(state)
    return inputs


def _encoder_outputs(state: State) -> dict[str, Any]:
    """Put the filed features of the pass's rows together, in the form that the image encoder returns."""
    plan = state["plan"]
    tables = {key: by_sample(state["values"][key]) for key in dict.fromkeys(plan["features"])}
    of_rows = [tables[key][sample] for key in plan["features"] for sample in plan["samples"]]
    located = [entry for entries in of_rows for entry in (entries if entries[0][0]["is_by_frame"] else entries[:1])]
    sources: dict[int, Features] = {id(source): source for source, _ in located}
    numbers = {name: number for number, name in enumerate(sources)}
    vectors = [np.arange(*source["bounds"][piece : piece + 2]) for source, piece in located]
    which = np.repeat([numbers[id(source)] for source, _ in located], list(map(len, vectors)))

    first = located[0][0]
    fields: dict[str, Any] = {}
    for name, form in first["forms"].items():
        by_layer = zip(*(source["fields"][name] for source in sources.values()), strict=True)
        layers = []
        for layer in by_layer:
            device = next((part.device for part in layer if not part.is_cpu), layer[0].device)
            layers.append(collect(list(layer), which, np.concatenate(vectors), device, state))
        if form == "layers":
            fields[name] = [(layer,) for layer in layers]
        elif form == "tuple":
            fields[name] = (layers[0],)
        elif first["modality"] == "video":
            fields[name] = layers[0].unflatten(0, (len(of_rows), -1))
        else:
            fields[name] = layers[0].reshape(-1, *form)
    return {first["modality"]: first["output_type"](**first["rest"], **fields)}


def _flat(field: Any) -> Float[Tensor, "vector d"]:
    """Join the vectors of one tensor, or of one tensor for each image."""
    if isinstance(field, Tensor):
        return field.flatten(0, -2)
    return torch.cat([image.flatten(0, -2) for image in field])
