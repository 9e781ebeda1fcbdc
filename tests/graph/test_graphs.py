"""Graphs as values, and the labelled arrays that they give."""

import json

import numpy as np
import pytest
import torch
import xarray as xr

import vlmscope as vs
from support import tiny
from support.oracle import token_text
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens

V = torch.linspace(-1, 1, 32)


@pytest.mark.parametrize(
    ("read", "dims"),
    [
        (Read("llm.1"), "token feature"),
        (Read("llm.*", tokens.last), "site feature"),
        (Read(["llm.1"], tokens.visual, ops.Mean()), "site feature"),
        (Read("llm.1:.heads", tokens.text, ops.Norm()), "site head token"),
        (Read("llm.1", tokens.visual, ops.Dot(torch.eye(2, 32)) >> ops.Mean()), "rank"),
        (Read("llm.1.pattern", tokens.last), "head feature"),
        (Read("llm.1.pattern", tokens.all, ops.Spectrum(2)), "head rank"),
        (Read("vision.1.pattern", tokens.all, ops.SpectralGap()), "tile head"),
        (Read("logits", tokens.last, ops.LogitDiff("Yes", "No")), ""),
        (Read("llm.1.heads", tokens.all, ops.Rearrange("h t d -> t (h d)") >> ops.Mean()), "feature"),
        (Read("llm.1.heads", tokens.all, ops.Reduce("... t d -> ... t", "max")), "head token"),
        (Read("llm.1", tokens.visual, vs.op(lambda h: h.amax(-1))), "token"),
        (Read("llm.1", tokens.text, vs.op(lambda h: h[:3, 0], axes="rank")), "rank"),
    ],
)
def test_a_result_has_only_the_dimensions_that_apply(vlm, read, dims):
    assert vlm.model.run(Graph(x=read), vlm.data[:2])["x"].dims == ("sample", *dims.split())


def test_site_ranges_count_blocks_as_python_does(vlm):
    assert vlm.model.sites("llm.*") == ["llm.0", "llm.1", "llm.2", "llm.3"]
    assert vlm.model.sites("llm.1:4:2.mlp") == ["llm.1.mlp", "llm.3.mlp"]
    assert vlm.model.sites(["llm.-1", "vision.:2"]) == ["llm.3", "vision.0", "vision.1"]


def test_results_carry_the_data_and_how_they_were_made(vlm, tmp_path):
    data = vlm.data.assign(label=["No", "None", "01"], site=["a", "b", "c"])
    result = vlm.model.run(Graph(x=Read(["llm.2", "vision.0"], tokens.visual, ops.Mean())), data)["x"]
    assert result["label"].values.tolist() == ["No", "None", "01"]
    assert result["site_"].values.tolist() == ["a", "b", "c"]
    assert result.notnull().sum("feature")[0].to_series().to_dict() == {"llm.2": 32, "vision.0": 24}
    assert result.attrs["dtype"] == "float32"
    assert "tokens.visual" in result.attrs["graph"]
    assert json.loads(result.attrs["versions"])["torch"] in torch.__version__
    result.to_netcdf(tmp_path / "x.nc", engine="scipy")
    xr.testing.assert_allclose(xr.load_dataarray(tmp_path / "x.nc", engine="scipy"), result)


def test_ragged_tokens_are_padded_and_keep_their_positions(vlm):
    result = vlm.model.run(Graph(x=Read("llm.1:3", tokens.visual, ops.Norm())), vlm.data)["x"]
    table = vlm.model.token_table("llm.1", vlm.data).query("kind == 'visual'")
    assert result["position"].dims == ("sample", "token")
    for row, own in table.groupby("sample"):
        assert result[row, 0].dropna("token")["position"].values.tolist() == own["position"].tolist()
    assert result.isnull().any()


def test_one_sweep_used_twice_is_one_dimension(vlm):
    dose, layer = Sweep("dose", [0, 1, 2]), Sweep("site", ["llm.0", "llm.2"])
    graph = Graph(
        Edit(layer, tokens.last, ops.Add(V, dose)),
        Edit(layer, tokens.last, ops.Add(V, dose)),
        x=Read(layer, tokens.last, ops.Dot(V)),
    )
    result = vlm.model.run(graph, vlm.data)["x"]
    assert result.dims == ("sample", "site", "dose")
    np.testing.assert_allclose(result.diff("dose"), 2 * float(V @ V), rtol=1e-5)


def test_selectors_ops_and_directions_can_be_swept(vlm):
    where = Sweep("where", [tokens.last, tokens.left(Sweep("at", [0.4, 0.9]))])
    op = Sweep("op", {"up": ops.Add(V), "down": ops.Add(Sweep("v", [-V, -2 * V]))})
    swept = vlm.model.run(Graph(Edit("llm.1", where, op), x=vlm.output), vlm.data)["x"]
    single = vlm.run(Edit("llm.1", tokens.left(0.9), ops.Add(-2 * V)))
    vlm.assert_same(swept.isel(where=1).sel(at=0.9, op="down", v=1), single)


def test_a_read_swept_from_one_token_to_many_keeps_its_token_axis(vlm):
    result = vlm.model.run(Graph(x=Read("llm.1", Sweep("where", [tokens.last, tokens.text]), ops.Norm())), vlm.data)[
        "x"
    ]
    assert (result.sel(where="last").count("token") == 1).all()


def test_edits_apply_in_order_and_a_read_at_their_site_sees_them(vlm):
    zero, add = (Graph(Edit("llm.1", tokens.last, op)) for op in (ops.Zero(), ops.Add(V)))
    read = Graph(x=Read("llm.1", tokens.last))
    assert np.array_equal(vlm.model.run(read + zero + add, vlm.data)["x"][0], V)
    assert not vlm.model.run(add + zero + read, vlm.data)["x"].any()
    assert (len(zero.edits), zero.reads) == (1, {})


def test_a_ref_feeds_each_sample_its_own_earlier_read(vlm):
    graph = Graph(
        Edit("llm.2", tokens.last, ops.ProjectOut(vs.Ref("image"))),
        image=Read("projector", tokens.all, ops.Mean()),
        along=Read(["llm.1", "llm.2"], tokens.last, ops.Dot(vs.Ref("image"))),
        before=Read("llm.1", tokens.last),
    )
    result = vlm.model.run(graph, vlm.data)
    np.testing.assert_allclose(
        result["along"][:, 0], xr.dot(result["before"], result["image"], dim="feature"), rtol=1e-4
    )
    np.testing.assert_allclose(result["along"][:, 1], 0, atol=1e-4)


def test_one_head_and_some_keys_can_be_edited(vlm):
    graph = Graph(
        Edit("llm.1.pattern", tokens.last, ops.Zero(), heads=2, keys=tokens.visual),
        on_image=Read("llm.1.pattern", tokens.last, ops.Norm(), keys=tokens.visual, heads=[2, 3]),
        output=vlm.output,
    )
    result = vlm.model.run(graph, vlm.data)
    assert (result["on_image"].sel(head=2) == 0).all() and (result["on_image"].sel(head=3) > 0).all()
    inputs = vlm.inputs(0)

    def knock_out(pattern):
        pattern[0, 2, -1, inputs["input_ids"][0] == vlm.oracle.hf.config.image_token_id] = 0
        return pattern

    with vlm.oracle.hook("llm.1.pattern", knock_out):
        vlm.assert_same(result["output"][0], vlm.oracle.output(inputs))


def test_answers_are_scored_over_their_forms_and_labelled(vlm):
    reads = {"p": ops.LogProbs(["Yes", " No"]), "top": ops.TopK(2)}
    result = vlm.model.run(Graph(**{name: Read("logits", tokens.last, op) for name, op in reads.items()}), vlm.data)
    words, p = vlm.model.processor.tokenizer, torch.from_numpy(vlm.plain()).softmax(-1)
    yes, no = words.convert_tokens_to_ids(["Yes", "ĠYes", "yes", "Ġyes"]), words.convert_tokens_to_ids("ĠNo")
    vlm.assert_same(result["p"].sel(feature="Yes"), p[:, yes].sum(-1).log())
    vlm.assert_same(result["p"].sel(feature=" No"), p[:, no].log())
    assert result["top"]["index"].values.tolist() == p.topk(2).indices.tolist()
    assert result["top"]["word"][0, 0] == token_text(words, p[0].argmax())


def test_a_sample_that_ends_early_reads_as_it_does_alone(vlm):
    graph = Graph(x=Read("llm.2", tokens.generated), pooled=Read("llm.2", tokens.generated, ops.Mean()))
    free = vlm.model.generate(Graph(top=Read("logits", tokens.last | tokens.generated, ops.TopK(1))), vlm.data)
    said = free["top"]["index"].values[..., 0]
    options = {"eos_token_id": [int(said[0, 0]), int(said[1, 2])], "max_new_tokens": 8}
    together, alone = (vlm.model.generate(graph, vlm.data, batch_size=size, **options) for size in (3, 1))
    fed = [min([7, *np.flatnonzero(np.isin(row, options["eos_token_id"]))]) for row in said]
    assert together["x"][..., 0].count("token").values.tolist() == fed and len(set(fed)) > 1
    xr.testing.assert_allclose(together["pooled"], alone["pooled"], atol=1e-4)


def test_a_model_with_no_processor_takes_processed_inputs(vlm):
    bare = vs.wrap(tiny.idefics3()[0])
    edit = Edit("llm.1", tokens.visual, ops.Add(V))
    vlm.assert_same(bare.run(Graph(edit, x=vlm.output), vlm.inputs(0))["x"], vlm.run(edit)[:1])
    ids = vlm.oracle.hf.generate(**vlm.inputs(0), max_new_tokens=2)[0, -2:]
    assert bare.generate(Graph(), vlm.inputs(0), max_new_tokens=2)["text"][0] == f"{ids[0]} {ids[1]}"
    with pytest.raises(ValueError, match="cannot be placed"):
        bare.run(Graph(x=Read("llm.1", tokens.left())), vlm.inputs(0))


def test_a_ref_can_give_each_token_its_own_scale(vlm):
    where = tokens.at(0) | tokens.at(-2) | tokens.last
    reads = Graph(amount=Read("llm.1", where, ops.Dot(V)), x=Read("llm.2", where))
    plain = vlm.model.run(reads, vlm.data)
    steered = vlm.model.run(reads + Graph(Edit("llm.2", where, ops.Add(V, vs.Ref("amount")))), vlm.data)
    vlm.assert_same(steered["x"], plain["x"].values + plain["amount"].values[..., None] * V.numpy())
    with pytest.raises(ValueError, match="one for each of the 1 selected"):
        vlm.model.run(reads + Graph(Edit("llm.2", tokens.last, ops.Add(V, vs.Ref("amount")))), vlm.data)


def test_probes_are_named_for_the_site_that_was_read_whatever_is_swept(vlm):
    data, sites = vs.scenes.pedestrians(6), ["llm.0", "llm.1"]
    moving = vlm.model.run(Graph(x=Read(Sweep("layer", sites), tokens.last)), data)["x"]
    assert vs.fit_probes(moving, "label").sites == sites
    assert vs.fit_probes(moving.sel(layer="llm.1"), "label").sites == ["llm.1"]
    fixed = vlm.model.run(
        Graph(Edit(Sweep("site", sites), tokens.last, ops.Add(V)), x=Read("llm.3", tokens.last)), data
    )["x"]
    assert vs.fit_probes(fixed.sel(site="llm.0"), "label").sites == ["llm.3"]
    with pytest.raises(ValueError, match="is a sweep"):
        vs.fit_probes(fixed, "label")


def test_a_stop_string_ends_a_sample_alike_in_any_batch(vlm):
    data, graph = vlm.data[:2], Graph(x=Read("llm.2", tokens.generated, ops.Mean()))
    stop = vlm.model.generate(Graph(), data[0], max_new_tokens=3)["text"].item()[-1]
    options = {"stop_strings": [stop], "eos_token_id": [2, 0], "max_new_tokens": 8}
    together, alone = (vlm.model.generate(graph, data, batch_size=size, **options)["x"] for size in (2, 1))
    vlm.assert_same(together, alone)
