"""Results on disk equal those in memory, and survive whatever happens to the process that writes them."""

import functools
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from sklearn.linear_model import Ridge
from tokenizers import normalizers

import vlmscope as vs
from support import tiny
from support.oracle import picture
from support.planning import encodings
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens
from vlmscope.engine.output.store import Store
from vlmscope.engine.sameness.checksums import signature

V = torch.linspace(-1, 1, 32)
STEER = Edit("llm.1", tokens.last, ops.Add(V, Sweep("dose", [0, 2])))
PICTURES = vs.Samples(image=[picture(40, 40, seed) for seed in range(6)], label=list("ababab"))
POOLED = Graph(x=Read("vision.*", tokens.visual, ops.Mean()))


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def finished(store):
    return zarr.open_group(store, mode="r")["finished"][:].tolist()


@pytest.mark.parametrize("size", [1, 8])
def test_stored_results_equal_those_in_memory(vlm, tmp_path, size):
    data = vlm.data.assign(note=["=a", None, 3], site=[1, 2, 3], **{"a/b": [0.5, 1.5, np.nan]})
    reads = {
        "ragged": Read("llm.*", tokens.text),
        "top": Read("logits", tokens.last, ops.TopK(3)),
        "gaps/tiles": Read("vision.1.pattern", tokens.all, ops.SpectralGap(), heads=[2, 0]),
        "dose": Read(Sweep("layer", ["llm.2", "llm.3"]), tokens.last, ops.Norm()),
        "finished": Read("logits", tokens.last, ops.LogProbs(["Yes", "No"])),
    }
    expected = vlm.model.run(Graph(STEER, **reads), data, size)
    for _ in range(2):
        stored = vlm.model.run(Graph(STEER, **reads), data, size, store=tmp_path / "acts.zarr")
        assert stored.keys() == expected.keys()
        for name in expected:
            xr.testing.assert_identical(stored[name], expected[name])

    plain = xr.open_zarr(tmp_path / "acts.zarr")
    np.testing.assert_array_equal(plain["ragged"].sel(site="llm.2", dose=2), expected["ragged"][:, 1, :, 2])
    np.testing.assert_array_equal(plain["top"]["top_word"], expected["top"]["word"])
    assert len(plain.data_vars) == len(reads)
    assert plain["note"].values.tolist() == ["=a", "", "3"]


@pytest.mark.filterwarnings("error")
def test_plain_xarray_opens_a_read_as_run_returned_it(encoder, tmp_path):
    result = encoder.model.run(POOLED, PICTURES, store=tmp_path / "acts.zarr")["x"]
    plain = xr.open_zarr(tmp_path / "acts.zarr")["x"]
    xr.testing.assert_identical(plain.drop_vars("finished"), result)
    assert vs.fit_probes(plain, "label", ["train"] * 4 + ["test"] * 2).sites == encoder.model.sites("vision.*")


def test_generated_text_is_stored(vlm, tmp_path):
    expected = vlm.model.generate(Graph(STEER), vlm.data, max_new_tokens=20)["text"]
    stored = vlm.model.generate(Graph(STEER), vlm.data, max_new_tokens=20, store=tmp_path / "s")["text"]
    # NumPy keeps strings of over 15 bytes outside the array, where they can get lost.
    assert max(map(len, expected.values.ravel())) > 15
    xr.testing.assert_identical(stored, expected)
    with pytest.raises(ValueError, match="settings of generation"):
        vlm.model.generate(Graph(STEER), vlm.data, max_new_tokens=4, store=tmp_path / "s")


def test_a_finished_store_is_returned_with_no_work(encoder, tmp_path):
    encoder.model.run(POOLED, PICTURES, store=tmp_path)
    before = contents(tmp_path)
    with encodings() as batches:
        encoder.model.run(POOLED, PICTURES, batch_size=2, store=tmp_path)
    assert sum(batches) == 0
    assert contents(tmp_path) == before


def scaled_by(factor):
    return vs.op(lambda hidden: hidden * factor)


def test_a_store_of_another_model_graph_or_data_is_refused_and_left_alone(tmp_path):
    def graph(op=None, vector=V[:24]):
        edit = Edit("vision.0", tokens.mask("region"), ops.Add(vector))
        return Graph(edit, x=Read("vision.1", tokens.all, op or scaled_by(2)))

    files, store = [tmp_path / f"{n}.png" for n in range(2)], tmp_path / "acts.zarr"
    for number, file in enumerate(files):
        picture(40, 40, number).save(file)
    np.save(tmp_path / "mask.npy", np.eye(2))
    model, data = vs.wrap(*tiny.vit()), vs.Samples(image=files, label=["a", "b"], region=str(tmp_path / "mask.npy"))
    model.run(graph(), data, store=store)
    before = contents(store)

    def refused(cause, model=model, graph=graph(), data=data):  # noqa: B008
        with pytest.raises(ValueError, match=f"was made with {cause}[^.]*, and is left"):
            model.run(graph, data, store=store)

    tuned, resized = vs.wrap(*tiny.vit()), vs.wrap(*tiny.vit())
    tuned.hf_model.layernorm.bias.data[5] *= 1 + 1e-6
    resized.processor.image_mean = (0.4, 0.4, 0.4)
    for other in (tuned, resized, vs.wrap(tiny.vit()[0].bfloat16(), model.processor)):
        refused("another model", model=other)
    for other in (graph(vector=V[1:25]), graph(scaled_by(3)), graph(vs.op(lambda hidden: hidden + 2))):
        refused("another graph", graph=other)
    for other in (data[::-1], data[0], data.assign(label=["b", "a"])):
        refused("other data", data=other)
    vs.wrap(*tiny.vit()).run(graph(), data, store=store)
    np.save(tmp_path / "mask.npy", 1 - np.eye(2))
    refused("other data")
    np.save(tmp_path / "mask.npy", np.eye(2))
    picture(40, 40, 9).save(files[0])
    refused("other data")
    assert contents(store) == before


SETTINGS, device = ModuleType("settings"), "whichever this process has"


class Gain:
    factor = 1.0


def test_a_store_notices_a_change_in_whatever_an_op_takes_its_numbers_from(encoder, tmp_path):
    SETTINGS.shift, layer, fitted = 0.0, torch.nn.LeakyReLU(0.1), Ridge().fit(np.eye(3), [1, 2, 3])

    @vs.op
    def measure(hidden, squash=torch.tanh):
        used = encoder.model.hf_model.layernorm(hidden).to(hidden.device)
        return layer(squash(used)) * Gain.factor * fitted.coef_[0] + SETTINGS.shift

    def run():
        return encoder.model.run(Graph(x=Read("vision.0", tokens.all, measure)), PICTURES[0], store=tmp_path)

    run()
    changes = [(SETTINGS, "shift"), (Gain, "factor"), (layer, "negative_slope"), (fitted, "intercept_")]
    for owner, name in changes:
        with mock.patch.object(owner, name, 7.0), pytest.raises(ValueError, match=r"another graph|other results now"):
            run()
    with mock.patch.dict(globals(), device="another"):
        assert run()["x"].notnull().all()


def test_a_store_notices_another_tokenizer_and_asks_for_a_seed(tmp_path):
    model, data = vs.wrap(*tiny.llava()), PICTURES[:2].assign(prompt=["A cat.", "What is this?"])
    graph = Graph(head=Read("llm.1.heads", tokens.last))
    for _ in range(2):
        assert model.run(graph, data, store=tmp_path / "a")["head"].dims == ("sample", "head", "feature")
    model.processor.tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(ValueError, match="another model"):
        model.run(graph, data, store=tmp_path / "a")
    with pytest.raises(ValueError, match="needs seed="):
        model.generate(Graph(), data, do_sample=True, store=tmp_path / "b")


def test_a_result_whose_store_is_gone_says_so(encoder, tmp_path):
    data = PICTURES.assign(a=[np.eye(2)] * 6, b=[1 - np.eye(2)] * 6)
    graph = Graph(x=Read("vision.0", tokens.mask(Sweep("region", ["a", "b"]))))
    lazy = encoder.model.run(graph, data, store=tmp_path / "s")["x"]
    shutil.rmtree(tmp_path / "s")
    with pytest.raises(FileNotFoundError, match="is gone"):
        lazy.load()


def test_what_is_not_a_store_is_refused_and_left_alone(encoder, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("keep")
    zarr.create_group(tmp_path / "theirs.zarr")
    zarr.create_group(tmp_path / "newer.zarr", attributes={"vlmscope": {"version": 4}})
    before = contents(tmp_path)
    for name in ("notes", "notes/mine.txt", "theirs.zarr", "newer.zarr"):
        with pytest.raises(ValueError, match="Upgrade" if "newer" in name else "not a vlmscope store"):
            encoder.model.run(POOLED, PICTURES, store=tmp_path / name)
    assert contents(tmp_path) == before


ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(__file__).parents[n]) for n in (0, 2))}
SCRIPT = """
import os, signal, sys, time, pathlib, torch, vlmscope as vs
from support import tiny
from support.planning import encodings
from test_store import PICTURES, POOLED
torch.set_num_threads(1)
model, store = vs.wrap(*tiny.vit()), pathlib.Path(sys.argv[1])
"""
KILLED = """
replace, chunks = pathlib.Path.replace, []

def die_in_mid_write(draft, target):
    chunks.extend([target] * ("/x/c/" in str(target)))
    if len(chunks) == 5:  # The second site of the second batch.
        os.truncate(draft, 10)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(draft, target)

pathlib.Path.replace = die_in_mid_write
model.run(POOLED, PICTURES, batch_size=2, store=store)
"""
TOGETHER = """
from vlmscope.engine.runtime import interpreter
rank, run_job = os.environ["RANK"], interpreter.run_job

def once_both_have_begun(*args):
    (store.parent / f"begun {rank}").touch()
    while len(list(store.parent.glob("begun *"))) < 2:
        time.sleep(0.01)
    return run_job(*args)

interpreter.run_job = once_both_have_begun
with encodings() as batches:
    result = model.run(POOLED, PICTURES, batch_size=1, store=store)["x"]
torch.save([sum(batches), torch.tensor(result.values)], store.parent / f"{rank}.pt")
"""


@pytest.mark.slow
def test_a_run_killed_in_mid_write_resumes_without_redoing_or_losing_samples(encoder, tmp_path):
    store = tmp_path / "acts.zarr"
    ended = subprocess.run([sys.executable, "-c", SCRIPT + KILLED, store], env=ENVIRONMENT)
    assert ended.returncode == -signal.SIGKILL
    assert finished(store) == [True] * 2 + [False] * 4
    with encodings() as batches:
        resumed = encoder.model.run(POOLED, PICTURES, batch_size=3, store=store)["x"]
    assert sum(batches) == 4
    xr.testing.assert_allclose(resumed, encoder.model.run(POOLED, PICTURES)["x"], atol=1e-5)


def test_a_full_disk_is_reported_and_loses_no_finished_sample(encoder, tmp_path):
    """The kernel's limit on a file's size cuts a write short as a full disk does, and needs no privileges."""
    limits, put = resource.getrlimit(resource.RLIMIT_FSIZE), Store.put

    def then_fill_up(*args):
        put(*args)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))

    with mock.patch.object(Store, "put", then_fill_up), pytest.raises(OSError, match="keeps the 2 of 6 samples"):
        try:
            encoder.model.run(POOLED, PICTURES, batch_size=2, store=tmp_path, progress=False)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with encodings() as batches:
        resumed = encoder.model.run(POOLED, PICTURES, store=tmp_path)["x"]
    assert sum(batches) == 4
    xr.testing.assert_allclose(resumed, encoder.model.run(POOLED, PICTURES)["x"], atol=1e-5)


@pytest.mark.slow
def test_two_processes_under_torchrun_split_the_samples_and_both_get_them_all(encoder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT + TOGETHER)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", tmp_path / "script.py", tmp_path / "acts.zarr"]
    subprocess.run(launch, check=True, timeout=300, env=ENVIRONMENT)
    for rank in range(2):
        count, values = torch.load(tmp_path / f"{rank}.pt")
        assert count == 3
        encoder.assert_same(values, encoder.model.run(POOLED, PICTURES)["x"])


def test_a_process_takes_over_the_share_of_one_that_is_gone(encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    stored = encoder.model.run(POOLED, PICTURES, store=tmp_path)["x"]
    xr.testing.assert_allclose(stored, encoder.model.run(POOLED, PICTURES)["x"], atol=1e-5)


@vs.op(axes="feature")
def widened(hidden):
    return hidden.mean(0).repeat(200)


def test_probes_read_a_store_one_site_at_a_time(encoder, tmp_path):
    data = vs.Samples(image=[picture(40, 40, seed) for seed in range(40)], label=list("ab") * 20)
    graph = Graph(x=Read(["vision.*", "vision.*.mlp", "vision.*.attn"], tokens.visual, widened))
    acts = encoder.model.run(graph, data, store=tmp_path)["x"]
    get, sizes = zarr.Array.__getitem__, []

    def noting(array, selection):
        values = get(array, selection)
        sizes.append(values.nbytes)
        return values

    with mock.patch.object(zarr.Array, "__getitem__", noting):
        probes = vs.fit_probes(encoder.model.run(graph, data, store=tmp_path)["x"], "label", shuffles=0)
    assert max(sizes) == acts.nbytes / 9
    assert probes == vs.fit_probes(acts.load(), "label", shuffles=0)


def test_a_result_too_large_for_memory_is_refused_before_the_run(encoder, tmp_path):
    graph = Graph(x=Read("vision.*"))
    with mock.patch("psutil.virtual_memory", return_value=SimpleNamespace(available=20_000, total=10**9)):
        with encodings() as batches, pytest.raises(ValueError, match=r"would take 29\.4 kB.*store="):
            encoder.model.run(graph, PICTURES)
        assert sum(batches) == 0
        with encodings() as batches, pytest.raises(ValueError, match=r"would take 115 kB"):
            encoder.model.run(Graph(x=Read("vision.0", tokens.all, widened)), PICTURES, batch_size=1)
        assert sum(batches) == 1
        assert encoder.model.run(graph, PICTURES, store=tmp_path)["x"].nbytes == 6 * 3 * 17 * 24 * 4


def test_a_storing_model_keeps_each_run_apart_and_repeats_none(encoder, tmp_path):
    model, graphs = encoder.model.storing(tmp_path), [POOLED, Graph(x=Read("vision.0"))]
    with encodings() as batches:
        results = [model.run(graph, PICTURES)["x"] for graph in graphs * 2]
    assert sum(batches) == 2 * 6
    xr.testing.assert_identical(results[3], encoder.model.run(graphs[1], PICTURES)["x"])


def doubled(module, args, output):
    return 2 * output


CHANGES = {
    "hook": lambda hf: hf.layers[1].mlp.register_forward_hook(doubled),
    "buffer": lambda hf: hf.layers[0].extra.add_(1),
    "attribute": lambda hf: setattr(hf.layers[1].attention, "scaling", 0.5),
    "private attribute": lambda hf: setattr(hf.layers[1], "_gain", 0.5),
    "function": lambda hf: setattr(hf.layers[1].mlp, "activation_fn", torch.nn.ReLU()),
    "swapped rows": lambda hf: hf.layers[1].mlp.fc1.weight.data.copy_(hf.layers[1].mlp.fc1.weight.data.roll(1, 0)),
    "patched library": lambda hf: mock.patch.object(type(hf.layers[1].mlp), "forward", lambda self, x: x).start(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_store_notices_any_change_to_the_model(tmp_path, change):
    model = vs.wrap(*tiny.vit())
    model.hf_model.layers[0].register_buffer("extra", torch.zeros(1), persistent=False)
    for _ in range(2):
        model.run(POOLED, PICTURES, store=tmp_path)
    try:
        CHANGES[change](model.hf_model)
        with pytest.raises(ValueError, match="another patch" if change == "patched library" else "another model"):
            model.run(POOLED, PICTURES, store=tmp_path)
    finally:
        mock.patch.stopall()


def test_a_store_notices_a_decorators_argument_an_imported_helper_and_a_private_attribute(
    encoder, tmp_path, monkeypatch
):
    def capped(limit):
        return lambda fn: functools.wraps(fn)(lambda hidden: fn(hidden).clamp(max=limit))

    def measure(hidden):
        from helpers_of_a_user import cap

        return layer._factor * cap(hidden)

    def run(limit=1e3):
        graph = Graph(x=Read("vision.0", tokens.all, vs.op(torch.no_grad()(capped(limit)(measure)))))
        return encoder.model.run(graph, PICTURES[0], store=tmp_path)

    helpers, layer = ModuleType("helpers_of_a_user"), torch.nn.Identity()
    helpers.cap, helpers.unrelated, layer._factor = lambda hidden: hidden.clamp(max=1e3), 0, 1.0
    monkeypatch.setitem(sys.modules, helpers.__name__, helpers)
    run()
    # This changes none of this sample's values, so only the digest can tell.
    with pytest.raises(ValueError, match="another graph"):
        run(limit=2e3)
    for change in [(helpers, "cap", lambda hidden: hidden.clamp(max=0.5)), (layer, "_factor", 1.01)]:
        with mock.patch.object(*change), pytest.raises(ValueError, match=r"another graph|other results now"):
            run()
    helpers.unrelated = 1
    assert run()["x"].notnull().all()


def test_what_an_op_reads_from_a_file_is_noticed_by_computing_a_batch_again(encoder, tmp_path):
    file = tmp_path / "factor"
    graph = Graph(x=Read("vision.0", tokens.all, vs.op(lambda hidden: hidden * float(file.read_text()))))
    file.write_text("1")
    first = [encoder.model.storing(tmp_path).run(graph, PICTURES)["x"].values for _ in range(2)][-1]
    (store,) = tmp_path.glob("*.zarr")
    file.write_text("2")
    with pytest.raises(ValueError, match="gives other results now"):
        encoder.model.run(graph, PICTURES, store=store)
    encoder.assert_same(encoder.model.storing(tmp_path).run(graph, PICTURES)["x"], 2 * first)


def test_a_devices_signature_moves_with_any_bit_sign_or_order():
    weight = torch.randn(300, 70)
    changed = [weight, -weight, weight.roll(1, 0), weight.roll(2, 1), weight.nextafter(weight.clamp(max=3))]
    changed.append(weight * torch.where(torch.arange(70) % 68 == 1, -1, 1))
    signatures = [int(signature(one.flatten().view(torch.uint8))) for one in [*changed, weight.clone()]]
    assert len(set(signatures)) == len(changed)


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "deleted chunk": lambda store: (store / "x/c/0/0/1/0/0").unlink(),
    "flipped bit": lambda store: flip(store / "x/c/0/0/1/0/0"),
    "chunk cut short": lambda store: os.truncate(store / "x/c/0/0/1/0/0", 20),
    "deleted array": lambda store: shutil.rmtree(store / "top"),
    "indices": lambda store: shutil.rmtree(store / "parts/top.index/c"),
    "text": lambda store: shutil.rmtree(store / "text/c"),
    "marks": lambda store: os.truncate(store / "finished/c/0", 3),
    "checksums": lambda store: shutil.rmtree(store / "parts/checksums"),
    "coordinate": lambda store: os.truncate(store / "dose/c/0", 3),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_is_missing_or_damaged_is_computed_again(vlm, tmp_path, damage):
    graph = Graph(STEER, x=Read("llm.*", tokens.text), top=Read("logits", tokens.last, ops.TopK(3)))
    expected = vlm.model.generate(graph, vlm.data, max_new_tokens=2)
    vlm.model.generate(graph, vlm.data, max_new_tokens=2, store=tmp_path)
    DAMAGE[damage](tmp_path)
    for name, array in vlm.model.generate(graph, vlm.data, max_new_tokens=2, store=tmp_path).items():
        xr.testing.assert_identical(array, expected[name])
    np.testing.assert_array_equal(xr.open_zarr(tmp_path)["x"].sel(dose=2), expected["x"].sel(dose=2))


def test_only_the_samples_of_a_lost_chunk_are_computed_again(encoder, tmp_path):
    graph = Graph(x=Read("vision.0", tokens.all, ops.Einsum("t d, n -> t d n", torch.ones(200))))
    lazy = encoder.model.run(graph, PICTURES, store=tmp_path)["x"]
    shutil.rmtree(tmp_path / "x/c/4")
    with pytest.raises(FileNotFoundError, match="is gone"):
        lazy.load()
    with encodings() as batches:
        assert encoder.model.run(graph, PICTURES, store=tmp_path)["x"].notnull().all()
    assert sum(batches) == 1
