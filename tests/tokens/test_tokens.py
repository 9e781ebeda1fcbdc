"""Token tables and selectors, judged by pixels and by the tokenizer."""

from unittest import mock

import numpy as np
import pytest
from PIL import Image

import vlmscope as vs
from support.oracle import picture
from support.subjects import shared
from vlmscope import Graph, Read, ops, tokens


def selected(subject, site, selector, data):
    """The rows of the token table that a read of one sample takes."""
    positions = subject.model.run(Graph(x=Read(site, selector, ops.Norm())), data)["x"]
    return subject.model.token_table(site, data).iloc[positions["position"].values[0]]


def words(vlm, selector, data):
    """What a selector picks, recovered from the embeddings that it reads."""
    embedded = vlm.model.run(Graph(x=Read("llm.embed", selector)), data)["x"].values[0]
    table = vlm.oracle.hf.get_input_embeddings().weight.detach().numpy()
    ids = [int(np.abs(table - vector).sum(-1).argmin()) for vector in embedded]
    return vlm.model.processor.decode(ids)


def test_tiles_cover_the_picture_once_and_the_thumbnail_again(vlm):
    table = vlm.model.token_table("llm.0", vlm.data[2]).query("kind == 'visual'")
    assert list(table) == [
        "sample",
        "position",
        "kind",
        "image",
        "tile",
        "x0",
        "y0",
        "x1",
        "y1",
        "frame",
        "t0",
        "t1",
        "token_id",
        "token_text",
    ]
    area = ((table.x1 - table.x0) * (table.y1 - table.y0)).groupby(table.image).sum()
    np.testing.assert_allclose(area, [2 * 60 * 60, 2 * 100 * 30])
    thumbnail = selected(vlm, "llm.0", tokens.tile(-1) & tokens.image(1), vlm.data[2])
    assert (len(thumbnail), thumbnail.x1.max(), thumbnail.y1.max()) == (4, 100, 30)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "llava_next", "vit"])
def test_regions_agree_with_the_table(name):
    subject = shared(name)
    data = subject.data[:1]
    width, height = data.cells("image")[0].size
    table = subject.model.token_table(subject.site, data).query("kind == 'visual'")
    x, y = (table.x0 + table.x1) / 2 / width, (table.y0 + table.y1) / 2 / height
    top_half = np.arange(2 * height)[:, None].repeat(2 * width, 1) < height
    for selector, expected in [
        (tokens.left(0.45), x < 0.45),
        (tokens.right(0.45), x > 0.45),
        (tokens.visual & ~tokens.box(0.3, 0, 1, 0.55), ~((x > 0.3) & (y < 0.55))),
        (tokens.mask("top", cover=1), table.y1 <= height / 2 + 1e-6),
    ]:
        rows = selected(subject, subject.site, selector, data.assign(top=[top_half]))
        assert rows.position.tolist() == table.position[expected].tolist()


def test_a_mask_is_read_beside_its_manifest_and_must_fit(encoder, tmp_path):
    picture(64, 32, 0).save(tmp_path / "a.png")
    dot = np.zeros((32, 64), np.uint8)
    dot[30, 2] = 255
    Image.fromarray(dot).save(tmp_path / "dot.png")
    (tmp_path / "m.csv").write_text("image,dot\na.png,dot.png\n")
    data = vs.Samples.read(tmp_path / "m.csv", image=vs.Column("image"))
    rows = selected(encoder, "vision.0", tokens.mask("dot", cover=0), data)
    assert rows[["x0", "y0", "x1", "y1"]].values.tolist() == [[0, 24, 16, 32]]
    with pytest.raises(ValueError, match="does not fit"):
        selected(encoder, "vision.0", tokens.mask("dot"), data.assign(dot=[dot.T]))


def test_text_selectors_pick_the_tokens_they_name(vlm):
    data = vs.Samples(image=picture(32, 32, 0), prompt="A cat<image>and a café cat, no cats", response="the dog")
    assert words(vlm, tokens.word("cat"), data) == " cat cat"
    assert words(vlm, tokens.word("a café"), data) == " a café"
    assert words(vlm, tokens.response, data) == " the dog"
    assert words(vlm, tokens.last | tokens.at(0) | tokens.at(-1), data) == "<s>: dog"
    assert words(vlm, tokens.text, data) == "<s>user: A catand a café cat, no cats\nassistant:"
    assert words(vlm, ~(tokens.text | tokens.visual | tokens.response), data).count("<row_") == 9


def test_an_encoders_cls_token_is_not_visual(encoder):
    assert selected(encoder, "vision.0", ~tokens.visual, encoder.data[0]).kind.tolist() == ["cls"]
    assert selected(encoder, "vision.0", tokens.cls, encoder.data[0]).position.tolist() == [0]


def test_selectors_refuse_pythons_boolean_words():
    with pytest.raises(TypeError, match="&"):
        _ = tokens.visual and tokens.last


def test_selectors_that_differ_in_a_number_have_different_hashes():
    assert len({hash(~tokens.at(n) & tokens.box(0, 0, 1, (n + 1) / 500)) for n in range(500)}) == 500
    assert hash(tokens.left(1)) == hash(tokens.left(1.0))


def test_a_word_is_found_all_through_a_long_prompt_by_decoding_little_at_a_time(vlm):
    data, tokenizer = vs.Samples(prompt="Où est 猫? A cat. " * 20), vlm.model.processor.tokenizer
    ids = vlm.model.encode(data)["input_ids"][0]
    for word in ("猫", "cat"):
        with mock.patch.object(type(tokenizer), "decode", autospec=True, side_effect=type(tokenizer).decode) as decode:
            read = vlm.model.run(vs.Graph(x=vs.Read("llm.0", tokens.word(word))), data)["x"]
        assert tokenizer.decode(ids[read["position"].values[0]]).replace(" ", "") == word * 20
        assert sum(np.size(call.args[1]) for call in decode.call_args_list) < 12 * len(ids)
