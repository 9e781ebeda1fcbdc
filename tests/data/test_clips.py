"""Videos as people have them, judged by frames that show their own numbers."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import vlmscope as vs
from support.films import number_of, numbered, write
from vlmscope import Clip, Column, Samples, scenes
from vlmscope.data import films
from vlmscope.data.images import open_image
from vlmscope.studies import toolkit as tk


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Five seconds at ten frames a second."""
    return write(tmp_path_factory.mktemp("film") / "film.mp4")


def shown(data, row=0):
    data = data if isinstance(data, Samples) else Samples(video=data, prompt="?")
    return list(map(number_of, data.pictures(row)))


@pytest.mark.parametrize(
    ("name", "codec", "start"),
    [
        ("a.mp4", "libx264", 0), ("a.MOV", "libx264", 0), ("a.mkv", "libx264", 70), ("a.webm", "libvpx-vp9", 0),
        ("a.avi", "mpeg4", 0), ("a.avi", "libx264", 0), ("a.avi", "mjpeg", 0), ("a.ts", "libx264", 33),
        ("a.mpg", "mpeg2video", 0), ("a.gif", "gif", 0),
    ],
)  # fmt: skip
def test_each_time_takes_the_frame_on_the_screen_in_any_container(tmp_path, name, codec, start):
    path = write(tmp_path / name, 100, rate=25, codec=codec, start=start)
    times = [0, 0.039, 0.48, 0.52, 1.99, 3.0, 3.97]
    assert shown(Clip(path, times=times)) == [0, 0, 12, 13, 49, 75, 99]
    assert shown(Clip(path, fps=25)) == list(range(100))


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"count": 5}, [0, 10, 20, 30, 40]),
        ({"fps": 0.5}, [0, 20, 40]),
        ({"fps": 2, "start": 1, "end": 2.5}, [10, 15, 20]),
        ({"count": 2, "start": 4}, [40, 45]),
    ],
)
def test_frames_are_chosen_by_count_rate_and_window(film, options, numbers):
    data = Samples(video=Clip(film, **options), prompt="?")
    assert shown(data) == numbers
    assert data.frame_times(0) == pytest.approx(np.divide(numbers, 10))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_varying_rate_is_honoured(tmp_path, name):
    path = write(tmp_path / name, 6, times=[0, 0.1, 0.2, 2, 2.1, 5])
    assert shown(Clip(path, times=[0.15, 1, 1.999, 2, 4.9, 5])) == [1, 2, 2, 3, 4, 5]


def test_a_gifs_frames_last_as_long_as_it_says(tmp_path):
    first, *others = (Image.fromarray(numbered(number)) for number in (1, 2, 3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=[100, 900, 500])
    assert shown(Clip(tmp_path / "a.gif", times=[0, 0.1, 0.9, 1.2])) == [1, 2, 2, 3]


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_phones_rotation_is_applied(tmp_path, quarters):
    # The display matrix turns anticlockwise, as numpy does.
    stored = [np.rot90(numbered(number), -quarters) for number in (5, 6, 7)]
    data = Samples(video=Clip(write(tmp_path / "a.mp4", stored, rotation=90 * quarters), count=3), prompt="?")
    assert shown(data) == [5, 6, 7]
    assert data.image_sizes() == [((96, 64),) * 3]


def test_only_the_frames_near_those_asked_for_are_decoded(tmp_path, monkeypatch):
    path, decoded = write(tmp_path / "long.mp4", 3000), []
    frames_from = films._frames_from
    monkeypatch.setattr(films, "_frames_from", lambda *where: (decoded.append(1) or one for one in frames_from(*where)))
    assert shown(Clip(path, count=4)) == [0, 750, 1500, 2250]
    assert 4 <= len(decoded) <= 4 * 13


def test_a_file_that_is_replaced_is_read_again(tmp_path):
    clip = Clip(write(tmp_path / "a.mp4", [numbered(1)] * 4), count=2)
    assert shown(clip) == [1, 1]
    write(tmp_path / "a.mp4", [numbered(2)] * 4)
    assert shown(clip) == [2, 2]


def test_an_array_a_list_and_a_folder_give_the_same_frames(tmp_path):
    arrays = [numbered(number) for number in range(12)]
    for number, array in enumerate(arrays):
        Image.fromarray(array).save(tmp_path / f"Frame{number}.PNG")
    for source in [np.stack(arrays), list(map(Image.fromarray, arrays)), tmp_path]:
        assert shown(Samples(video=source, prompt="?", fps=4)) == list(range(12))
        data = Samples(video=Clip(source, fps=4, count=3), prompt="?")
        assert (shown(data), data.frame_times(0)) == ([0, 4, 8], (0, 1, 2))
        with pytest.raises(ValueError, match="need their rate"):
            Samples(video=source, prompt="?")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [1, 5.5]}, "5.5 s is past the end"),
        ({"count": 2, "start": 6}, "6 s is past the end"),
        ({"count": 2, "end": 60}, "60 s is past the end"),
        ({"count": 51}, "has 50 frames"),
        ({"times": [2, 1]}, "rising order"),
        ({"count": 2, "fps": 1}, "in one way"),
        ({"fps": 0}, "positive number"),
    ],
)
def test_frames_that_the_video_lacks_are_refused(film, options, message):
    with pytest.raises(ValueError, match=message):
        Samples(video=Clip(film, **options), prompt="?")._check_clips()


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi"])
def test_a_download_that_broke_off_is_refused(tmp_path, name):
    noise = np.random.default_rng(0).integers(256, size=(60, 64, 96, 3), dtype=np.uint8)
    options = {"movflags": "faststart"} if name == "fast.mp4" else None
    path = write(tmp_path / name, noise, options=options, codec="mpeg4")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=r"cut short|Cannot read"):
        Samples(video=Clip(path, count=4), prompt="?")._check_clips()


def test_every_bad_video_is_reported_at_once(tmp_path, film):
    noise = np.random.default_rng(0).integers(256, size=(20, 64, 96, 3), dtype=np.uint8)
    damaged = bytearray(write(tmp_path / "damaged.mp4", noise).read_bytes())
    damaged[len(damaged) // 3 : len(damaged) // 2] = bytes(len(damaged) // 2 - len(damaged) // 3)
    (tmp_path / "damaged.mp4").write_bytes(damaged)
    (tmp_path / "text.mp4").write_text("<html>Not found</html>")
    clips = [Clip(path, fps=10) for path in [tmp_path / "damaged.mp4", film, tmp_path / "text.mp4", "absent.mp4"]]
    with pytest.raises((ValueError, OSError), match=r"(?s)damaged\.mp4.*text\.mp4.*absent\.mp4"):
        Samples(video=clips, prompt="?")._check_clips()


def test_the_error_without_pyav_names_the_extra(tmp_path, film, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"vlmscope\[video\]"):
        Samples(video=Clip(shutil.copy(film, tmp_path), count=2), prompt="?")._check_clips()


@pytest.mark.parametrize("column", ["video", "Video Path", "video_name", "file_name"])
@pytest.mark.parametrize("cell", ["clips/a.mp4", "clips\\a.mp4"])
def test_a_manifest_names_videos(tmp_path, film, column, cell):
    (tmp_path / "clips").mkdir()
    shutil.copy(film, tmp_path / "clips/a.mp4")
    pd.DataFrame({column: cell, "question": "What?", "from": [1, 3]}).to_csv(tmp_path / "m.csv", index=False)
    data = Samples.read(tmp_path / "m.csv")
    assert [clip.name for clip in data["video"]] == [str(tmp_path / "clips/a.mp4")] * 2
    data = data.assign(video=Clip(Column("video"), count=2, start=Column("from")))
    assert [shown(data, row) for row in (0, 1)] == [[10, 30], [30, 40]]
    data = Samples.read(tmp_path / "m.csv", video=Clip(Column(column), times=[2]))
    assert shown(data, 1) == [20]


def test_a_benchmarks_ids_find_their_files_under_the_root(tmp_path, film):
    (tmp_path / "q.json").write_text(json.dumps([{"video_id": "film", "question": "What?", "answer": "A"}]))
    assert Samples.read(tmp_path / "q.json", root=film.parent).cells("video")[0].name == str(film)


def test_folders_of_videos_are_classes(tmp_path, film):
    for label in ("empty", "busy"):
        (tmp_path / label).mkdir()
        shutil.copy(film, tmp_path / label)
    data = Samples.read(tmp_path)
    assert (data["label"].tolist(), "image" in data) == (["busy", "empty"], False)


def test_a_chat_gives_its_video_its_settings_and_its_place(film):
    content = [
        {"type": "text", "text": "Watch "},
        {"type": "video", "video": str(film), "nframes": 2, "video_start": 1},
        {"type": "text", "text": " and say."},
    ]
    data = Samples.read([[{"role": "user", "content": content}]])
    assert (shown(data), data.cells("prompt")) == ([10, 30], ("Watch <video> and say.",))


def test_counterfactuals_keep_the_times(film):
    data = Samples(video=Clip(film, count=5), prompt="?")
    expected = [
        (scenes.reversed(data), [40, 30, 20, 10, 0]),
        (scenes.frozen(data), [20] * 5),
        (scenes.frozen(scenes.reversed(data), 0), [40] * 5),
        (scenes.reversed(scenes.reversed(data)), shown(data)),
    ]
    for changed, numbers in expected:
        assert (shown(changed), changed.frame_times(0)) == (numbers, (0, 1, 2, 3, 4))
    for frames, grey in [(None, [0, 1, 2, 3, 4]), ([1, -1], [1, 4])]:
        pictures = scenes.blanked(data, frames).pictures(0)
        assert [n for n, one in enumerate(pictures) if np.all(np.asarray(open_image(one)) == 128)] == grey
    with pytest.raises(ValueError, match="no frame 5"):
        scenes.frozen(data, 5).pictures(0)
    with pytest.raises(ValueError, match="have no video"):
        scenes.reversed(Samples(prompt="?"))


def test_a_shuffle_is_never_the_original_and_twins_get_the_same(film):
    data = Samples(video=Clip(film, count=3), prompt="?", twin=np.arange(80) // 2)
    orders = [tuple(shown(scenes.shuffled(data), row)) for row in range(80)]
    assert orders[::2] == orders[1::2]
    assert len(set(orders)) == 5
    assert tuple(shown(data)) not in orders
    assert orders != [tuple(shown(scenes.shuffled(data, seed=1), row)) for row in range(80)]


def test_clips_of_one_video_are_one_group(tmp_path, film):
    copy, other = shutil.copy(film, tmp_path / "copy.mp4"), write(tmp_path / "other.mp4", 30)
    frames = Clip([numbered(1), numbered(2)], fps=1)
    clips = [Clip(film, count=2), Clip(copy, start=3), Clip(other), frames, frames._changed("frozen")]
    assert tk.linked_groups(Samples(video=clips, prompt="?")).tolist() == [0, 0, 2, 3, 3]
    # Where one video is all there is, its clips are what can be told apart.
    assert tk.linked_groups(Samples(video=[*clips[:2], clips[0]], prompt="?")).tolist() == [0, 1, 0]
    assert tk.linked_groups(Samples(video=clips[:3], prompt="?", label=[0, 0, 1]), "label").tolist() == [0, 0, 2]


def test_crossing_twins_differ_exactly_where_the_pedestrian_is(tmp_path):
    data = scenes.crossings(twins=2, frames=4, maps=True, folder=tmp_path)
    for row in (1, 3):
        empty, crossed = (np.stack(list(map(open_image, data.pictures(n)))) for n in (row - 1, row))
        masks = np.stack(data._maps("mask", row, data.image_sizes()[row]))
        differs = (empty != crossed).any(-1)
        assert not differs[~masks].any()
        assert differs[masks].mean() > 0.9
        assert np.flatnonzero(masks.any((1, 2))).tolist() == list(range(data["first"][row], data["last"][row] + 1))


def test_only_the_order_tells_the_direction_and_a_mirror_swaps_it():
    data = scenes.mirrored(scenes.crossings("direction", twins=1, frames=3, maps=True))
    assert data["label"].tolist() == ["left", "right", "right", "left"]
    for row, label in enumerate(data["label"]):
        centres = [np.nonzero(mask)[1].mean() for mask in data._maps("mask", row, data.image_sizes()[row])]
        assert np.all(np.diff(centres) > 0) if label == "right" else np.all(np.diff(centres) < 0)
    assert data.pictures(0) == data.pictures(2)[::-1]
    np.testing.assert_array_equal(data.pictures(1)[0], np.asarray(data.pictures(0)[0])[:, ::-1])


def test_a_saved_graph_keeps_its_donors_clips(tmp_path, film, monkeypatch):
    monkeypatch.chdir(film.parent)
    clips = [Clip(film.name, count=3), Clip(np.stack([numbered(n) for n in range(3)]), fps=1)]
    donor = scenes.shuffled(Samples(video=[*clips, Clip(list(clips[1].path), times=[0, 1, 4])], prompt="?"))
    expected = [(shown(donor, row), donor.frame_times(row)) for row in range(3)]
    vs.Graph(vs.Edit("llm.0", vs.tokens.frame([0, 1]), vs.ops.Patch(donor))).save(tmp_path / "graph")
    monkeypatch.chdir(tmp_path)
    loaded = next(part for part in vs.values.walk(vs.Graph.load("graph").edits) if isinstance(part, Samples))
    assert [(shown(loaded, row), loaded.frame_times(row)) for row in range(3)] == expected


def test_a_clip_that_is_sampled_anew_keeps_its_stretch_and_its_frames_their_rate(film):
    data = Samples(video=[Clip(film, start=2, end=4), Clip(list(map(numbered, range(50))), fps=10, start=2, end=4)])
    for sampling in ({"count": 4}, {"fps": 2}):
        anew = data.assign(video=Clip(Column("video"), **sampling))
        assert shown(anew, 0) == shown(anew, 1) == [20, 25, 30, 35]


def test_clips_of_one_array_or_of_overlapping_lists_are_one_group():
    arrays = [np.stack([numbered(0), *(numbered(10 * film + n) for n in range(1, 8))]) for film in range(10)]
    cut = [Clip(array, fps=1, start=start, end=start + 2) for array in arrays for start in (0, 4)]
    listed = [Clip(list(array[start : start + 4]), fps=1) for array in arrays for start in (0, 3)]
    for clips in (cut, listed):
        assert tk.linked_groups(Samples(video=clips, prompt="?")).tolist() == np.arange(0, 20, 2).repeat(2).tolist()


def test_benchmarks_options_windows_and_marks_reach_the_model(tmp_path, film):
    def read(row, **options):
        (tmp_path / "q.json").write_text(json.dumps([{"video": str(film)} | row]))
        return Samples.read(tmp_path / "q.json", **options)

    for options in [{"a0": "x", "a1": "y"}, {"options": ["A. x", "B. y"]}]:
        assert read({"question": "Why?"} | options).cells("prompt") == ("Why?\nA. x\nB. y",)
    row = {"question": "Why?", "start": 1, "end": 3}
    with pytest.raises(ValueError, match="may mark a part of each video"):
        read(row)
    assert shown(read(row, video=Clip(Column("video"), count=2, start=Column("start"), end=Column("end")))) == [10, 20]
    data = read({"conversations": [{"from": "human", "value": "<image>\nWhy?"}]}, video=Clip(Column("video"), count=2))
    assert (data.cells("prompt"), shown(data)) == (("<video>Why?",), [0, 25])
    chat = [{"role": "user", "content": [{"type": "video", "video": str(film), "video_start": 3}]}]
    assert shown(Samples.read([chat], video=Clip(Column("video"), count=2))) == [30, 40]


def test_a_mirror_image_does_not_keep_the_originals_boxes():
    data = scenes.mirrored(Samples(image=numbered(1), label="left", bbox=[[0, 0, 9, 9]], bbox_format="xyxy"))
    assert (data.cells("bbox"), data.cells("bbox_format")) == (([0, 0, 9, 9], None), ("xyxy", "xyxy"))
