"""Video files whose frames show their own numbers."""

from fractions import Fraction

import av
import numpy as np

from vlmscope.data.images import open_image

BITS = 12


def numbered(number, width=96, height=64):
    """Black and white stripes that spell the number in binary, which survives any codec."""
    bits = (number >> np.arange(BITS)) & 1
    return np.broadcast_to(255 * bits.repeat(width // BITS)[None, :, None], (height, width, 3)).astype(np.uint8)


def number_of(picture):
    stripes = np.asarray(open_image(picture)).mean((0, 2)).reshape(BITS, -1).mean(1)
    return int(((stripes > 127) << np.arange(BITS)).sum())


def write(path, frames=50, rate=10, codec="libx264", times=None, options=None, rotation=0, start=0):
    """`frames` is how many numbered ones, or the arrays themselves. With `times`, the rate varies."""
    frames = list(map(numbered, range(frames))) if isinstance(frames, int) else list(map(np.asarray, frames))
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, rate=rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p", "ffv1": "bgr0"}.get(codec, "yuv420p")
        stream.codec_context.gop_size = 12
        if codec in ("mpeg4", "mpeg2video"):
            stream.codec_context.max_b_frames = 2
        unit = Fraction(1, rate if times is None else 1000)
        stream.codec_context.time_base = unit
        if rotation:
            stream.set_display_rotation(rotation)
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), "rgb24")
            frame.time_base = unit
            frame.pts = start + (number if times is None else round(1000 * times[number]))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
