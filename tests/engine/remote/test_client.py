"""The client, with a stand-in for the transport. `make test-remote` has the real server."""

import functools
import json
import pickle
import runpy
import socket
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import nnsight
import pytest
import scipy
import torch
import xarray as xr
from jaxtyping import Float
from nnsight.intervention.backends import remote
from nnsight.modeling import huggingface

import vlmscope as vs
from support import tiny
from support.every_study import STUDIES
from support.oracle import frames
from support.planning import assert_alike
from support.random_graphs import Dice, blend, samples
from support.subjects import shared
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens
from vlmscope.engine.remote import connection

DEPLOYMENTS = connection.Connection.deployments
HOST, KEY = "http://127.0.0.1:9", "a-secret-key"
ANSWER = Read("logits", tokens.last, ops.LogitDiff("Yes", "No"))


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for part in tiny.smolvlm():
        part.save_pretrained(folder)
    command = [sys.executable, Path(tiny.__file__).with_name("far_side.py"), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield str(folder), child


@pytest.fixture
def far(process, monkeypatch):
    """`faults` are raised in place of the next requests, and None lets one through."""
    folder, child = process
    far = SimpleNamespace(folder=folder, replies=[], faults=[], waits=[], local=vs.load(folder))

    def request(backend, envelope, tracer):
        if far.faults and (fault := far.faults.pop(0)):
            raise fault
        pickle.dump(backend._serialize(tracer), child.stdin)
        child.stdin.flush()
        far.replies.append(reply := pickle.load(child.stdout))
        if isinstance(reply, str):
            raise remote.RemoteError(reply)
        return reply

    key = "Model:" + json.dumps({"repo_id": folder, "revision": None, "task": "image-text-to-text"})
    monkeypatch.setattr(nnsight.CONFIG.API, "APIKEY", KEY)
    monkeypatch.setattr(remote.RemoteBackend, "request", request)
    monkeypatch.setattr(connection.Connection, "deployments", lambda self: ([key], []))
    monkeypatch.setattr(connection, "time", SimpleNamespace(sleep=far.waits.append))
    far.model, far.data = vs.load(folder, remote=HOST), samples(shared("idefics3"))[0]
    far.replies.clear()
    return far


@pytest.mark.slow
def test_the_client_has_no_weights_and_gets_the_local_results(far):
    assert all(weight.is_meta for weight in far.model.hf_model.parameters())
    for seed in range(8):
        dice, call = Dice(shared("idefics3"), seed, seed > 5), "generate" if seed > 5 else "run"
        graph, options = dice.graph(), {"batch_size": 3} | ({"max_new_tokens": 3} if seed > 5 else {})
        graph += Graph(gap=Read("llm.2.pattern", tokens.text, ops.SpectralGap(), keys=tokens.text))
        here, there = (getattr(model, call)(graph, dice.data, **options) for model in (far.local, far.model))
        for name in here:
            xr.testing.assert_allclose(here[name], there[name], atol=1e-4)
            assert KEY not in repr(there[name].attrs)


def test_a_sweep_with_donors_is_one_job_and_only_its_reads_come_back(far):
    patch = ops.Patch(far.data[[3, 1, 0, 0]], dose=Sweep("dose", [0, 0.5, 1]))
    far.model.run(Graph(Edit(Sweep("site", ["llm.0", "llm.2"]), tokens.visual, patch), answer=ANSWER), far.data)
    (reply,) = far.replies
    readings = {id(part["source"]): part["source"] for parts in reply["values"].values() for part in parts}
    assert sum(reading["value"].numel() for reading in readings.values()) == 4 * 2 * 3
    assert all(reading["on_device"] is None for reading in readings.values())


def test_gradients_and_training_run_on_the_server(far):
    graph = Graph(answer=ANSWER, x=vs.Grad(["vision.1", "llm.1"], tokens.visual, ops.TimesActivation(), of="answer"))
    xr.testing.assert_allclose(*(model.run(graph, far.data)["x"] for model in (far.local, far.model)), atol=1e-4)
    graph = Graph(Edit("llm.1", tokens.last, ops.ProjectOut(vs.Learn(shape=(2, 32)))))
    here, there = (
        model.fit(graph, far.data, ANSWER, epochs=2).edits[0].op.direction for model in (far.local, far.model)
    )
    torch.testing.assert_close(here, there, atol=1e-3, rtol=0)


def test_long_answers_and_generated_text_are_differentiated_and_patched_on_the_server(far):
    steps, data = tokens.last | tokens.generated, far.data[:2]
    blind = vs.Run(graph=Graph(Edit("projector", tokens.visual, ops.Zero())))
    graph = Graph(
        Edit("llm.2", steps, ops.Patch(blind, dose=0.5)),
        answer=Read("logits", steps, ops.LogitDiff("zebra", "cat") >> ops.Sum()),
        where=vs.Grad("llm.1", tokens.visual, ops.Norm(), of="answer"),
        moved=Read("logits", steps, ops.KL()),
    )
    options = {"max_new_tokens": 3, "suppress_tokens": far.local.anatomy.placeholders()}
    here, there = (model.generate(graph, data, **options) for model in (far.local, far.model))
    assert_alike(there, here, atol=1e-3)
    with pytest.raises(ValueError, match="each job on one model"):
        far.model.run(Graph(x=Read("logits", tokens.last, ops.KL(vs.Run(model=far.local)))), data)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True, "seed": 0, "stop_strings": "cat"}], ids=str)
def test_the_decoding_loop_runs_on_the_server(far, options):
    steps, data = tokens.last | tokens.generated, far.data[:2]
    graph = Graph(
        Edit("llm.0", tokens.left(), ops.Drop()),
        Edit("llm.1", steps, ops.Scale(1.5)),
        Edit("logits", steps, ops.Contrast(data[::-1], cutoff=0)),
        guess=Read("llm.2", steps, ops.Lens() >> ops.LogProbs([10])),
        attention=Read("llm.2.pattern", steps, keys=tokens.visual),
    )
    options = options | {
        "max_new_tokens": 4,
        "num_return_sequences": 2,
        "suppress_tokens": far.local.anatomy.placeholders(),
    }
    here, there = (model.generate(graph, data, **options) for model in (far.local, far.model))
    assert_alike(there, here, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_every_study_can_be_sent_to_a_server(far, study):
    assert not getattr(study(far.model), "skipped", None) and far.replies


@pytest.mark.slow
def test_clips_are_patched_and_cut_by_frame_on_the_server(far):
    data = vs.Samples(video=[vs.Clip(frames(3), fps=1), vs.Clip(frames(4), fps=2)], prompt="What is this?")
    patch = Edit("llm.0", tokens.frame(Sweep("frame", [0, 2])), ops.Patch(vs.scenes.reversed(data)))
    graph = Graph(patch, Edit("llm.1.pattern", tokens.visual, ops.Zero(), keys=tokens.earlier_frames), x=ANSWER)
    assert_alike(*(model.generate(graph, data, max_new_tokens=2) for model in (far.model, far.local)))


def scaled(hidden):
    return hidden * 2


@vs.op
def annotated(hidden: Float[torch.Tensor, "token d"]) -> Float[torch.Tensor, "token d"]:
    return scaled(hidden).tanh()


def test_an_op_travels_with_its_helpers_and_without_its_annotations(far):
    graph = Graph(Edit("llm.1", tokens.visual, annotated >> blend(0.5) >> vs.op(lambda h: h + 1)), answer=ANSWER)
    xr.testing.assert_allclose(*(model.run(graph, far.data)["answer"] for model in (far.local, far.model)), atol=1e-4)


class Gain:
    def __call__(self, hidden):
        return hidden


def uses_a_class(hidden):
    return Gain()(hidden)


def uses_a_module(hidden):
    return vs.ops.Mean()(hidden)


def imports_late(hidden):
    from support import oracle

    return oracle.picture and hidden


def uses_a_cache(hidden):
    return hidden * constant()


@functools.cache
def constant():
    return 2


SOURCELESS = {"__name__": "__main__"}
exec("def typed_in(hidden): return hidden", SOURCELESS)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (uses_a_class, "uses_a_class cannot be sent.*the class Gain"),
        (uses_a_module, "the module vlmscope"),
        (imports_late, "imports support"),
        (uses_a_cache, "constant cannot be sent.*not a plain function"),
        (torch.no_grad()(scaled), "decorator"),
        (SOURCELESS["typed_in"], "no source"),
        (lambda hidden: scipy.special.erf(hidden), "the module scipy"),
    ],
)
def test_an_op_that_cannot_travel_is_refused_before_sending(far, function, reason):
    far.model._traced.connection.packages.discard("scipy")
    with pytest.raises(ValueError, match=reason):
        far.model.run(Graph(x=Read("llm.1", tokens.last, vs.op(function))), far.data)
    assert not far.replies


def test_an_op_whose_file_has_changed_is_refused(far, tmp_path):
    (file := tmp_path / "mine.py").write_text("def double(hidden):\n    return 2 * hidden\n")
    graph = Graph(x=Read("llm.1", tokens.last, vs.op(runpy.run_path(str(file))["double"])))
    far.model.run(graph, far.data)
    file.write_text("def double(hidden):\n    return 3 * hidden\n")
    with pytest.raises(ValueError, match="has changed"):
        far.model.run(graph, far.data)


def refusal(status, detail):
    error = remote.RemoteError(f"Failed to send request: {detail}")
    error.__cause__ = httpx.HTTPStatusError(detail, request=None, response=httpx.Response(status))
    return error


def test_passing_faults_are_retried_with_growing_waits(far):
    far.faults += [ConnectionResetError(), refusal(503, "reconnecting"), remote.RemoteError("Please try again later.")]
    far.model.run(Graph(answer=ANSWER), far.data)
    assert far.waits == [1, 2, 4] and len(far.replies) == 1


def test_a_job_that_was_cancelled_on_purpose_is_not_sent_again(far):
    far.faults.append(remote.RemoteError("Your job was cancelled or preempted by the server."))
    with pytest.raises(vs.RemoteError, match="cancelled"):
        far.model.run(Graph(answer=ANSWER), far.data)
    assert not far.waits and not far.replies


def test_a_cold_model_is_asked_for_by_the_key_that_nnsight_would_make(far, monkeypatch):
    status = {"deployments": {far.folder: {"deployment_level": "COLD", "repo_id": far.folder}}}
    monkeypatch.setattr(connection.Connection, "deployments", DEPLOYMENTS)
    monkeypatch.setattr(
        httpx, "get", lambda url, **_: httpx.Response(200, json=status, request=httpx.Request("GET", url))
    )
    monkeypatch.setitem(huggingface._ID_CACHE, far.folder, far.folder)
    expected = nnsight.TransformersModel(
        far.folder, task="image-text-to-text", processor=far.local.processor
    ).to_model_key()
    assert vs.load(far.folder, remote=HOST)._traced.key == expected


def test_a_job_that_is_too_large_for_the_server_is_split(far):
    far.faults.append(remote.RemoteError('Traceback:\n  File "x"\ntorch.OutOfMemoryError: CUDA out of memory.'))
    found = far.model.run(Graph(answer=ANSWER), far.data)["answer"]
    assert len(far.replies) == 2
    xr.testing.assert_allclose(found, far.local.run(Graph(answer=ANSWER), far.data)["answer"], atol=1e-4)


def test_a_lost_connection_loses_no_finished_batch(far, tmp_path):
    far.faults += [None, *[ConnectionRefusedError()] * 7]
    with pytest.raises(vs.RemoteError, match="Cannot reach"):
        far.model.run(Graph(answer=ANSWER), far.data, 1, tmp_path / "store")
    assert far.model.run(Graph(answer=ANSWER), far.data, 1, tmp_path / "store")["answer"].notnull().all()
    assert len(far.replies) == len(far.data)


@pytest.mark.parametrize("fault", [refusal(400, f"Invalid API key format: '{KEY}'"), refusal(422, f"Bad {KEY}")])
def test_the_key_is_in_no_error(far, fault):
    far.faults.append(fault)
    with pytest.raises(vs.RemoteError, match="refused") as caught:
        far.model.run(Graph(answer=ANSWER), far.data)
    assert KEY not in "".join(traceback.format_exception(caught.value)) and caught.value.__context__ is None
    assert not far.waits


def test_an_exception_on_the_server_is_one_error_that_names_it(far):
    graph = Graph(Edit("llm.1", tokens.visual, vs.op(lambda hidden: hidden / 0)), answer=ANSWER)
    with pytest.raises(vs.RemoteError, match=r"^The job failed on the server. ValueError: The edit at llm.1 gave NaN"):
        far.model.run(graph, far.data)
    assert len(far.replies) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revision": "old"}, "at old is not deployed.*models are: /"),
        ({"dtype": torch.bfloat16}, "holds .* in float32"),
        ({"device": "cpu"}, "neither device"),
        ({"device_map": "auto"}, "device_map= cannot apply"),
        ({"remote": "127.0.0.1:8001"}, "http://host:port"),
    ],
)
def test_what_a_server_cannot_do_is_refused_on_loading(far, options, message):
    with pytest.raises((ValueError, vs.RemoteError), match=message):
        vs.load(far.folder, **{"remote": HOST} | options)


def test_an_unreachable_server_is_named():
    with socket.socket() as unused, mock.patch.object(connection, "BACKOFF", []):
        unused.bind(("127.0.0.1", 0))
        host = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(vs.RemoteError, match=f"Cannot reach a working NDIF server at {host}"):
            vs.load("any/model", remote=host)
