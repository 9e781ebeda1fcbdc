"""Set a flow beside those of other subsets, other data and other models."""

from __future__ import annotations

from collections.abc import Mapping

from vlmscope.model import Model
from vlmscope.studies.finding import Finding
from vlmscope.studies.flow.comparing import compare_flows
from vlmscope.studies.flow.following import ConceptFlow
from vlmscope.studies.flow.validating import concept_cosines, probe_transfer, unseen_rows


def related_findings(
    model: Model, flow: ConceptFlow, other_data: Mapping[str, ConceptFlow], other_models: Mapping[str, ConceptFlow]
) -> dict[str, Finding]:
    """The cosines between all the model's directions, the first's transfer to the rest, and the models side by side."""
    own = {flow.name(subset): flow.at(subset) for subset in flow.subsets}
    flows, found = own | dict(other_data), dict[str, Finding]()
    if len(flows) > 1 and "average" in flow.features.poolings:
        found["cosines"] = concept_cosines(flows)
    for name, other in [*list(own.items())[1:][-1:], *other_data.items()]:
        if other.classes == flow.classes and len(set(other.truth[unseen_rows(flow, other)])) > 1:
            found[f"transfer to {name}"] = probe_transfer(model, flow, other)
    if other_models:
        found["comparison"] = compare_flows({model.name: flow} | dict(other_models))
    return found
