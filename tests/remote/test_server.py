"""Real models on a real NDIF server, against the same models here. Run it with `make test-remote`."""

import json
import os
import subprocess
import sys
import traceback
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import nbclient
import nbformat
import nnsight
import numpy as np
import pytest
import torch
import xarray as xr
from prepare import MODELS
from server import HOST, SANDBOXED, TRUSTED, Server
from typer.testing import CliRunner

import vlmscope as vs
from vlmscope import Edit, Graph, Read, Sweep, ops, studies, tokens
from vlmscope.anatomy import Shortcuts
from vlmscope.cli import app
from vlmscope.engine.remote import Remote, connection

ROOT = Path(__file__).parents[2]
SMOLVLM, VIT = MODELS
# A quarter of the native tile keeps the real weights and takes a fifth of the time.
SETTINGS = {SMOLVLM: {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}}
DATA = vs.scenes.pedestrians(1).assign(prompt=["Is there a pedestrian ahead?", "Describe the image briefly."])
DOSES = Sweep("dose", [0, 0.5, 1])


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    server = Server(ROOT / ".venv-ndif", tmp_path_factory.mktemp("home"), MODELS)
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture(autouse=True)
def key(request, monkeypatch):
    monkeypatch.setattr(nnsight.CONFIG.API, "APIKEY", key := getattr(request, "param", TRUSTED))
    return key


both_actors = pytest.mark.parametrize("key", [TRUSTED, SANDBOXED], ids=["trusted", "sandboxed"], indirect=True)
both_models = pytest.mark.parametrize("name", MODELS, ids=["smolvlm", "vit"])


@cache
def load(name, key=None):
    return vs.load(name, remote=bool(key) and HOST, processor_kwargs=SETTINGS.get(name))


def assert_same(name, key, graph, call="run", **options):
    # The sandbox does not reuse the KV cache, and after a violent edit that alone moves a local logit by 1.1e-4.
    shortcuts, lacking = Shortcuts.of(load(name).anatomy), dict.fromkeys(["records", "prefix", "packs"], False)
    load(name).cache.limit = 0  # A server keeps none, and so takes no shortcut for its sake.
    with mock.patch.object(
        Shortcuts, "of", return_value=shortcuts if key == TRUSTED else replace(shortcuts, **lacking)
    ):
        here = getattr(load(name), call)(graph, DATA, **options)
    there = getattr(load(name, key), call)(graph, DATA, **options)
    for read in here:
        xr.testing.assert_allclose(there[read], here[read], atol=1e-4, rtol=0)
        if read != "text":
            print(f"{read}: largest difference {float(abs(there[read] - here[read]).max()):.1e}")
    return there


def parts(name):
    """A site, a direction there, and a read of the model's output."""
    direction = torch.randn(576 if name == SMOLVLM else 768, generator=torch.Generator().manual_seed(0))
    if name == SMOLVLM:
        return "llm.4", direction, Read("logits", tokens.last, ops.LogProbs(["Yes", "No", "The"]))
    return "vision.4", direction, Read("vision.norm", tokens.cls)


@vs.op
def squash(hidden, limit):
    return limit * torch.tanh(hidden / limit)


def test_the_server_has_another_python_and_no_vlmscope(server):
    server.run("python", "-c", f"import sys; assert sys.version_info[:2] != {tuple(sys.version_info[:2])}")
    for package in ("vlmscope", "jaxtyping"):
        with pytest.raises(AssertionError, match="ModuleNotFoundError"):
            server.run("python", "-c", f"import {package}")


@both_actors
@both_models
def test_a_projection_at_each_dose_and_site(name, key):
    site, direction, output = parts(name)
    assert load(name, key).anatomy.sandboxed == (key == SANDBOXED)
    assert all(weight.is_meta for weight in load(name, key).hf_model.parameters())
    edit = Edit(Sweep("site", [site, site.replace("4", "7")]), tokens.visual, ops.ProjectOut(direction, DOSES))
    found = assert_same(name, key, Graph(edit, output=output))["output"]
    assert abs(found.sel(dose=1) - found.sel(dose=0)).max() > 1e-3


@both_actors
@both_models
def test_a_custom_op(name, key):
    site, _, output = parts(name)
    selector = tokens.last if name == SMOLVLM else tokens.cls
    assert_same(name, key, Graph(Edit(site, selector, squash(Sweep("limit", [1, 10]))), output=output))


@both_actors
@both_models
def test_spectra(name, key):
    sites = ["vision.2.pattern", "llm.3.pattern"][: 2 if name == SMOLVLM else 1]
    assert_same(name, key, Graph(**{site: Read(site, tokens.all, ops.Spectrum(2), heads=[0, 1]) for site in sites}))


@both_actors
def test_long_answers_and_a_run_at_generated_tokens(key):
    steps = tokens.last | tokens.generated
    blind = vs.Run(graph=Graph(Edit("projector", tokens.visual, ops.Zero())))
    graph = Graph(
        Edit("llm.25", steps, ops.Patch(blind, dose=0.3)),
        answer=Read("logits", tokens.last, ops.LogitDiff("zebra", "fire hydrant")),
        said=Read("logits", tokens.generated, ops.LogLikelihood() >> ops.Sum()),
        moved=Read("logits", steps, ops.KL()),
    )
    if key == TRUSTED:
        graph += Graph(where=vs.Grad("llm.20", tokens.visual, ops.Norm(), of="said"))
    assert_same(SMOLVLM, key, graph, "generate", max_new_tokens=3)


@both_actors
def test_decoding_with_a_contrast_and_a_lens(key):
    steps = tokens.last | tokens.generated
    early = vs.Ref(Read("llm.26", steps, ops.Lens()))
    graph = Graph(
        Edit("logits", steps, ops.Contrast(DATA[::-1], DOSES, cutoff=0.01)),
        Edit("logits", steps, ops.Contrast(early, 0.1)),
        guess=Read("llm.28", steps, ops.Lens() >> ops.LogProbs([" the"])),
    )
    assert_same(SMOLVLM, key, graph, "generate", max_new_tokens=3)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True, "seed": 0}], ids=["beams", "sampling"])
def test_decoding_several_texts_with_dropped_tokens(key, options):
    steps = tokens.last | tokens.generated
    graph = Graph(Edit("llm.2", tokens.left(), ops.Drop()), Edit("logits", steps, ops.Contrast(vs.Baseline())))
    assert_same(SMOLVLM, key, graph, "generate", max_new_tokens=3, num_return_sequences=2, **options)


def test_the_sites_inside_a_block(key):
    edits = [Edit(f"llm.4.{part}", tokens.last, squash(2)) for part in ("q", "k", "v", "scores", "result", "mid")]
    assert_same(SMOLVLM, key, Graph(*edits, output=parts(SMOLVLM)[2]))


@both_actors
def test_arguments_by_row_and_answers_of_several_tokens(key):
    by_row = ops.Replace(xr.DataArray([0.5, -0.5], dims="sample"))
    edit = Edit("llm.4.neurons", tokens.matched(tokens.box(0, 0, 0.5, 0.5)), by_row, neurons=[3, 9])
    answer = Read("logits", tokens.last, ops.LogProbs(["fire hydrant", "Yes"]))
    assert_same(SMOLVLM, key, Graph(edit, answer=answer, damage=Read("logits", tokens.last, ops.KL())))


@both_actors
def test_a_knockout(key):
    edit = Edit("llm.2:20.pattern", tokens.last, ops.Zero(), keys=tokens.visual)
    assert_same(SMOLVLM, key, Graph(edit, output=parts(SMOLVLM)[2]))


@both_actors
@pytest.mark.parametrize("site", ["llm.10", "llm.embed"])
def test_steered_generation(key, site):
    steer = ops.Add(parts(SMOLVLM)[1], Sweep("scale", [0, 1 if site == "llm.10" else 0.2]))
    steps = tokens.last | tokens.generated
    graph = Graph(Edit(site, steps, steer), output=Read("logits", steps, ops.LogProbs(["Yes"])))
    text = assert_same(SMOLVLM, key, graph, "generate", max_new_tokens=5)["text"]
    assert (text[:, 0] != text[:, 1]).any()


@cache
def probed(name):
    data, site = vs.scenes.pedestrians(7), parts(name)[0]
    acts = load(name).run(Graph(acts=Read([site, site.replace("4", "6")], tokens.visual, ops.Mean())), data)["acts"]
    return data[:4], vs.fit_probes(acts, "label", groups="twin", shuffles=0), site


@both_actors
@both_models
def test_patch_decay_with_probes_that_were_fitted_here(name, key):
    here, there = (studies.patch_decay(model, *probed(name), groups="twin") for model in (load(name), load(name, key)))
    np.testing.assert_allclose(there.table["value"], here.table["value"], atol=1e-4)


@both_actors
def test_gradients_and_training_run_where_the_server_allows_them(key):
    data, answer = vs.scenes.pedestrians(1), Read("logits", tokens.last, ops.LogitDiff(1, 2))
    graph = Graph(answer=answer, x=vs.Grad("vision.9.heads", tokens.cls, ops.TimesActivation(), of="answer"))
    if not load(VIT, key).has_gradients:
        with pytest.raises(ValueError, match="no gradient flows"):
            load(VIT, key).run(graph, data)
        return
    np.testing.assert_allclose(*(model.run(graph, data)["x"] for model in (load(VIT), load(VIT, key))), atol=1e-4)
    learned = Graph(Edit("vision.9", tokens.cls, ops.Add(vs.Learn(shape=768))))
    here, there = (model.fit(learned, data, answer, epochs=2).training for model in (load(VIT), load(VIT, key)))
    np.testing.assert_allclose(here, there, atol=1e-3)


SCRIPT = f"""
import sys, torch, vlmscope as vs
@vs.op
def flip(hidden):
    return hidden.flip(-1)
graph = vs.Graph(vs.Edit("vision.4", vs.tokens.visual, flip), x=vs.Read("vision.norm", vs.tokens.cls))
here, there = (vs.load({VIT!r}, remote=r).run(graph, vs.scenes.pedestrians(1))["x"] for r in (False, True))
assert abs(here - there).max() < 1e-4
print(vs.__file__)
"""


@pytest.mark.parametrize(
    ("path", "home"), [(None, "src"), ("build/remote/site-packages",) * 2], ids=["editable", "wheel"]
)
def test_either_kind_of_install(tmp_path, path, home):
    (tmp_path / "script.py").write_text(SCRIPT)
    env = os.environ | {"NDIF_API_KEY": TRUSTED} | ({"PYTHONPATH": str(ROOT / path)} if path else {})
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.strip() == str(ROOT / home / "vlmscope/__init__.py"), done.stderr
    assert "queued" in done.stderr and "running" in done.stderr and TRUSTED not in done.stderr


def test_an_op_from_a_notebook_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("NDIF_API_KEY", TRUSTED)
    cells = [nbformat.v4.new_code_cell(code) for code in SCRIPT.replace("\ngraph", "\0graph").split("\0")]
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=cells), cwd=tmp_path)
    assert "vlmscope/__init__.py" in str(notebook.cells[-1].outputs)


def test_the_manuals_example(monkeypatch):
    code = (ROOT / "docs/remote.md").read_text().split("```py\n")[1].split("```")[0]
    monkeypatch.setattr(nnsight.CONFIG.API, "HOST", HOST)
    exec(code, scope := {})
    assert scope["result"]["answer"].notnull().all()


@pytest.mark.parametrize("key", ["not-a-key", TRUSTED[:-1] + "0", None], indirect=True)
def test_a_bad_key(key):
    with pytest.raises(vs.RemoteError, match="API key") as caught:
        vs.load(VIT, remote=HOST)
    assert str(key) not in "".join(traceback.format_exception(caught.value)).replace("None", "")


def test_a_model_that_is_not_deployed():
    with pytest.raises(vs.RemoteError, match=f"absent-model is not deployed.*{VIT}"):
        vs.load("nobody/absent-model", remote=HOST)


@both_actors
def test_an_exception_on_the_server(key):
    graph = Graph(x=Read("vision.1", tokens.cls, vs.op(lambda hidden: hidden[99])))
    with pytest.raises(vs.RemoteError, match=r"^The job failed on the server. IndexError: index 99"):
        load(VIT, key).run(graph, DATA)


def test_a_large_result_comes_through_the_object_store(key):
    assert assert_same(VIT, key, Graph(x=Read(["vision.:6.pattern"])))["x"].nbytes > 2 * 2**23


def test_a_study_resumes_after_the_server_is_killed(server, tmp_path):
    def study(out, *options):
        arguments = ["study", "presence-1", "--per-class", "10", "--distance", "5", "--model", VIT, "--out", out]
        return CliRunner().invoke(app, [*map(str, arguments), *options], catch_exceptions=False)

    run_job, stored = Remote.run_job, []

    def noting(self, job, keys, report, fatal=None):
        """Counts the jobs of the study's first run, and kills the server while one of them is running."""
        is_first = any(key.startswith("left@") for key in keys)

        def watch(status):
            if is_first and status == "running" and len(stored) == fatal:
                server.stop()

        values = run_job(self, job, keys, watch)
        stored.extend([len({n for part in next(iter(values.values())) for n in part["samples"]})] * is_first)
        return values

    with (
        mock.patch.object(Remote, "run_job", lambda *given: noting(*given, fatal=1)),
        mock.patch.object(connection, "BACKOFF", [1]),
    ):
        cut = study(tmp_path / "far", "--remote")
    assert cut.exit_code == 1 and "Error: Cannot reach a working NDIF server" in cut.output and stored == [8]

    server.start()
    with mock.patch.object(Remote, "run_job", noting):
        assert study(tmp_path / "far", "--remote").exit_code == 0
    assert stored == [8, 8, 4]
    study(tmp_path / "near")
    far, near = (json.loads((tmp_path / side / "summary.json").read_text()) for side in ("far", "near"))
    assert [own["value"] for own in far["profile"]["table"]] == [own["value"] for own in near["profile"]["table"]]
    for file in (tmp_path / "far").rglob("*"):
        assert file.is_dir() or TRUSTED.encode() not in file.read_bytes()
