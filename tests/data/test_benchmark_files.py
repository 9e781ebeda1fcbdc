"""Benchmarks' files in the forms in which they are published, and tables as spreadsheets save them."""

import base64
import io
import json

import numpy as np
import pandas as pd
import pillow_heif
import pytest
import torch
from PIL import Image

import vlmscope as vs
from support.oracle import picture
from support.subjects import shared
from vlmscope import Column, Graph, Read, tokens
from vlmscope.data.images import open_image

ANSWER = Graph(answer=Read("logits", tokens.last))
QUESTIONS = ("Is there a fork?", "Is there a kite?")


def shown(data):
    """For each row, the seeds of the pictures that the model would get."""
    known = {picture(12, 10, seed).tobytes(): seed for seed in range(4)}
    return [[known[open_image(one).tobytes()] for one in data.pictures(row)] for row in range(len(data))]


def saved(folder, *names, first=0):
    for seed, name in enumerate(names, first):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(12, 10, seed).save(folder / name)


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return vs.Samples.read(folder / name, **options)


def in_base64(image):
    image.save(buffer := io.BytesIO(), "png")
    return base64.b64encode(buffer.getvalue()).decode()


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path, "0.png", "1.png")
    return tmp_path


def test_pope_is_json_lines_in_a_json_file_with_its_pictures_elsewhere(tmp_path):
    saved(tmp_path, "val/0.png", "val/1.png")
    rows = [{"question_id": n, "image": f"{1 - n}.png", "text": QUESTIONS[n], "label": "no"} for n in range(2)]
    text = "\n".join(map(json.dumps, rows))
    for root in ("val", tmp_path / "val"):
        data = read(tmp_path, "pope.json", text, root=root)
        assert shown(data) == [[1], [0]] and data.cells("prompt") == data.cells("text") == QUESTIONS
    with pytest.raises(FileNotFoundError, match=r"Pass root='.*val'"):
        read(tmp_path, "pope.json", text)


@pytest.mark.parametrize("header", ["img,question", "Image Name,Problem", "Img Path,Query", "photo,instruction"])
def test_the_usual_names_reach_the_model(folder, vlm, header):
    data = read(folder, "a.csv", f"{header}\n0.png,A cat.\n1.png,What is this?\n")
    clean = vs.Samples(image=[folder / "0.png", folder / "1.png"], prompt=["A cat.", "What is this?"])
    direct = vs.Samples(**dict(zip(header.split(","), clean.columns.values(), strict=True)))
    for given in (data, direct):
        for name, expected in vlm.model.encode(clean).items():
            torch.testing.assert_close(vlm.model.encode(given)[name], expected)


def test_any_other_column_is_named_or_else_refused_by_its_name(folder):
    text = f"Fragebogen\nBild;Frage;Antwort\n0.png;{QUESTIONS[0]};ja\n1.png;{QUESTIONS[1]};nein\n"
    with pytest.raises(ValueError, match=r"image=vs.Column\('bild'\)"):
        read(folder, "a.csv", text, prompt="What?")
    with pytest.raises(ValueError, match=r"prompt=vs.Column\('frage'\)"):
        read(folder, "a.csv", text, image=Column("Bild"))
    data = read(folder, "a.csv", text, image=Column("Bild"), prompt=Column("Frage"), label=Column("antwort"))
    assert (shown(data), data.cells("prompt"), data.cells("label")) == ([[0], [1]], QUESTIONS, ("ja", "nein"))
    assert data.assign(prompt=Column("label")).cells("prompt") == ("ja", "nein")
    assert shown(read(folder, "a.csv", text, image=None, prompt=Column("frage"))) == [[], []]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,image_2,prompt\n0.png,1.png,Same?\n", r"image=\[vs.Column\('image'\), vs.Column\('image_2'\)\]"),
        ("image,prompt,question\n0.png,Answer briefly.,Is it red?\n", r"prompt=vs.Column\('question'\)"),
        ("image,text,frage\n0.png,A caption.,Is it red?\n", r"prompt=vs.Column\('frage'\)"),
        ("image_id,prompt\n0,Is it red?\n", "'image_id'.*root="),
        ("video,video_2,prompt\na.mp4,b.mp4,What?\n", "'video_2'"),
        ("image,sound,prompt\n0.png,a.wav,What?\n", "'sound'"),
    ],
)
def test_a_table_with_an_input_that_would_go_unused_is_refused(folder, text, message):
    with pytest.raises(ValueError, match=message):
        read(folder, "a.csv", text)


def test_columns_given_one_by_one_are_held_to_the_same(folder):
    image = folder / "0.png"
    for make, message in [
        (lambda: vs.Samples(prompt="What?", film="a.mp4", image=None), "'film'"),
        (lambda: vs.Samples(image=image, prompt="What?").assign(video=[[image]]), "need their rate"),
        (lambda: vs.Samples(prompt="What?", bild=image), "'bild' seems to hold pictures"),
        (lambda: vs.Samples(image=image, frage="Was?"), "'frage' seems to hold questions"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_several_columns_and_a_keyword_can_give_the_pictures(folder):
    both = [Column("image_1"), Column("image_2")]
    assert shown(read(folder, "a.csv", "image_1,image_2\n1.png,0.png\n1.png,\n", image=both)) == [[1, 0], [1]]
    text = "label,colour\na,red\nb,blue\n"
    assert shown(read(folder, "a.csv", text, image=[folder / "1.png", picture(12, 10, 2)])) == [[1], [2]]
    assert shown(read(folder, "a.csv", text, image=["1.png", "0.png"], root=folder)) == [[1], [0]]


def test_vlmevalkit_has_bare_base64_pointers_and_options(tmp_path):
    large = Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8))
    first, second = (in_base64(picture(12, 10, seed)) for seed in range(2))
    table = {"index": [7, 1000007, 8, 9], "question": 'Which "pet",\nif any?', "hint": [None, "Look.", None, None]}
    table |= {"A": "cat", "B": "dog", "C": [None, "1", None, None], "answer": "A", "image_path": "gone.jpg"}
    pd.DataFrame(table | {"image": [first, "7", [second, first], in_base64(large)]}).to_csv(
        tmp_path / "a.tsv", sep="\t", index=False
    )
    data = vs.Samples.read(tmp_path / "a.tsv")
    assert shown(data[:3]) == [[0], [0], [1, 0]] and np.array_equal(open_image(data.pictures(3)[0]), large)
    assert data.cells("prompt")[:2] == (
        'Which "pet",\nif any?\nA. cat\nB. dog',
        'Look.\nWhich "pet",\nif any?\nA. cat\nB. dog\nC. 1',
    )


def test_mmvp_and_whatsup_name_their_pictures_by_number(tmp_path):
    saved(tmp_path, "mmvp/1.png", "mmvp/2.png", "coco/COCO_val2014_000000000042.png", "coco/000000000007.png")
    text = "Index,Question,Options,Correct Answer\n2,Open?,(a) Yes (b) No,(a)\n1,Open?,(a) Yes (b) No,(b)\n"
    with pytest.raises(ValueError, match=r"'index'.*root="):
        read(tmp_path, "q.csv", text)
    data = read(tmp_path, "q.csv", text, root="mmvp")
    assert shown(data) == [[1], [0]] and data.cells("prompt")[0] == "Open?\n(a) Yes (b) No"
    data = read(tmp_path, "w.json", json.dumps([[7, "on", "under"], [42, "left", "right"]]), root="coco")
    assert shown(data) == [[3], [2]] and data.cells("caption_options") == (["on", "under"], ["left", "right"])


def test_clevr_vqa_and_gqa_wrap_their_questions_each_in_its_own_way(tmp_path):
    saved(tmp_path, "val/CLEVR_val_000000.png", "val/COCO_val2014_000000000042.png", "val/n161313.png")
    program = [{"function": "scene", "inputs": []}]
    clevr = {"image_index": 0, "image_filename": "CLEVR_val_000000.png", "question": "Any?", "program": program}
    vqa = {
        "info": {},
        "license": {},
        "data_type": "mscoco",
        "questions": [{"image_id": 42, "question": "Any?", "question_id": 7}],
    }
    gqa = {"201307251": {"semantic": program, "imageId": "n161313", "question": "Any?", "answer": "no", "types": {}}}
    for seed, document in enumerate([{"info": {"split": "val"}, "questions": [clevr]}, vqa, gqa]):
        data = read(tmp_path, "a.json", json.dumps(document), root="val")
        assert shown(data) == [[seed]] and data.cells("prompt") == ("Any?",)
    answers = {"info": {}, "annotations": [{"question_id": 7, "image_id": 42, "multiple_choice_answer": "no"}]}
    (tmp_path / "b.json").write_text(json.dumps(answers))
    joined = read(tmp_path, "a.json", json.dumps(vqa), root="val").join(tmp_path / "b.json", on="question_id")
    assert joined.cells("multiple_choice_answer") == ("no",)


def test_coco_gives_a_row_for_each_object_and_asks_for_a_question(folder, vlm):
    objects = [
        {"id": 5, "image_id": 9, "category_id": 3, "bbox": [1, 2, 3, 4], "segmentation": [[1, 2, 4, 2, 4, 6]]},
        {"id": 6, "image_id": 9, "category_id": 1, "bbox": [0, 0, 5, 5], "segmentation": {"counts": [3, 4]}},
    ]
    images = [{"id": 9, "file_name": "1.png"}, {"id": 4, "file_name": "0.png"}]
    categories = [{"id": 1, "name": "fork"}, {"id": 3, "name": "kite"}]
    data = read(folder, "a.json", json.dumps({"images": images, "annotations": objects, "categories": categories}))
    assert shown(data) == [[1], [1], [0]] and data.cells("category") == ("kite", "fork", None)
    assert data.cells("bbox")[0] == [1, 2, 3, 4] and data.cells("segmentation")[0] == [[1, 2, 4, 2, 4, 6]]
    with pytest.raises(ValueError, match=r"no question.*prompt="):
        vlm.model.run(ANSWER, data)
    assert vlm.model.run(Graph(x=Read("llm.0", tokens.visual)), data)["x"].sizes["sample"] == 3
    assert vlm.model.run(ANSWER, data.assign(prompt=""))["answer"].notnull().all()


@pytest.mark.parametrize("orient", ["columns", "records", "split", "table", "index", "lists", "wrapped"])
def test_every_json_layout_of_pandas_reads_alike(folder, orient):
    frame = pd.DataFrame({"image": ["0.png", "1.png"], "question": QUESTIONS, "n": [3, 4]})
    own = {"lists": frame.to_dict("list"), "wrapped": {"info": {}, "questions": frame.to_dict("records")}}
    data = read(folder, "a.json", json.dumps(own[orient]) if orient in own else frame.to_json(orient=orient))
    assert (shown(data), data.cells("prompt"), data.cells("n")) == ([[0], [1]], QUESTIONS, (3, 4))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_excels_encodings_give_the_same_text(folder, encoding):
    assert read(folder, "a.txt", "image\tprompt\r\n0.png\tOù est l’été, à 5 €?\r\n".encode(encoding))._texts(0)[1] == (  # noqa: RUF001
        "Où est l’été, à 5 €?"  # noqa: RUF001
    )


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Přechází chodec přes přechod?"),
        ("cp1250", "Czy świeci czerwone światło?"),
        ("cp1251", "Есть ли пешеход на дороге?"),
        ("cp932", "歩行者はいますか。"),
        ("gbk", "图片里有行人吗。"),
    ],
)
def test_excels_other_code_pages_are_recognised(folder, encoding, text):
    assert read(folder, "a.csv", f"image,prompt\n0.png,{text}\n".encode(encoding)).cells("prompt") == (text,)


def test_a_workbook_reads_like_its_csv(folder):
    rows = [["My study"], [], ["Img Path", "Question", "Label", "Code"], ["0.png", "A?", 1, "1.1"], []]
    rows.append(["1.png", "B?", "2", "1.10"])
    with pd.ExcelWriter(folder / "a.xlsx") as book:
        pd.DataFrame([["Some notes"]]).to_excel(book, sheet_name="Notes", header=False, index=False)
        pd.DataFrame(rows).to_excel(book, sheet_name="Data", header=False, index=False)
    data = vs.Samples.read(folder / "a.xlsx")
    assert data == read(folder, "a.csv", "image,question,label,code\n0.png,A?,1,1.1\n1.png,B?,2,1.10\n")
    assert data.cells("label") == (1, 2) and data.cells("code") == ("1.1", "1.10")
    with pd.ExcelWriter(folder / "a.xlsx", mode="a") as book:
        pd.DataFrame(rows).to_excel(book, sheet_name="More", header=False, index=False)
    with pytest.raises(ValueError, match=r"sheets \['Data', 'More'\]"):
        vs.Samples.read(folder / "a.xlsx")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.200", "5,5"], (1200, 5.5)),
        (["1.200,5", "7"], (1200.5, 7)),
        (["1.200", "0.25"], (1.2, 0.25)),
        (["1\u00a0200,5", "7"], (1200.5, 7)),
        (["1,200.5", "7"], (1200.5, 7)),
        (["5", "5.0"], (5, 5)),
        (["1,1", "1,10"], ("1,1", "1,10")),
    ],
)
def test_numbers_beside_semicolons_keep_their_value(folder, cells, expected):
    assert read(folder, "a.csv", "image;x\n0.png;{}\n1.png;{}\n".format(*cells)).cells("x") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image;x\n0.png;1.200\n1.png;7\n", "1.200, whose point may mark decimals or thousands"),
        ('image,prompt\n0.png,"Is it\n1.png,Is it not\n', "line 2, has a quote that is left open"),
        ('image,prompt\n0.png,"Is it\n1.png,"Is it not"\n', "line 2, has a quote"),
        ('image,prompt\n0.png,"Is it\n1.png,Is it 12"\n', "from line 2. Is a quote left open"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(folder, text, message):
    with pytest.raises(ValueError, match=message):
        read(folder, "a.csv", text)


@pytest.mark.parametrize("cells", [('"Stop" or "Go"?', "Plain"), ('"Stop"', "Plain"), ('"Is it', 'Is it 12"')])
def test_tsv_keeps_a_cells_quotes_whoever_wrote_it(folder, cells):
    assert read(folder, "a.tsv", "image\tprompt\n0.png\t{}\n1.png\t{}\n".format(*cells)).cells("prompt") == cells
    written = pd.DataFrame({"image": ["0.png", "1.png"], "prompt": cells}).to_csv(sep="\t", index=False)
    assert read(folder, "a.tsv", written).cells("prompt") == cells


@pytest.mark.parametrize(
    ("names", "split", "label"),
    [
        (["Testing/dog/a.png", "Training/cat/b.png"], ("Testing", "Training"), ("dog", "cat")),
        (["dev/cat/a.png", "test/cat/b.ppm", "train/dog/c.jp2"], ("dev", "test", "train"), ("cat", "cat", "dog")),
        (["pets/cat/train2017/a.png", "pets/dog/val2017/b.png"], ("train2017", "val2017"), ("cat", "dog")),
        (["bus/a.png", "train/b.png"], None, ("bus", "train")),
        (["goods train/a.png", "steam train/b.png"], None, ("goods train", "steam train")),
    ],
)
def test_folders_name_the_split_and_the_label(tmp_path, names, split, label):
    saved(tmp_path, *names)
    data = vs.Samples.read(tmp_path)
    assert shown(data) == [[n] for n in range(len(names))]
    assert (data.columns.get("split"), data.cells("label")) == (split, label)


def test_a_linked_class_folder_is_read_and_an_unreadable_picture_is_reported(tmp_path):
    saved(tmp_path, "data/cat/a.png", "elsewhere/b.png")
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/loop").symlink_to(tmp_path / "data")
    assert vs.Samples.read(tmp_path / "data").cells("label") == ("cat", "dog")
    (tmp_path / "data/cat/c.cr2").write_bytes(b"raw")
    with pytest.raises(ValueError, match=r"Cannot read the image .*c\.cr2"):
        vs.Samples.read(tmp_path / "data")


def test_a_folders_metadata_describes_its_pictures(tmp_path):
    saved(tmp_path, "test/a.png", "train/b.png", "train/b-mask.png")
    (tmp_path / "test/metadata.jsonl").write_text('{"file_name": "a.png", "question": "A?", "label": "x"}')
    (tmp_path / "train/metadata.csv").write_text("file_name,question,label,mask\nb.png,B?,y,b-mask.png\n")
    data = vs.Samples.read(tmp_path)
    assert shown(data) == [[0], [1]] and data.cells("mask") == (None, str(tmp_path / "train/b-mask.png"))
    assert [data.cells(name) for name in ("split", "prompt", "label")] == [("test", "train"), ("A?", "B?"), ("x", "y")]
    saved(tmp_path, "train/c.png")
    with pytest.raises(ValueError, match=r"c\.png.*no row in metadata"):
        vs.Samples.read(tmp_path)


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_a_16_bit_file_has_the_depth_that_it_or_the_user_states(tmp_path, bits):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(ramp << (bits - 8)).save(tmp_path / "a.png")
    Image.fromarray(ramp << (bits - 8)).save(tmp_path / "b.tif", tiffinfo={281: 2**bits - 1})
    for picture_of_file in [*vs.Samples.read(tmp_path, bits=bits).cells("image"), tmp_path / "b.tif"]:
        np.testing.assert_array_equal(np.asarray(open_image(picture_of_file))[..., 0], ramp)


def test_brightness_does_not_depend_on_one_pixel(tmp_path):
    values = np.full((8, 8), 2000, np.uint16)
    for name, corner in [("a", 4095), ("b", 4096)]:
        values[0, 0] = corner
        Image.fromarray(values).save(tmp_path / f"{name}.png")
    with pytest.raises(ValueError, match=r"a\.png.*no value above 4095.*bits=12"):
        vs.Samples.read(tmp_path)
    with pytest.raises(ValueError, match=r"b\.png.*the value 4096"):
        vs.Samples.read(tmp_path, bits=12)
    for bits, level in [(13, 62), (16, 7)]:
        assert [open_image(one).getpixel((4, 4))[0] for one in vs.Samples.read(tmp_path, bits=bits).cells("image")] == [
            level
        ] * 2


@pytest.mark.parametrize("kind", ["gif", "png", "webp", "tiff"])
def test_an_animation_is_refused(tmp_path, kind):
    picture(12, 10, 0).save(tmp_path / f"a.{kind}", save_all=True, append_images=[picture(12, 10, 1)])
    with pytest.raises(ValueError, match="has 2 frames"):
        vs.Samples.read(tmp_path)


def test_a_sideways_heic_photograph_is_read_upright(tmp_path):
    upright, exif = Image.new("RGB", (64, 32), "red"), Image.Exif()
    upright.paste("blue", (0, 0, 32, 32))
    exif[274] = 6
    sideways = pillow_heif.from_pillow(upright.rotate(90, expand=True))
    sideways.save(tmp_path / "a.HEIC", exif=exif.tobytes(), quality=-1, chroma=444)
    data = vs.Samples.read(tmp_path)
    assert data.image_sizes() == [((64, 32),)]
    np.testing.assert_allclose(open_image(data.pictures(0)[0]), upright, atol=4)


def test_a_prompt_in_the_models_own_template_is_used_as_it_is(any_vlm):
    model, bare = any_vlm.model, any_vlm.data[:2].assign(response=["A cat.", None])
    if not model.processor.chat_template:
        pytest.skip("This family has no template.")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": bare.text("prompt", 0)}]}]
    templated = model.processor.apply_chat_template(chat, add_generation_prompt=True)
    for prompt in (templated, templated.strip().removeprefix(model.processor.tokenizer.bos_token or "")):
        given = bare.assign(prompt=[prompt, bare.text("prompt", 1)])
        torch.testing.assert_close(model.encode(given)["input_ids"], model.encode(bare)["input_ids"])


@pytest.mark.parametrize(
    "prompt", ["<|im_start|>user\n<image>What?<|im_end|>", "USER: <image>\nWhat? ASSISTANT:", "[INST] What? [/INST]"]
)
def test_a_prompt_in_another_models_template_is_refused(prompt):
    with pytest.raises(ValueError, match=r"holds a chat template.*Give the bare question"):
        shared("idefics3").model.run(ANSWER, vs.Samples(image=picture(12, 10, 0), prompt=prompt))
