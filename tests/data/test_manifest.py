import json

import numpy as np
import pytest
from PIL import ExifTags, Image

import vlmscope as vs
from support.oracle import picture
from vlmscope.data.images import image_size, open_image

CLEAN = "image,label,distance,code\nphotos/a.png,None,5.5,01\nphotos/b.png,No,20,2\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in "ab":
        picture(8, 8, 0).save(tmp_path / "photos" / f"{name}.png")
    return tmp_path


def read(folder, text, name="labels.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return vs.Samples.read(folder / name, **options)


def test_cells_keep_their_meaning(folder):
    assert read(folder, CLEAN).columns == {
        "image": (str(folder / "photos/a.png"), str(folder / "photos/b.png")),
        "label": ("None", "No"),
        "distance": (5.5, 20),
        "code": ("01", "2"),
    }


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace("5.5", "5,5"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("image,label", "Image Path, LABEL "),
        CLEAN.replace(",", " , ").replace("/", "\\"),
        "My pictures, 2026\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        "Images\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",,\n"),
    ],
)
def test_a_manifest_as_people_save_it_reads_like_a_clean_one(folder, text):
    assert read(folder, text) == read(folder, CLEAN)


def test_numbers_written_as_json_text_are_numbers(folder):
    assert read(folder, '[{"image": "photos/a.png", "depth": "5.5"}]', "m.json").cells("depth") == (5.5,)


def test_json_and_json_lines_take_several_images_or_none(folder):
    rows = [{"Image": ["photos/a.png", "photos/b.png"], "prompt": "Same?"}, {"image": None, "prompt": "Hello"}]
    data = read(folder, json.dumps(rows), "m.json", without_picture="keep")
    assert data == read(folder, "\n".join(map(json.dumps, rows)) + "\n\n", "m.jsonl", without_picture="keep")
    assert [len(data.pictures(row)) for row in range(2)] == [2, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bild,label\nphotos/a.png,1\n", r"'bild' seems to hold pictures.*image=vs.Column\('bild'\)"),
        ("image,label\n", "no rows"),
        ("image,label,Label\nphotos/a.png,1,2\n", "more than one column named 'label'"),
        ("image,prompt\nphotos/a.png,Well, is it?\n", "line 2, has 3 cells"),
        ('image,label\nphotos/a.png,"yes\nphotos/b.png,no\n', "quote"),
        (bytes(range(256)) * 3, "cannot be read as text"),
        ("image\nlabels.csv\n", "Cannot read the image"),
    ],
)
def test_an_unclear_manifest_is_refused_with_its_cause(folder, text, message):
    with pytest.raises(ValueError, match=message):
        read(folder, text)


def test_subfolders_name_the_split_and_label(tmp_path):
    for name in ["train/cat/1.JPG", "test/dog/2.png", "test/dog/.hidden.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture(8, 8, 0).save(tmp_path / name)
    data = vs.Samples.read(tmp_path, prompt="Which?")
    assert (data.cells("split"), data.cells("label"), data.cells("prompt")) == (
        ("test", "train"),
        ("dog", "cat"),
        ("Which?",) * 2,
    )


def test_scalars_repeat_and_rows_can_be_taken():
    data = vs.Samples(image=np.zeros((4, 4, 3), np.uint8), prompt=["a", "b", "c"], n=np.arange(3))
    assert data[data["n"] > 0].cells("prompt") == ("b", "c")
    assert data[[2, 0]]["N"].tolist() == [2, 0]
    with pytest.raises(ValueError, match="equally long"):
        vs.Samples(image=["a.png"], prompt=["a", "b"])


def test_a_phone_photograph_is_turned_upright(tmp_path):
    upright, exif = picture(30, 20, 0), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    assert image_size(tmp_path / "a.png") == (30, 20)
    assert np.array_equal(open_image(tmp_path / "a.png"), upright)


def test_deep_and_transparent_images_look_as_they_do_in_a_viewer():
    assert open_image(Image.fromarray(np.full((2, 2), 0x8000, np.uint16))).getpixel((0, 0)) == (128, 128, 128)
    assert open_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_drawn_twins_differ_only_where_the_pedestrian_stands():
    scenes = vs.scenes.pedestrians(3, seed=5)
    assert scenes == vs.scenes.pedestrians(3, seed=5) != vs.scenes.pedestrians(3, seed=6)
    for twin in range(3):
        pair = scenes[scenes["twin"] == twin]
        ys, xs = np.nonzero(np.any(np.not_equal(*map(np.asarray, pair.cells("image"))), axis=-1))
        assert np.ptp(ys) == pytest.approx(512 * 1.8 / pair["distance"][0], rel=0.1)
        assert np.ptp(xs) < np.ptp(ys) / 2
