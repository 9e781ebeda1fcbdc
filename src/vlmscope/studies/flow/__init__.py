"""Follow a concept from pixels to answer, after "Probing Visual Concepts in Lightweight Vision-Language Models"."""

from vlmscope.studies.flow.comparing import FlowComparison, compare_flows
from vlmscope.studies.flow.diagnosis import Diagnosis, diagnose
from vlmscope.studies.flow.following import ConceptFlow, concept_flow
from vlmscope.studies.flow.pushing import ProbeSteering, probe_steering
from vlmscope.studies.flow.replies import ModelAnswers, model_answers
from vlmscope.studies.flow.validating import ConceptCosines, ProbeTransfer, concept_cosines, probe_transfer

__all__ = [
    "ConceptCosines", "ConceptFlow", "Diagnosis", "FlowComparison", "ModelAnswers", "ProbeSteering", "ProbeTransfer",
    "compare_flows", "concept_cosines", "concept_flow", "diagnose", "model_answers", "probe_steering", "probe_transfer",
]  # fmt: skip
