"""Clips on every family that takes them: where and when their tokens are, and what is shared between them."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import xarray as xr
from PIL import Image

import vlmscope as vs
from support import families, tiny
from support.films import write
from support.oracle import frames, picture
from support.planning import counted
from support.subjects import build, shared
from vlmscope import Clip, Column, Edit, Graph, Read, Samples, Sweep, ops, scenes, tokens
from vlmscope.anatomy.families import FAMILIES
from vlmscope.anatomy.observing.perturbation import AT_THE_EDGE, REGIONS, inverted, misplaced
from vlmscope.check import _video_holds

LOGITS = Read("logits", tokens.last)
PAIRED = [name for name in families.WITH_VIDEO if name.startswith("qwen")]
every_family = pytest.mark.parametrize("subject", families.WITH_VIDEO, indirect=True)


def watching(clips, prompt="What is this?", **columns):
    return Samples(video=clips, prompt=prompt, **columns)


def positions(model, selector, data, site="llm.0"):
    found = model.run(Graph(x=Read(site, selector, ops.Norm())), data)["x"]["position"].values
    return sorted(found[found >= 0].tolist())


def assert_only_its_own_tokens_change(model, data, changed, time, region, may_be_cropped=False):
    """With the tower's attention cut, no token sees any pixels but its own."""
    sites = [site for site in model.sites() if site.endswith(("embed", "projector")) or site.startswith("deepstack")]
    graph = Graph(Edit("vision.*.attn", tokens.all, ops.Zero()), **{site: Read(site) for site in sites})
    before, after = (model.run(graph, one) for one in (data, changed))
    for site in sites:
        table = model.token_table(site, data)
        moved = (before[site][0] != after[site][0]).any("feature").values
        covers = ((table["t0"] <= time) & (time <= table["t1"])).to_numpy()
        assert (may_be_cropped or moved[covers].any()) and not moved[~covers].any(), site
        own = table[covers]
        assert not misplaced(own[["x0", "y0", "x1", "y1"]].to_numpy(), own["tile"].to_numpy(), moved[covers], region)


@every_family
def test_one_frames_pixels_change_the_tokens_of_that_time_and_place(subject):
    pictures, times = frames(5, 90, 60), [0.5, 1, 4, 4.25, 9]
    for number, where in [(1, REGIONS[1]), (2, AT_THE_EDGE), (4, REGIONS[1])]:
        other, region = inverted(pictures[number], where)
        clips = [
            Clip([*pictures[:number], one, *pictures[number + 1 :]], times=times) for one in (pictures[number], other)
        ]
        assert_only_its_own_tokens_change(
            subject.model, *map(watching, clips), times[number], region, where == AT_THE_EDGE
        )


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "llava_onevision", "gemma4", "glm4v", "molmo2"])
@pytest.mark.slow
def test_a_model_with_no_family_has_its_frames_measured(name):
    with mock.patch.dict(FAMILIES, clear=True):
        model = vs.wrap(*families.CASES[name].build())
    passed, detail = _video_holds(model, picture(640, 300, 0))
    assert passed, detail
    assert "llm.embed" in detail


def test_the_check_notices_frames_in_the_wrong_order(monkeypatch):
    model = build("smolvlm").model
    assert _video_holds(model, picture(640, 300, 0))[0]
    monkeypatch.setattr(
        "vlmscope.anatomy.inputs.clips._as_array", lambda own: np.stack(own[::-1]).transpose(0, 3, 1, 2)
    )
    assert _video_holds(build("smolvlm").model, picture(640, 300, 0))[0] is False


@pytest.mark.parametrize(
    ("name", "stamps"),
    [("smolvlm", ["00:10", "00:13", "01:05"]), ("gemma4", ["00:10", "00:13", "01:05"]), ("qwen3_vl", ["11.5", "65.0"])],
)
def test_the_prompt_has_the_true_times(name, stamps):
    model = shared(name).model
    # The first clip leaves the processor's output for this size remembered.
    model.token_table("llm.0", watching(Clip(frames(3), fps=1)))
    table = model.token_table("llm.0", watching(Clip(frames(3), times=[10, 13, 65])))
    text = "".join(table["token_text"])
    assert all(stamp in text for stamp in stamps), text


def test_a_model_that_is_told_the_rate_by_positions_answers_by_it():
    subject = shared("qwen2_5_vl")
    data = watching([Clip(frames(4), fps=fps) for fps in (2, 0.1)])
    result = subject.run(data=data)
    subject.assert_different(result[0], result[1])
    subject.assert_same(result, [subject.oracle.output(subject.oracle.encode(data, [row])).numpy() for row in (0, 1)])


@pytest.mark.parametrize(("name", "count"), [("smolvlm", 5), ("qwen3_vl", 10), ("gemma4", 4), ("qwen2_vl", 50)])
def test_a_bare_path_gets_the_checkpoints_own_sampling(tmp_path, name, count):
    model, data = shared(name).model, watching(write(tmp_path / "a.mp4"))
    sampled = model.sample_frames(data)
    assert len(sampled.frame_times(0)) == count
    xr.testing.assert_identical(*(model.run(Graph(x=LOGITS), one)["x"] for one in (data, sampled)))


def test_what_the_model_cannot_take_is_refused_before_it_runs(tmp_path, idle, monkeypatch):
    with pytest.raises(ValueError, match="takes no video"):
        idle.model.run(Graph(x=LOGITS), watching(Clip(frames(2), fps=1)))
    model = build("smolvlm").model
    model.hf_model.register_forward_pre_hook(lambda *_: pytest.fail("The model ran."))
    with pytest.raises(ValueError, match="both pictures and a video"):
        model.run(Graph(x=LOGITS), watching(Clip(frames(2), fps=1), image=picture(30, 30, 0)))
    with pytest.raises(ValueError, match="past the end"):
        model.run(Graph(x=LOGITS), watching([Clip(frames(2), fps=1), Clip(write(tmp_path / "a.mp4"), times=[9])]))
    monkeypatch.setattr("vlmscope.data.films._decoded", lambda *_: pytest.fail("A frame was decoded."))
    model.hf_model.config.text_config.max_position_embeddings = 150
    with pytest.raises(ValueError, match=r"50 frames .* context of 150"):
        model.run(Graph(x=LOGITS), watching(Clip(tmp_path / "a.mp4", fps=10)))


@pytest.mark.parametrize("site", ["vision.0", "projector", "llm.0"])
def test_frames_and_times_select_and_combine_with_regions(site):
    model, data = shared("smolvlm").model, watching(Clip(frames(4), times=[1, 2, 4, 8]))
    table = model.token_table(site, data).query("kind == 'visual'")
    cases = [
        (tokens.frame(2), "t0 == 4"),
        (tokens.frame([0, -1]), "t0 in (1, 8)"),
        (tokens.during(2, 8), "t0 in (2, 4)"),
        (tokens.frame(1) & tokens.left(), "t0 == 2 and x1 <= 30"),
    ]
    for selector, query in cases:
        assert positions(model, selector, data, site) == table.query(query)["position"].tolist()
    with pytest.raises(ValueError, match=r"frame\(4\)"):
        positions(model, tokens.frame(4), data, site)


@pytest.mark.parametrize("name", PAIRED)
def test_a_selection_that_splits_a_pair_of_frames_says_so(name, recwarn):
    model, data = shared(name).model, watching(Clip(frames(4), fps=1))
    whole = positions(model, tokens.frame([2, 3]), data)
    assert not [warning for warning in recwarn if "frames" in str(warning.message)]
    for selector in (tokens.frame(2), tokens.frame(3), tokens.during(2.5, 9)):
        with pytest.warns(UserWarning, match="frames"):
            assert positions(model, selector, data) == whole


@pytest.mark.parametrize("kind", ["box", "mask"])
def test_a_track_picks_each_frames_own_region_and_follows_a_reordering(kind):
    model = shared("smolvlm").model
    boxes = [[0, 0, 30, 20], None, [30, 20, 60, 40]]
    masks = [np.array([[1, 0], [0, 0]]).repeat(20, 0).repeat(30, 1)]
    masks += [None, masks[0][::-1, ::-1]]
    data = watching(Clip(frames(3), fps=1), box=[boxes], mask=[masks])
    selector = tokens.box(Column("box"), format="xyxy") if kind == "box" else tokens.mask("mask")
    for version, first, last in [(data, 0, 2), (scenes.reversed(data), 2, 0)]:
        table = model.token_table("vision.0", version)
        expected = table.query(
            f"(frame == {first} and x1 <= 30 and y1 <= 20) or (frame == {last} and x0 >= 30 and y0 >= 20)"
        )
        assert positions(model, selector, version, "vision.0") == expected["position"].tolist()


@pytest.mark.parametrize("subject", ["smolvlm", "qwen2_5_vl", "llava_onevision"], indirect=True)
@pytest.mark.parametrize(
    ("keys", "relation"),
    [(tokens.same_frame, np.equal), (tokens.earlier_frames, np.greater), (tokens.other_frames, np.not_equal)],
)
def test_keys_relative_to_the_query_equal_a_mask_on_plain_attention(subject, keys, relation):
    data = watching([Clip(frames(6), fps=1), Clip(frames(4, seed=1), fps=2)])
    cut = Edit("llm.1.pattern", tokens.visual, ops.Zero(), keys=keys)
    total = Read("llm.0.pattern", tokens.visual, ops.Reduce("head query key -> head query", "sum"), keys=keys)
    result = subject.model.run(Graph(cut, x=LOGITS, total=total), data)
    for row in range(2):
        table = subject.model.token_table("llm.0", data[row])
        frame = table["frame"].where(table["kind"] == "visual", -1).to_numpy()
        mask = torch.from_numpy(relation(frame[:, None], frame) & (frame >= 0) & (frame[:, None] >= 0))
        inputs = subject.oracle.encode(data, [row])
        seen = subject.oracle.record(inputs, "llm.0.pattern")["llm.0.pattern"][0]
        subject.assert_same(float(result["total"][row].sum()), float((seen * mask).sum()))
        with subject.oracle.hook("llm.1.pattern", lambda pattern, mask=mask: pattern * ~mask):
            subject.assert_same(result["x"][row], subject.oracle.output(inputs))
    subject.assert_different(result["x"], subject.run(data=data))


@pytest.mark.parametrize("subject", [name for name in families.WITH_VIDEO if name != "smolvlm"], indirect=True)
def test_pictures_and_a_clip_share_a_prompt(subject):
    pictures = frames(4)
    data = watching(Clip(pictures, fps=1), image=picture(50, 70, 7))
    subject.assert_same(subject.run(data=data)[0], subject.oracle.output(subject.oracle.encode(data, [0])))

    data = data.assign(prompt="<video> and <image> What is this?")
    grey = Image.new("RGB", (50, 70))
    versions = {
        tokens.image(0): data.assign(image=grey),
        tokens.frame(range(4)): scenes.blanked(data, range(4)),
    }
    for selector, changed in versions.items():
        before, after = (subject.model.run(Graph(x=Read("llm.embed")), one)["x"][0] for one in (data, changed))
        moved = np.flatnonzero((abs(before - after) > 1e-4).any("feature")).tolist()
        assert moved == positions(subject.model, selector, data)


@pytest.mark.parametrize("subject", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "llava_onevision", "internvl"], indirect=True)
def test_a_frame_is_encoded_once_whichever_clips_orders_and_questions_hold_it(subject):
    model, pictures = subject.model, frames(6)
    # Qwen's tower sees two frames at once, so those are what moves here.
    parts = [pictures[:2], pictures[2:4], pictures[4:]]
    clips = [Clip([*first, *second], fps=1) for first, second in itertools.permutations(parts, 2)]
    data = watching(clips * 2, ["What is this?"] * 6 + ["A cat."] * 6)

    def encoded(data, **options):
        with counted(subject) as seen:
            subject.run(data=data, **options)
        return sum(np.prod(shape) for shape in seen["vision"])

    one_clip = encoded(data[0])
    model.cache.clear()
    assert encoded(data, batch_size=5) == 1.5 * one_clip > 0
    assert encoded(watching(Clip(pictures[2:], fps=2))) == 0
    subject.assert_same(subject.run(data=data), subject.run(data=data, planner=False))


@pytest.mark.parametrize("subject", ["smolvlm", "qwen3_vl"], indirect=True)
def test_patching_each_frame_equals_plain_runs(subject):
    data = watching(Clip(frames(6), fps=1))
    where = Sweep("frames", [tokens.frame([n, n + 1]) for n in (0, 2, 4)])
    edit = Edit(Sweep("site", ["llm.embed", "llm.1"]), where, ops.Patch(scenes.reversed(data)))
    subject.assert_same(subject.run(edit, data=data), subject.run(edit, data=data, planner=False))


def test_a_patched_video_processor_is_followed(monkeypatch):
    subject, data = build("qwen2_vl"), watching(Clip(frames(4), fps=1))
    before = subject.run(data=data)
    videos = type(subject.model.processor.video_processor)
    plain = videos._preprocess
    monkeypatch.setattr(
        videos, "_preprocess", lambda self, videos, **rest: plain(self, [255 - one for one in videos], **rest)
    )
    after = subject.run(data=data)
    subject.assert_different(after, before)
    subject.assert_same(after[0], subject.oracle.output(subject.oracle.encode(data, [0])))


def test_a_store_goes_on_only_with_the_same_frames_and_times(tmp_path):
    model = vs.wrap(*tiny.smolvlm())
    data, graph = watching(Clip(write(tmp_path / "a.mp4"), count=2)), Graph(x=Read("llm.0", tokens.frame(1)))
    first = model.run(graph, data, store=tmp_path / "store")["x"].load()
    xr.testing.assert_equal(model.run(graph, data, store=tmp_path / "store")["x"], first)
    for other in (scenes.reversed(data), watching(Clip(tmp_path / "a.mp4", times=[0.05, 2.5]))):
        with pytest.raises(ValueError, match="data"):
            model.run(graph, other, store=tmp_path / "store")


def test_probes_keep_the_clips_of_one_video_on_one_side(tmp_path):
    films = [write(tmp_path / f"{number}.mp4", frames(4, seed=number), rate=1) for number in range(12)]
    clips = [Clip(film, times=[time]) for film in films for time in range(4)]
    data = watching(clips, label=np.arange(48) // 4 % 2)
    acts = shared("smolvlm").model.run(Graph(x=Read("llm.0", tokens.visual, ops.Mean())), data)["x"]
    assert all(len(set(sides)) == 1 for sides in np.reshape(vs.fit_probes(acts, "label").split, (12, 4)))


def test_one_track_for_all_rows_follows_each_rows_order():
    model, clip = shared("smolvlm").model, Clip(frames(3), fps=1)
    data = watching([clip, clip._changed("reversed")])
    selector = tokens.box([[0, 0, 30, 20], None, [30, 20, 60, 40]], format="xyxy")
    together = model.run(Graph(x=Read("llm.0", selector, ops.Norm())), data)["x"]["position"].values.tolist()
    assert together == [positions(model, selector, data[row]) for row in (0, 1)]
    assert together[0] != together[1]
    with pytest.raises(ValueError, match="could be a track"):
        positions(model, tokens.polygon([[0, 0, 20, 0, 20, 20]] * 3), data)


def test_a_checkpoints_own_sampling_gives_the_rate_that_transformers_gives(tmp_path):
    model, path = build("qwen2_5_vl").model, write(tmp_path / "a.mp4", 45, rate=30)
    videos = model.processor.video_processor
    videos.fps, videos.do_sample_frames = 2, True
    metadata = {"total_num_frames": 45, "fps": 30, "duration": 1.5}
    plain = model.processor(text=["<|video_pad|>"], videos=[np.stack(frames(45))], video_metadata=[metadata])
    ours = model.encode(watching(path))["second_per_grid_ts"]
    np.testing.assert_allclose(ours, plain["second_per_grid_ts"], rtol=1e-5)
