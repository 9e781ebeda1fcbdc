"""Print the API reference, from the docstrings. `make docs/api.md` saves it."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import vlmscope as vs
from vlmscope import engine
from vlmscope.storage import Saveable

MODULES = {"vs": vs, "ops": vs.ops, "tokens": vs.tokens, "scenes": vs.scenes, "studies": vs.studies}
MODULES |= {"toolkit": vs.studies.toolkit, "lens": vs.lens}
CLASSES = [vs.Model, vs.Samples, vs.Graph, vs.Probes, vs.Direction, engine.Results, engine.Selected, engine.Cache]


def entry(name: str, value: Any) -> str:
    signature, doc = "", (value.__doc__ or "").strip()
    if inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, Exception)):
        given = [part for part in inspect.signature(value).parameters.values() if part.name not in ("self", "cls")]
        signature = str(inspect.Signature([part.replace(annotation=part.empty) for part in given]))
        signature = re.sub(r"<function .*? at 0x\w+>", "...", signature)
    # A dataclass with no docstring is given its signature as one.
    doc = "" if inspect.isclass(value) and doc.startswith(f"{value.__name__}(") else inspect.cleandoc(doc)
    return f"### `{name}{signature}`\n\n{doc}".strip()


def sections() -> Iterator[str]:
    yield "# API reference\n\nBuilt from the docstrings by `make docs/api.md`."
    for prefix, module in MODULES.items():
        yield f"## {module.__name__}\n\n{inspect.cleandoc(module.__doc__ or '')}"
        values = {name: getattr(module, name) for name in module.__all__}
        described = {
            name: value for name, value in values.items() if inspect.isfunction(value) or inspect.isclass(value)
        }
        if constants := [
            f"`{name}`" for name in values if name not in described and not inspect.ismodule(values[name])
        ]:
            yield f"Values: {', '.join(constants)}."
        for name, value in described.items():
            if value not in CLASSES[:1] and not (prefix == "studies" and inspect.isclass(value)):
                yield entry(f"{prefix}.{name}", value)
    for owner in CLASSES:
        yield f"## {owner.__name__}"
        for name in dir(owner):
            member = inspect.getattr_static(owner, name)
            if (
                name[0] != "_"
                and any(name in vars(base) for base in (owner, *{Saveable} & {*owner.__mro__}))
                and member.__doc__
            ):
                value = getattr(member, "__func__", member)
                yield from [entry(f"{owner.__name__}.{name}", value)] * (
                    inspect.isfunction(value) or isinstance(value, property)
                )


if __name__ == "__main__":
    print(*sections(), sep="\n\n")
