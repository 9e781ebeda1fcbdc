"""One file per token geometry."""

from vlmscope.anatomy.families import idefics3, vit
from vlmscope.anatomy.family import Family

FAMILIES = {name: family for family in (idefics3.FAMILY, vit.FAMILY) for name in family.types}


def family_of(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise ValueError(
            f"vlmscope does not know the model type {model_type!r}, so it cannot tell where its sites and tokens are. "
            f"It supports {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]
