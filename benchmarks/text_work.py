"""Work on answers of several tokens and on generated text.

The expert encodes each picture once, is handed the answers' spellings, and batches all that it can.
"""

from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import vlmscope as vs
from harness import EXPERT, OURS, SCENES, SMOLVLM, Contenders, ours
from vlmscope import ops, tokens
from vlmscope.ops.forms import spellings
from workloads import encoded, plain_model

WITH_KEYS = "expert hooks that also share the prompt's KV cache"
COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella, handbag,
tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot,
hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier,
toothbrush"""
CAPTION = "Describe this picture."
NEW_TOKENS = 16
DECODING = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
ROWS_AT_ONCE = 27
"""More rows to a pass are slower on a CPU."""


def as_features(features: torch.Tensor) -> dict[str, Any]:
    image = transformers.modeling_outputs.BaseModelOutputWithPooling(pooler_output=[features])
    return {"mm_encoder_outputs": {"image": image}}


def class_names() -> Contenders:
    model, hf = ours(SMOLVLM), plain_model()
    names, question = [name.strip() for name in COCO.split(",")], "What is this? Answer with one word."
    data = SCENES[:8].assign(prompt=question)
    forms = [sorted(spellings(name, model.processor.tokenizer, model.anatomy.spell)) for name in names]
    every = [form for of_name in forms for form in of_name]
    starts = {form[:-1] for form in every}
    starts = sorted(one for one in starts if not any(other[: len(one)] == one != other for other in starts))
    tails = pad_sequence([torch.tensor(start) for start in starts], batch_first=True)
    row_of = {form: next(n for n, start in enumerate(starts) if start[: len(form) - 1] == form[:-1]) for form in every}

    def scored(steps: torch.Tensor) -> torch.Tensor:
        """From each row's log-probabilities, `[row, step, vocabulary]`."""
        shares = {form: steps[row_of[form], range(len(form)), form].sum() for form in every}
        for form in sorted(every, key=len):
            longer = [other for other in every if other[: len(form)] == form != other]
            children = [one for one in longer if not any(one[: len(other)] == other != one for other in longer)]
            taken = sum((shares[child] - shares[form]).exp() for child in children)
            shares[form] = shares[form] + torch.log1p(-torch.as_tensor(taken))
        return torch.stack([torch.stack([shares[form] for form in of_name]).logsumexp(0) for of_name in forms])

    def whole_rows(prompt: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        steps = []
        for some in tails.split(ROWS_AT_ONCE):
            ids = torch.cat([prompt.expand(len(some), -1), some], 1)
            images = as_features(features.repeat(len(some), 1))
            steps.append(hf(input_ids=ids, **images, use_cache=False, logits_to_keep=1 + tails.shape[1]).logits)
        return torch.cat(steps).log_softmax(-1)

    def after_prompt(prompt: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        first = hf(input_ids=prompt[None], **as_features(features), logits_to_keep=1)
        first.past_key_values.batch_repeat_interleave(len(tails))
        later = hf(input_ids=tails, past_key_values=first.past_key_values).logits
        return torch.cat([first.logits.expand(len(tails), -1, -1), later], 1).log_softmax(-1)

    def hooked(steps_of: Any) -> Any:
        text, features = encoded(hf, model.processor, list(data.cells("image")), question)
        pairs = zip(text["input_ids"], features.chunk(len(data)), strict=True)
        return torch.stack([scored(steps_of(*pair)) for pair in pairs])

    graph = vs.Graph(x=vs.Read("logits", tokens.last, ops.LogProbs(names)))
    return {
        OURS: lambda: model.run(graph, data, progress=False)["x"],
        EXPERT: partial(hooked, whole_rows),
        WITH_KEYS: partial(hooked, after_prompt),
    }


def caption_gradients() -> Contenders:
    model, hf, data = ours(SMOLVLM), plain_model().requires_grad_(False), SCENES[:4].assign(prompt=CAPTION)
    graph = vs.Graph(
        said=vs.Read("logits", tokens.generated, ops.LogLikelihood() >> ops.Sum()),
        x=vs.Grad("llm.embed", tokens.visual, ops.TimesActivation() >> ops.Sum("feature"), of="said"),
    )

    def hooked() -> Any:
        text, features = encoded(hf, model.processor, list(data.cells("image")), CAPTION)
        ids = hf.generate(**text, **as_features(features), **DECODING)
        with torch.enable_grad():
            features = features.requires_grad_()
            logits = hf(
                input_ids=ids[:, :-1], **as_features(features), use_cache=False, logits_to_keep=NEW_TOKENS
            ).logits
            said = logits.log_softmax(-1).gather(-1, ids[:, -NEW_TOKENS:, None]).sum()
            (gradient,) = torch.autograd.grad(said, features)
        return (gradient * features.detach()).sum(-1)

    return {OURS: lambda: model.generate(graph, data, progress=False, **DECODING)["x"], EXPERT: hooked}


def patched_captions() -> Contenders:
    model, hf = ours(SMOLVLM), plain_model()
    data, donors = SCENES[:4].assign(prompt=CAPTION), SCENES[4:8].assign(prompt=CAPTION)
    graph = vs.Graph(vs.Edit("llm.20", tokens.last | tokens.generated, ops.Patch(donors, dose=0.5)))

    def patch(module: Any, args: Any, hidden: torch.Tensor) -> None:
        hidden[: len(data), -1].lerp_(hidden[len(data) :, -1], 0.5)

    def as_the_recipients(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores[: len(data)].repeat(2, 1)

    def hooked() -> Any:
        """The donors are further rows of one call, which are made to choose what their recipients do."""
        text, features = encoded(hf, model.processor, [*data.cells("image"), *donors.cells("image")], CAPTION)
        with hf.model.text_model.layers[20].register_forward_hook(patch):
            ids = hf.generate(**text, **as_features(features), logits_processor=[as_the_recipients], **DECODING)
        texts = model.processor.batch_decode(ids[: len(data), -NEW_TOKENS:], skip_special_tokens=True)
        return [text.strip() for text in texts]

    return {OURS: lambda: model.generate(graph, data, progress=False, **DECODING)["text"], EXPERT: hooked}
