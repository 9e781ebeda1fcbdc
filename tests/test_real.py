"""Real checkpoints at their own settings."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import vlmscope as vs
from support.families import IDEFICS
from support.oracle import Oracle, picture
from support.subjects import SMOLVLM
from vlmscope import Edit, Graph, Read, ops, tokens
from vlmscope.check import check

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def one_tile():
    return vs.load(SMOLVLM, device="cpu", processor_kwargs={"do_image_splitting": False})


def circle(colour):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).circle((256, 256), 150, fill=colour)
    return image


def test_tiles_are_edited_by_where_they_lie_in_the_picture():
    model = vs.load(SMOLVLM, device="cpu")
    assert (model.hf_model.dtype, model.processor.image_processor.do_image_splitting) == (torch.float32, True)
    data = vs.Samples(image=picture(800, 190, 0), prompt="What is this?")
    graph = Graph(Edit("vision.5", tokens.left(), ops.Zero()), logits=Read("logits", tokens.last))
    logits = model.run(graph, data)["logits"]
    assert len(logits.attrs["revision"]) == 40

    def blank_left(hidden):
        assert len(hidden) == 5, "four tiles in a row, then the thumbnail"
        hidden[:2] = 0
        hidden[4].view(32, 32, -1)[:, :16] = 0
        return hidden

    oracle = Oracle(model.hf_model, model.processor, IDEFICS)
    with oracle.hook("vision.5", blank_left):
        np.testing.assert_allclose(logits[0], oracle.output(oracle.encode(data, [0])), atol=1e-3)


def test_several_images_and_text_only_rows_share_a_batch(one_tile):
    data = vs.Samples(image=[[circle("red"), picture(300, 200, 0)], None], prompt=["Which is red?", "Name a colour."])
    vector = torch.linspace(-3, 3, 576)
    graph = Graph(Edit("llm.4", tokens.image(1) | tokens.last, ops.Add(vector)), logits=Read("logits", tokens.last))
    logits = one_tile.run(graph, data, batch_size=2)["logits"]
    oracle = Oracle(one_tile.hf_model, one_tile.processor, IDEFICS)
    for row in range(2):
        inputs = oracle.encode(data, [row])
        placeholders = inputs["input_ids"] == one_tile.hf_model.config.image_token_id
        chosen = placeholders & (placeholders.cumsum(-1) > 64)
        chosen[0, -1] = True
        with oracle.hook("llm.4", lambda hidden, chosen=chosen: hidden + chosen[..., None] * vector):
            np.testing.assert_allclose(logits[row], oracle.output(inputs), atol=1e-3)


def test_steering_turns_a_red_circle_blue(one_tile):
    data = vs.Samples(image=[circle("red"), circle("blue")], prompt="What color is the circle? Answer in one word.")
    red, blue = one_tile.run(Graph(x=Read("llm.2", tokens.visual, ops.Mean())), data)["x"]
    graph = Graph(
        Edit("llm.2", tokens.visual, ops.Add(blue - red, vs.Sweep("scale", [0, 4]))),
        blueness=Read("logits", tokens.last, ops.LogitDiff("blue", "red")),
    )
    result = one_tile.generate(graph, data[0], max_new_tokens=3)
    assert [text.strip(".") for text in result["text"].values[0]] == ["Red", "Blue"]
    assert np.sign(result["blueness"].values[0]).tolist() == [-1, 1]


def test_a_supplied_response_is_tokenised_as_the_model_would_write_it(one_tile):
    data = vs.Samples(prompt="Is the sky blue?", response="Yes")
    embedded = one_tile.run(Graph(x=Read("llm.embed", tokens.response)), data)["x"]
    np.testing.assert_array_equal(embedded[0], one_tile.hf_model.get_input_embeddings().weight[[9230]].detach())


def test_check_passes_on_dinov2():
    assert [verdict.passed for verdict in check(vs.load("facebook/dinov2-small", device="cpu"))] == [True] * 7
