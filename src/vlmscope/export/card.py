"""The model card of an export, and the graph that is saved beside it."""

from __future__ import annotations

import re
from importlib import metadata
from pathlib import Path

import yaml

from vlmscope.anatomy import Anatomy

GRAPH_FOLDER = "vlmscope"


def write_card(anatomy: Anatomy, folder: Path, is_adapter: bool, changed: list[str], comparison: str) -> None:
    anatomy.edits.save(folder / GRAPH_FOLDER)

    # A card is published, and the path of a local folder is nobody else's business.
    is_local = Path(anatomy.name).is_dir()
    base = Path(anatomy.name).resolve().name if is_local else anatomy.name
    details = {"library_name": "peft" if is_adapter else "transformers", "tags": ["vlmscope"]}
    if not is_local and "/" in base:
        details["base_model"] = base

    revision = f" at revision `{anatomy.revision}`" if anatomy.revision and not is_local else ""
    held = "This LoRA makes" if is_adapter else "These weights have built in"
    options = anatomy.chat_options
    paragraphs = [
        f"---\n{yaml.safe_dump(details)}---",
        f"# {base}, edited",
        f"{held} the following edits of `{base}`{revision}, whose licence applies. It was saved by vlmscope "
        f"{metadata.version('vlmscope')}, and loads without it.",
        _fenced(repr(anatomy.edits)),
        f"The graph with all its numbers is in `{GRAPH_FOLDER}/`, which `vlmscope.Graph.load` reads.",
        *([f"The edited model was used with these options of the chat template: `{options}`."] if options else []),
        f"{comparison} What else the edits change has not been measured here.",
        "## Changed weights",
        _fenced("\n".join(changed)),
    ]
    (folder / "README.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")


def _fenced(text: str) -> str:
    """The fence is longer than any that a name in the text could hold."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}\n{text}\n{fence}"
