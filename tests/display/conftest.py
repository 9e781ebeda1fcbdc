import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not (found := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("The explorer's tests need Chromium on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a saved view, which must neither fail nor ask for anything."""
    page, faults = browser.new_page(viewport={"width": 1000, "height": 700}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type != "error" or faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))

    def show(explorer):
        explorer.save(tmp_path / "view.html")
        page.goto("about:blank")
        page.goto((tmp_path / "view.html").as_uri())
        return page

    yield show
    page.close()
    assert faults == []
