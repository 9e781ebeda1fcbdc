"""Drawn street scenes in twins that differ only in whether a pedestrian is there."""

from __future__ import annotations

from typing import Any

import numpy as np

from vlmscope.data.canvas import Canvas
from vlmscope.data.samples import Samples

_HAIR = [(30, 25, 20), (90, 60, 30), (170, 140, 80)]
_SKIN = [(240, 200, 170), (200, 150, 110), (130, 90, 60)]


def pedestrians(twins: int = 40, seed: int = 0, maps: bool = False) -> Samples:
    """`2 * twins` pictures, with `label` (yes or no), `twin`, the pedestrian's `distance` in metres, and a question.

    With `maps`, also the pedestrian's `mask`, and `depth` in metres, which is NaN beyond 100.
    """
    images, distances, masks, depths = [], [], [], []
    for rng in np.random.default_rng(seed).spawn(twins):
        empty = _street(rng)
        occupied, distance = empty.copy(), round(rng.uniform(5, 12), 1)
        _pedestrian(occupied, rng, distance)
        for canvas in (empty, occupied):
            images.append(canvas.picture())
            distances.append(distance)
            if maps:
                masks.append(canvas.painted_since(empty))
                depths.append(canvas.depth())
    data = Samples(
        image=images,
        prompt="Is there a pedestrian ahead?",
        label=["no", "yes"] * twins,
        twin=np.arange(twins).repeat(2),
        distance=distances,
    )
    return data.assign(mask=masks, depth=depths) if maps else data


def _colour(rng: np.random.Generator, base: tuple[int, int, int], spread: int) -> Any:
    return tuple(np.clip(base + rng.integers(-spread, spread + 1, 3), 0, 255).tolist())


def _street(rng: np.random.Generator) -> Canvas:
    canvas = Canvas(rng.uniform(0.42, 0.5), _colour(rng, (160, 195, 230), 18), _colour(rng, (105, 140, 85), 15))

    def ground(left: float, right: float, near: float, far: float, fill: Any) -> None:
        canvas.face(fill, (left, 0, near), (right, 0, near), (right, 0, far), (left, 0, far))

    half, grey = rng.uniform(3.2, 4.5), int(rng.integers(70, 105))
    ground(-half - 2.5, half + 2.5, 1, 400, _colour(rng, (180, 177, 170), 6))
    ground(-half, half, 1, 400, (grey, grey, grey + 4))
    for start in np.arange(rng.uniform(1, 4), 90, 5):
        ground(-0.07, 0.07, start, start + 2.2, (240, 240, 230))

    for side in (-1, 1):
        x = side * (half + 2.5)
        for near in np.arange(rng.uniform(70, 80), 4, -11):
            far, top, wall = near + rng.uniform(7, 10), rng.uniform(5, 13), _colour(rng, (175, 145, 125), 35)
            front = [(x, 0, near), (x + side * 9, 0, near), (x + side * 9, top, near), (x, top, near)]
            canvas.face(tuple(int(0.8 * channel) for channel in wall), *front)
            canvas.face(wall, (x, 0, near), (x, 0, far), (x, top, far), (x, top, near))
            for y in np.arange(1.2, top - 1.8, 2.8):
                for z in np.arange(near + 0.8, far - 1.5, 2.2):
                    window = [(x, y, z), (x, y, z + 1.1), (x, y + 1.4, z + 1.1), (x, y + 1.4, z)]
                    canvas.face((60, 80, 105), *window)
    return canvas


def _pedestrian(canvas: Canvas, rng: np.random.Generator, distance: float) -> None:
    centre, stride = rng.uniform(-1.6, 1.6), rng.uniform(0.12, 0.28)
    shirt, trousers = _colour(rng, (140, 110, 130), 110), _colour(rng, (40, 45, 75), 22)
    skin, hair = _SKIN[rng.integers(3)], _HAIR[rng.integers(3)]

    def limb(fill: Any, width: float, *joints: tuple[float, float]) -> None:
        canvas.stroke(fill, width, distance, *[(centre + x, y) for x, y in joints])

    for side in (-1, 1):
        limb(trousers, 0.16, (side * 0.08, 0.9), (side * stride * 0.7, 0.5), (side * stride, 0.1))
        limb((25, 25, 25), 0.09, (side * stride - 0.03, 0.04), (side * stride + 0.1, 0.04))
        limb(skin, 0.08, (side * 0.28, 1.12), (side * 0.3, 0.85))
        limb(shirt, 0.11, (side * 0.17, 1.42), (side * 0.28, 1.12))
    limb(skin, 0.09, (0, 1.45), (0, 1.58))
    limb(shirt, 0.34, (0, 1.33), (0, 1.02))
    limb(hair, 0.22, (0, 1.68))
    limb(skin, 0.19, (0, 1.63))
