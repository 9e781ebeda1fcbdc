"""The jobs that a user does in the explorer, each in a saved page and inside a real JupyterLab."""

import io
import os
import secrets
import socket
import subprocess
import sys
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import httpx
import nbformat
import numpy as np
import pytest
import skimage.data
from PIL import Image
from playwright.sync_api import expect

import vlmscope as vs
from support.browsing import choose, drag, ends, point_at, pointed, visual, word
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens

SIZE = (96, 96)
DATA = vs.Samples(
    image=[Image.fromarray(photo).resize(SIZE) for photo in (skimage.data.astronaut(), skimage.data.coffee())],
    prompt=["What is this?", "Is there a dog ahead?"],
    response=["A cat.", "There is a cat."],
)
SHOW_THE_VIEW = """
class View:
    def _repr_html_(self):
        return open("view.html", encoding="utf-8").read()
View()
"""
KERNEL_IS_IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"


@pytest.fixture(scope="module")
def jupyterlab(browser, tmp_path_factory):
    """One server and one page for all tests, since JupyterLab takes seconds to open."""
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    offline = ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    offline += ["--LabApp.extension_manager=readonly"]
    homes = {f"JUPYTER_{kind}_DIR": str(folder / f".{kind}") for kind in ("CONFIG", "DATA", "RUNTIME")}
    command = [sys.executable, "-m", "jupyterlab", *options, *offline]
    environment = os.environ | homes | {"JUPYTER_TOKEN": token}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SHOW_THE_VIEW)])
    notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "view.ipynb")
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(f"http://127.0.0.1:{port}/api")
            page = browser.new_page(viewport={"width": 1500, "height": 1300})
            page.goto(f"http://127.0.0.1:{port}/lab/tree/view.ipynb?token={token}")
            page.wait_for_function(KERNEL_IS_IDLE, timeout=120_000)
            yield page, folder
            page.close()
        finally:
            server.terminate()


def wait_for(url):
    for _ in range(600):
        try:
            return httpx.get(url, trust_env=False)
        except httpx.TransportError:
            time.sleep(0.2)
    raise TimeoutError("JupyterLab did not start.")


@pytest.fixture(params=["file", pytest.param("jupyterlab", marks=pytest.mark.slow)])
def host(request):
    """`open(explorer)` and `reload()` return the frame that has the explorer."""
    if request.param == "file":
        show = request.getfixturevalue("show")
        page = show(vs.Explorer(""))

        def reload():
            page.reload()
            return page

        return SimpleNamespace(page=page, open=show, reload=reload)

    page, folder = request.getfixturevalue("jupyterlab")

    def explorer_frame():
        frame = page.wait_for_selector("iframe[title=Explorer]", timeout=120_000).content_frame()
        frame.wait_for_selector("#picture")
        # The frame fits itself to its page once the two have met.
        page.wait_for_function("document.querySelector('iframe[title=Explorer]').style.height !== '800px'")
        return frame

    def run_cell(explorer):
        (folder / "view.html").write_text(explorer._repr_html_(), encoding="utf-8")
        page.mouse.move(0, 0)
        page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs').then(() => {})")
        page.wait_for_selector("iframe[title=Explorer]", state="detached")
        page.evaluate("sessionStorage.clear(), jupyterapp.commands.execute('notebook:run-all-cells').then(() => {})")
        return explorer_frame()

    def reload():
        page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => {})")
        page.reload()
        page.wait_for_function(KERNEL_IS_IDLE, timeout=120_000)
        return explorer_frame()

    return SimpleNamespace(page=page, open=run_cell, reload=reload)


@pytest.fixture
def attention(llava):
    return vs.explore(llava.model, DATA, lens=False)


@pytest.fixture
def patterns(llava):
    """Of the first sample by plain hooks, `[site, head, query, key]`."""
    sites = llava.model.sites("llm.*.pattern")
    seen = llava.oracle.record(dict(llava.model.encode(DATA[0])), *sites)
    return np.array([seen[site][0][0].numpy() for site in sites])


@pytest.fixture
def doses(llava):
    """Norms that lie close to 10, 20 and 30 at three doses, and twice as far apart in the second sample."""
    read = llava.model.run(Graph(x=Read("llm.0", tokens.visual, ops.Norm())), DATA)["x"].expand_dims(dose=[1, 2, 3])
    values = 10 * read["dose"].values[:, None, None] + np.outer([1, 2], np.arange(16) / 1000)
    return vs.explore(llava.model, DATA, read.copy(data=values), lens=False)


def test_each_sweep_point_shows_the_text_that_it_wrote(llava, host):
    model, sample = llava.model, DATA[0].assign(response=None)
    edit = Edit("llm.1", tokens.last | tokens.generated, ops.Scale(Sweep("dose", [1, -1, -5])))
    read = Read("llm.2.pattern", tokens.last | tokens.generated, ops.MeanHead(), keys=tokens.visual)
    found = model.generate(Graph(edit, x=read), sample, max_new_tokens=4, min_new_tokens=4)
    texts = found["text"].values[0].tolist()
    assert len(set(texts)) > 1
    frame = host.open(vs.explore(model, sample, found, lens=False))
    for point, dose in enumerate(["1", "-1", "-5"]):
        choose(frame, "dose", dose)
        written = "".join(found["x"]["token_text"].isel(sample=0, dose=point).values[1:]).replace("\n", "↵")
        assert "".join(frame.locator("#text .generated").all_text_contents()) == written
        assert frame.evaluate("JSON.parse(reply.textContent.replace('The whole reply: ', ''))") == texts[point]


def test_chinese_and_emoji_are_whole(llava, host):
    frame = host.open(vs.explore(llava.model, DATA[0].assign(response="猫咪 🐈"), sites="llm.1.pattern"))
    assert "".join(frame.locator("#text .response").all_text_contents()).strip() == "猫咪 🐈"


def test_a_word_shows_what_produced_it_and_a_click_pins_it_across_samples(llava, attention, patterns, host):
    frame, patch = host.open(attention), visual(llava.model, DATA[0])[5]
    choose(frame, "site", "llm.1.pattern")
    word(frame, "cat").click()
    word(frame, "this").hover()
    point_at(frame, patch, SIZE)
    assert pointed(frame) == (patch.position, patterns[1, :, -3, patch.position].mean())
    choose(frame, "a reply's word shows", "its own attention")
    point_at(frame, patch, SIZE)
    assert pointed(frame) == (patch.position, patterns[1, :, -2, patch.position].mean())

    choose(frame, "a reply's word shows", "what produced it")
    frame.locator("#samples button").last.click()
    assert 'which produced " cat"' in frame.inner_text("#summary") and "dog" in frame.inner_text("#text")
    word(frame, "cat").click()
    word(frame, "dog").hover()
    assert '" dog"' in frame.inner_text("#summary")


def test_three_gestures_find_the_heads_that_look_at_a_region(llava, attention, patterns, host):
    frame = host.open(attention)
    word(frame, "cat").click()
    drag(frame, host.page.mouse, (0.52, 0.02), (0.98, 0.48))
    region = [patch.position for patch in visual(llava.model, DATA[0]) if patch.x0 >= 48 and patch.y1 <= 48]
    sums = patterns[:, :, -3, region].sum(-1)
    best = [np.unravel_index(place, sums.shape) for place in np.argsort(-sums, axis=None)[:3]]
    ranked = [line.split(": ") for line in frame.locator("#ranking button").all_inner_texts()[:3]]
    assert [name for name, _ in ranked] == [f"llm.{block}.pattern, head {head}" for block, head in best]
    assert [float(total) for _, total in ranked] == pytest.approx([sums[place] for place in best], rel=0.01)
    assert frame.locator("#grid button").count() == sums.size

    frame.locator("#ranking button").first.click()
    patch = visual(llava.model, DATA[0])[3]
    point_at(frame, patch, SIZE)
    assert pointed(frame) == (patch.position, patterns[*best[0], -3, patch.position])


def test_a_scale_spans_what_the_user_chooses_and_a_point_can_be_subtracted(llava, doses, host):
    frame = host.open(doses)
    for span, expected in [
        ("the maps shown", (10, 10.015)),
        ("all samples", (10, 10.03)),
        ("every dose", (10, 30.0)),
        ("everything", (10, 30.0)),
    ]:
        choose(frame, "colours span", span)
        assert ends(frame) == pytest.approx(expected, abs=1e-3) and span in frame.inner_text("#scale")
    frame.locator("#samples button").last.click()
    assert ends(frame) == (10, 30)

    choose(frame, "minus", "dose 3")
    point_at(frame, patch := visual(llava.model, DATA[1])[7], SIZE)
    assert pointed(frame) == (patch.position, -20) and ends(frame) == (-20, 20)
    assert "minus that at dose 3" in frame.inner_text("#summary") and "negative" in frame.inner_text("#legend")


def test_pictures_and_points_stand_side_by_side_on_one_scale(llava, doses, host):
    frame = host.open(doses)
    choose(frame, "show", "all samples")
    assert frame.locator("#panels canvas").count() == 2 and ends(frame) == pytest.approx((10, 10.03))
    choose(frame, "show", "every dose")
    assert frame.locator("figcaption").all_inner_texts() == ["dose 1", "dose 2", "dose 3"] and ends(frame) == (10, 30)
    frame.locator("#panels canvas").last.hover(position={"x": 5, "y": 5})
    assert pointed(frame) == (visual(llava.model, DATA[0])[0].position, 30)


def test_the_page_says_what_it_shows_and_the_photograph_stays_recognisable(llava, host):
    read = llava.model.run(Graph(x=Read("llm.0", tokens.visual, ops.Norm())), DATA)["x"]
    peaked = read.copy(data=np.random.default_rng(0).random(read.shape) ** 4)
    frame = host.open(vs.explore(llava.model, DATA, peaked, lens=False, title="Two <photographs>"))
    assert frame.inner_text("h1") == "Two <photographs>" and frame.inner_text("#model") == llava.model.name
    assert frame.locator("#samples img").count() == 2 and "highest" in frame.inner_text("#legend")
    host.page.wait_for_timeout(200)
    drawn = Image.open(io.BytesIO(frame.locator("#picture").screenshot())).convert("L").resize(SIZE)
    assert np.corrcoef(np.ravel(drawn), np.ravel(DATA.pictures(0)[0].convert("L")))[0, 1] > 0.7


def test_a_view_survives_a_reload_and_its_code_reproduces_it(llava, attention, host):
    def seen(frame):
        return [frame.inner_text(part) for part in ("#summary", "#ranking", "#legend", "#scale")]

    frame = host.open(attention)
    frame.locator("#samples button").last.click()
    choose(frame, "head", "2")
    choose(frame, "colours span", "all tokens")
    word(frame, "dog").click()
    drag(frame, host.page.mouse, (0.1, 0.1), (0.6, 0.4))
    expected = seen(frame)
    frame.get_by_role("button", name="Copy code").click()
    code = frame.input_value("#code")
    host.page.wait_for_timeout(400)

    frame = host.reload()
    expect(frame.locator("#summary")).to_contain_text("dog")
    assert seen(frame) == expected != seen(host.open(attention))
    assert seen(host.open(eval(code, {"vs": vs, "model": llava.model, "data": DATA}))) == expected


def test_a_view_is_saved_as_svg_and_png(doses, host):
    frame = host.open(doses)
    choose(frame, "show", "every dose")
    saved = {}
    for kind in ("SVG", "PNG"):
        with host.page.expect_download() as download:
            frame.get_by_role("button", name=f"Save {kind}").click()
        saved[kind] = download.value.path()
    svg = ElementTree.parse(saved["SVG"]).getroot()
    assert len(svg.findall(".//{*}g/{*}rect")) == 3 * 16 and "dose 3" in "".join(svg.itertext())
    pixels = np.array(Image.open(saved["PNG"]).convert("RGB"), int)
    yellowness = (pixels[..., 0] - pixels[..., 2]) > 120
    assert pixels.shape[1] == 2000 and yellowness[:, 1400:].mean() > 0.3 > 0.02 > yellowness[:, :600].mean()


@pytest.mark.parametrize("scripts", ["", "onload"])
def test_the_value_is_in_sight_in_a_narrow_frame(llava, attention, show, scripts):
    # Some notebooks take the handler out, and the frame then keeps its first height.
    page = show(vs.Explorer(attention._repr_html_().replace("onload=", f"{scripts or 'data-removed'}=", 1)))
    page.set_viewport_size({"width": 500, "height": 1400})
    point_at(page.frames[-1], visual(llava.model, DATA[0])[15], SIZE)
    value, frame = page.frames[-1].locator("#readout").bounding_box(), page.locator("iframe").bounding_box()
    assert "Value at" in page.frames[-1].inner_text("#readout") and value["x"] + value["width"] <= 500
    assert value["y"] + value["height"] <= frame["y"] + frame["height"]
