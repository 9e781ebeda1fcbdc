"""Flat faces in true perspective, painted from far to near, with the exact depth of every pixel."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
from einops import reduce
from jaxtyping import Bool, Float
from PIL import Image, ImageDraw

SIZE = 512
EYE_HEIGHT = 1.4
RANGE = 100
"""In metres. Beyond it, as in the sky, there is no depth."""
_FINE = 2 * SIZE  # Drawn large and scaled down, for smooth edges.

Point = tuple[float, float, float]
"""Metres to the right, up from the ground, and ahead."""
Colour = tuple[int, int, int]


class Weather(NamedTuple):
    sky: Colour
    light: tuple[float, float, float] = (1, 1, 1)
    visibility: float = np.inf
    """In metres. Over that distance, all but 1 / e of a colour fades into the sky's."""


def varied(rng: np.random.Generator, base: Colour, spread: int) -> Any:
    return tuple(np.clip(base + rng.integers(-spread, spread + 1, 3), 0, 255).tolist())


class Canvas:
    """A pinhole camera at a driver's eye height, whose focal length is the picture's width."""

    def __init__(self, horizon: float, weather: Weather, ground: Colour) -> None:
        """`horizon` is a fraction of the picture's height."""
        self.horizon = horizon * _FINE
        self.weather = weather
        self.colours = Image.new("RGB", (_FINE, _FINE), weather.sky)
        self.faces = Image.new("I", (_FINE, _FINE))
        self.planes: list[tuple[float, ...]] = [(np.nan,) * 6]
        """For each face, its normal n, n . (point - eye), and its least and greatest depth."""
        self._paint("rectangle", [(0, 0, 1), (1, 0, 1), (0, 0, 1e9)], ground, (0, self.horizon, _FINE, _FINE))

    def copy(self) -> Canvas:
        twin = copy.copy(self)
        twin.colours = self.colours.copy()
        twin.faces = self.faces.copy()
        twin.planes = self.planes.copy()
        return twin

    def face(self, fill: Any, *corners: Point) -> None:
        self._paint("polygon", corners, fill, self.pixels(*corners))

    def stroke(self, fill: Any, width: float, distance: float, *joints: tuple[float, float]) -> None:
        """Draw a line with round ends that faces the camera, through points (right, up)."""
        points = self.pixels(*[(x, y, distance) for x, y in joints])
        radius = _FINE * width / distance / 2
        plane = [(0, 0, distance), (1, 0, distance), (0, 1, distance)]
        self._paint("line", plane, fill, points, width=round(2 * radius))
        for point in points:
            self._paint("circle", plane, fill, point, radius=radius)

    def pixels(self, *points: Point) -> list[tuple[float, float]]:
        return [(_FINE * (0.5 + x / z), self.horizon + _FINE * (EYE_HEIGHT - y) / z) for x, y, z in points]

    def picture(self) -> Image.Image:
        return self.colours.resize((SIZE, SIZE), Image.Resampling.BOX)

    def depth(self) -> Float[np.ndarray, "height width"]:
        """Metres ahead, where the ray through each pixel's centre meets its face."""
        right, up, ahead, offset, nearest, farthest = np.array(self.planes).T[:, np.asarray(self.faces)[1::2, 1::2]]
        v, u = np.mgrid[1:_FINE:2, 1:_FINE:2]
        with np.errstate(divide="ignore", invalid="ignore"):
            depth = offset / (right * (u / _FINE - 0.5) + up * (self.horizon - v) / _FINE + ahead)
        # At its rim, a face that is seen edge-on may take a pixel whose ray just misses it.
        depth = np.clip(np.abs(depth), 0.9 * nearest, 1.1 * farthest)
        return np.where(depth <= RANGE, depth, np.nan).astype(np.float32)

    def painted_since(self, earlier: Canvas) -> Bool[np.ndarray, "height width"]:
        return reduce(np.asarray(self.faces), "(h 2) (w 2) -> h w", "max") >= len(earlier.planes)

    def _paint(self, shape: str, corners: Any, fill: Any, *where: Any, **options: Any) -> None:
        points = np.array(corners, dtype=float)
        normal = np.cross(points[1] - points[0], points[2] - points[0])
        self.planes.append((*normal, normal @ (points[0] - (0, EYE_HEIGHT, 0)), points[:, 2].min(), points[:, 2].max()))
        kept = np.exp(-points[:, 2].min() / self.weather.visibility)
        seen = kept * np.multiply(fill, self.weather.light) + (1 - kept) * np.array(self.weather.sky)
        for image, ink in [(self.colours, tuple(map(round, seen))), (self.faces, len(self.planes) - 1)]:
            getattr(ImageDraw.Draw(image), shape)(*where, fill=ink, **options)
