"""The public API: what the site's reference lists, and what `make lint` holds to its signatures.

Run as a script, it prints every docstring that is missing or that disagrees with its signature.
"""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import docstring_parser

import vlmscope as vs
from vlmscope import anatomy, check, engine, export, report
from vlmscope.anatomy import families, family, geometry
from vlmscope.studies import toolkit

MODULES = [vs, vs.ops, vs.tokens, vs.scenes, vs.studies, toolkit, vs.lens, report]
OTHERS = [engine.Results, engine.Selected, engine.Cache, export.Export, check.check, anatomy.BlockSite]
FAMILY_TYPES = [family.Family, family.Tower, family.Video, family.Processed, geometry.ImageTokens, geometry.Run]
OTHERS += [*FAMILY_TYPES, family.base_path, families.text.decoder, families.encoders.seen_whole]
OTHERS += [families.encoders.covered]
OTHERS += [geometry.cells, geometry.raster, geometry.patches, geometry.special, geometry.join, geometry.tiled]
RETURNED = (
    *(vs.Model, vs.Probes, vs.Eraser, vs.Explorer, vs.RemoteError, engine.Results, engine.Selected, engine.Cache),
    *(vs.Circuit, export.Export, toolkit.Finding, toolkit.Study, toolkit.Estimate, *FAMILY_TYPES),
)
"""Their constructors are not documented, since users get them from a call, or each field has its own docstring."""


def members(owner: type) -> dict[str, Any]:
    """A class's public methods and properties. One that has a base's meaning is documented at the base alone."""
    bases = [base for base in owner.__mro__ if base.__module__.startswith("vlmscope")]
    listed = [base for base in bases[1:] if base in (vs.tokens.Selector, toolkit.Finding, toolkit.Study)]
    names = {name for base in bases for name in vars(base) if base is owner or base.__name__ == "Saveable"}
    found = {name: inspect.getattr_static(owner, name) for name in sorted(names) if not name.startswith("_")}
    found = {name: getattr(member, "__func__", member) for name, member in found.items()}
    return {
        name: member
        for name, member in found.items()
        if (inspect.isfunction(member) or type(member).__name__ in ("property", "cached_property"))
        and (member.__doc__ or name != "table")
        and not any(hasattr(base, name) for base in listed)
    }


def objects() -> dict[str, Any]:
    """Every public function, class, method and property, by its qualified name."""
    exported = [getattr(module, name) for module in MODULES for name in module.__all__]
    found = {}
    for value in [*exported, *OTHERS]:
        if inspect.isfunction(value) or inspect.isclass(value):
            name = f"{value.__module__}.{value.__name__}"
            found[name] = value
            found |= (
                {f"{name}.{own}": member for own, member in members(value).items()} if inspect.isclass(value) else {}
            )
    return found


def faults(value: Any) -> Iterator[str]:
    text = inspect.cleandoc(value.__doc__ or "")
    if not text.partition("\n")[0].endswith("."):
        yield "needs a docstring whose first line is a whole sentence"
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return
    parsed = docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)
    arguments, attributes = (
        [own.arg_name for own in parsed.params if own.args[0] == kind] for kind in ("param", "attribute")
    )
    if inspect.isclass(value) and issubclass(value, RETURNED):
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        known = [*fields, *dir(value), *getattr(getattr(value.__init__, "__code__", None), "co_names", ())]
        yield from (f"has no attribute {name}" for name in attributes if name not in known)
        return
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    expected = [str(own.replace(annotation=own.empty, default=own.empty)) for own in signature.parameters.values()]
    if arguments != (expected := [name for name in expected if name not in ("self", "cls")]):
        yield f"documents the arguments {arguments}, and takes {expected}"
    if inspect.isfunction(value) and (signature.return_annotation not in (None, "None")) != bool(parsed.returns):
        yield "must have a Returns or Yields section exactly if it returns something"


if __name__ == "__main__":
    sys.exit("\n".join(f"{name} {fault}." for name, value in objects().items() for fault in faults(value)) or None)
