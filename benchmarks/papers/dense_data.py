"""BSDS500's boundaries and NYU Depth V2's depths as samples, squashed to a ViT's size as in the paper."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from PIL import Image
from scipy.io import loadmat

import vlmscope as vs

SIZE = (224, 224)
_FARTHEST = 10
"""In metres. The paper divides depths by this."""


def bsds(folder: Path) -> vs.Samples:
    """From the official layout. Resizing a boundary map first loses some of its thin lines, as it does in the paper."""
    files = [file for split in ("train", "val", "test") for file in sorted(folder.glob(f"images/{split}/*.jpg"))]
    if not files:
        raise SystemExit(f"{folder} has no images/train/*.jpg. Give the folder that holds images/ and groundTruth/.")
    maps = [_boundaries(folder / "groundTruth" / file.parent.name / f"{file.stem}.mat") for file in files]
    return vs.Samples(
        image=[_squashed(Image.open(file)) for file in files],
        boundary=[Image.fromarray(marked).resize(SIZE, Image.Resampling.NEAREST) for marked in maps],
        split=[file.parent.name for file in files],
    )


def nyu(source: Path) -> vs.Samples:
    """From NYU's labelled `.mat` file or its folder, or from a folder whose `manifest.csv` lists 8-bit depth maps."""
    if (source / "manifest.csv").is_file():
        table = pd.read_csv(source / "manifest.csv")
        return vs.Samples(
            image=[_squashed(Image.open(source / name)) for name in table["image"]],
            depth=[
                _squashed_depth(np.asarray(Image.open(source / name).convert("L")) / 255) for name in table["depth"]
            ],
            split=table["split"],
            # A room's pictures are consecutive and share a split, so a run of one split holds whole rooms.
            group=(table["split"] != table["split"].shift()).cumsum(),
        )
    file = source / "nyu_depth_v2_labeled.mat" if source.is_dir() else source
    if not file.is_file():
        raise SystemExit(f"{source} is neither NYU's .mat file nor a folder with that or a manifest.csv.")
    with h5py.File(file) as stored:  # MATLAB stores its axes in reverse.
        data = vs.Samples(
            image=[_squashed(Image.fromarray(image.T)) for image in stored["images"]],
            depth=[_squashed_depth(depth.T / _FARTHEST) for depth in stored["depths"]],
            group=["".join(map(chr, stored[name][:].ravel())) for name in stored["scenes"][0]],
        )
    if not (official := file.with_name("splits.mat")).is_file():
        return data
    is_test = np.isin(np.arange(1, len(data) + 1), loadmat(official)["testNdxs"])
    return data.assign(split=np.where(is_test, "test", "train"))


def _boundaries(file: Path) -> np.ndarray:
    """The pixels that at least half of the annotators marked."""
    marked = [drawing["Boundaries"].item() for drawing in loadmat(file)["groundTruth"].ravel()]
    return np.mean(marked, 0) >= 0.5


def _squashed(image: Image.Image) -> Image.Image:
    return image.resize(SIZE, Image.Resampling.BILINEAR)


def _squashed_depth(depth: np.ndarray) -> np.ndarray:
    """By nearest neighbour, which keeps an invalid 0 out of its neighbours."""
    return np.asarray(Image.fromarray(depth.astype(np.float32)).resize(SIZE, Image.Resampling.NEAREST))
