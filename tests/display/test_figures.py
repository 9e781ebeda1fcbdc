import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from vlmscope.display import figures


@pytest.fixture
def system_fonts(monkeypatch):
    """The system has matplotlib's own fonts alone."""
    own = [entry for entry in font_manager.fontManager.ttflist if "mpl-data" in entry.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    figures._cjk_fonts.cache_clear()
    yield font_manager.fontManager
    figures._cjk_fonts.cache_clear()


def font_of_one_character(path):
    pen, builder = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    pen.lineTo((900, 0))
    pen.lineTo((450, 900))
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "middle"])
    builder.setupCharacterMap({ord("中"): "middle"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "middle": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "middle": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "One Character", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return path


def test_chinese_is_drawn_with_a_font_of_the_system(system_fonts, tmp_path, caplog):
    system_fonts.addfont(font_of_one_character(tmp_path / "one.ttf"))
    with warnings.catch_warnings(action="error"), figures.canvas(None, (1, 1), (2, 2)) as (ax,):
        ax.set_title("中")
        figures.as_png(ax.figure)  # matplotlib warns of a character that no font has.
    assert figures.printable("中") == "中" and not caplog.text


def test_with_no_such_font_a_token_is_shown_by_its_code_point(system_fonts):
    assert figures.printable(" 中") == "␣\\u4e2d"
