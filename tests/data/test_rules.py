"""The rules of reading. Each refusal is followed: its own remedy, taken from its text, must give the right value."""

import base64
import json
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import vlmscope as vs
from support.oracle import picture
from vlmscope import Column, Graph, Read, tokens

CHAT = [{"role": "user", "content": "What is this?"}]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(folder, files):
    """A value of None is a picture of 80 by 80 pixels."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            picture(80, 80, 0).save(folder / name)
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def refusal(call):
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        call()
    return str(caught.value)


def keywords_in(message):
    """Each keyword that the message advises, as it would be typed."""
    value = r"\[.*?\](?=[.,] |\.$)|vs\.Column\('\w+'\)|'[^']*'|None|\d+"
    return [
        {name: eval(text, {"vs": vs})} for name, text in re.findall(rf"\b(\w+)=({value})", message.rpartition("): ")[2])
    ]


def shown(data):
    names = [[str(one).rpartition("/")[2] for one in data.pictures(row)] for row in range(len(data))]
    labels = data.columns.get("label", [None] * len(data))
    return [(" ".join(own), data.text("prompt", row), labels[row]) for row, own in enumerate(names)]


AB = {"a.png": None, "b.png": None}
REMEDIES = {
    "no header": (
        AB | {"t": "a.png\tIs it red, or not?\nb.png\tIs it blue?\n"},
        [[("a.png", "Is it red, or not?", None), ("b.png", "Is it blue?", None)]],
    ),
    "a row with no picture": (
        AB | {"t": "image,label\na.png,yes\n,no\n"},
        [[("a.png", "", "yes")], [("a.png", "", "yes"), ("", "", "no")]],
    ),
    "no pictures": ({"t": "prompt,label\nWhy?,x\n"}, [[("", "Why?", "x")]]),
    "a chat with no picture": ({"t.json": [{"messages": CHAT}]}, [[("", "What is this?", None)]]),
    "an unusual name": (AB | {"t": "bild,prompt\na.png,Why?\n"}, [[("a.png", "Why?", None)], [("", "Why?", None)]]),
    "a second picture": (
        AB | {"t": "image,other,question\n" + "a.png,,Same?\n" * 60 + "a.png,b.png,Same?\n"},
        [[("a.png", "Same?", None)] * 60 + [(last, "Same?", None)] for last in ("a.png b.png", "a.png")],
    ),
    "pictures elsewhere": ({"x/y/a.png": None, "t": "image\na.png\n"}, [[("a.png", "", None)]]),
    "sound": (
        AB | {"t.json": [{"image": "a.png", "messages": CHAT, "audios": ["a.wav"]}]},
        [[("a.png", "<image>What is this?", None)]],
    ),
    "options beside a prompt": (
        AB | {"t": "image,prompt,A,B\na.png,Which?,cat,dog\n"},
        [[("a.png", "Which?\nA. cat\nB. dog", None)], [("a.png", "Which?", None)]],
    ),
    "two lists of options": (
        AB | {"t.json": [{"image": "a.png", "question": "Which?", "options": ["x"], "old_choices": ["y"]}]},
        [[("a.png", "Which?\nA. x", None)]],
    ),
    "towns and labels": (
        {"t/rome/cat/a.png": None, "t/oslo/dog/b.png": None},
        [[("b.png", "", "dog"), ("a.png", "", "cat")]],
    ),
    "an unusual split": (
        {"t/train/cat/a.png": None, "t/holdout/dog/b.png": None},
        [[("b.png", "", "dog"), ("a.png", "", "cat")]],
    ),
    "kinds of file": (
        {"t/images/a.png": None, "t/masks/a.png": None},
        [[("a.png", "", "images"), ("a.png", "", "masks")]],
    ),
}


@pytest.mark.parametrize("case", REMEDIES)
def test_every_remedy_that_a_refusal_names_gives_its_right_value(folder, case):
    files, expected = REMEDIES[case]
    write(folder, files)
    source = "t.json" if "t.json" in files else "t"
    remedies = keywords_in(refusal(lambda: vs.Samples.read(source)))
    assert [shown(vs.Samples.read(source, **remedy)) for remedy in remedies] == expected


@pytest.mark.parametrize("text", ["C'è un gatto?", "blå", "città", "5 µm", "café", "Müller", "5 €"])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_file_with_one_accented_letter_is_read_right_or_asked_about(folder, text, rows):
    write(folder, AB)
    (folder / "t.csv").write_bytes(("image,prompt\n" + f"a.png,{text}\n" * rows).encode("cp1252"))
    try:
        prompts = [vs.Samples.read("t.csv").text("prompt", 0)]
    except ValueError as error:
        assert text not in ("café", "Müller")
        prompts = [vs.Samples.read("t.csv", **one).text("prompt", 0) for one in keywords_in(str(error))]
    assert text in prompts


def test_no_root_is_advised_where_none_could_help(folder):
    write(folder, AB | {"some.csv": "image\na.png\ngone.png\n", "absolute.csv": "image\n/nowhere/a.png\n"})
    assert not any(
        "root" in refusal(lambda name=name: vs.Samples.read(name)).replace(str(folder), "")
        for name in ("some.csv", "absolute.csv")
    )


@pytest.mark.parametrize("name", ["settings.yaml", "notes.xml"])
def test_a_file_that_is_no_table_is_refused(folder, name):
    write(folder, {name: "prompt: a\nlabel: b\n"})
    assert "is not a table" in refusal(lambda: vs.Samples.read(name, prompt="What?"))


@pytest.mark.parametrize(
    ("table", "prompt"),
    [
        ("image,question,choice_a,choice_b\na.png,Which?,cat,dog\n", "Which?\nA. cat\nB. dog"),
        ("image,question,Option 2,Option 1\na.png,Which?,dog,cat\n", "Which?\nA. cat\nB. dog"),
        ("image,question,candidates\na.png,Which?,\"['cat', 'dog']\"\n", "Which?\nA. cat\nB. dog"),
        ("image,question,choices\na.png,Which?,['cat' 'dog']\n", "Which?\nA. cat\nB. dog"),
        ("image,question,A,B\na.png,Price?,1.50,2\nb.png,How many?,3,4.25\n", "Price?\nA. 1.50\nB. 2"),
        ("image,question,A,B\na.png,,cat,dog\nb.png,Which?,cat,dog\n", ""),
        ("image,text\na.png,STOP\nb.png,EXIT\n", ""),
        ("image,text\na.png,Describe the sign.\n", "Describe the sign."),
        ("image,mask,coco_url,question\na.png,b.png,http://127.0.0.1/a.png,Why?\n", "Why?"),
    ],
)
def test_the_prompt_has_the_question_and_its_options_as_they_were_typed(folder, table, prompt):
    write(folder, AB | {"t.csv": table})
    assert vs.Samples.read("t.csv").text("prompt", 0) == prompt


def test_a_prompt_takes_columns_by_name_and_keeps_other_braces(folder):
    write(folder, AB | {"t.csv": "image,Caption,price\na.png,a {cat},1.50\nb.png,a dog,3\n"})
    data = vs.Samples.read("t.csv", prompt='Is {caption} at {Price}? Say {"a": 1} or {{yes}}.')
    assert data.cells("prompt") == tuple(
        f'Is {x}? Say {{"a": 1}} or {{yes}}.' for x in ("a {cat} at 1.50", "a dog at 3")
    )
    assert data["price"].tolist() == [1.5, 3] and data["price"].dtype == float
    direct = vs.Samples(image="a.png", prompt="See {caption}?", caption=["a {cat}", "a dog"])
    assert (
        direct.cells("prompt") == data.assign(prompt="See {caption}?").cells("prompt") == ("See a {cat}?", "See a dog?")
    )
    assert "write {{captoin}}" in refusal(lambda: data.assign(prompt="See {captoin}?"))


def test_decimal_commas_show_what_a_point_is_whatever_the_separator(folder):
    write(folder, AB | {"de.tsv": "image\tn\tx\na.png\t1.500\t5,5\n", "en.tsv": "image\tn\tx\na.png\t1.500\t1,200\n"})
    assert [vs.Samples.read(name).cells("n") for name in ("de.tsv", "en.tsv")] == [(1500,), (1.5,)]


def test_a_column_of_lists_reaches_results_and_stores_as_text(encoder, tmp_path):
    data = vs.Samples(image=[picture(8, 8, 0)] * 2, answers=[["é", "b"], None], notes={"a": 1})
    for store in (None, tmp_path):
        read = encoder.model.run(Graph(x=Read("vision.0", tokens.cls)), data, store=store)["x"]
        assert json.loads(read["answers"].values[0]) == ["é", "b"] and json.loads(read["notes"].values[1]) == {"a": 1}


def cells_in(model, data, selector):
    """The tiny ViT has 4 by 4 patches, after its CLS token."""
    read = model.run(Graph(x=Read("vision.0", selector)), data)["x"]
    return [(row[row > 0] - 1).tolist() for row in read["position"].broadcast_like(read[..., 0]).values]


TOP_LEFT = [0, 1, 4, 5]


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([20, 20, 40, 40], {"xyxy": [5], "xywh": [5, 6, 9, 10], "cxcywh": TOP_LEFT}),
        ([0.3, 0.3, 0.5, 0.5], {"xyxy": [5], "xywh": [5, 6, 9, 10], "cxcywh": TOP_LEFT}),
        ([250, 250, 500, 500], {"xyxy": [5], "xywh": [5, 6, 9, 10], "cxcywh": TOP_LEFT}),
    ],
)
def test_boxes_that_fit_several_formats_are_asked_about(encoder, box, expected):
    data = vs.Samples(image=picture(80, 80, 0), box=[box])
    advised = keywords_in(refusal(lambda: cells_in(encoder.model, data, tokens.box(Column("box")))))
    scale = advised.pop(0) if "scale" in advised[0] else {}
    found = {
        one["format"]: cells_in(encoder.model, data, tokens.box(Column("box"), **one, **scale))[0] for one in advised
    }
    assert found == expected
    assert cells_in(encoder.model, data, tokens.box(box, corners=True, **scale)) == [expected["xyxy"]]


def test_the_whole_column_settles_the_format_and_other_boxes_lose_a_recorded_one(encoder):
    data = vs.Samples(image=picture(80, 80, 0), box=[[20, 20, 40, 40], [60, 0, 20, 20]])
    assert cells_in(encoder.model, data, tokens.box(Column("box"))) == [[5, 6, 9, 10], [3]]
    recorded = data[0].assign(box_format="xyxy")
    assert cells_in(encoder.model, recorded, tokens.box(Column("box"))) == [[5]]
    assert "box_format" not in recorded.assign(box=[[1, 2, 3, 4]])


def test_in_a_large_picture_pixels_and_thousandths_are_told_apart_by_the_user(encoder):
    data = vs.Samples(image=Image.new("RGB", (2000, 2000)), box=[[0, 0, 500, 500]])
    advised = keywords_in(refusal(lambda: cells_in(encoder.model, data, tokens.box(Column("box"), format="xyxy"))))
    assert [cells_in(encoder.model, data, tokens.box(Column("box"), format="xyxy", **one)) for one in advised] == [
        [[0]],
        [TOP_LEFT],
    ]


def labelme(**more):
    shape = {"label": "kite", "points": [[4, 4], [44, 44]], "shape_type": "rectangle"}
    return {"version": "5", "shapes": [shape], "imagePath": "a.jpg", "imageHeight": 80, "imageWidth": 80} | more


CORNERS = "<xmin>4</xmin><ymin>4</ymin><xmax>44</xmax><ymax>44</ymax>"
ANNOTATED = {
    "YOLO": {
        "t/images/val/a.jpg": None,
        "t/labels/val/a.txt": "1 0.3 0.3 0.5 0.5",
        "t/data.yaml": "names: [drum, kite]",
    },
    "Pascal VOC": {
        "t/JPEGImages/a.jpg": None,
        "t/SegmentationClass/a.png": None,
        "t/Annotations/a.xml": "<annotation><filename>a.jpg</filename><size><width>80</width><height>80</height></size>"
        f"<object><name>kite</name><bndbox>{CORNERS}</bndbox></object></annotation>",
    },
    "LabelMe": {"t/a.jpg": None, "t/a.json": labelme()},
    "LabelMe, embedded": {"a.jpg": None},
}


@pytest.mark.parametrize("name", ANNOTATED)
def test_other_annotations_are_refused_with_a_conversion_that_works(folder, encoder, name):
    write(folder, ANNOTATED[name])
    if "embedded" in name:
        write(folder, {"t/a.json": labelme(imageData=base64.b64encode((folder / "a.jpg").read_bytes()).decode())})
    files = [file for file in (folder / "t").rglob("*") if file.suffix in (".yaml", ".txt", ".xml", ".json")]
    (message,) = {refusal(lambda source=source: vs.Samples.read(source)) for source in ["t", *files]}
    assert name.partition(",")[0] in message
    exec(message.partition("\n\n")[2], names := {"vs": vs})
    assert names["data"].cells("category") == ("kite",)
    assert cells_in(encoder.model, names["data"], tokens.box(Column("bbox"))) == [TOP_LEFT]


def test_a_panoptic_file_gives_the_photograph_and_each_segment(folder, encoder):
    segments = [
        {"id": 7, "category_id": 3, "bbox": [0, 0, 40, 40]},
        {"id": 8, "category_id": 3, "bbox": [20, 20, 40, 40]},
    ]
    document = {
        "images": [{"id": 1, "file_name": "1.jpg"}],
        "annotations": [{"image_id": 1, "file_name": "1.png", "segments_info": segments}],
        "categories": [{"id": 3, "name": "kite"}],
    }
    write(folder, {"photos/1.jpg": None, "masks/1.png": None, "t.json": document})
    (remedy,) = keywords_in(refusal(lambda: vs.Samples.read("t.json")))
    data = vs.Samples.read("t.json", **remedy, label=Column("category"))
    assert shown(data) == [("1.jpg", "", "kite")] * 2
    assert cells_in(encoder.model, data, tokens.box(Column("bbox"))) == [TOP_LEFT, [5, 6, 9, 10]]


def test_a_second_table_is_joined_by_its_key_or_refused(folder):
    data = vs.Samples(image="a.png", id=[2, 1], kind=["x", "y"])
    labels = pd.DataFrame({"ID": [1, 3, 2], "truth": ["yes", None, "no"], "kind": ["y", "z", "x"]})
    assert data.join(labels).cells("truth") == ("no", "yes")
    for other, message in [
        (labels[:2], "no row with the id 2"),
        (labels.assign(ID=1), "several rows"),
        (labels.assign(kind="q"), "'kind'"),
    ]:
        assert message in refusal(lambda other=other: data.join(other))


def test_a_notebook_shows_the_pictures_the_prompts_and_where_they_came_from(folder):
    write(folder, AB | {"t.csv": "Img,Query,A,B\na.png,Is it <b>?,cat,dog\n"})
    view = vs.Samples.read("t.csv")[:1]._repr_html_()
    assert all(part in view for part in ("from img", "from query, a, b", "Is it &lt;b&gt;?\nA. cat"))
    thumbnail = base64.b64decode(re.search(r'base64,([^"]+)', view)[1])
    (folder / "seen.jpg").write_bytes(thumbnail)
    assert np.abs(np.asarray(Image.open("seen.jpg"), float) - np.asarray(picture(80, 80, 0))).mean() < 20


@pytest.mark.parametrize("declared", [True, False])
def test_a_workbook_with_a_stray_cell_is_refused(folder, declared):
    book = openpyxl.Workbook()
    book.active.append(["image"])
    book.active["XFD1048576" if declared else "CZ60000"] = "x"
    book.save("a.xlsx")
    with zipfile.ZipFile("a.xlsx") as whole, zipfile.ZipFile("b.xlsx", "w") as changed:
        for name in whole.namelist():
            changed.writestr(
                name, whole.read(name) if declared else re.sub(rb"<dimension [^>]*>", b"", whole.read(name))
            )
    assert "past the limit of 5,000,000 cells" in refusal(lambda: vs.Samples.read("b.xlsx"))


@pytest.mark.parametrize("depth", [60, 100_000])
def test_deeply_nested_json_is_refused(folder, depth):
    write(folder, {"t.json": '[{"image": "a.png", "x": ' + "[" * depth + "]" * depth + "}]"})
    assert "limit of 50 levels" in refusal(lambda: vs.Samples.read("t.json"))
