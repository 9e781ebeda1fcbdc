"""Video on real SmolVLM2: its answers beside plain transformers', reading a long film, and the memory of attention.

FILE is a video of at least 23 seconds. The manual uses that of cars in intel-iot-devkit/sample-videos (CC BY 4.0).
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
import torch
from transformers.video_utils import VideoMetadata

import vlmscope as vs
from vlmscope import ops, tokens

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TIMES, QUESTION = [10, 13, 17, 22], "Is there a car in the video? Answer yes or no."


def answers(path: Path) -> None:
    """The plain side decodes the whole file, and shows the first frame in the place of each later one."""
    model = vs.load(SMOLVLM2, device="cpu")
    yes, no = model.processor.tokenizer.convert_tokens_to_ids(["ĠYes", "ĠNo"])
    data = vs.Samples(video=vs.Clip(path, times=TIMES), prompt=QUESTION)
    patch = vs.Edit("projector", tokens.frame(vs.Sweep("frame", range(4))), ops.Patch(vs.scenes.frozen(data, 0)))
    ours = model.run(vs.Graph(patch, x=vs.Read("logits", tokens.last, ops.LogitDiff(yes, no))), data)["x"][0].values

    with av.open(str(path)) as container:
        rate = float(container.streams.video[0].average_rate)
        every = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    numbers = [int(second * rate) for second in TIMES]
    chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
    plain = []
    for replaced in numbers:
        inputs = model.processor(
            text=[model.processor.apply_chat_template(chat, add_generation_prompt=True)],
            videos=[np.stack([every[numbers[0] if number == replaced else number] for number in numbers])],
            video_metadata=[
                VideoMetadata(round(len(every) / rate), 1, duration=len(every) / rate, frames_indices=TIMES)
            ],
            do_sample_frames=False,
            return_tensors="pt",
        )
        logits = model.hf_model(**inputs).logits[0, -1]
        plain.append(float(logits[yes] - logits[no]))
    print(f"Yes less No over {inputs['input_ids'].shape[1]} tokens: {ours.round(3)}, and plainly {np.round(plain, 3)}")
    np.testing.assert_allclose(ours, plain, atol=1e-3)


def watched(work: Callable[[], Any]) -> tuple[float, float]:
    """The seconds, and the peak of resident memory above that at the start, in megabytes."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    work()
    done.set()
    return time.perf_counter() - start, (max(seen) - seen[0]) / 1e6


def looped(source: Path, target: Path, seconds: float) -> None:
    """Repeat a video's encoded frames."""
    with av.open(str(target), "w") as out:
        stream, offset = None, 0
        while True:
            with av.open(str(source)) as container:
                original = container.streams.video[0]
                stream = stream or out.add_stream_from_template(original)
                if offset * original.time_base >= seconds:
                    return
                for packet in filter(lambda packet: packet.size, container.demux(original)):
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                    out.mux(packet)
                offset += original.duration


def reading(path: Path) -> tuple[float, float]:
    return watched(vs.Samples(video=vs.Clip(path, count=8), prompt="?")._check_clips)


def attention(path: Path, count: int, reads_pattern: bool) -> tuple[int, float]:
    """The tokens and the megabytes of one call. The frames' features are cached, so it is the LLM's memory."""
    model = vs.load(SMOLVLM2, device="cpu")
    data = vs.scenes.frozen(vs.Samples(video=vs.Clip(path, count=count), prompt=QUESTION))
    model.run(vs.Graph(x=vs.Read("llm.embed", tokens.last)), data, progress=False)
    graph = vs.Graph(x=vs.Read("llm.1.pattern" if reads_pattern else "llm.1.heads", tokens.last))
    return len(model.token_table("llm.0", data)), watched(lambda: model.run(graph, data, progress=False))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="FILE")
    path = parser.parse_args().file
    torch.set_grad_enabled(False)
    answers(path)
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        looped(path, film := Path(folder, "hour.mp4"), 3600)
        seconds, megabytes = pool.submit(reading, film).result()
        print(f"8 frames of an hour's film of {film.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s, {megabytes:.0f} MB")
        for count in (16, 96):
            (length, without), (_, peak) = (pool.submit(attention, path, count, one).result() for one in (False, True))
            whole = 9 * 4 * length**2 / 1e6
            print(f"One query of {length:,} tokens: {peak:.0f} MB, {without:.0f} without, {whole:.0f} for all")


if __name__ == "__main__":
    main()
