"""What a user does in the explorer. A `page` may be a browser's page or a frame in one."""

import re

import pytest


def point_at(page, token, size):
    box = page.locator("#picture").bounding_box()
    x, y = (token.x0 + token.x1) / 2 / size[0], (token.y0 + token.y1) / 2 / size[1]
    page.locator("#picture").hover(position={"x": x * box["width"], "y": y * box["height"]})


def pointed(page):
    position, value = re.match(r"Value at \w+ (\d+).*: (\S+)", page.inner_text("#readout")).groups()
    return int(position), pytest.approx(float(value), rel=0.01)


def choose(page, name, label):
    control = page.get_by_label(name, exact=True)
    if control.get_attribute("type") != "range":
        return control.select_option(label=label)
    control.press("Home")
    for _ in range(int(control.get_attribute("max"))):
        if control.get_attribute("aria-valuetext") != label:
            control.press("ArrowRight")
    assert control.get_attribute("aria-valuetext") == label


def visual(model, sample, site="llm.0"):
    return list(model.token_table(site, sample).query("kind == 'visual'").itertuples())


def drag(page, mouse, start, end):
    """From one point of the picture to another, each as shares of its width and height."""
    picture = page.locator("#picture")
    picture.scroll_into_view_if_needed()
    box = picture.bounding_box()
    start, end = ((box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end))
    mouse.move(*start)
    mouse.down()
    mouse.move(*end, steps=3)
    mouse.up()


def word(page, text):
    return page.locator("#text button", has_text=text).last


def ends(page):
    return float(page.inner_text("#low")), float(page.inner_text("#high"))
