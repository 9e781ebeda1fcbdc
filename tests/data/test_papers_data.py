"""The paper scripts' readers, on small files in the published layouts."""

import json

import h5py
import numpy as np
import pytest
from scipy.io import savemat

import dense_data
import driving_data
from support.oracle import picture


def test_nyus_own_file_gives_upright_pictures_depths_over_ten_metres_rooms_and_its_split(tmp_path):
    images, depths = np.zeros((3, 48, 64, 3), np.uint8), np.full((3, 48, 64), 2.0)
    images[:, :24, 48:, 0], depths[:, :24, 48:] = 255, 7.0
    with h5py.File(tmp_path / "nyu_depth_v2_labeled.mat", "w") as file:
        file["images"], file["depths"] = images.transpose(0, 3, 2, 1), depths.transpose(0, 2, 1)
        rooms = [file.create_dataset(name, data=[[ord(c)] for c in name], dtype="u2").ref for name in ("hall", "den")]
        file.create_dataset("scenes", data=[[rooms[0], rooms[0], rooms[1]]], dtype=h5py.ref_dtype)
    assert "split" not in dense_data.nyu(tmp_path)
    savemat(tmp_path / "splits.mat", {"testNdxs": [[3]]})
    data = dense_data.nyu(tmp_path / "nyu_depth_v2_labeled.mat")
    assert (data["group"].tolist(), data["split"].tolist()) == (["hall", "hall", "den"], ["train", "train", "test"])
    assert data["image"][0].getpixel((200, 20)) == (255, 0, 0)
    np.testing.assert_allclose(data["depth"][0][[20, 200], 200], [0.7, 0.2])


def test_a_carla_folder_is_split_by_the_papers_towns(tmp_path):
    (folder := tmp_path / "Count-1").mkdir()
    rows = []
    for number, (town, label) in enumerate([("Town01", "Two"), ("Town12", "Zero"), ("Town15", "One")]):
        picture(20, 20, number).save(folder / f"{number}.png")
        rows.append({"image_path": f"{number}.png", "label": label, "distance": 5, "weather": "Clear", "town": town})
    (folder / "annotations.json").write_text(json.dumps(rows))
    data = driving_data.carla(tmp_path, "count-1")
    assert (data["label"].tolist(), data["split"].tolist()) == ([2, 0, 1], ["train", "val", "test"])
    with pytest.raises(SystemExit, match="names count-2, and holds 0"):
        driving_data.carla(tmp_path, "count-2")
