"""Arguments that differ by row, against runs of one row with plain arguments."""

import json

import numpy as np
import pycocotools.mask
import pytest
import torch
import xarray as xr

import vlmscope as vs
from support.oracle import picture
from support.planning import assert_alike, counted, rows
from support.subjects import shared
from vlmscope import Baseline, Column, Edit, Graph, Read, Ref, Sweep, ops, tokens

SAME = picture(80, 60, 0)
VECTORS = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
DATA = vs.Samples(
    image=[SAME, SAME, picture(60, 60, 1), SAME],
    prompt=["A cat.", "A cat.", "Describe the cat and the dog.", "What is this? A dog."],
    dose=[0.5, 2, -1, 0.5],
    vector=list(VECTORS.numpy()),
    word=["cat", "cat", "dog", "dog"],
    right=["Yes", "No", "cat", "Yes"],
    wrong=["No", "Yes", "dog", "cat"],
    box=[[0, 0, 40, 30], [30, 20, 20, 25], [0.5, 0.5, 0.5, 0.5], "[50, 2, 3, 3]"],
    box_format="xywh",
    k=[1, 3, 2, 1],
)
ANSWER = Read("logits", tokens.last)


@vs.op
def tilt(hidden, word, dose):
    return hidden + dose * len(word)


def row_by_row(model, make, data=DATA, call="run", **options):
    """`make` gets a function from a column's name to its argument."""
    together = getattr(model, call)(make(Column), data, **options)
    for row in range(len(data)):
        alone = getattr(model, call)(make(lambda name, row=row: data.cells(name)[row]), data[row], **options)
        for name, read in alone.items():
            found = together[name][row].values
            if name == "text":
                assert found == read[0]
            else:
                np.testing.assert_allclose(found[~np.isnan(found)], read.values.ravel(), atol=1e-4)


def test_each_row_has_its_own_box_word_dose_and_answers(any_vlm):
    def make(cell):
        return Graph(
            Edit("vision.0", tokens.box(cell("box"), format="xywh"), ops.Add(any_vlm.vector("vision.0"), cell("dose"))),
            Edit("llm.0", tokens.word(cell("word")), ops.Add(any_vlm.vector("llm.0"), cell("dose"))),
            answer=Read("logits", tokens.last, ops.LogitDiff(cell("right"), cell("wrong"))),
        )

    row_by_row(any_vlm.model, make)


@pytest.mark.parametrize(
    "make",
    [
        lambda cell: Edit("llm.0", tokens.visual, ops.ProjectOut(cell("vector"), Sweep("dose", [0.5, 1]))),
        lambda cell: Edit("llm.0", tokens.visual, ops.Add(cell("vector"), cell("dose"))),
        lambda cell: Edit("llm.0", tokens.all, ops.Replace(cell("dose"))),
        lambda cell: Edit("vision.0", tokens.all, tilt(cell("word"), cell("dose"))),
        lambda cell: Edit("llm.1.pattern", tokens.all, ops.KeepPrincipal(cell("dose"))),
        lambda cell: Edit("llm.1", tokens.at(cell("k")) | tokens.last, ops.Zero()),
    ],
)
def test_any_argument_goes_by_row(vlm, make):
    row_by_row(vlm.model, lambda cell: Graph(make(cell), top=Read("logits", tokens.last, ops.TopK(cell("k")))))


def test_generation_goes_by_row(vlm):
    def make(cell):
        return Graph(Edit("llm.1", tokens.last | tokens.generated, ops.Add(cell("vector"), cell("dose"))))

    row_by_row(vlm.model, make, call="generate", max_new_tokens=3)


def test_a_labelled_array_lines_up_by_site_and_by_sample(vlm, tmp_path):
    means = vlm.model.run(Graph(x=Read("llm.:3", tokens.visual, ops.Mean())), DATA)["x"]
    for array in (means.mean("sample"), means):
        graph = Graph(Edit(["llm.2", "llm.0"], tokens.left(), ops.Replace(array.transpose())), answer=ANSWER)
        graph.save(tmp_path)
        together = vlm.model.run(Graph.load(tmp_path), DATA)["answer"]
        own = array[2] if "sample" in array.dims else array
        edits = [Edit(site, tokens.left(), ops.Replace(own.sel(site=site).values)) for site in ("llm.0", "llm.2")]
        vlm.assert_same(together[2], vlm.run(*edits, data=DATA[2])[0])


def test_an_array_for_all_heads_serves_the_chosen_ones(vlm):
    means = vlm.model.run(Graph(x=Read("llm.*.heads", tokens.all, ops.Mean())), DATA)["x"].mean("sample")
    swept = vlm.run(Edit("llm.*.heads", tokens.all, ops.Replace(means), heads=Sweep("which", [(1, 2), (2, 0)])))
    one = Edit("llm.2.heads", tokens.all, ops.Replace(means.sel(site="llm.2.heads", head=0).values), heads=0)
    vlm.assert_same(swept[:, 1], vlm.run(one))


@pytest.mark.parametrize(
    ("edit", "columns", "message"),
    [
        (Edit("llm.0", op=ops.Add(VECTORS[0], Column("dosis"))), {}, "no column 'dosis'"),
        (
            Edit("llm.0", op=ops.Add(VECTORS[0], Column("x"))),
            {"x": [1, 1, None, 1]},
            "row 2 of the column 'x' is empty",
        ),
        (Edit("llm.0", op=ops.Add(VECTORS[0], Column("word"))), {}, "row 0 of the column 'word'.*one number"),
        (
            Edit("llm.0", op=ops.Add(Column("x"))),
            {"x": [*VECTORS[:3], torch.ones(5)]},
            "row 3 of the column 'x'.*width",
        ),
        (Edit("llm.0", tokens.box(Column("word")), ops.Zero()), {}, "sample 0.*Column.*word.*four numbers"),
        (
            Edit("llm.0", tokens.box(Column("x")), ops.Zero()),
            {"x": [[30, 20, 70, 50]] * 4},
            "sample 0.*in no format",
        ),
        (Edit("llm.0", tokens.word(Column("dose")), ops.Zero()), {}, "sample 0.*Column.*dose.*some text"),
        (Edit("llm.0.heads", op=ops.Zero(), heads=Column("x")), {"x": [0, 1, [2, 4], 3]}, "row 2.*from 0 to 3"),
        (Edit("llm.0.heads", op=ops.Zero(), heads=Column("x")), {"x": [0, 1.5, 2, 3]}, "row 1.*whole number"),
        (Edit(Column("word"), op=ops.Zero()), {}, "A site can be swept"),
        (
            Edit("llm.0", op=ops.Replace(xr.DataArray(np.ones((3, 32)), dims=("sample", "feature")))),
            {},
            "3 samples for 4",
        ),
    ],
)
def test_a_wrong_column_is_named_with_its_row(idle, edit, columns, message):
    with pytest.raises(ValueError, match=message):
        idle.model.run(Graph(edit, answer=ANSWER), DATA.assign(**columns))


def test_one_donor_serves_all_rows_and_runs_once(llava):
    donor = vs.Samples(image=picture(80, 60, 9), prompt="A cat.")
    with counted(llava) as seen:
        one = llava.run(Edit("vision.0", tokens.left(), ops.Patch(donor)), data=DATA[[0, 1, 3]])
    assert rows(seen["vision"]) == 1 + 3
    llava.assert_same(one, llava.run(Edit("vision.0", tokens.left(), ops.Patch(donor[[0] * 3])), data=DATA[[0, 1, 3]]))


def test_a_late_block_is_patched_into_an_early_one(any_vlm):
    data = any_vlm.data[:2]
    late = any_vlm.oracle.record(any_vlm.inputs(1), "llm.3")["llm.3"][0]
    for donors in (ops.Patch(data, site="llm.3"), ops.Patch(Baseline(Read("llm.3")))):
        with any_vlm.oracle.hook("llm.0", lambda hidden: late):
            expected = any_vlm.oracle.output(any_vlm.inputs(1))
        any_vlm.assert_same(any_vlm.run(Edit("llm.0", tokens.all, donors), data=data)[1], expected)


def test_a_baseline_is_each_rows_own_even_where_rows_share_a_picture(vlm):
    def make(cell):
        late = Read("llm.3", tokens.last, ops.Dot(cell("vector")))
        return Graph(Edit("vision.0", tokens.all, ops.Add(vlm.vector("vision.0"), Baseline("late"))), late=late)

    row_by_row(vlm.model, make)


def test_arguments_move_together_and_a_sweep_holds_an_unedited_point(vlm, tmp_path):
    site, dose = Sweep("case", [vs.UNEDITED, ("llm.0", 1.0), ("llm.2", -3.0)])
    graph = Graph(
        Edit("vision.0", tokens.left(), ops.Zero()), Edit(site, tokens.all, ops.Add(VECTORS[0], dose)), x=ANSWER
    )
    graph.save(tmp_path / "graph")
    result = vlm.model.run(Graph.load(tmp_path / "graph"), DATA, store=tmp_path / "store")["x"]
    vlm.assert_same(result.sel(case="unedited"), vlm.run(data=DATA))
    vlm.assert_same(result.sel(case=1), vlm.run(graph.edits[0], Edit("llm.2", op=ops.Add(VECTORS[0], -3)), data=DATA))
    assert [len(point.edits) for point in graph.points()] == [0, 2, 2]
    with pytest.raises(ValueError, match="no value for it"):
        Graph(x=Read(site))


def picked(model, selector, data, site="llm.0"):
    positions = model.run(Graph(x=Read(site, selector, ops.Norm())), data)["x"]["position"].values
    table = model.token_table(site, data)
    return [table[table["sample"] == row].iloc[own[own >= 0]] for row, own in enumerate(positions)]


def test_a_box_smaller_than_a_token_takes_those_that_it_lies_in(vlm):
    table = vlm.model.token_table("llm.0", DATA[3])
    around = table.query("x0 < 51.5 < x1 and y0 < 3.5 < y1")
    assert len(around) == 2  # In a tile, and in the thumbnail.
    assert picked(vlm.model, tokens.box(Column("box")), DATA[3])[0].position.tolist() == around.position.tolist()


def test_an_outline_picks_what_its_mask_picks(vlm):
    mask = np.zeros((60, 80), bool)
    mask[:, :42] = True
    corners = [(0, 0), (41, 0), (41, 60), (0, 60)]
    outlines = [corners, [np.ravel(corners).tolist()], json.dumps(corners), {"counts": [0, 42 * 60, 38 * 60]}]
    compressed = {
        "size": [60, 80],
        "counts": pycocotools.mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode(),
    }
    outlines += [compressed, json.dumps(compressed)]
    data = vs.Samples(image=SAME, prompt="A cat.", outline=outlines, mask=[mask] * 6)
    drawn, masked = (
        picked(vlm.model, one, data) for one in (tokens.polygon(Column("outline")), tokens.mask(Column("mask")))
    )
    assert [own.position.tolist() for own in drawn] == [own.position.tolist() for own in masked]


@pytest.mark.parametrize("site", ["vision.0", "llm.0"])
def test_a_matched_region_is_as_large_and_lies_apart(vlm, site):
    box = tokens.box(Column("box"))
    first, second = (picked(vlm.model, tokens.matched(box, seed), DATA, site) for seed in (0, 1))
    for target, control in zip(picked(vlm.model, box, DATA, site), first, strict=True):
        assert len(control) == len(target)
        for a in target.itertuples():
            across = np.minimum(control.x1, a.x1) - np.maximum(control.x0, a.x0)
            down = np.minimum(control.y1, a.y1) - np.maximum(control.y0, a.y0)
            assert not ((across > 1e-6) & (down > 1e-6)).any()
    assert any(a.position.tolist() != b.position.tolist() for a, b in zip(first, second, strict=True))


def test_rows_that_select_nothing_are_left_out_on_request_and_listed(vlm, tmp_path):
    data = DATA.assign(box=[[0, 0, 40, 30], None, [0, 0, 1, 1], [5, 5, 20, 20]], right=["Yes", None, "cat", "Yes"])
    box = tokens.box(Column("box"), format="xywh")
    edit = Edit("llm.0", Sweep("region", [box, tokens.matched(box)]), ops.Patch(data.assign(prompt="A cat.")))
    graph = Graph(edit, x=Read("logits", tokens.last, ops.LogitDiff(Column("right"), "No")))
    with pytest.raises(ValueError, match="row 1 of the column 'right' is empty"):
        vlm.model.run(graph, data)
    for store in (None, tmp_path, tmp_path):
        result = vlm.model.run(graph, data, skip_empty=True, store=store)
        assert result["x"]["sample"].values.tolist() == [0, 3] and list(result.left_out) == [1, 2]
        assert "'box' is empty" in result.left_out[1] and "too few tokens" in result.left_out[2]
    filled = DATA.assign(box=[[0, 0, 40, 30]] * 3 + [[5, 5, 20, 20]], right="Yes")
    vlm.assert_same(result["x"], vlm.model.run(graph, filled)["x"].sel(sample=[0, 3]))


def test_tokens_are_chosen_by_an_earlier_read_at_each_point(vlm):
    early = Edit("llm.0", tokens.left(), ops.Add(VECTORS[0], Sweep("dose", [0, 9])))
    norms = Read("llm.1", tokens.visual, ops.Norm())
    graph = Graph(early, Edit("llm.2", tokens.top(Ref("norms"), 2), ops.Zero()), norms=norms, x=ANSWER)
    result = vlm.model.run(graph, DATA)
    assert_alike(result, vlm.model.run(graph, DATA, planner=False))
    for dose in (0, 9):
        own = result["norms"].sel(sample=2, dose=dose).dropna("token")
        first, second = own["position"].values[np.argsort(-own.values)[:2]]
        edits = (
            Edit("llm.0", tokens.left(), ops.Add(VECTORS[0], dose)),
            Edit("llm.2", tokens.at(first) | tokens.at(second), ops.Zero()),
        )
        vlm.assert_same(result["x"].sel(sample=2, dose=dose), vlm.run(*edits, data=DATA[2])[0])
    with pytest.raises(ValueError, match=r"not earlier.*Baseline"):
        vlm.model.run(Graph(Edit("llm.1", tokens.top(Ref("norms"), 2), ops.Zero()), norms=norms, x=ANSWER), DATA)


def test_tokens_over_a_threshold_and_the_keys_attended_most(vlm):
    attention = Read("llm.3.pattern", tokens.last, ops.MeanHead(), keys=tokens.visual)
    result = vlm.model.run(Graph(norms=Read("llm.1", tokens.all, ops.Norm()), attention=attention), DATA)
    level = float(result["norms"].max("token").min()) - 1e-3
    for row, own in enumerate(picked(vlm.model, tokens.above(result["norms"], level), DATA)):
        assert own.position.tolist() == np.flatnonzero(result["norms"][row] > level).tolist()
    for row, own in enumerate(picked(vlm.model, tokens.top(Baseline(attention), 1), DATA)):
        weights = result["attention"][row]
        assert own.position.tolist() == [weights["key_position"][int(weights.argmax("feature"))]]


def test_the_llms_values_choose_the_patches_under_its_token(vlm):
    norms = vlm.model.run(Graph(norms=Read("llm.1", tokens.visual, ops.Norm())), DATA[0])["norms"]
    chosen = vlm.model.run(Graph(x=Read("vision.0", tokens.top(norms, 4))), DATA[0])["x"]["position"][0]
    token = vlm.model.token_table("llm.1", DATA[0]).iloc[int(norms["position"][0, int(norms.argmax("token")[0])])]
    patches = vlm.model.token_table("vision.0", DATA[0]).iloc[chosen.values]
    assert set(patches.tile) == {token.tile}
    covered = [patches.x0.min(), patches.y0.min(), patches.x1.max(), patches.y1.max()]
    assert covered == pytest.approx([token.x0, token.y0, token.x1, token.y1])


def test_values_cannot_cross_to_tokens_that_have_no_place():
    blip, seen = shared("blip-2"), Read("vision.0", tokens.visual, ops.Norm())
    with pytest.raises(ValueError, match="by their boxes"):
        blip.model.run(Graph(x=Read("llm.1", tokens.top(Baseline(seen), 1))), blip.data)


@pytest.mark.parametrize("generates", [False, True])
def test_each_row_reads_its_own_heads_and_neurons(vlm, generates):
    pairs, neurons = [[(0, 1)], [(0, 3), (2, 0), (0, 2)], [(2, 2)], [(0, 1)]], [7, "[3, 40]", [5], 0.0]
    data, steps = DATA.assign(pairs=pairs, neurons=neurons), tokens.last | tokens.generated
    graph = Graph(
        heads=Read("llm.:3.heads", steps, ops.Mean(), heads=Column("pairs")),
        neurons=Read("llm.1.neurons", steps, ops.Mean(), neurons=Column("neurons")),
        every_head=Read("llm.:3.heads", steps, ops.Mean()),
        every_neuron=Read("llm.1.neurons", steps, ops.Mean()),
    )
    result = vlm.model.generate(graph, data, max_new_tokens=3) if generates else vlm.model.run(graph, data)
    for row, own in enumerate(pairs):
        for layer in (0, 2):
            heads, site = [head for at, head in own if at == layer], f"llm.{layer}.heads"
            read = result["heads"][row].sel(site=site)
            assert read["head_number"].values.tolist() == [*heads, -1, -1][:2]
            vlm.assert_same(read.dropna("head"), result["every_head"][row].sel(site=site, head=heads))
    assert result["neurons"]["neuron_number"].values.tolist() == [[7, -1], [3, 40], [5, -1], [0, -1]]
    vlm.assert_same(result["neurons"][1], result["every_neuron"][1, [3, 40]])


def test_each_rows_own_heads_get_their_own_means(vlm):
    heads, data = [[1], [3, 0], [2], [0, 1]], DATA
    means = vlm.model.run(Graph(x=Read("llm.1.heads", tokens.last)), data)["x"].mean("sample")
    edit = Edit("llm.1.heads", tokens.last, ops.Replace(means), heads=Column("heads"))
    together = vlm.run(edit, data=data.assign(heads=heads))
    for row, own in enumerate(heads):
        alone = Edit("llm.1.heads", tokens.last, ops.Replace(means), heads=own)
        vlm.assert_same(together[row], vlm.run(alone, data=data[row])[0])


def test_tokens_are_chosen_by_a_swept_ref_and_anew_at_the_unedited_point(vlm):
    reads = {name: Read("llm.1", tokens.visual, ops.Dot(VECTORS[n])) for n, name in enumerate("ab")}
    push = Edit("llm.0", tokens.left(), ops.Add(VECTORS[2], Sweep("scale", [vs.UNEDITED, 9])))
    chosen = Read("llm.2", tokens.top(Sweep("by", [Ref("a"), Ref("b")]), 1), ops.Norm())
    result = vlm.model.run(Graph(push, **reads, chosen=chosen), DATA)
    for by, name in enumerate("ab"):
        values = result[name].isel(by=by)
        best = values["position"].broadcast_like(values).isel(token=values.argmax("token"))
        assert (result["chosen"]["position"].isel(by=by, token=0) == best.reset_coords(drop=True)).all()
        assert (best[:, 0] != best[:, 1]).any()


@pytest.mark.parametrize(
    ("site", "recorded", "edited"),
    [
        ("llm.1.heads", {}, {"heads": [3, 2, 1, 0]}),
        ("llm.1.heads", {"heads": [3, 2, 1, 0]}, {}),
        ("llm.1.heads", {"heads": [1, 0]}, {"heads": [0, 1]}),
        ("llm.*.heads", {"heads": [(0, 1), (0, 2), (1, 3), (1, 0)]}, {"heads": [(0, 1), (1, 0), (1, 3)]}),
        ("llm.1.neurons", {}, {"neurons": range(47, -1, -1)}),
        ("llm.1.neurons", {"neurons": [5, 2, 9]}, {"neurons": [2, 5]}),
    ],
)
def test_putting_back_what_was_read_changes_nothing_whatever_the_order_of_heads_and_neurons(
    vlm, site, recorded, edited
):
    read = vlm.model.run(Graph(x=Read(site, tokens.last, **recorded)), DATA)["x"]
    vlm.assert_same(vlm.run(Edit(site, tokens.last, ops.Replace(read), **edited), data=DATA), vlm.run(data=DATA))
    back = Edit(site, tokens.last, ops.Zero() >> ops.Add(read[0]), **edited)
    vlm.assert_same(vlm.run(back, data=DATA[0]), vlm.run(data=DATA[0]))


def test_an_array_goes_by_its_row_numbers_or_is_refused(vlm):
    data = DATA.assign(k=[1, None, 2, 1])
    where = tokens.at(Column("k"))
    read = vlm.model.run(Graph(x=Read("llm.1", where)), data, skip_empty=True)["x"]
    back = vlm.run(Edit("llm.1", where, ops.Replace(read)), data=data, skip_empty=True)
    vlm.assert_same(back, vlm.run(data=data[[0, 2, 3]]))
    with pytest.raises(ValueError, match="out of order"):
        ops.Replace(read[::-1])
    with pytest.raises(ValueError, match="'head' dimension"):
        ops.ProjectOut(xr.DataArray(np.eye(4), dims=("head", "feature")))


def test_a_baselines_tokens_are_chosen_in_the_unedited_run(vlm):
    reads = {
        "norms": Read("llm.1", tokens.visual, ops.Norm()),
        "top": Read("llm.1", tokens.top(Ref("norms"), 1), ops.Mean()),
    }
    unedited = vlm.model.run(Graph(**reads), DATA)["top"]
    reads |= {name: Read("llm.2", tokens.last, ops.Dot(one)) for name, one in [("a", Baseline("top")), ("b", unedited)]}
    result = vlm.model.run(Graph(Edit("llm.0", tokens.left(), ops.Add(VECTORS[0], 9)), **reads), DATA)
    vlm.assert_same(result["a"], result["b"])


def test_generation_chooses_by_value_among_the_prompts_tokens(vlm):
    edits = Edit("llm.0", tokens.generated, ops.Zero()), Edit("llm.1", tokens.top(Ref("n"), 999), ops.Replace(1))
    with pytest.raises(ValueError, match="takes generated tokens too"):
        vlm.model.generate(Graph(*edits, n=Read("llm.0", tokens.all, ops.Norm())), DATA, max_new_tokens=2)
    graph = Graph(*edits, n=Read("llm.0", ~tokens.generated, ops.Norm()), x=Read("llm.1", tokens.last))
    assert (vlm.model.generate(graph, DATA, max_new_tokens=2)["x"] == 1).all()
