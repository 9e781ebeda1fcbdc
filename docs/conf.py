"""Sphinx's settings. The source folder is the repository, so that a page's links work as Markdown too."""

import inspect
import sys
import warnings
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))
import public

# This extension inspects every live object, which makes a deprecated one of torch's complain.
warnings.filterwarnings("ignore", category=FutureWarning, module="sphinx_external_toc")

project = html_title = "vlmscope"
release = public.vs.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_external_toc"]
external_toc_path = "docs/toc.yml"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build", "src", "tests"]
html_theme = "furo"
html_show_copyright = False
smartquotes = False
myst_heading_anchors = 3
nb_execution_mode = "off"

default_role = "code"
add_module_names = False
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autodoc_default_options = {"members": True, "imported-members": True}
napoleon_use_ivar = True
_PUBLIC = {id(value) for value in public.objects().values()}


def _skip(app: Any, what: str, name: str, value: Any, skip: bool, options: Any) -> bool:
    is_listed_twice = app.env.docname == "docs/api/ops" and name in public.vs.__all__
    return is_listed_twice or id(getattr(value, "__func__", value)) not in _PUBLIC


def _signature(app: Any, what: str, name: str, value: Any, *_: Any) -> tuple[str, None] | None:
    if not inspect.isclass(value) or issubclass(value, dict | OSError):
        return None
    given = [] if issubclass(value, public.RETURNED) else inspect.signature(value.__init__).parameters.values()
    plain = [own.replace(annotation=own.empty) for own in given][1:]
    return str(inspect.Signature(plain)) if given else "", None


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", _skip)
    app.connect("autodoc-process-signature", _signature)
