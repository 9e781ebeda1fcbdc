"""Studies of clips, judged on a model in which one frame, or the frames' order, is planted as the cause."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from typer.testing import CliRunner

import vlmscope as vs
from support import tiny
from support.every_study import LOGITS, studies_on
from support.films import number_of, numbered, write
from support.oracle import frames
from support.planted import lit
from support.subjects import shared
from vlmscope import Clip, Graph, Read, Samples, ops, scenes, studies, tokens
from vlmscope.cli import app
from vlmscope.report import write_report
from vlmscope.studies.causal.frame_order import order_test


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    """Makes the lit pictures as video files with bare paths, whose frames only a model can choose."""
    folder = tmp_path_factory.mktemp("films")

    def make(twins=6):
        data = lit(twins=twins)
        for row, image in enumerate(data["image"]):
            if not (folder / f"{row}.mp4").exists():
                write(folder / f"{row}.mp4", [image.rotate(90 * turn) for turn in range(4)], rate=1)
        return data.assign(image=None, video=[str(folder / f"{row}.mp4") for row in range(len(data))])

    return make


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [*(("qwen2_vl", name) for name in studies_on(lit)), ("smolvlm", "concept"), ("smolvlm", "dense")],
)
@pytest.mark.filterwarnings("error:.*frames")
@pytest.mark.usefixtures("any_difference")
def test_every_study_takes_clips(filmed, tmp_path, family, name):
    result = studies_on(filmed)[name](shared(family).model)
    if isinstance(result, studies.toolkit.Study):
        assert result.skipped == {}
        assert "data:image" in write_report(result, tmp_path, lambda text: None).read_text()
    else:
        assert result.sentence and isinstance(result.plot(), Figure)


def test_the_command_studies_a_manifest_of_videos(filmed, tmp_path, monkeypatch):
    pd.DataFrame(filmed().coordinates()).to_csv(tmp_path / "m.csv", index=False)
    monkeypatch.setattr(vs, "load", lambda *args, **kwargs: vs.wrap(*tiny.smolvlm()))
    outcome = CliRunner().invoke(app, ["study", str(tmp_path / "m.csv"), "--frames", "2", "--out", str(tmp_path / "o")])
    assert outcome.exit_code == 0, outcome.output
    assert len({row["video"] for row in json.loads((tmp_path / "o/summary.json").read_text())["samples"]}) == 12


@pytest.mark.parametrize(("family", "name"), [("smolvlm", "frame 2"), ("qwen2_vl", "frames 2-3")])
@pytest.mark.filterwarnings("error:.*frames")
@pytest.mark.usefixtures("any_difference")
def test_tracing_and_attribution_find_the_frame_and_the_place_that_differ(family, name):
    model, pictures = shared(family).model, frames(4, 64, 64)
    changed = pictures[2].copy()
    changed.paste("white", (44, 4, 60, 20))
    clean, other = (
        Samples(video=Clip([*pictures[:2], one, pictures[3]], fps=1), prompt="What?") for one in (pictures[2], changed)
    )

    recovery = studies.causal_tracing(model, clean, other, LOGITS, "llm.embed").recovery["patched"].iloc[0]
    assert recovery.to_dict() == pytest.approx(dict.fromkeys(recovery.index, 0) | {name: 1}, abs=0.01)
    place = f"{name}, row 0, column 1"
    trace = studies.causal_tracing(model, clean, other, LOGITS, "vision.embed", regions=(2, 2))
    recovery = trace.recovery["patched"].iloc[0]
    assert recovery.to_dict() == pytest.approx(dict.fromkeys(recovery.index, 0) | {place: 1}, abs=0.01)
    ranking = studies.attribution(model, clean, other, LOGITS, "vision.embed", regions=(2, 2), verify=1)
    assert ranking.table.query("abs(value) > 1e-3")["tokens"].tolist() == [place]

    panels = {ax.get_title("left"): ax.images[1].get_array() for ax in trace.plot_regions().axes if len(ax.images) > 1}
    marked = [
        (title, *np.argwhere(values > 0.5).mean(0).round()) for title, values in panels.items() if values.max() > 0.5
    ]
    assert marked == [("2 s" if family == "smolvlm" else "2 to 3 s", 16, 48)]


def test_a_knockout_across_frames_equals_masked_attention():
    subject, data = shared("smolvlm"), Samples(video=Clip(frames(3), fps=1), prompt="What is this?")
    grey = data.assign(video=Clip([Image.new("RGB", (60, 40), "grey")] * 3, fps=1))
    table = studies.attention_knockout(subject.model, data, LOGITS, window=1).table.set_index(["route", "first"])
    assert list(table.index.unique("route"))[:3] == ["within a frame", "across frames", "video to question"]
    tokens_ = subject.model.token_table("llm.0", data)
    frame = torch.tensor(tokens_["frame"].where(tokens_["kind"] == "visual", -1).to_numpy())

    def difference():
        ours, theirs = (subject.oracle.output(subject.oracle.encode(one, [0])) for one in (data, grey))
        return float((ours - theirs)[10] - (ours - theirs)[11])

    def cut(pattern):
        kept = pattern * ((frame[:, None] == frame) | (frame < 0) | (frame[:, None] < 0))
        return kept / kept.sum(-1, keepdim=True)

    whole = difference()
    with subject.oracle.hook("llm.1.pattern", cut):
        assert table["value"]["across frames", 1] == pytest.approx(1 - difference() / whole, abs=1e-3)


def judging_by(rule):
    """A model that says Yes by a rule on how bright each frame is."""
    hf, processor = tiny.smolvlm()
    yes, no = (processor.tokenizer.encode(word, add_special_tokens=False)[0] for word in (" Yes", " No"))

    plain = hf.forward

    @functools.wraps(plain)
    def forward(**inputs):
        output = plain(**inputs)
        if inputs.get("pixel_values") is not None:
            lead = 8 * rule(inputs["pixel_values"].flatten(2).mean(-1))
            output.logits[:] = -30
            output.logits[..., yes], output.logits[..., no] = lead[:, None], 0
        return output

    hf.forward = forward
    return vs.wrap(hf, processor)


@pytest.mark.parametrize(
    ("rule", "needs_order", "needs_frames"),
    [
        (lambda light: light[:, -1] - light[:, 0], True, True),
        (lambda light: light[:, -1], True, False),
        (lambda light: light.mean(1), False, False),
    ],
)
def test_frame_order_tells_a_model_that_compares_frames_from_those_that_do_not(rule, needs_order, needs_frames):
    rng, clips = np.random.default_rng(0), []
    for _ in range(6):
        rising = [
            Image.new("RGB", (32, 32), (level,) * 3) for level in rng.integers(-9, 9) + np.array([60, 110, 150, 200])
        ]
        clips += [Clip(rising, fps=1), Clip(rising[::-1], fps=1)]
    data = Samples(video=clips, prompt="Does it get brighter?", label=["yes", "no"] * 6)
    result = studies.frame_order(judging_by(rule), data)
    assert (result.significant, result.p_frames <= 0.05) == (needs_order, needs_frames)
    accuracy = result.table["value"]["accuracy", "mean"]
    assert (accuracy["original"], accuracy["reversed"]) == ((1, 0) if needs_order else (0.5, 0.5))
    assert ("the order helps" in result.sentence) == needs_order
    assert len(result.plot().axes) == 3


def test_frame_order_takes_a_score_and_makes_no_claim_from_one_clip():
    subject, data = shared("smolvlm"), Samples(video=Clip(frames(3), fps=1), prompt="What is this?")
    result = studies.frame_order(subject.model, data, answer=LOGITS)
    backwards = subject.oracle.output(subject.oracle.encode(data.assign(video=Clip(frames(3)[::-1], fps=1)), [0]))
    assert result.table["value"]["score", "mean", "reversed"] == pytest.approx(
        float(backwards[10] - backwards[11]), abs=1e-4
    )
    assert not result.significant and "A test takes 5 independent clips" in result.sentence
    with pytest.raises(ValueError, match="at least two frames"):
        studies.frame_order(subject.model, data.assign(video=Clip(frames(1), fps=1)), answer=LOGITS)


@pytest.mark.parametrize("others", [1, 23])
def test_a_model_that_is_as_good_in_any_order_is_seldom_said_to_use_it(others):
    """Clips of two frames have one other order, and those of four have 23."""
    rng, claims = np.random.default_rng(0), []
    for seed in range(500):
        by_order = 1 / (1 + np.exp(-rng.normal(2, 1, (12, 1)) - rng.normal(0, 1, (12, 1 + others))))
        orders = np.column_stack([np.zeros(12, int), rng.integers(1, 1 + others, (12, 4))])
        claims.append(order_test(np.take_along_axis(by_order, orders, 1), orders.tolist(), np.arange(12), seed))
    assert 0.025 <= np.mean(np.array(claims) <= 0.05) <= 0.075


@pytest.mark.parametrize("source", ["clip", "path"])
def test_a_strip_draws_each_frames_values_over_it_on_one_scale(tmp_path, source):
    model, path = shared("smolvlm").model, write(tmp_path / "a.mp4")
    data = Samples(video=Clip(path, times=[1, 2.5, 4]), prompt="What?")
    table = model.token_table("llm.0", data)
    read = model.run(Graph(x=Read("llm.0", tokens.during(2, 5), ops.Norm())), data)["x"][0]
    panels = [ax for ax in vs.overlay(data["video"][0] if source == "clip" else path, table, read).axes if ax.images]
    assert [ax.get_title("left") for ax in panels] == ["1 s", "2.5 s", "4 s"]
    assert [number_of(Image.fromarray(ax.images[0].get_array().data)) for ax in panels] == [10, 25, 40]
    assert {ax.images[1].get_clim() for ax in panels} == {(float(read.min()), float(read.max()))}
    assert panels[0].images[1].get_array().mask.all()
    assert panels[2].images[1].get_array()[-1, -1] == read.values.ravel()[-1]
    with pytest.raises(ValueError, match="not its own"):
        vs.overlay(Clip([numbered(0)] * 3, fps=1), table, read)


def test_the_lens_decodes_one_frames_tokens():
    model, data = shared("qwen2_vl").model, Samples(video=Clip(frames(5), fps=1), prompt="What?")
    assert set(studies.logit_lens(model, data, frame=1).table["t1"]) == {1}
    assert set(studies.logit_lens(model, scenes.reversed(data), frame=-1).table["t0"]) == {4}
