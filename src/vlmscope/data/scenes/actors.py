"""What stands in a street, at its true size in metres. Each is a flat cut-out that faces the camera."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vlmscope.data.scenes.canvas import Canvas, varied

_HAIR = [(30, 25, 20), (90, 60, 30), (170, 140, 80)]
_SKIN = [(240, 200, 170), (200, 150, 110), (130, 90, 60)]
_BLACK = (25, 25, 25)


class Pen(NamedTuple):
    """Draws in metres right of `centre` and up from the road. With `facing` -1, the drawing is mirrored."""

    canvas: Canvas
    centre: float
    distance: float
    facing: int = 1

    def line(self, fill: Any, width: float, *joints: tuple[float, float]) -> None:
        self.canvas.stroke(fill, width, self.distance, *[(self.centre + self.facing * x, y) for x, y in joints])

    def box(self, fill: Any, left: float, right: float, bottom: float, top: float) -> None:
        corners = [(left, bottom), (right, bottom), (right, top), (left, top)]
        self.canvas.face(fill, *[(self.centre + self.facing * x, y, self.distance) for x, y in corners])


def pedestrian(pen: Pen, rng: np.random.Generator) -> None:
    """Seen from the front."""
    stride = rng.uniform(0.12, 0.28)
    shirt, trousers, skin, hair = _looks(rng)
    for side in (-1, 1):
        pen.line(trousers, 0.16, (side * 0.08, 0.9), (side * stride * 0.7, 0.5), (side * stride, 0.1))
        pen.line(_BLACK, 0.09, (side * stride - 0.03, 0.04), (side * stride + 0.1, 0.04))
        pen.line(skin, 0.08, (side * 0.28, 1.12), (side * 0.3, 0.85))
        pen.line(shirt, 0.11, (side * 0.17, 1.42), (side * 0.28, 1.12))
    pen.line(skin, 0.09, (0, 1.45), (0, 1.58))
    pen.line(shirt, 0.34, (0, 1.33), (0, 1.02))
    pen.line(hair, 0.22, (0, 1.68))
    pen.line(skin, 0.19, (0, 1.63))


def walker(pen: Pen, rng: np.random.Generator) -> None:
    """Seen from the side, in mid-stride."""
    stride = rng.uniform(0.25, 0.38)
    shirt, trousers, skin, hair = _looks(rng)
    pen.line(skin, 0.08, (-0.16, 1.14), (-0.2, 0.88))
    pen.line(shirt, 0.1, (0.03, 1.4), (-0.16, 1.14))
    pen.line(trousers, 0.15, (-0.02, 0.9), (-0.25 * stride, 0.5), (-stride, 0.18))
    pen.line(_BLACK, 0.09, (-stride - 0.03, 0.14), (-stride + 0.12, 0.04))
    pen.line(trousers, 0.16, (0, 0.9), (0.7 * stride, 0.53), (0.85 * stride, 0.12))
    pen.line(_BLACK, 0.09, (0.85 * stride - 0.03, 0.04), (0.85 * stride + 0.17, 0.07))
    pen.line(shirt, 0.26, (0.04, 1.37), (0, 0.99))
    pen.line(skin, 0.08, (0.15, 1.13), (0.38, 1.03))
    pen.line(shirt, 0.11, (0.05, 1.4), (0.15, 1.13))
    _profile(pen, skin, hair, 0.09, 1.65)


def cyclist(pen: Pen, rng: np.random.Generator) -> None:
    """Seen from the side."""
    frame = varied(rng, (150, 70, 90), 70)
    shirt, trousers, skin, hair = _looks(rng)
    turn = np.linspace(0, 2 * np.pi, 25)
    for hub in (-0.53, 0.53):
        pen.line(_BLACK, 0.05, *zip(hub + 0.33 * np.cos(turn), 0.355 + 0.33 * np.sin(turn), strict=True))
    pen.line(trousers, 0.13, (-0.24, 0.98), (-0.05, 0.62), (-0.18, 0.24))
    crank = (-0.08, 0.32)
    seat = (-0.22, 0.8)
    head = (0.38, 0.84)
    pen.line(frame, 0.045, seat, (-0.53, 0.355), crank, seat, head, crank)
    pen.line(frame, 0.045, (0.53, 0.355), (0.34, 1.0), (0.46, 1.03))
    pen.line(trousers, 0.15, (-0.24, 1.0), (0.13, 0.84), (0.02, 0.46))
    pen.line(_BLACK, 0.08, (0, 0.42), (0.15, 0.4))
    pen.line(shirt, 0.26, (-0.22, 1.08), (0.03, 1.4))
    pen.line(skin, 0.08, (0.22, 1.2), (0.43, 1.05))
    pen.line(shirt, 0.1, (0.06, 1.4), (0.22, 1.2))
    _profile(pen, skin, hair, 0.17, 1.63)


def barrel(pen: Pen, rng: np.random.Generator) -> None:
    orange = varied(rng, (240, 105, 25), 12)
    pen.box(_BLACK, -0.36, 0.36, 0, 0.09)
    pen.line(orange, 0.05, (-0.08, 0.95), (-0.07, 1.01), (0.07, 1.01), (0.08, 0.95))
    for band in range(5):
        half = 0.29 - 0.012 * band
        fill = (240, 240, 235) if band % 2 else orange
        pen.box(fill, -half, half, 0.09 + 0.172 * band, 0.262 + 0.172 * band)
        pen.box(tuple(int(0.82 * c) for c in fill), 0.6 * half, half, 0.09 + 0.172 * band, 0.262 + 0.172 * band)


def truck(pen: Pen, rng: np.random.Generator) -> None:
    """Seen from behind, with the blinker lit on the side that the pen faces."""
    body = varied(rng, (195, 200, 205), 40)
    top = rng.uniform(2.7, 3.1)
    trim = tuple(int(0.6 * channel) for channel in body)
    pen.box(trim, -1.2, 1.2, 0.95, top)
    pen.box((55, 55, 60), -1.15, 1.15, 0.55, 0.95)
    pen.box((235, 235, 225), -0.24, 0.24, 0.68, 0.82)
    for side in (-1, 1):
        pen.box(_BLACK, side * 0.6, side * 1.12, 0, 0.55)
        pen.box(body, side * 0.02, side * 1.12, 1.02, top - 0.08)
        pen.line(trim, 0.035, (side * 0.25, 1.05), (side * 0.25, top - 0.12))
        pen.line((170, 25, 25), 0.17, (side * 0.7, 0.75))
        pen.line((105, 70, 30), 0.17, (side * 0.98, 0.75))
    for fill, width in [((255, 150, 10), 0.36), ((255, 205, 60), 0.25), ((255, 245, 190), 0.13)]:
        pen.line(fill, width, (0.98, 0.75))


def _looks(rng: np.random.Generator) -> tuple[Any, Any, Any, Any]:
    """Return the colours of shirt, trousers, skin and hair."""
    clothes = varied(rng, (140, 110, 130), 110), varied(rng, (40, 45, 75), 22)
    return *clothes, _SKIN[rng.integers(3)], _HAIR[rng.integers(3)]


def _profile(pen: Pen, skin: Any, hair: Any, x: float, y: float) -> None:
    pen.line(skin, 0.09, (x - 0.04, y - 0.15), (x, y))
    pen.line(hair, 0.22, (x - 0.025, y + 0.025))
    pen.line(skin, 0.17, (x + 0.025, y - 0.015))
    pen.line(skin, 0.045, (x + 0.105, y - 0.02))
    pen.line(_BLACK, 0.025, (x + 0.065, y + 0.015))
