"""Run two of the manual's how-to pages on photographs, print their numbers and draw their figures.

DIR is BSDS500's `images/val`. The words in `captions.csv` are model-labelled.
"""

import argparse
import re
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import skimage.data
import xarray as xr
from PIL import Image

import vlmscope as vs
from recipes import curves, estimate
from vlmscope.studies import toolkit as tk

DOCS = Path(__file__).parent.parent / "docs"


def run_page(name: str, data: vs.Samples) -> dict[str, Any]:
    """Return the page's variables. Its first example loads the models, and the others get these samples."""
    setup, *examples = re.findall(r"```python\n(.*?)```", (DOCS / f"{name}.md").read_text(), flags=re.DOTALL)
    variables: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for picture in ("astronaut", "cat", "coffee"):
            Image.fromarray(getattr(skimage.data, picture)()).save(f"{picture}.jpg")
        exec(setup, variables)
        variables["data"] = data.assign(prompt=variables["data"].cells("prompt")[0])
    exec("\n".join(examples), variables)
    return variables


def by_block(read: xr.DataArray) -> dict[str, xr.DataArray]:
    numbered = read.assign_coords(site=np.arange(read.sizes["site"]))
    return {str(donor): numbered.sel(donor=donor) for donor in read["donor"].values}


def comparing_models(data: vs.Samples) -> Any:
    page = run_page("comparing-models", data)
    titles = {"vision": "Vision tower", "visual": "LLM, visual tokens", "last": "LLM, last token"}
    with tk.canvas(None, (2, 2), (9, 6)) as grid:
        axes = np.ravel(grid)
        for ax, (name, title) in zip(axes, titles.items(), strict=False):
            curves(
                ax, by_block(page["by_layer"][name]), title=title, xlabel="block", ylabel="cosine with the new model"
            )
        lines = {f"from the {which} model": page["patched"][f"from_{which}"] for which in ("old", "new")}
        curves(axes[3], lines, title="Patched from the old model", xlabel="site", ylabel="KL of the next token, nats")
        axes[3].tick_params("x", labelrotation=20)
        axes[0].legend()
        axes[3].legend()
        return axes[0].figure


def captions(data: vs.Samples) -> Any:
    first = run_page("captions", data)["first"]
    first["position"] = first["picture"]["position"].astype(float)
    labels = {
        "likelihood": "log-probability of the word",
        "picture": "KL from the blind run, nats",
        "attention": "attention to the picture",
        "position": "position",
    }
    for name, values in first.items():
        difference = estimate(values.sel(object="absent").values - values.sel(object="present").values)
        print(f"{labels[name]}: means {values.mean('sample').values}, absent less present {difference}")
    with tk.canvas(None, (1, 3), (9, 3.2)) as axes:
        for ax, name in zip(axes, labels, strict=False):
            ax.plot(first[name]["object"], first[name].values.T, color=tk.CONTROL, alpha=0.5, marker="o", ms=3, lw=0.8)
            ax.plot(first[name]["object"], first[name].mean("sample"), color=tk.EFFECT, marker="o", lw=2)
            ax.set(ylabel=labels[name], xlim=(-0.3, 1.3))
        return axes[0].figure


def main() -> None:
    pages = {"comparing-models": comparing_models, "captions": captions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True, metavar="DIR")
    parser.add_argument("only", nargs="*", help="The names of some of the pages.")
    options = parser.parse_args()
    table = pd.read_csv(Path(__file__).with_name("captions.csv"))
    images = [options.photos.resolve() / name for name in table["image"]]
    data = vs.Samples(image=images, absent=table["absent"], present=table["present"])
    for name in options.only or pages:
        pages[name](data).savefig(DOCS / "figures" / f"{name}.png", dpi=100)


if __name__ == "__main__":
    main()
