import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import xarray as xr
import zarr

import vlmscope as vs
from support.oracle import picture
from support.subjects import build
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens
from vlmscope.engine.output import migration, store

SAVED = Path(__file__).parent / "saved" / "v1"


@vs.op
def clip(hidden, limit):
    return hidden.clamp(-limit, limit)


def probes():
    acts = xr.DataArray(np.random.default_rng(0).normal(size=(30, 1, 32)), dims=["sample", "site", "feature"])
    return vs.fit_probes(
        acts.assign_coords(site=["llm.2"]).assign_attrs(model="Idefics3ForConditionalGeneration"), [*"abc"] * 10
    )


def graph_of_everything(donors):
    v = torch.linspace(-1, 1, 32)
    return Graph(
        Edit("projector", tokens.left(0.4) | tokens.box(0, 0, 1, 0.5) & tokens.image(0), ops.Patch(donors, v, 0.5)),
        Edit(Sweep("layer", ["llm.0", "llm.1"]), ~tokens.at(0), ops.Add(v, Sweep("s", np.arange(2))) >> clip(3)),
        Edit("llm.1.heads", tokens.last, ops.Zero(), heads=[1]),
        Edit("llm.2", tokens.text, ops.ProjectOut(vs.Direction(v, site="llm.2"), center=vs.Ref("mean"))),
        mean=Read("llm.1", tokens.tile(-1), ops.Reduce("t d -> d", "mean")),
        score=Read("llm.2", tokens.visual, ops.Mean() >> ops.Score(probes())),
        gap=Read("llm.*.pattern", tokens.visual, ops.SpectralGap(), keys=tokens.visual),
        answer=Read("logits", tokens.last, ops.LogitDiff("Yes", ["No", 7])),
    )


def test_a_loaded_graph_gives_the_same_results_without_pickle(vlm, tmp_path, monkeypatch):
    graph = graph_of_everything(vlm.data)
    graph.save(tmp_path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors"]
    with monkeypatch.context() as patch:
        for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
            patch.delattr(module, name)
        loaded = Graph.load(tmp_path)
    assert loaded == graph != graph_of_everything(vlm.data[::-1])
    expected = vlm.model.run(graph, vlm.data)
    for name, array in vlm.model.run(loaded, vlm.data).items():
        xr.testing.assert_identical(array, expected[name])


def test_probes_and_directions_keep_everything(tmp_path):
    fitted = probes()
    fitted.save(tmp_path / "probes")
    fitted.direction().save(tmp_path / "direction")
    pd.testing.assert_frame_equal(vs.Probes.load(tmp_path / "probes").scores, fitted.scores)
    direction = vs.Direction.load(tmp_path / "direction")
    assert (direction.model, direction.site) == (fitted.model, "llm.2")
    assert torch.equal(direction.vector, fitted.fits["llm.2"]["weight"])


def test_a_graph_saved_in_format_1_still_runs(vlm):
    graph = Graph.load(SAVED)
    result = vlm.model.run(graph, vs.Samples(image=np.zeros((8, 8, 3), np.uint8), prompt="A cat."))
    assert result["score"].sizes == {"sample": 1, "layer": 2, "s": 2, "feature": 3}
    assert graph.edits[1:] == graph_of_everything(vlm.data).edits[1:]


def test_a_failed_save_leaves_the_earlier_one(tmp_path):
    for vector in ([1.0], [2.0]):
        first = Graph(x=Read("llm.0", tokens.all, ops.Dot(vector)))
        first.save(tmp_path)
    with pytest.raises(TypeError, match=r"@vs\.op"):
        Graph(Edit("llm.0", tokens.all, ops.Erase(lambda h: h))).save(tmp_path)
    assert Graph.load(tmp_path) == first
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "Upgrade vlmscope"),
        ("test_storage.clip", "os.system", "Import or define it"),
        ('"Custom"', '"subprocess.Popen"', "not defined"),
        ("{", "[", "damaged"),
    ],
)
def test_a_file_cannot_name_code_to_run_and_damage_is_reported(tmp_path, old, new, message):
    Graph(x=Read("llm.0", tokens.all, clip(1))).save(tmp_path)
    index = tmp_path / "vlmscope.json"
    assert json.loads(index.read_text())["version"] == 2
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        Graph.load(tmp_path)


def test_an_op_whose_name_does_not_identify_it_is_not_saved(tmp_path):
    def scaled(factor):
        return vs.op(lambda hidden: factor * hidden)

    with pytest.raises(ValueError, match="captures"):
        Graph(x=Read("llm.0", tokens.all, scaled(2))).save(tmp_path)


def test_the_wrong_kind_of_file_is_named(tmp_path):
    vs.Direction([1.0]).save(tmp_path)
    with pytest.raises(ValueError, match="holds a Direction, not a Graph"):
        Graph.load(tmp_path)


@pytest.mark.parametrize("state", ["whole", "half done", "chunk lost", "in a folder", "hooked"])
def test_a_store_of_version_1_opens_resumes_and_is_brought_up_to_date(tmp_path, encoder, state):
    path = shutil.copytree(SAVED / "store", tmp_path / "runs/older.zarr")
    edit = vs.Edit("vision.0", tokens.left(), ops.Replace(vs.Sweep("value", [2, 3])))
    graph = vs.Graph(edit, x=vs.Read("vision.0", tokens.left(), ops.Mean() >> ops.Norm()))
    data = vs.Samples(image=[picture(8, 8, n) for n in range(2)], label=["a", "b"])
    root = zarr.open_group(path, use_consolidated=False)
    if state == "half done":
        root["finished"][1], root["x"][1] = False, np.nan
    if state == "chunk lost":
        (path / "x/c/0/0").unlink()
    if state == "hooked":
        root["x"][:] = 7  # As a hook that version 1 did not see would have left it.
    # The tiny model's own digest follows the defaults of transformers.
    with (
        mock.patch.object(migration, "model_digest", lambda experiment: root.attrs["vlmscope"]["model"]),
        mock.patch.object(store.Store, "put", autospec=True, side_effect=store.Store.put) as put,
    ):
        if state == "hooked":
            with pytest.raises(ValueError, match="gives other results now"):
                encoder.model.run(graph, data, store=path)
            return
        encoder.model.storing(path.parent).run(graph, data, store=None if state == "in a folder" else path)
    assert [row for call in put.call_args_list for row in call.args[1]] == {"half done": [1], "chunk lost": [0, 1]}.get(
        state, []
    )
    result = encoder.model.storing(path.parent).run(graph, data)["x"]
    np.testing.assert_allclose(result, [[2 * 24**0.5, 3 * 24**0.5]] * 2, rtol=1e-6)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("name", "word"), [("whole", " cat"), ("short", "cat")])
def test_a_store_of_version_2_is_served_unless_it_lacks_spellings(tmp_path, name, word):
    llava = build("llava")
    path = shutil.copytree(SAVED.parent / "v2" / name, tmp_path / "older.zarr")
    graph = Graph(x=Read("logits", tokens.last, ops.LogProbs(word)))
    data = vs.Samples(image=[picture(8, 8, n) for n in range(2)], prompt="A cat.")
    root, expected = zarr.open_group(path, use_consolidated=False), llava.model.run(graph, data, store=tmp_path / "now")
    if json.loads(root.attrs["versions"])["transformers"] != transformers.__version__:
        # The tiny model's own digest follows the defaults of transformers.
        today = zarr.open_group(tmp_path / "now").attrs["vlmscope"]["model"]
        root.attrs["vlmscope"] = root.attrs["vlmscope"] | {"model": today}
    stored = root["x"][:]
    if name == "whole":
        with mock.patch.object(store.Store, "put", side_effect=AssertionError):
            np.testing.assert_array_equal(llava.model.run(graph, data, store=path)["x"], stored)
        return
    with pytest.raises(ValueError, match="left out some spellings"):
        llava.model.run(graph, data, store=path)
    np.testing.assert_array_equal(llava.model.storing(tmp_path).run(graph, data)["x"], expected["x"])
    np.testing.assert_array_equal(xr.open_zarr(path)["x"], stored)


@pytest.mark.slow
def test_each_kind_of_file_loads_in_a_process_that_has_imported_nothing_else(tmp_path):
    eraser = vs.Eraser.load(SAVED / "eraser")
    np.testing.assert_allclose(eraser(torch.tensor([[1.0, 2, 3]])), [[0.5, 2, 3]], atol=1e-6)
    donors = vs.Samples(image=picture(8, 8, 0))
    edits = [
        Edit("llm.2", tokens.left(), op) for op in (ops.Erase(eraser), ops.ProjectOut(probes()), ops.Patch(donors))
    ]
    values = {"Graph": Graph(*edits), "Probes": probes(), "Direction": probes().direction()}
    for name, value in values.items():
        value.save(tmp_path / name)
    define = "exec('def clip(hidden, limit): pass', own := {'__name__': 'test_storage'}); vs.op(own['clip'])"
    folders = [*((name, tmp_path / name) for name in values), ("Eraser", SAVED / "eraser"), ("Graph", SAVED)]
    # The heavy libraries are imported once, and each child then starts with no vlmscope.
    script = f"""if True:
        import os, sklearn.linear_model, torch, xarray
        for name, folder in {[(name, str(folder)) for name, folder in folders]}:
            if not os.fork():
                import vlmscope as vs
                {define}
                getattr(vs, name).load(folder)
                os._exit(0)
            assert os.wait()[1] == 0, folder
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@vs.op
def picked(hidden, index):
    return hidden[index].sum() * hidden.new_ones(hidden.shape)


def test_a_list_stays_a_list_in_a_sweep_and_in_a_file(encoder, tmp_path):
    graph = Graph(x=Read("vision.0", tokens.all, picked(Sweep("index", [[2, 5], (2, 5)]))))
    graph.save(tmp_path)
    hidden = encoder.model.run(Graph(x=Read("vision.0")), encoder.data[0])["x"].values[0]
    for own in (graph, Graph.load(tmp_path)):
        sums = encoder.model.run(own, encoder.data[0])["x"].values[0, :, 0, 0]
        np.testing.assert_allclose(sums, [hidden[[2, 5]].sum(), hidden[2, 5]], rtol=1e-4)


def test_a_sweep_of_labelled_vectors_is_saved(encoder, tmp_path):
    vectors = encoder.model.run(Graph(x=Read("vision.*", tokens.visual, ops.Mean())), encoder.data)["x"].mean("sample")
    graph = Graph(Edit("vision.0", tokens.all, ops.Replace(Sweep("mean", vectors))), x=Read("vision.0", tokens.at(0)))
    graph.save(tmp_path)
    assert Graph.load(tmp_path) == graph
    np.testing.assert_array_equal(encoder.model.run(Graph.load(tmp_path), encoder.data)["x"][0], vectors)
