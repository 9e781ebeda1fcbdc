"""Every family's token table, judged by changing pixels. The judge knows nothing of families."""

from itertools import pairwise

import numpy as np
import pytest
from PIL import ImageOps

import vlmscope as vs
from support import families
from support.oracle import picture
from support.subjects import shared
from vlmscope import Edit, Graph, Read, ops, tokens

CASES = [*families.VLMS, *families.ENCODERS, *families.VARIANTS]
EDGES = np.linspace(0.12, 0.88, 7)
STRIPES = [(a, 0.12, b, 0.88) for a, b in pairwise(EDGES)]
STRIPES += [(y0, x0, y1, x1) for x0, y0, x1, y1 in STRIPES]


def inverted(image, box):
    changed = image.copy()
    changed.paste(ImageOps.invert(image.crop(box)), box)
    return changed


def judge(model, images, target, sites, table_of):
    """With the vision tower's attention cut, a token changes exactly if its pixels do."""
    size = np.tile(images[target].size, 2)
    boxes = [tuple((stripe * size).round().astype(int).tolist()) for stripe in STRIPES]
    variants = [[*images[:target], inverted(images[target], box), *images[target + 1 :]] for box in boxes]
    data = vs.Samples(image=[images, *variants], prompt="What is this?")
    cut = Edit("vision.*.attn", tokens.all, ops.Zero())
    result = model.run(Graph(cut, **{site: Read(site) for site in sites}), data, batch_size=1)
    for site in sites:
        table = table_of(site, data[0])
        moved = (result[site][1:] != result[site][0]).any("feature").values
        own = ((table.kind == "visual") & (table.image == target)).values
        assert own.any() and not moved[:, ~own].any(), site
        table = table[own]
        # Resampling blurs by a few of the model's pixels, which is under half a token.
        blur = 2 + 0.45 * np.array([(table.x1 - table.x0).max(), (table.y1 - table.y0).max()])
        for (x0, y0, x1, y1), changed in zip(boxes, moved[:, own], strict=True):
            across = np.minimum(table.x1, x1) - np.maximum(table.x0, x0)
            down = np.minimum(table.y1, y1) - np.maximum(table.y0, y0)
            assert changed[(across > 2) & (down > 2)].all(), site
            assert not changed[(across < -blur[0]) | (down < -blur[1])].any(), site


def placed_sites(subject):
    wanted = ["vision.embed", "vision.1", "deepstack.1", "projector", "llm.embed"]
    return [site for site in wanted if site in subject.model.sites() and site not in subject.case.unplaced]


@pytest.mark.parametrize("size", [(250, 110), (70, 190), (30, 22)])
@pytest.mark.parametrize("name", CASES)
def test_tokens_change_exactly_where_their_pixels_do(name, size):
    subject = shared(name)
    judge(subject.model, [picture(*size, 0)], 0, placed_sites(subject), subject.model.token_table)


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("name", [n for n in CASES if n not in families.ENCODERS and families.CASES[n].several_images])
def test_each_of_several_images_keeps_its_own_tokens(name, target):
    subject, images = shared(name), [picture(200, 120, 0), picture(90, 160, 1)]
    judge(subject.model, images, target, placed_sites(subject), subject.model.token_table)


def test_the_judge_catches_a_naive_raster():
    model = shared("qwen2_5_vl").model
    with pytest.raises(AssertionError):
        judge(
            model,
            [picture(250, 110, 0)],
            0,
            ["projector"],
            lambda _, data: model.token_table("llm.0", data).query("kind == 'visual'"),
        )


@pytest.mark.parametrize("name", CASES)
def test_the_left_half_ignores_pixels_on_the_right_in_a_padded_batch(name):
    subject, images = shared(name), [picture(240, 120, 0), picture(100, 180, 1)]
    right = [inverted(image, (round(0.85 * image.width), 0, *image.size)) for image in images]
    left = [inverted(image, (0, 0, round(0.4 * image.width), image.height)) for image in images]
    data = vs.Samples(image=images + right + left, prompt=["A cat.", "Describe the cat and the dog."] * 3)
    read = Read(placed_sites(subject), tokens.left(), ops.Mean())
    result = subject.model.run(Graph(Edit("vision.*.attn", tokens.all, ops.Zero()), x=read), data, batch_size=6)["x"]
    assert abs(result[2:4] - result[:2].values).max() < 1e-5
    assert (abs(result[4:] - result[:2].values).max("feature") > 1e-4).all()


@pytest.mark.parametrize(
    ("name", "site", "reason"),
    [
        ("idefics2", "projector", "latents"),
        ("idefics2", "llm.1", "latents"),
        ("blip-2", "llm.1", "queries"),
        ("mllama", "llm.1", "cross-attention"),
    ],
)
def test_a_region_is_refused_where_tokens_have_no_place(name, site, reason):
    subject = shared(name)
    with pytest.raises(ValueError, match=reason):
        subject.model.run(Graph(x=Read(site, tokens.left())), subject.data)


@pytest.mark.parametrize("name", families.VLMS)
def test_the_table_tells_the_prompts_text_from_the_images_tokens(name):
    subject = shared(name)
    data = subject.data[-1].assign(prompt="A cat.", response=" the dog")
    ids, kinds = subject.model.encode(data)["input_ids"][0], subject.model.token_table("llm.0", data).kind.values
    text, response = (subject.model.processor.tokenizer.decode(ids[kinds == kind]) for kind in ("text", "response"))
    bare = text.replace("<s>", "").replace("user:", "").replace("assistant:", "")
    assert (bare.strip(), response.strip()) == ("A cat.", "the dog")
