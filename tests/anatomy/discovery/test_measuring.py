"""Measured geometry and earned shortcuts, judged by the families' own tables, by pixels and by plain hooks."""

from unittest import mock

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import families, tiny
from support.oracle import picture
from support.planning import assert_alike
from support.subjects import shared
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens
from vlmscope.anatomy.discovery import measuring
from vlmscope.anatomy.families import FAMILIES
from vlmscope.check import check

BOX, ANSWER = ["x0", "y0", "x1", "y1"], Read("logits", tokens.last)
WIDE = vs.Samples(image=picture(250, 110, 0), prompt="What is this?")


def discovered(hf, processor):
    with mock.patch.dict(FAMILIES, clear=True):
        return vs.wrap(hf, processor)


@pytest.mark.parametrize("name", [*families.VLMS, *families.ENCODERS, "llava-letterboxed", "gemma3-pan-and-scan"])
def test_measured_boxes_are_within_a_quarter_of_a_token_of_the_familys(name):
    subject = shared(name)
    model, images = discovered(*subject.case.build()), [picture(250, 110, 0), picture(70, 190, 1)]
    several = subject.oracle.is_vlm and subject.case.several_images and name not in ("idefics2", "mllama")
    data = vs.Samples(image=[*images, *[images] * several], prompt="What is this?")
    sites = [site for site in ("vision.0", "projector", "llm.0") if site in model.sites()]
    assert len(sites) == (3 if subject.oracle.is_vlm else 1) or name == "mllama"
    for site in sites:
        found, known = (own.token_table(site, data) for own in (model, subject.model))
        if (name, site) == ("gemma4", "vision.0"):  # Only its family knows which patches are padding.
            found = found.dropna(subset="x0").reset_index(drop=True)
        assert found["x0"].isna().equals(known["x0"].isna()), site
        found, known = (table.dropna(subset="x0") for table in (found, known))
        sizes = (known[BOX[2:]] - known[BOX[:2]].values).groupby([known["sample"], known["image"], known["tile"]])
        assert (abs(found[BOX] - known[BOX]) <= np.tile(sizes.transform("max"), 2) / 4).all(axis=None), site
        assert found["image"].equals(known["image"]) and (name == "mllama" or found["tile"].equals(known["tile"]))


def test_boxes_are_the_same_in_16_bits():
    hf, processor = tiny.glm4v()
    exact = shared("glm4v").model.token_table("llm.0", WIDE)[BOX]
    np.testing.assert_allclose(vs.wrap(hf.bfloat16(), processor).token_table("llm.0", WIDE)[BOX], exact, atol=0.5)


@pytest.mark.parametrize(
    ("name", "reason"), [("idefics2", "several of its tokens"), ("llava_onevision-resampled", "several")]
)
def test_tokens_that_share_their_pixels_get_no_regions(name, reason):
    model = discovered(*families.CASES[name].build())
    assert model.token_table("vision.0", WIDE)["x0"].notna().any()
    with pytest.raises(ValueError, match=reason):
        model.run(Graph(x=Read("llm.0", tokens.left())), WIDE)


def test_a_wrong_box_does_not_pass():
    def mirrored(*given, right=measuring.input_places):
        places = right(*given)
        return places._replace(xy=torch.stack([1 - places.xy[0], places.xy[1]]))

    with mock.patch.object(measuring, "input_places", mirrored), pytest.raises(ValueError, match="fail the test"):
        vs.wrap(*tiny.glm4v()).run(Graph(x=Read("llm.0", tokens.left())), WIDE)


@pytest.mark.parametrize("build", [tiny.molmo2, tiny.idefics2])
def test_a_new_size_takes_at_most_five_passes_of_the_tower_and_a_known_one_none(build):
    model, calls = discovered(*build()), []
    with model.hf_model.get_submodule(model.anatomy.sites["vision.0"].path).register_forward_hook(
        lambda *_: calls.append(0)
    ):
        model.token_table("llm.0", WIDE)
        first = len(calls)
        model.token_table("llm.0", WIDE.assign(image=picture(250, 110, 5), prompt="A cat."))
    assert 0 < first == len(calls) <= 5


def test_a_size_that_is_processed_to_a_known_shape_is_not_measured_again():
    model, sizes = vs.wrap(*tiny.glm4v()), [(500, 220), (503, 221)]
    first, second = (WIDE.assign(image=picture(*size, 0)) for size in sizes)
    boxes = model.token_table("llm.0", first)[BOX]
    with mock.patch.object(measuring, "_tokens", side_effect=AssertionError):
        found = model.token_table("llm.0", second)[BOX]
    np.testing.assert_allclose(found / np.tile(sizes[1], 2), boxes / np.tile(sizes[0], 2), atol=2e-3)


def test_a_box_with_no_area_is_refused():
    with pytest.raises(ValueError, match=r"no area|fail the test"):
        vs.wrap(*tiny.glm4v()).run(Graph(x=Read("llm.0", tokens.left())), WIDE.assign(image=picture(2, 1, 0)))


EARNS = {
    "qwen3_vl_moe": {"shared images", "resuming", "KV reuse"},
    "glm4v": {"shared images", "resuming", "KV reuse"},
    "llama4": {"resuming", "stacking"},
    "lfm2_vl": {"shared images", "resuming", "stacking"},
    "molmo2": {"shared images", "resuming", "stacking"},
    "aya_vision": {"shared images", "resuming", "KV reuse"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EARNS)
def test_the_newest_models_have_regions_the_parts_of_blocks_and_the_planner(name):
    subject = shared(name)
    # From transformers 5.27 on, LFM2-VL's regions are refused in a sample with several pictures.
    model, data = subject.model, subject.data[: 2 if name == "lfm2_vl" else None]
    middle = "mlp_in" if name == "aya_vision" else "mid"  # Its attention and its MLP run side by side.
    wanted = {f"{block}.{part}" for block in ("vision.1", "llm.1") for part in ("k", "pattern", "result", middle)}
    assert wanted <= {*model.sites()}
    layers, where = (
        Sweep("layer", ["llm.0.attn", f"llm.1.{middle}", "llm.2"]),
        Sweep("where", [tokens.box(0, 0, 1, 0.6), tokens.last]),
    )
    graph = Graph(Edit(layers, where, ops.Zero()), x=ANSWER, y=Read("llm.3", tokens.visual, ops.Mean()))
    assert_alike(model.run(graph, data), model.run(graph, data, planner=False))
    assert_alike(*(model.generate(graph, data[:2], max_new_tokens=3, planner=on) for on in (True, False)))
    (earned,) = (own for (_, generates), own in model.anatomy.observations.earned.items() if not generates)
    assert earned >= {"batching", *EARNS[name]}
    with subject.oracle.hook("llm.1", lambda hidden: hidden + subject.vector("llm.1")):
        expected = subject.plain()
    subject.assert_same(subject.run(Edit("llm.1", tokens.all, ops.Add(subject.vector("llm.1")))), expected)


def test_a_model_whose_rows_affect_each_other_earns_no_batching():
    hf, processor = tiny.aya_vision()
    hf.model.language_model.layers[2].mlp.act_fn = torch.nn.Softmax(dim=0)
    model, graph = (
        vs.wrap(hf, processor),
        Graph(Edit(Sweep("at", ["llm.0", "llm.1"]), tokens.visual, ops.Zero()), x=ANSWER),
    )
    data = vs.Samples(image=[picture(40, 40, n) for n in range(4)], prompt="A cat.")
    assert_alike(model.run(graph, data), model.run(graph, data, planner=False))
    assert "ruled out batching" in model.explain(graph, data)


def test_check_finds_a_shortcut_that_is_wrong_for_a_familys_checkpoint():
    hf, processor = tiny.llava()
    hf.model.language_model.layers[2].mlp.act_fn = torch.nn.Softmax(dim=1)
    verdicts = {verdict.name: verdict.passed for verdict in check(vs.wrap(hf, processor))}
    assert verdicts["Planned runs equal plain ones"] is False
