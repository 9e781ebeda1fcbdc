import json

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import vlmscope as vs
from support.oracle import picture
from vlmscope.data.images import open_image
from vlmscope.studies.concept import prepare

counterfactuals = vs.scenes.counterfactuals


def centre(mask):
    return np.nonzero(mask)[1].mean()


@pytest.mark.parametrize("category", vs.scenes.CATEGORIES)
def test_twins_are_identical_outside_the_objects_which_lie_at_their_distance(category):
    data = counterfactuals(category, 1, [10, 50], maps=True)
    for twin in range(2):
        own = data[data["twin"] == twin]
        assert len(set(own["label"])) == len(own) == (5 if "count" in category else 2)
        pixels, anywhere = np.array(own.cells("image")), np.any(own.cells("mask"), axis=0)
        assert (pixels[:, ~anywhere] == pixels[0, ~anywhere]).all()
        assert len({image.tobytes() for image in pixels}) == len(own)
        assert not anywhere[[0, -1]].any() and not anywhere[:, [0, -1]].any()
        assert np.nanmedian(own.cells("depth")[-1][own.cells("mask")[-1]]) == pytest.approx(own["distance"][0])


def test_size_falls_with_distance_as_through_a_pinhole():
    data = counterfactuals("presence-1", 1, maps=True)
    present = data[data["label"] == "yes"]
    heights = [mask.any(1).sum() for mask in present.cells("mask")]
    np.testing.assert_allclose(heights, 512 * 1.8 / np.array([5, 10, 20, 30, 40, 50]), atol=2)


@pytest.mark.parametrize("category", ["count-1", "count-2"])
def test_a_count_is_the_number_of_separate_objects(category):
    data = counterfactuals(category, 3, 5, maps=True)
    assert [ndimage.label(mask)[1] for mask in data.cells("mask")] == data["label"].tolist()


def test_left_and_right_are_as_the_camera_sees_them():
    beside = counterfactuals("spatial-2", 1, 10, maps=True)
    assert [centre(mask) > 256 for mask in beside.cells("mask")] == (beside["label"] == "right").tolist()
    for category, band in [("spatial-1", None), ("orientation-1", 0.1), ("orientation-2", 0.1)]:
        data = counterfactuals(category, 1, 5, maps=True)
        for image, mask, label in zip(*map(data.cells, ["image", "mask", "label"]), strict=True):
            rows = np.flatnonzero(mask.any(1))
            if band:  # The head leads the body.
                lead = centre(mask[: rows[0] + int(band * len(rows))]) - centre(mask)
            else:
                lamps = np.asarray(image).astype(int)[..., :2].sum(-1) * mask
                lamps[: rows[-1] - 90] = lamps[:, int(centre(mask)) - 40 : int(centre(mask)) + 40] = 0
                lead = centre(lamps == lamps.max()) - centre(mask)
            assert (lead > 0) == (label == "right")


def test_towns_and_so_twins_never_straddle_the_split():
    data = counterfactuals("presence-2", 10, [5, 40])
    for column in ("town", "twin"):
        assert len(set(zip(data[column], data["split"], strict=True))) == len(set(data[column]))
    assert [np.mean(data["split"] == part) for part in ("train", "val", "test")] == [0.5, 0.2, 0.3]
    assert len(set(data["weather"])) > 2 and len({image.tobytes() for image in data.cells("image")}) == len(data)
    unsplit = prepare(data.assign(split=None), "label", by="distance")
    assert (unsplit["split"][::2] == unsplit["split"][1::2]).all()


def test_a_seed_fixes_the_pictures_in_memory_and_in_a_folder(tmp_path):
    small, large = counterfactuals("spatial-1", 1, 20, seed=3), counterfactuals("spatial-1", 2, [20, 5], seed=3)
    assert small == large[:2] != counterfactuals("spatial-1", 1, 20, seed=4)
    filed = counterfactuals("spatial-1", 1, 20, seed=3, maps=True, folder=tmp_path)
    assert [open_image(path).tobytes() for path in filed["image"]] == [one.tobytes() for one in small.cells("image")]
    assert np.load(filed["mask"][0]).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["presence"], "They are presence-1"),
        (["spatial-2", 2, [5]], "from 10 m"),
        (["count-1", 2, [10, 10]], "different numbers"),
        (["count-1", 0], "at least 1"),
        (["count-1", 500], "Pass folder="),
    ],
)
def test_what_cannot_be_drawn_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        counterfactuals(*arguments)


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_mirrored_twin_flips_the_upright_picture_its_mask_and_its_label(tmp_path, in_folder):
    upright, exif = picture(12, 8, 0), Image.Exif()
    exif[274] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    mask = np.arange(96).reshape(8, 12) % 12 < 3
    data = vs.Samples(image=[tmp_path / "phone.png", upright], Label=["Left", "right"], mask=[mask, None], town="a")
    both = vs.scenes.mirrored(data, folder=tmp_path / "copies" if in_folder else None)
    assert both["label"].tolist() == ["Left", "Right", "right", "left"] and both["twin"].tolist() == [0, 0, 1, 1]
    assert np.array_equal(open_image(both.cells("image")[1]), np.asarray(upright)[:, ::-1])
    flipped = both.cells("mask")[1]
    assert np.array_equal(np.load(flipped) if in_folder else flipped, mask[:, ::-1])
    with pytest.raises(ValueError, match="label 'up'"):
        vs.scenes.mirrored(data.assign(Label="up"))


def test_a_carla_annotation_file_is_split_by_its_towns(tmp_path):
    picture(8, 8, 0).save(tmp_path / "0.png")
    row = {"image_path": "0.png", "label": 1, "distance": 5, "weather": "ClearNoon"}
    (tmp_path / "a.json").write_text(json.dumps([row | {"town": town} for town in ("Town01", "Town12", "Town15")]))
    data = vs.Samples.read(tmp_path / "a.json")
    assert data.split_by("town", test=["town15"], val="Town12")["split"].tolist() == ["train", "val", "test"]
    with pytest.raises(ValueError, match="No row has the town 'Town7'"):
        data.split_by("town", test="Town7")
    with pytest.raises(ValueError, match="both test and val"):
        data.split_by("town", test="Town15", val="Town15")
