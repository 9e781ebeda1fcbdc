import json
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

import vlmscope as vs
from support.subjects import QUARTER_TILE, SMOLVLM

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.real
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """In a folder that has the manifest they speak of."""
    code, load = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL)), vs.load
    if "transformer_lens" in code:
        pytest.importorskip("transformer_lens")
    photos = vs.scenes.counterfactuals("presence-1", 4, 5, folder=tmp_path / "photos")
    pd.DataFrame({name: photos[name] for name in ("image", "label", "town")}).to_csv(tmp_path / "photos/labels.csv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        vs,
        "load",
        lambda name, **given: load(name, **given | {"processor_kwargs": QUARTER_TILE} if name == SMOLVLM else given),
        raising=False,
    )
    (tmp_path / "example.py").write_text(code)  # nnsight reads a trace's source from its file.
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_is_that_of_the_docstrings(capsys):
    runpy.run_path(str(ROOT / "docs/api.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/api.md").read_text(), "Run: make docs/api.md"


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_committed_with_its_outputs(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1)), "Run: make notebooks"
