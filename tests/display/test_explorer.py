"""The explorer in a headless browser, judged by what its page says and paints."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

import vlmscope as vs
from support.browsing import choose, point_at, pointed, visual
from support.oracle import frames
from support.subjects import shared
from vlmscope import Graph, Read, Sweep, ops, tokens
from vlmscope.display.maps import MOST_VALUES

HOSTILE = '</script><img src=x onerror="document.title=1"> & "cat"'


def test_pointing_shows_the_attention_and_the_lens_that_plain_hooks_give(llava, show):
    model, sample = llava.model, llava.data[1]
    page, seen = (
        show(vs.explore(model, sample.assign(response="A cat."))),
        llava.oracle.record(llava.inputs(1), "llm.1.pattern", "llm.1"),
    )
    table, token = model.token_table("llm.0", sample), visual(model, sample)[5]
    query = table.index[table["token_text"].str.strip() == "dog"][0]
    choose(page, "site", "llm.1.pattern")
    page.get_by_role("button", name="dog").hover()
    for head, expected in [("mean", seen["llm.1.pattern"][0][0].mean(0)), ("1", seen["llm.1.pattern"][0][0, 1])]:
        choose(page, "head", head)
        point_at(page, token, (40, 70))
        assert pointed(page) == (token.position, expected[query, token.position].item())

    hf = model.hf_model
    with torch.no_grad():
        share, word = hf.lm_head(hf.model.language_model.norm(seen["llm.1"][0][0, token.position])).softmax(-1).max(-1)
    said = re.search(r'unedited: "(.*?)" ([\d.]+)%', page.inner_text("#readout"))
    assert (said[1], float(said[2])) == (
        model.processor.tokenizer.decode(word),
        pytest.approx(100 * share.item(), abs=0.11),
    )


def test_the_attribution_of_a_token_of_the_reply_equals_autograd(llava, show):
    model, sample = llava.model, llava.data[0].assign(response="A cat.")
    page, inputs = show(vs.explore(model, sample, "attribution", sites="llm.1", lens=False)), model.encode(sample)
    target, token, kept = inputs["input_ids"].shape[1] - 2, visual(model, sample)[6], []
    with model.hf_model.model.language_model.layers[1].register_forward_hook(lambda *call: kept.append(call[2])):
        said = model.hf_model(**inputs).logits[0, target - 1].log_softmax(-1)[inputs["input_ids"][0, target]]
    expected = (torch.autograd.grad(said, kept)[0] * kept[0])[0, token.position].sum().item()
    page.locator("#text button").nth(-2).hover()
    point_at(page, token, (90, 50))
    assert pointed(page) == (token.position, expected)


def test_pointing_at_a_token_of_the_text_shows_its_lens(llava, show):
    model, sample, hf = llava.model, llava.data[1], llava.oracle.hf
    table = model.token_table("llm.0", sample)
    hidden = llava.oracle.record(llava.inputs(1), "llm.1")["llm.1"][0][
        0, table["token_text"].str.strip().eq("dog").argmax()
    ]
    best = hf.lm_head(hf.model.language_model.norm(hidden)).softmax(-1).max().item()
    page = show(vs.explore(model, sample.assign(response="A cat.")))
    choose(page, "site", "llm.1.pattern")
    page.get_by_role("button", name="dog").hover()
    assert f" {100 * best:.1f}%, " in page.inner_text("#summary").partition("Logit lens")[2]


def test_a_spot_is_painted_where_it_lies_for_each_sample_and_sweep_point(show):
    model, images = shared("qwen2_5_vl").model, [Image.new("RGB", (240, 120), "grey") for _ in range(3)]
    spots = {1: (195, 25), 2: (45, 95)}
    for row, (x, y) in spots.items():
        images[row].paste("red", (x - 15, y - 15, x + 15, y + 15))
    data = vs.Samples(image=images, prompt="?")
    edit = vs.Edit("vision.embed", tokens.visual, ops.Scale(Sweep("factor", [0.0, 1.0])))
    hidden = model.run(Graph(edit, x=Read("vision.embed", tokens.visual)), data)["x"]
    page = show(vs.explore(model, data, abs(hidden[1:] - hidden[0].values).sum("feature")))
    choose(page, "opacity", "100%")
    assert page.inner_text("#high") == "0"
    choose(page, "factor", "1")
    for row, spot in spots.items():
        page.locator("#samples").get_by_title(str(row)).click()
        script = (
            "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.filter((_, n) => n % 32 == 1).join()"
        )
        page.wait_for_timeout(100)
        green = np.array(page.eval_on_selector("#picture", script).split(","), dtype=int).reshape(480, 120)
        y, x = np.nonzero(green > 150)
        assert (2 * x.mean(), y.mean() / 4) == pytest.approx(spot, abs=10)


def test_tiles_thumbnails_and_further_pictures_each_have_a_view(vlm, show):
    norms = vlm.model.run(Graph(x=Read("llm.0", tokens.all, ops.Norm())), vlm.data)["x"][2]
    page, table = show(vs.explore(vlm.model, vlm.data, norms)), vlm.model.token_table("llm.0", vlm.data[2])
    second = table.query("kind == 'visual' and image == 1")
    for name, tile in [("tiles", 0), ("thumbnail", second["tile"].max())]:
        choose(page, "view", f"picture 1, {name}")
        point_at(page, token := second[second["tile"] == tile].iloc[0], (100, 30))
        assert pointed(page) == (token.position, norms[token.position].item())
    page.locator("#text span").last.hover()
    assert pointed(page) == (len(table) - 1, norms[len(table) - 1].item())


def test_the_keyboard_reaches_generated_tokens_and_every_patch(llava, show):
    model, sample = llava.model, llava.data[0]
    read = Read("llm.2.pattern", tokens.last | tokens.generated, ops.MeanHead(), keys=tokens.visual)
    found = model.generate(Graph(x=read), sample, max_new_tokens=3, min_new_tokens=3)
    page, patches = show(vs.explore(model, sample, found, lens=False)), visual(model, sample)
    # Past the sample and the picture to the tokens, on by two tokens, and back to the picture.
    for key in ["Tab"] * 3 + ["ArrowRight", "ArrowRight", "Shift+Tab", "ArrowRight", "ArrowDown"]:
        page.keyboard.press(key)
    index = 1 + round(len(patches) ** 0.5)
    assert pointed(page) == (patches[index].position, found["x"][0, 2, index].item())


def test_a_patch_is_the_query_of_a_vision_pattern(encoder, show):
    model, sample = encoder.model, encoder.data[0]
    read = model.run(Graph(x=Read("vision.1.pattern", tokens.visual, ops.MeanHead())), sample)["x"]
    page, patches = show(vs.explore(model, sample, read)), visual(model, sample, "vision.0")
    point_at(page, patches[3], (90, 50))
    page.mouse.down()
    page.mouse.up()
    point_at(page, patches[7], (90, 50))
    expected = encoder.oracle.record(encoder.inputs(0), "vision.1.pattern")["vision.1.pattern"][0][0].mean(0)
    assert pointed(page) == (patches[7].position, expected[patches[3].position, patches[7].position].item())
    assert "[cls]" in show(vs.explore(model, sample)).inner_text("#summary")


def test_users_text_stays_text_in_a_file_and_in_a_notebook(llava, show):
    data = llava.data[:2].assign(prompt=HOSTILE, label=HOSTILE)
    edit = vs.Edit("llm.0", tokens.visual, ops.Scale(Sweep(HOSTILE, {HOSTILE: 1, "other": 2})))
    view = vs.explore(llava.model, data, llava.model.run(Graph(edit, **{HOSTILE: Read("llm.1", op=ops.Norm())}), data))
    for shown in (view, vs.Explorer(view._repr_html_())):
        frame = show(shown).frames[-1]
        assert frame.locator("img[src=x]").count() == 0 and frame.inner_text("#summary").startswith(HOSTILE)
        assert frame.locator("#samples span").all_inner_texts() == [f"0: {HOSTILE}", f"1: {HOSTILE}"]
        assert frame.locator("option").all_inner_texts()[0] == HOSTILE


def test_thirty_blocks_of_nine_heads_and_forty_tokens_decode_one_map_at_a_time(llava, show):
    model, sample = llava.model, llava.data[0].assign(response=" cat" * 40)
    read = model.run(Graph(x=Read("llm.0.pattern", tokens.response, heads=0, keys=tokens.visual)), sample)["x"]
    read = read.squeeze("head", drop=True).isel(token=slice(40)).expand_dims(block=30, head=9)
    read = read.copy(data=np.random.default_rng(0).random(read.shape))
    page, token = show(vs.explore(model, sample, read, lens=False)), visual(model, sample)[4]
    page.evaluate("""() => {
        const plain = atob;
        window.most = 0;
        window.atob = (text) => (most = Math.max(most, text.length), plain(text));
    }""")
    choose(page, "block", "29")
    choose(page, "head", "8")
    choose(page, "a reply's word shows", "its own attention")
    page.locator("#text button").last.hover()
    point_at(page, token, (90, 50))
    assert pointed(page) == (token.position, read[29, 8, 0, 39, 4].item())
    assert 0 < page.evaluate("most") < 3 * read.sizes["feature"] + 8


def test_what_cannot_be_drawn_rightly_is_refused_with_the_cause(llava, vlm):
    model, data = llava.model, llava.data[:2]
    read = Read("llm.:2", tokens.visual, ops.Norm())
    found = model.run(Graph(x=read, y=Read("llm.0", tokens.last)), data)
    norms, many = found["x"], MOST_VALUES // found["x"].size + 1
    for given, message in [
        ((model, data, norms.expand_dims(wide=many)), f"too large to explore: {many} wide x"),
        ((model, data[[0] * 101]), "101 samples"),
        ((model, data[::-1], norms), "another picture than row 0"),
        ((model, data.assign(prompt="A dog."), norms), "another prompt than row 0"),
        ((model, data[0], norms), "no such row"),
        ((model, data, norms - model.run(Graph(x=read), vs.scenes.blanked(data))["x"]), "a - b.values"),
        ((vlm.model, data, norms), "another model"),
        ((model, data, norms.mean("site")), "sites="),
        ((model, data, norms.mean("sample")), "no sample coordinate"),
        ((model, data, found["y"]), "a value for each token"),
        ((model, data, "saliency"), "'attention', 'attribution'"),
    ]:
        with pytest.raises(ValueError, match=message):
            vs.explore(*given)
    assert vs.explore(model, data, norms.mean("site"), sites="llm.0").html
    for values, message in [(norms.mean("site"), "not those at these sites="), (norms, "would have no effect")]:
        with pytest.raises(ValueError, match=message):
            vs.explore(model, data, values, sites="vision.0")


def test_a_sweep_of_edits_at_single_tokens_is_an_occlusion_map(llava, show):
    model, sample = llava.model, llava.data[0]
    patches = visual(model, sample)
    hide = vs.Edit("llm.0", Sweep("hidden", [tokens.at(patch.position) for patch in patches]), ops.Zero())
    damage = model.run(Graph(hide, x=Read("logits", tokens.last, ops.KL())), sample)
    point_at(page := show(vs.explore(model, sample, damage, sites="llm.0")), patches[6], (90, 50))
    assert pointed(page) == (patches[6].position, damage["x"][0, 6].item())


def test_heads_that_differ_by_site_are_named_by_their_numbers(llava, show):
    read = Read("llm.*.pattern", tokens.last, heads=[(1, 1), (2, 0)], keys=tokens.visual)
    page = show(vs.explore(llava.model, llava.data[0], llava.model.run(Graph(x=read), llava.data[0]), lens=False))
    assert page.locator("option").all_inner_texts()[:2] == ["llm.1.pattern, heads [1]", "llm.2.pattern, heads [0]"]


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl"])
def test_a_clips_timeline_shows_each_frames_total_and_keeps_the_token(name, show):
    subject = shared(name)
    data = vs.Samples(video=vs.Clip(frames(4), fps=2), prompt="What is this?", response="A cat.")
    page = show(vs.explore(subject.model, data, sites="llm.1.pattern"))
    page.locator("#text button", has_text="this").first.hover()
    query = int(re.search(r"for token (\d+)", page.inner_text("#summary"))[1])
    pattern = subject.oracle.record(subject.oracle.encode(data, [0]), "llm.1.pattern")["llm.1.pattern"][0]
    table = subject.model.token_table("llm.0", data).query("kind == 'visual'")
    attention = pattern[0].mean(0)[query].numpy()
    expected = [attention[of_frame["position"]].sum() for _, of_frame in table.groupby("frame")]
    assert list(map(float, page.locator("#timeline .number").all_inner_texts())) == pytest.approx(expected, rel=0.01)

    top = page.inner_text("#high")
    page.locator("#timeline button").last.click()
    assert page.locator("#timeline button").last.inner_text().endswith("1.5 s")
    assert f"for token {query}," in page.inner_text("#summary")
    assert page.inner_text("#high") == top
    token = next(table[::-1].itertuples())
    point_at(page, token, (60, 40))
    assert pointed(page) == (token.position, attention[token.position])


def test_a_clips_result_is_not_drawn_over_another_order_of_its_frames():
    model, data = shared("smolvlm").model, vs.Samples(video=vs.Clip(frames(2), fps=2), prompt="What is this?")
    read = model.run(Graph(x=Read("llm.0", tokens.visual, ops.Norm())), data)
    with pytest.raises(ValueError, match="another picture"):
        vs.explore(model, vs.scenes.reversed(data), read)
