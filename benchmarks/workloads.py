"""Work as in a notebook, and on hardware where the model costs almost nothing.

The expert's hooks encode each picture once, keep its features from one call to the next, and batch all that they can.
"""

import copy
import io
import itertools
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import vlmscope as vs
from harness import DOSES, EXPERT, LEAN, LOADED, OURS, QUESTION, SCENES, SMOLVLM, Contenders, ours, unit
from vlmscope import ops, tokens

THINGS = [
    "person",
    "car",
    "dog",
    "bicycle",
    "truck",
    "tree",
    "house",
    "cat",
    "bus",
    "bird",
    "boat",
    "bench",
    "horse",
    "train",
    "kite",
    "lamp",
]
ANSWER = vs.Read("logits", tokens.last)


def templated(processor: Any, prompts: list[str]) -> list[str]:
    chats = ([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for text in prompts)
    return [processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]


def encoded(hf: Any, processor: Any, images: list[Any], prompt: str) -> tuple[dict[str, Any], torch.Tensor]:
    """The text inputs for a picture each, and the pictures' features."""
    text = templated(processor, [prompt]) * len(images)
    inputs = processor(text=text, images=[[image] for image in images], return_tensors="pt")
    features = hf.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"]).pooler_output
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}, torch.cat(list(features))


def logits(hf: Any, text: dict[str, Any], features: torch.Tensor, copies: int = 1) -> torch.Tensor:
    image = transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=[features] * copies)
    inputs = {name: value.repeat(copies, 1) for name, value in text.items()}
    return hf(**inputs, mm_encoder_outputs={"image": image}, **LEAN).logits[:, -1]


def plain_model() -> Any:
    """A copy that nnsight has not wrapped."""
    return transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)


def free_smolvlm(blocks: int) -> tuple[vs.Model, Any]:
    """SmolVLM's architecture, 8 wide and with 4 visual tokens, so that the time goes on all that surrounds a model.

    Returns it wrapped, and a plain copy.
    """
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config.vision_config.update(narrow | {"num_hidden_layers": 1, "image_size": 32})
    config.text_config.update(narrow | {"num_hidden_layers": blocks, "num_key_value_heads": 1, "head_dim": 8})
    config.scale_factor = 1
    settings = {"do_image_splitting": False, "max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 32}}
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, image_seq_len=4, **settings)
    build = partial(transformers.AutoModelForImageTextToText.from_config, dtype=torch.float32)
    hf, wrapped = build(config), build(copy.deepcopy(config))
    wrapped.load_state_dict(hf.eval().state_dict())
    LOADED.append(vs.wrap(wrapped.eval(), processor))
    return LOADED[-1], hf


def nearly_free() -> Contenders:
    model, hf = free_smolvlm(blocks=20)
    processor, config = model.processor, hf.config
    images, u = [image.resize((32, 32)) for image in vs.scenes.pedestrians(100).cells("image")], unit(8)
    edit = vs.Edit("llm.0", tokens.visual, ops.ProjectOut(u, vs.Sweep("dose", DOSES)))
    graph, data = (
        vs.Graph(edit, x=vs.Read("llm.*", tokens.visual, ops.Mean())),
        vs.Samples(image=images, prompt="Why?"),
    )

    def hooked_batch(batch: list[Any]) -> torch.Tensor:
        text, features = encoded(hf, processor, batch, "Why?")
        visual, means = (text["input_ids"][0] == config.image_token_id).nonzero()[:, 0], []
        doses = torch.tensor(DOSES).repeat_interleave(len(batch))[:, None, None]

        def visit(number: int, module: Any, args: Any, hidden: torch.Tensor) -> None:
            if number == 0:
                hidden[:, visual] -= doses * (hidden[:, visual] @ u)[..., None] * u
            means.append(hidden[:, visual].mean(1))

        with ExitStack() as stack:
            for number, block in enumerate(hf.model.text_model.layers):
                stack.enter_context(block.register_forward_hook(partial(visit, number)))
            image = transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=[features] * len(DOSES))
            inputs = {name: value.repeat(len(DOSES), 1) for name, value in text.items()}
            hf.model(**inputs, mm_encoder_outputs={"image": image}, use_cache=False)
        return torch.stack(means, 1).unflatten(0, (len(DOSES), -1)).transpose(0, 1)

    def hooked() -> Any:
        return torch.cat([hooked_batch(images[start : start + 50]) for start in range(0, len(images), 50)])

    return {OURS: lambda: model.run(graph, data, progress=False)["x"], EXPERT: hooked}


def nearly_free_vit() -> Contenders:
    """The same for an encoder with no processor, on pixels that are ready."""
    narrow = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 20}
    config = transformers.ViTConfig(image_size=32, patch_size=8, **narrow)
    hf, wrapped = (transformers.ViTModel(config, add_pooling_layer=False).eval() for _ in range(2))
    wrapped.load_state_dict(hf.state_dict())
    LOADED.append(model := vs.wrap(wrapped))

    pixels, u, doses = torch.randn(192, 3, 32, 32), unit(16), np.linspace(0, 1, 9).tolist()
    edit = vs.Edit("vision.2", tokens.visual, ops.ProjectOut(u, vs.Sweep("dose", doses)))
    graph = vs.Graph(edit, x=vs.Read("vision.3:", tokens.visual, ops.Mean() >> ops.Dot(u)))

    def hooked() -> Any:
        sizes, scores = torch.tensor(doses).repeat_interleave(len(pixels))[:, None, None], []

        def project(module: Any, args: Any, hidden: torch.Tensor) -> None:
            hidden[:, 1:] -= sizes * (hidden[:, 1:] @ u)[..., None] * u

        def score(module: Any, args: Any, hidden: torch.Tensor) -> None:
            scores.append(hidden[:, 1:].mean(1) @ u)

        with ExitStack() as stack:
            stack.enter_context(hf.layers[2].register_forward_hook(project))
            for block in hf.layers[3:]:
                stack.enter_context(block.register_forward_hook(score))
            hf(pixels.repeat(len(doses), 1, 1, 1))
        return torch.stack(scores, 1).unflatten(0, (len(doses), -1)).transpose(0, 1)

    return {OURS: lambda: model.run(graph, {"pixel_values": pixels}, progress=False)["x"], EXPERT: hooked}


def next_call(on_last: bool) -> Contenders:
    """A notebook's cell, run again with another dose."""
    model, hf, data, u = ours(SMOLVLM), plain_model(), SCENES[:8].assign(prompt=QUESTION), unit(576)
    text, features = encoded(hf, model.processor, list(data.cells("image")), QUESTION)
    where = slice(-1, None) if on_last else text["input_ids"][0] == hf.config.image_token_id

    def declared(dose: float) -> Any:
        edit = vs.Edit("llm.20", tokens.last if on_last else tokens.visual, ops.ProjectOut(u, dose))
        return model.run(vs.Graph(edit, x=ANSWER), data, progress=False)["x"]

    def project(module: Any, args: Any, hidden: torch.Tensor) -> None:
        hidden[:, where] -= 0.7 * (hidden[:, where] @ u)[..., None] * u

    def hooked() -> Any:
        with hf.model.text_model.layers[20].register_forward_hook(project):
            return logits(hf, text, features)

    model.cache.clear()
    declared(0.3)
    return {OURS: partial(declared, 0.7), EXPERT: hooked}


def questions(tiled: bool) -> Contenders:
    model, hf, image = ours(SMOLVLM, tiled), plain_model(), SCENES.cells("image")[1].resize((640, 480))
    prompts = [f"Is there a {thing} in the image? Answer yes or no." for thing in THINGS]
    processor, data = model.processor, vs.Samples(image=image, prompt=prompts)

    def hooked() -> Any:
        # The picture is processed once, and its placeholders are copied into the other prompts.
        first, features = encoded(hf, processor, [image], prompts[0])
        opening = processor.tokenizer.decode(first["input_ids"][0]).partition(prompts[0])[0]
        texts = [opening + text.partition("<image>")[2] for text in templated(processor, prompts)]
        text = processor.tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
        return logits(hf, dict(text), features.repeat(len(prompts), 1))

    return {OURS: lambda: model.run(vs.Graph(x=ANSWER), data, progress=False)["x"], EXPERT: hooked}


def heads() -> Contenders:
    model, hf, data, donor = (
        ours(SMOLVLM),
        plain_model(),
        SCENES[0].assign(prompt=QUESTION),
        SCENES[1].assign(prompt=QUESTION),
    )
    blocks, layers = hf.model.text_model.layers, vs.Sweep("layer", model.sites("llm.*.heads"))
    edit = vs.Edit(layers, tokens.last, ops.Patch(donor), heads=vs.Sweep("head", range(9)))

    def patch(theirs: torch.Tensor, first: int, module: Any, args: Any) -> None:
        for head in range(9):
            args[0][first + head, -1].view(9, -1)[head] = theirs.view(9, -1)[head]

    def hooked() -> Any:
        theirs, found = [], []
        with ExitStack() as stack:
            for block in blocks:
                note = block.self_attn.o_proj.register_forward_pre_hook(lambda _, args: theirs.append(args[0][0, -1]))
                stack.enter_context(note)
            logits(hf, *encoded(hf, model.processor, list(donor.cells("image")), QUESTION))
        text, features = encoded(hf, model.processor, list(data.cells("image")), QUESTION)
        for start in range(0, len(blocks), 3):  # More rows to a pass are slower on a CPU.
            with ExitStack() as stack:
                for number in range(start, start + 3):
                    hook = partial(patch, theirs[number], 9 * (number - start))
                    stack.enter_context(blocks[number].self_attn.o_proj.register_forward_pre_hook(hook))
                found.append(logits(hf, text, features, 27))
        return torch.cat(found)

    return {OURS: lambda: model.run(vs.Graph(edit, x=ANSWER), data, progress=False)["x"], EXPERT: hooked}


def objects(pictures: int = 4) -> Contenders:
    """A POPE-style file with boxes: mean-ablate each row's object beside a matched region, and read its own answers."""
    model, hf, folder = ours(SMOLVLM), plain_model(), tempfile.TemporaryDirectory()
    file, boxes = Path(folder.name, "questions.json"), np.random.default_rng(0).integers(40, 200, (6 * pictures, 4))
    for number, image in enumerate(SCENES.cells("image")[:pictures]):
        image.resize((640, 480)).save(file.with_name(f"{number}.jpg"))
    records = [
        {"image": f"{row // 6}.jpg", "text": f"Is there a {THINGS[row % 16]} in the image?", "bbox": box.tolist()}
        | {"label": ["yes", "no"][row % 2]}
        for row, box in enumerate(boxes)
    ]
    file.write_text("\n".join(map(json.dumps, records)))
    thing = tokens.box(vs.Column("bbox"), format="xywh")

    def declared() -> Any:
        data = vs.Samples.read(Path(folder.name, "questions.json"))
        data = data.assign(wrong=["no" if label == "yes" else "yes" for label in data["label"]])
        means = model.run(vs.Graph(x=vs.Read("llm.*", tokens.visual, ops.Mean())), data, progress=False)["x"]
        region = vs.Sweep("region", {"none": vs.UNEDITED, "object": thing, "random": tokens.matched(thing)})
        answer = vs.Read("logits", tokens.last, ops.LogitDiff(vs.Column("label"), vs.Column("wrong")))
        graph = vs.Graph(vs.Edit("llm.*", region, ops.Replace(means.mean("sample"))), x=answer)
        return model.run(graph, data, progress=False)["x"]

    # The expert is handed the regions' tokens, which hooks alone could not find.
    data, processor, blocks = vs.Samples.read(file), model.processor, hf.model.text_model.layers
    regions = [model.select("llm.0", selector, data) for selector in (thing, tokens.matched(thing))]
    masks = [region.mask(model.encode(data)["input_ids"][..., None]) for region in regions]
    forms = [processor.tokenizer([w, f" {w}", w.title(), f" {w.title()}"])["input_ids"] for w in ("yes", "no")]

    def hooked() -> Any:
        images = [Image.open(file.with_name(f"{number}.jpg")) for number in range(pictures)]
        first, features = encoded(hf, processor, images, "?")
        opening = processor.tokenizer.decode(first["input_ids"][0]).rpartition("?")[0]
        texts = [opening + text.partition("<image>")[2] for text in templated(processor, list(data.cells("prompt")))]
        text = dict(processor.tokenizer(texts, return_tensors="pt", padding=True, padding_side="left"))
        features = features.unflatten(0, (pictures, -1)).repeat_interleave(6, 0).flatten(0, 1)
        visual, means = text["input_ids"] == hf.config.image_token_id, []

        def with_hook(hook: Any) -> torch.Tensor:
            with ExitStack() as stack:
                for number, block in enumerate(blocks):
                    stack.enter_context(block.register_forward_hook(partial(hook, number)))
                return logits(hf, text, features)

        def ablate(mask: torch.Tensor, number: int, module: Any, args: Any, hidden: torch.Tensor) -> None:
            hidden[mask] = means[number]

        plain = with_hook(lambda number, module, args, hidden: means.append(hidden[visual].mean(0)))
        found = torch.stack([plain, *(with_hook(partial(ablate, mask)) for mask in masks)], 1)
        yes, no = (found[..., [ids[0] for ids in own if len(ids) == 1]].logsumexp(-1) for own in forms)
        return (yes - no) * torch.tensor([1, -1]).repeat(3 * pictures)[:, None]

    return {OURS: declared, EXPERT: hooked}


def operations_and_waits() -> list[tuple[str, str]]:
    """Counted on the tests' pretend accelerator, which needs a process of its own."""
    tests = Path(__file__).parent.parent / "tests"
    done = subprocess.run([sys.executable, "-m", "support.counting"], cwd=tests, capture_output=True, check=True)
    counted = json.loads(done.stdout)
    counts, steps = counted["work"]["dose sweep with pooled reads"], counted["steps"]
    in_a_step = f"Waits for the device in a step of decoding, with {', '.join(steps)}"
    return [(in_a_step, ", ".join(f"{waits:g}" for waits in steps.values()))] + [
        (f"vlmscope's {name} for {', '.join(counts)}", ", ".join(str(count[name]) for count in counts.values()))
        for name in ("operations", "waits")
    ]


class Watching(io.StringIO):
    """Stands in for the terminal. It notes when each bar first moves, and interrupts the run once the model's has."""

    def __init__(self) -> None:
        super().__init__()
        self.begun, self.seen = time.perf_counter(), dict[str, float]()

    def write(self, text: str) -> int:
        if "%|" in text:
            self.seen.setdefault(text.split()[0], time.perf_counter() - self.begun)
            if text.split()[0] == "Running":
                raise KeyboardInterrupt
        return len(text)


def start(rows: int = 30_000) -> list[tuple[str, str]]:
    model, sizes = ours(SMOLVLM, tiled=True), itertools.cycle([(640, 480), (480, 640), (640, 427), (500, 375)])
    with tempfile.TemporaryDirectory() as folder:
        for number, size in zip(range(rows // 6), sizes, strict=False):
            Image.new("RGB", size, (number % 256, number // 256, 0)).save(Path(folder, f"{number}.jpg"))
        files = [Path(folder, f"{row // 6}.jpg") for row in range(rows)]
        data = vs.Samples(image=files, prompt=[f"Is there a thing number {row} in the image?" for row in range(rows)])
        with redirect_stderr(terminal := Watching()), suppress(KeyboardInterrupt):
            model.run(vs.Graph(x=vs.Read("logits", tokens.last, ops.LogitDiff("Yes", "No"))), data)
    title = f"{rows:,} distinct prompts about {rows // 6:,} pictures, default tiling"
    return [
        (title, f"a moving bar in {min(terminal.seen.values()):.1f} s, the model's in {terminal.seen['Running']:.0f} s")
    ]
