import doctest
import json
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
import skimage.data
import torch
from PIL import Image

import public
import vlmscope as vs
from support.subjects import QUARTER_TILE, shared

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def with_examples():
    for page in PAGES:
        if "```python" in (text := page.read_text()):
            needs_extra = re.search(r"^(import|from) (transformer_lens|sae_lens)", text, flags=re.MULTILINE)
            yield pytest.param(page, id=page.name, marks=[pytest.mark.lens] if needs_extra else [])


@pytest.mark.real
@pytest.mark.parametrize("page", list(with_examples()))
@pytest.mark.usefixtures("any_difference")
def test_the_examples_run(page, tmp_path, monkeypatch):
    """In a folder that has the photographs and the manifest they speak of."""
    code, load = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL)), vs.load
    photos = vs.scenes.counterfactuals("presence-1", 4, 5, folder=tmp_path / "photos")
    pd.DataFrame({name: photos[name] for name in ("image", "label", "town")}).to_csv(tmp_path / "photos/labels.csv")
    for name in ("astronaut", "cat", "coffee"):
        Image.fromarray(getattr(skimage.data, name)()).save(tmp_path / f"{name}.jpg")
    monkeypatch.chdir(tmp_path)

    def load_smaller(name, **given):
        # The page on captions names the words that the model writes at its usual size.
        is_shrunk = "SmolVLM" in name and page.name != "captions.md"
        return load(name, **given | {"processor_kwargs": QUARTER_TILE} if is_shrunk else given)

    monkeypatch.setattr(vs, "load", load_smaller, raising=False)
    (tmp_path / "example.py").write_text(code)  # nnsight reads a trace's source from its file.
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.real
@pytest.mark.usefixtures("any_difference")
def test_the_docstrings_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"vs": vs, "ops": vs.ops, "tokens": vs.tokens, "torch": torch}
    names |= {"model": shared("real-smolvlm").model, "data": vs.scenes.pedestrians(1)}
    runner, parser = doctest.DocTestRunner(verbose=False), doctest.DocTestParser()
    for name, value in public.objects().items():
        runner.run(parser.get_doctest(value.__doc__, names, name, None, None))
    assert runner.failures == 0 and runner.tries > 30


def test_a_docstring_that_disagrees_with_its_signature_is_found():
    def scaled(hidden, factor) -> float:
        """Scale it.

        Args:
            hidden: The values.
            scale: The factor.
        """

    assert [fault[:13] for fault in public.faults(scaled)] == ["documents the", "must have a R"]
    assert len(list(public.faults(lambda: None))) == 2


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_committed_with_its_outputs(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1)), "Run: make notebooks"
