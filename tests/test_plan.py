"""A plan is plain data, and the interpreter needs nothing that a server lacks."""

import subprocess
import sys
from pathlib import Path

import torch

SEND = """
import sys, nnsight, torch, tiny, vlmscope as vs
from nnsight.intervention import serialization
from vlmscope import engine, ops, tokens
from vlmscope.anatomy import Anatomy
from vlmscope.engine.plan import plan_job
from vlmscope.engine.schedule import Schedule
from vlmscope.values import walk

anatomy, data, v = Anatomy(*tiny.idefics3()), vs.scenes.pedestrians(1), torch.linspace(-1, 1, 32)
graph = vs.Graph(
    vs.Edit("llm.1", tokens.visual, ops.Patch(data[::-1], v, vs.Sweep("d", [0, 1])) >> ops.ProjectOut(vs.Ref("mean"))),
    mean=vs.Read("projector", tokens.left(), ops.Einsum("t d, d -> d", v)),
    gap=vs.Read("llm.2.pattern", tokens.all, ops.SpectralGap()),
    answer=vs.Read("logits", tokens.last, ops.LogitDiff("Yes", "No")),
)
jobs = []
for generation in (None, engine.Generation(anatomy, 0, {"max_new_tokens": 2})):
    experiment = engine.Experiment(anatomy, graph, data, None, generation=generation)
    jobs += [plan_job(experiment, lot) for lot in Schedule(experiment, [0, 1], 2, 10**5)]
plain = (dict, list, str, int, float, type(None), torch.Tensor, type(walk))
assert all(isinstance(part, plain) for part in walk(jobs)), [p for p in walk(jobs) if not isinstance(p, plain)]
model, run_job, side = engine.Traced(anatomy.model), engine.interpreter.run_job, "local"
nnsight.register("vlmscope")
open(sys.argv[1] + "/request", "wb").write(serialization.dumps((run_job, jobs)))
"""
RECEIVE = """
import sys
sys.modules["vlmscope"] = sys.modules["jaxtyping"] = None
import nnsight, torch, tiny
from nnsight.intervention import serialization

run_job, jobs = serialization.loads(open(sys.argv[1] + "/request", "rb").read())
model, side = nnsight.NNsight(tiny.idefics3()[0]), "far"
"""
RUN = """
answers = []
for job in jobs:
    values = {}
    list(run_job(model, job, values, {}))
    answers += [values[key][1][0]["value"] for key in values if key.startswith(("answer", "gap"))]
torch.save(answers, f"{sys.argv[1]}/{side}.pt")
"""


def test_a_job_runs_in_a_process_that_has_neither_vlmscope_nor_jaxtyping(tmp_path):
    for script in (SEND, RECEIVE):
        subprocess.run([sys.executable, "-c", script + RUN, tmp_path], check=True, cwd=Path(__file__).parent)
    local, far = (torch.load(tmp_path / f"{side}.pt") for side in ("local", "far"))
    assert len(far) == 8
    torch.testing.assert_close(far, local)
