"""A recipe's code lives in its page of the manual. This loads it from there."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any

PAGES = Path(__file__).parent.parent / "docs" / "recipes"


def source(name: str) -> str:
    (code,) = re.findall(r"```py\n(.*?)```", (PAGES / f"{name}.md").read_text(), flags=re.DOTALL)
    return code


def recipe(name: str) -> Any:
    module = ModuleType(name.replace("-", "_"))
    exec(compile(source(name), f"{name}.md", "exec"), vars(module))
    return module
