"""Empty streets, in ten towns and five kinds of weather."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vlmscope.data.scenes.canvas import Canvas, Colour, Weather, varied


class Town(NamedTuple):
    split: str
    walls: Colour
    verge: Colour
    heights: tuple[float, float]
    spacing: float
    """From one building's front to the next."""


# Twins are dealt to the towns in this order, so that any number of them is split about 5 : 2 : 3.
TOWNS = {
    "town-01": Town("train", (175, 145, 125), (105, 140, 85), (5, 13), 11),
    "town-02": Town("test", (160, 150, 150), (115, 135, 95), (5, 14), 12),
    "town-03": Town("val", (185, 165, 130), (100, 130, 90), (4, 11), 13),
    "town-04": Town("train", (150, 155, 165), (125, 125, 120), (9, 20), 11),
    "town-05": Town("train", (205, 195, 175), (150, 145, 95), (3.5, 7), 17),
    "town-06": Town("test", (170, 125, 110), (95, 130, 80), (4, 10), 15),
    "town-07": Town("train", (155, 105, 90), (80, 120, 70), (6, 12), 12),
    "town-08": Town("val", (145, 155, 150), (120, 130, 105), (7, 16), 11),
    "town-09": Town("test", (190, 180, 160), (130, 140, 100), (6, 17), 11),
    "town-10": Town("train", (150, 170, 150), (110, 150, 100), (4, 9), 20),
}
WEATHER = {
    "clear": Weather((160, 195, 230)),
    "cloudy": Weather((190, 195, 202), light=(0.88, 0.89, 0.92)),
    "evening": Weather((235, 190, 150), light=(1.0, 0.86, 0.72)),
    "haze": Weather((205, 210, 215), visibility=180),
    "gloom": Weather((125, 135, 150), light=(0.72, 0.75, 0.82), visibility=300),
}


def street(rng: np.random.Generator, town: Town, weather: Weather) -> tuple[Canvas, float]:
    """Return a straight road between buildings, and half its width."""
    # A grey sky varies little, or it would turn green.
    horizon = rng.uniform(0.42, 0.5)
    sky = varied(rng, weather.sky, 4 + int(np.ptp(weather.sky)) // 5)
    canvas = Canvas(horizon, weather._replace(sky=sky), varied(rng, town.verge, 15))

    def ground(left: float, right: float, near: float, far: float, fill: Any) -> None:
        canvas.face(fill, (left, 0, near), (right, 0, near), (right, 0, far), (left, 0, far))

    half = rng.uniform(3.2, 4.5)
    grey = int(rng.integers(70, 105))
    ground(-half - 2.5, half + 2.5, 1, 400, varied(rng, (180, 177, 170), 6))
    ground(-half, half, 1, 400, (grey, grey, grey + 4))
    for start in np.arange(rng.uniform(1, 4), 90, 5):
        ground(-0.07, 0.07, start, start + 2.2, (240, 240, 230))

    for side in (-1, 1):
        x = side * (half + 2.5)
        for near in np.arange(rng.uniform(70, 80), 4, -town.spacing):
            far = near + rng.uniform(7, 10)
            top = rng.uniform(*town.heights)
            wall = varied(rng, town.walls, 35)
            front = [(x, 0, near), (x + side * 9, 0, near), (x + side * 9, top, near), (x, top, near)]
            canvas.face(tuple(int(0.8 * channel) for channel in wall), *front)
            canvas.face(wall, (x, 0, near), (x, 0, far), (x, top, far), (x, top, near))
            for y in np.arange(1.2, top - 1.8, 2.8):
                for z in np.arange(near + 0.8, far - 1.5, 2.2):
                    window = [(x, y, z), (x, y, z + 1.1), (x, y + 1.4, z + 1.1), (x, y + 1.4, z)]
                    canvas.face((60, 80, 105), *window)
    return canvas, half
