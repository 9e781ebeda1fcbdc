"""Time the explorer in headless Chromium on SmolVLM's attention with default tiling, and take the README's picture."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import skimage.data
from playwright.sync_api import sync_playwright

import vlmscope as vs

REDRAW = """() => {
    const buttons = [...document.querySelectorAll("#text button")], start = performance.now();
    for (const button of buttons) {
        button.dispatchEvent(new Event("pointerenter"));
        document.querySelector("canvas").getContext("2d").getImageData(0, 0, 1, 1);
    }
    return [buttons.length, (performance.now() - start) / buttons.length];
}"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path(__file__).parent.parent / "docs/figures/explorer.png")
    options, model = parser.parse_args(), vs.load("HuggingFaceTB/SmolVLM-256M-Instruct", "bfloat16")
    view = vs.explore(model, vs.Samples(image=skimage.data.coffee(), prompt="Describe this picture."))
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        view.save(file := Path(folder, "view.html"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, start = browser.new_page(viewport={"width": 1080, "height": 740}), time.perf_counter()
        page.goto(file.as_uri())
        print(f"{view}. It opens in {time.perf_counter() - start:.1f} s.")
        print("Each of {} tokens' maps is drawn in {:.0f} ms.".format(*page.evaluate(REDRAW)))
        page.get_by_role("button", name="coffee").first.click()
        box = page.locator("#picture").bounding_box()
        page.mouse.move(box["x"] + 0.36 * box["width"], box["y"] + 0.2 * box["height"])
        page.mouse.down()
        page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 0.46 * box["height"])
        page.mouse.up()
        page.locator("#ranking button").first.click()
        page.locator("#picture").hover(position={"x": 290, "y": 130})
        page.screenshot(path=options.picture)
