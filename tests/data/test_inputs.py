"""Data as researchers bring it: tables of other libraries, chats, URLs, and photographs as devices save them."""

import base64
import http.server
import io
import json
import threading

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

import vlmscope as vs
from support.oracle import picture
from support.subjects import shared
from vlmscope import Graph, Read, ops, tokens
from vlmscope.data.images import open_image

LABELS = ["None", "01"]
MEAN = Graph(x=Read("vision.1", tokens.visual, ops.Mean()))


def encoded(image, kind="png", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def pixels(data):
    return [[np.asarray(open_image(one)).tolist() for one in data.pictures(row)] for row in range(len(data))]


@pytest.fixture
def files(tmp_path):
    for n in range(2):
        picture(8, 6, n).save(tmp_path / f"{n}.png")
    return vs.Samples(image=[str(tmp_path / f"{n}.png") for n in range(2)], label=LABELS, age=[3, None])


def test_a_frame_and_its_parquet_file_read_like_a_manifest(files, tmp_path, monkeypatch):
    rows = {"File Name": ["0.png", None, ".\\1.png"], "LABEL": ["None", None, "01"], "age": [3, np.nan, np.nan]}
    pd.DataFrame(rows, index=[7, 3, 5]).to_parquet(tmp_path / "a.parquet")
    assert vs.Samples.read(tmp_path / "a.parquet").columns == files.columns
    monkeypatch.chdir(tmp_path)
    for table in (pd.DataFrame(rows), pd.DataFrame(rows).set_index("LABEL"), pd.DataFrame(rows).convert_dtypes()):
        assert vs.Samples.read(table).columns == files.columns


def test_a_dataset_and_its_parquet_file_keep_class_names_and_embedded_pictures(files, tmp_path, encoder):
    kinds = {"img": datasets.Image(), "label": datasets.ClassLabel(names=LABELS)}
    rows = {"img": [picture(8, 6, 1), picture(8, 6, 0)], "label": [1, 0]}
    dataset = datasets.Dataset.from_dict(rows, datasets.Features(kinds)).select([1, 0])
    dataset.to_parquet(tmp_path / "a.parquet")
    for data in map(vs.Samples.read, [dataset, tmp_path / "a.parquet"]):
        assert pixels(data) == pixels(files) and data["label"].tolist() == LABELS
        stored = encoder.model.run(MEAN, data, store=tmp_path / "store")["x"]
        encoder.assert_same(stored.values, encoder.model.run(MEAN, files)["x"].values)
    with pytest.raises(TypeError, match=r"one of its splits, \['train'\]"):
        vs.Samples.read(datasets.DatasetDict(train=dataset))


def test_a_datasets_mask_selects_tokens(encoder, tmp_path):
    picture(32, 32, 0).save(tmp_path / "a.png")
    rows = {"path": [str(tmp_path / "a.png")], "mask": [Image.fromarray(np.tile(np.arange(32) < 16, (32, 1)))]}
    data = vs.Samples.read(datasets.Dataset.from_dict(rows))
    found = encoder.model.run(Graph(a=Read("vision.0", tokens.mask("mask")), b=Read("vision.0", tokens.left())), data)
    np.testing.assert_array_equal(found["a"], found["b"])


def said(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def test_a_chat_gives_the_inputs_that_the_processor_makes_of_it():
    model, first, second = shared("idefics3").model, picture(40, 40, 0), picture(60, 30, 1)
    chat = [
        said("system", "Be brief."),
        said("user", {"type": "image", "image": first}, "What is this?"),
        said("assistant", "A cat."),
        said("user", "And", {"type": "image", "image": second}, "this?"),
    ]
    expected = model.processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    found = model.encode(vs.Samples.read(chat))
    for name in ("input_ids", "pixel_values"):
        torch.testing.assert_close(found[name], expected[name])

    other = [said("system", "Describe the dog at length."), *chat[1:], said("assistant", "A dog.")]
    data = vs.Samples.read([chat, other])
    assert data.cells("response") == (None, "A dog.")
    counts = model.token_table("llm.0", data.assign(response=None)).groupby("sample").size()
    assert counts[0] == found["input_ids"].shape[1] < counts[1]


def test_the_common_chat_files_read_alike(files, tmp_path):
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "0.png").read_bytes()).decode()
    llava = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Yes"}]
    answer = {"role": "assistant", "content": "Yes"}
    for row in [
        {"image": "0.png", "conversations": llava},
        {"images": ["0.png"], "prompt": [said("user", {"type": "image"}, "What?")], "completion": [answer]},
        {"images": ["0.png"], "messages": [said("user", {"type": "image"}, "What?"), answer]},
        {"image": "0.png", "messages": [{"role": "user", "content": "What?"}, answer]},
        {"messages": [said("user", {"type": "image", "path": "0.png"}, "What?"), answer]},
        {"messages": [said("user", {"type": "image_url", "image_url": {"url": url}}, "What?"), answer]},
    ]:
        (tmp_path / "chats.jsonl").write_text(json.dumps(row | {"label": "a"}))
        data = vs.Samples.read(tmp_path / "chats.jsonl")
        if "conversations" in row:
            pd.DataFrame([row | {"image": str(tmp_path / "0.png"), "label": "a"}]).to_parquet(tmp_path / "c.parquet")
            assert vs.Samples.read(pd.read_parquet(tmp_path / "c.parquet")).columns == data.columns
        assert pixels(data) == pixels(files[0]) and data._texts(0) == ((), "<image>What?", "Yes") and "label" in data


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([said("tool", "x")], "role 'tool'"),
        ([said("user", {"type": "video"})], "mark a video without giving it"),
        ([said("user", {"type": "image"})], "mark 1 images"),
        ([said("system", "x")], "must end with the user"),
    ],
)
def test_an_unclear_chat_is_refused_with_its_row(chat, message):
    with pytest.raises(ValueError, match=f"sample 1: .*{message}"):
        vs.Samples.read([[said("user", "Hello")], chat])


def test_a_url_is_fetched_only_when_asked_and_only_once(files, tmp_path, encoder):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *given):
            super().__init__(*given, directory=tmp_path)

        def log_request(self, *_):
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{n}.png" for n in range(3)]
        dataset = datasets.Dataset.from_dict({"image": urls}).cast_column("image", datasets.Image())
        for source in (dataset, pd.DataFrame({"image": urls}), [said("user", {"type": "image", "url": urls[0]})]):
            with pytest.raises(ValueError, match=r"is a URL.*download_to"):
                vs.Samples.read(source)
        with pytest.raises(ValueError, match="is a URL"):
            encoder.model.run(MEAN, vs.Samples(image=urls))
        assert not asked
        with pytest.raises(ValueError, match=r"sample 2: Cannot download.*404"):
            vs.Samples.read(dataset, download_to=tmp_path / "fetched")
        assert pixels(vs.Samples.read(dataset.select([0, 1]), download_to=tmp_path / "fetched")) == pixels(files)
        assert sorted(asked) == ["/0.png", "/1.png", "/2.png"]
        server.shutdown()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "png"), ("P", "gif"), ("RGBA", "webp"), ("CMYK", "jpeg"), ("LA", "png"), ("I;16", "png"), ("I;16B", "tiff")],
)
def test_every_colour_mode_shows_the_same_grey(mode, kind):
    grey = Image.new(mode, (8, 8), 102 * 257) if "16" in mode else Image.new("RGB", (8, 8), (102,) * 3).convert(mode)
    np.testing.assert_allclose(open_image(encoded(grey, kind)), np.full((8, 8, 3), 102), atol=2)


def phone(folder, name, tag):
    """A photograph whose upright top left corner is white, with a mask of it as stored and as shown."""
    exif, corner = Image.Exif(), Image.new("L", (64, 32))
    corner.paste(255, (0, 0, 16, 16))
    exif[274] = {6: 8, 8: 6}.get(tag, tag)
    stored = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(corner, exif=exif))))
    exif[274] = tag
    stored.save(folder / f"{name}.jpg", exif=exif)
    stored.save(folder / f"{name}-tagged.png", exif=exif)
    Image.fromarray(np.asarray(stored)).save(folder / f"{name}-stored.png")
    corner.save(folder / f"{name}-shown.png")
    return str(folder / f"{name}.jpg")


@pytest.mark.parametrize("tag", range(1, 9))
def test_masks_and_boxes_stay_on_what_a_rotated_photograph_shows(tmp_path, encoder, tag):
    masks = [str(tmp_path / f"a-{kind}.png") for kind in ["shown", "tagged", "stored"][: 2 + (tag > 4)]]
    data = vs.Samples.read(pd.DataFrame({"image": phone(tmp_path, "a", tag), "mask": masks}))
    assert np.asarray(open_image(data.pictures(0)[0]))[:14, :14].min() > 200
    reads = Graph(mask=Read("vision.0", tokens.mask("mask")), box=Read("vision.0", tokens.box(0, 0, 0.25, 0.5)))
    found = encoder.model.run(reads, data)
    np.testing.assert_array_equal(found["mask"]["position"], found["box"]["position"])


def test_masks_whose_rotation_cannot_be_told_are_refused(tmp_path):
    images = [phone(tmp_path, "a", 6), phone(tmp_path, "b", 3)]
    with pytest.raises(ValueError, match=r"column 'mask', the map of sample 0 ignores.*sample 1 may too"):
        vs.Samples.read(pd.DataFrame({"image": images, "mask": [name[:-4] + "-stored.png" for name in images]}))


def test_every_bad_file_is_listed_before_the_model_runs(tmp_path, idle):
    whole = encoded(picture(200, 200, 0), "jpeg")
    for name, content in {"good.jpg": whole, "cut.jpg": whole[: len(whole) // 2], "a.heic": b"ftypheic"}.items():
        (tmp_path / name).write_bytes(content)
    Image.new("1", (15_000, 15_000)).save(tmp_path / "huge.png")
    names = ["good.jpg", "cut.jpg", "gone.jpg", "a.heic", "huge.png"]
    listing = r"(?s)4 of 5.*1: .*truncated.*2: .*not exist.*3: .*a.heic.*4: .*limit of 178956970 pixels"
    with pytest.raises(ValueError, match=listing):
        idle.model.run(MEAN, vs.Samples(image=[tmp_path / name for name in names], prompt="?"))
    with pytest.raises(FileNotFoundError, match=r"(?s)column 'mask'.*2 of 2.*x\.png.*y\.png"):
        idle.model.token_labels("vision.0", vs.Samples(image=tmp_path / "good.jpg", mask=["x.png", "y.png"]), "mask")


def test_a_huge_prompt_is_refused_without_being_tokenised(idle):
    with pytest.raises(ValueError, match=r"characters, past this model's context of \d+ tokens"):
        idle.model.run(MEAN, idle.data[0].assign(prompt="cat " * 10**7))


def test_a_probe_keeps_copies_of_a_picture_on_one_side(tmp_path, encoder):
    for n in range(20):
        picture(8, 8, n % 10).save(tmp_path / f"{n}.png")
    data = vs.Samples(image=[tmp_path / f"{n}.png" for n in range(20)], label=[0, 1] * 10)
    acts = encoder.model.run(MEAN, data)["x"]
    split = vs.fit_probes(acts, "label", shuffles=0).split
    assert split[:10] == split[10:]
    with pytest.raises(ValueError, match=r"Samples \[0, 1, 10, 11\].*copies of one picture.*both train and test"):
        vs.fit_probes(acts, "label", ["train"] * 10 + ["test"] * 10, np.arange(20) // 2)
    assert vs.fit_probes(acts, "label", ["train"] * 10 + ["test"] * 10, "sample", shuffles=0).split[10] == "test"


def test_a_sideways_tiff_has_the_size_that_it_is_shown_at(tmp_path):
    picture(8, 4, 0).save(tmp_path / "a.tif", tiffinfo={274: 6})
    assert vs.Samples(image=tmp_path / "a.tif").image_sizes() == [(open_image(tmp_path / "a.tif").size,)]


def test_what_is_not_a_history_or_a_prompt_is_refused(idle):
    for columns in ({"history": [[["What is it?", "A cat."]]]}, {"prompt": [[said("user", "What?")]]}):
        with pytest.raises((ValueError, TypeError), match=r"turn of history|is not text"):
            idle.model.run(MEAN, idle.data[0].assign(**columns))


def test_notebook_views_show_the_contents_and_escape_them(vlm):
    data = vs.Samples(image=[picture(8, 8, n) for n in range(12)], prompt="What?", label=["<b>", "a"] * 6)
    graph = Graph(vs.Edit("llm.0", tokens.last, ops.Zero()), **{"<b>": Read("llm.*", tokens.all, ops.Mean())})
    results = vlm.model.run(graph, data)
    views = {"12 samples": data, "Zero()": graph, "site: 4": results, "llm.3": vs.fit_probes(results["<b>"], "label")}
    for content, value in views.items():
        assert content in value._repr_html_() and "&lt;b&gt;" in value._repr_html_()
    assert "llm.3.pattern" in vlm.model._repr_html_()
