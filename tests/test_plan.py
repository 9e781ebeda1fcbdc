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
from vlmscope.values import walk

anatomy, data, v = Anatomy(*tiny.idefics3()), vs.scenes.pedestrians(1), torch.linspace(-1, 1, 32)
graph = vs.Graph(
    vs.Edit("llm.1", tokens.visual, ops.Patch(data[::-1], v, vs.Sweep("d", [0, 1])) >> ops.ProjectOut(vs.Ref("mean"))),
    mean=vs.Read("projector", tokens.left(), ops.Einsum("t d, d -> d", v)),
    gap=vs.Read("llm.2.pattern", tokens.all, ops.SpectralGap()),
    answer=vs.Read("logits", tokens.last, ops.LogitDiff("Yes", "No")),
)
job = engine.Experiment(anatomy, graph, data, None).job([0, 1])
plain = (dict, list, str, int, float, type(None), torch.Tensor, type(walk))
assert all(isinstance(part, plain) for part in walk(job)), [p for p in walk(job) if not isinstance(p, plain)]
torch.save(list(engine.interpreter.run_job(engine.Traced(anatomy.model), job)), sys.argv[1] + "/local.pt")
nnsight.register("vlmscope")
open(sys.argv[1] + "/request", "wb").write(serialization.dumps((engine.interpreter.run_job, job)))
"""
RECEIVE = """
import sys
sys.modules["vlmscope"] = sys.modules["jaxtyping"] = None
import nnsight, torch, tiny
from nnsight.intervention import serialization

run_job, job = serialization.loads(open(sys.argv[1] + "/request", "rb").read())
torch.save(list(run_job(nnsight.NNsight(tiny.idefics3()[0]), job)), sys.argv[1] + "/far.pt")
"""


def test_a_job_runs_in_a_process_that_has_neither_vlmscope_nor_jaxtyping(tmp_path):
    for script in (SEND, RECEIVE):
        subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parent)
    local, far = ([outcome["values"] for outcome in torch.load(tmp_path / f"{side}.pt")] for side in ("local", "far"))
    assert len(far) == 2
    for ours, theirs in zip(local, far, strict=True):
        for key in ours:
            torch.testing.assert_close(theirs[key][1, 0]["value"], ours[key][1, 0]["value"])
