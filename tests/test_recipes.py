"""Each recipe's code, from its page, on a tiny LLaVA. Plain hooks repeat its intervention on one sample."""

from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from einops import rearrange

import vlmscope as vs
from recipe_pages import PAGES, recipe, source
from support.oracle import picture
from support.plain_decoding import contrasted, greedy, next_logits, removed, unreadable
from support.subjects import shared

DATA = vs.Samples(
    image=[picture(40, 40, seed) for seed in range(4)],
    prompt=["Is there a cat?", "Is there a dog?"] * 2,
    thing=["cat", "dog"] * 2,
    other=["dog", "cat"] * 2,
    bbox=[[0, 0, 0.45, 0.45]] * 4,
    bbox_format="xyxy",
)


class Plain:
    """The first sample, or another, under the oracle's hooks."""

    def __init__(self, data=DATA, row=0):
        subject = shared("llava")
        self.model, self.oracle = subject.model, subject.oracle
        self.inputs = self.oracle.encode(data, [row])
        self.visual = torch.nonzero(self.inputs["input_ids"][0] == self.oracle.hf.config.image_token_id)[:, 0]
        side = round(len(self.visual) ** 0.5)
        inside = int(np.sum((np.arange(side) + 0.5) / side < 0.45))
        self.box, self.after = (
            self.visual.view(side, side)[:inside, :inside].flatten(),
            slice(self.visual[-1] + 1, None),
        )

    def at(self, site):
        return self.oracle.record(self.inputs, site)[site][0][0]

    def logits(self, changes=None):
        """`changes` has a function for each site, which changes one sample's activation in place."""
        with ExitStack() as stack:
            for site, change in (changes or {}).items():
                stack.enter_context(self.oracle.hook(site, lambda value, change=change: (change(value[0]), value)[1]))
            return self.oracle.output(self.inputs)

    def chance(self, logits, word):
        encode = self.oracle.processor.tokenizer.encode
        forms = {space + case for space in ("", " ") for case in (word.lower(), word.capitalize())}
        ids = {own[0] for form in forms if len(own := encode(form, add_special_tokens=False)) == 1}
        return logits.log_softmax(-1)[..., list(ids)].logsumexp(-1)

    def answer(self, changes=None):
        logits = self.logits(changes)
        return (self.chance(logits, "yes") - self.chance(logits, "no")).item()


@pytest.fixture
def plain():
    return Plain()


def put(where, value):
    return lambda hidden: hidden.__setitem__(where, value(hidden[where]) if callable(value) else value)


def hide(queries, keys):
    def change(pattern):
        pattern[:, queries, keys] = 0
        pattern /= pattern.sum(-1, keepdim=True)

    return change


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-3)


def test_every_recipe_is_short_tested_and_has_its_figure():
    names = [page.stem for page in PAGES.glob("*.md")]
    assert len(names) == 16 and all(f"test_{name.replace('-', '_')}" in globals() for name in names)
    assert max(len(source(name).splitlines()) for name in names) <= 40
    assert all((PAGES.parent / "figures" / f"{name}.png").exists() for name in names)


def test_object_ablation(plain):
    code, hf = recipe("object-ablation"), plain.oracle.hf
    mean = torch.stack([Plain(row=row).at("llm.embed")[plain.visual] for row in range(4)]).mean((0, 1))
    found = code.object_ablation(plain.model, DATA)[0].sel(region=["none", "object"])
    assert_near(found, [plain.answer(), plain.answer({"llm.embed": put(plain.box, mean)})])
    decoded = hf.lm_head(hf.model.language_model.norm(plain.at("llm.1")[plain.box])).detach()
    lens = code.object_lens(plain.model, DATA, "llm.:2")[0]
    assert_near(lens.sel(block="llm.1", region="object"), plain.chance(decoded, "cat").mean())


def test_information_flow(plain):
    table = recipe("information-flow").information_flow(plain.model, DATA[0], window=2).table
    grey, question = Plain(vs.scenes.blanked(DATA)), slice(plain.after.start, -1)
    cut = dict.fromkeys(["llm.0.pattern", "llm.1.pattern"], hide(question, plain.box))
    assert_near(table["value"][0], 1 - (plain.answer(cut) - grey.answer(cut)) / (plain.answer() - grey.answer()))


@pytest.mark.usefixtures("any_difference")
def test_cross_frame_knockout():
    code, subject = recipe("cross-frame-knockout"), shared("smolvlm")
    data = code.clips(DATA[:2].assign(thing=[" cat", " dog"]), (40, 40))
    order, cuts = code.cross_frame_knockout(subject.model, data, window=2)
    backwards = data.assign(video=vs.Clip(data.pictures(0)[::-1], fps=1))
    inputs = [subject.oracle.encode(one, [0]) for one in (data, backwards)]
    is_visual = inputs[0]["input_ids"][0] == subject.oracle.hf.config.image_token_id
    frame = torch.where(is_visual, (is_visual.cumsum(0) - 1) // 4, -1)

    def cut(pattern):
        kept = pattern * ~((frame[:, None] > frame) & (frame >= 0))
        return kept / kept.sum(-1, keepdim=True)

    last, first = subject.model.processor.tokenizer.convert_tokens_to_ids(["Ġdog", "Ġcat"])

    def difference():
        ours, theirs = map(subject.oracle.output, inputs)
        return float((ours - theirs)[last] - (ours - theirs)[first])

    whole = difference()
    assert_near(order.table["value"]["score", "loss", "reversed"], whole)
    with subject.oracle.hook("llm.0.pattern", cut), subject.oracle.hook("llm.1.pattern", cut):
        assert_near(cuts.table["value"][0], 1 - difference() / whole)


def test_back_patching(plain):
    code = recipe("back-patching")
    found = code.back_patching(plain.model, DATA, {"back": ("llm.2", "llm.0")})[0].sel(move="back")
    late = [donor.at("llm.2")[plain.visual] for donor in (plain, Plain(row=3))]
    assert_near(found, [plain.answer({"llm.0": put(plain.visual, own)}) for own in late])
    heads = 4 * plain.oracle.hf.config.text_config.num_attention_heads
    assert_near(code.circuit(plain.model, DATA, vs.scenes.blanked(DATA), (2, heads)).table["value"][heads], 1)


def test_attention_scaling(plain):
    code, data, llm = (
        recipe("attention-scaling"),
        DATA.assign(right="Yes", wrong="No"),
        plain.oracle.hf.model.language_model,
    )
    softmax, factors = torch.nn.functional.softmax, torch.ones(2 * [plain.inputs["input_ids"].shape[1]])
    factors[-1, plain.visual] = 1.5

    def scaled(scores, *args, **kwargs):
        return softmax(scores * factors if scores.shape[-2:] == factors.shape else scores, *args, **kwargs)

    found = code.scaled_attention(plain.model, data, 1.5)
    assert_near(code.adaptive_attention(plain.model, data, threshold=0), found)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm.config, "_attn_implementation", "eager")
        patch.setattr(torch.nn.functional, "softmax", scaled)
        assert_near(found[0].sel(keys="picture"), plain.answer())


def test_two_tower_steering(plain):
    code, data = recipe("two-tower-steering"), DATA.assign(truthful="A cat.", hallucinated="A cat and the dog.")
    shifts = code.shifts(plain.model, data, vs.scenes.blanked(data), "vision.0", "llm.1")
    patches, text = (0.5 * torch.tensor(shift.values) for shift in shifts.values())
    seen = torch.stack([Plain(row=row).at("vision.0") for row in range(4)]).mean(0)
    assert_near(2 * patches, (Plain(vs.scenes.blanked(DATA)).at("vision.0") - seen)[-len(patches) :])
    changes = {"vision.0": put(slice(-len(patches), None), lambda h: h + patches), "llm.1": put(-1, lambda h: h + text)}
    found = code.steered(plain.model, DATA, shifts, max_new_tokens=1)
    first = plain.oracle.processor.tokenizer.decode(plain.logits(changes).argmax(), skip_special_tokens=True)
    assert_near(found["answer"][0].sel(direction="fitted", strength=0.5), plain.answer(changes))
    assert found["text"][0].sel(direction="fitted", strength=0.5) == first.strip()


def test_attention_sinks(plain):
    _, attention, damage = recipe("attention-sinks").attention_sinks(plain.model, DATA, "llm.1", count=2)
    hidden, later = plain.at("llm.1"), ["llm.2.pattern", "llm.3.pattern"]
    scores = hidden[:, hidden[0].abs().topk(2).indices].abs().amax(-1) / hidden.square().mean(-1).sqrt()
    sinks = plain.visual[scores[plain.visual].topk(2).indices]
    assert_near(attention[0, 0], np.mean([plain.at(site)[:, plain.after, sinks].sum(-1).mean() for site in later]))
    before, after = (plain.logits(own).log_softmax(-1) for own in ({}, dict.fromkeys(later, hide(plain.after, sinks))))
    assert_near(damage[0, 0], (before.exp() * (before - after)).sum())


def test_localisation_heads():
    plain = Plain(row=1)
    chosen, inside, area = recipe("localisation-heads").localisation_heads(plain.model, DATA, count=1)
    words = [plain.oracle.processor.tokenizer.decode(token).strip() for token in plain.inputs["input_ids"][0]]
    attention = plain.at(chosen[0][0])[chosen[0][1], words.index("dog")]
    assert_near(inside[0].sel(unit=chosen[0]), attention[plain.box].sum() / attention[plain.visual].sum())
    assert_near(area[0], len(plain.box) / len(plain.visual))


@pytest.mark.usefixtures("any_difference")
def test_head_patching(plain):
    effects = recipe("head-patching").head_effects(plain.model, DATA[:2], "llm.1.heads")
    with plain.oracle.hook("llm.1.heads", (seen := []).append):
        high = plain.answer()
    for kind, other in {
        "image": DATA.assign(image=DATA["image"][1]),
        "text": DATA.assign(prompt="Is there a dog?"),
    }.items():
        low = (corrupted := Plain(other)).answer()
        with plain.oracle.hook("llm.1.heads", lambda heads: (put((1, 0, -1), seen[0][1, 0, -1])(heads), heads)[1]):
            assert_near(effects[kind, 0]["llm.1.heads", 1], (corrupted.answer() - low) / (high - low))


def test_sae_clamping(plain):
    class Autoencoder:
        weights = torch.randn(6, plain.at("vision.1").shape[-1], generator=torch.Generator().manual_seed(0)) / 5

        def encode(self, hidden):
            return (hidden @ self.weights.T).relu()

        def decode(self, latents):
            return latents @ self.weights

    code, sae = recipe("sae-clamping"), Autoencoder()
    order = code.preferred_latents(plain.model, DATA, "vision.1", sae, "cat")
    clamp = put(
        slice(-len(plain.visual), None), lambda h: h + (3 - sae.encode(h)[:, order[:1]]) * sae.weights[order[0]]
    )
    assert sorted(order) == list(range(6))
    assert_near(
        code.clamped(plain.model, DATA, "vision.1", sae, order[:2], [3])[0, 0], plain.answer({"vision.1": clamp})
    )


def test_relative_attention(plain):
    code, generic = recipe("relative-attention"), Plain(DATA.assign(prompt="Write a general description of the image."))
    maps = code.attention_maps(plain.model, DATA, "llm.:2.pattern")
    ratio = (
        plain.at("llm.1.pattern")[:, -1].mean(0)[: plain.after.start]
        / generic.at("llm.1.pattern")[:, -1].mean(0)[: plain.after.start]
    )
    found = code.enrichment(plain.model, DATA, maps["relative attention"])[0, 1]
    assert_near(found, ratio[plain.box].mean() / ratio[plain.visual].mean())
    with plain.oracle.hook("llm.1.pattern", lambda pattern: seen.append(pattern) or pattern):
        seen = []
        likeliest = plain.oracle.differentiable(plain.inputs).log_softmax(-1).max()
    weighted = (torch.autograd.grad(likeliest, seen)[0] * seen[0]).detach().clamp(min=0)
    assert_near(maps["attention times gradient"][0, 1], weighted[0, :, -1, plain.visual].mean(0))


def test_project_away(plain):
    code = recipe("project-away")
    states = torch.tensor(code.word_states(plain.model, DATA["other"], "llm.1"))
    u = states[0] / states[0].norm()
    expected = plain.answer({"llm.1": put(plain.visual, lambda h: h - 2 * (h @ u)[:, None] * u)})
    assert_near(code.project_away(plain.model, DATA, "other", "llm.1")[0].sel(word="asked about", dose=2), expected)


def length(text, row):
    return len(text)


class Looped(Plain):
    """The second sample, decoded by hand with no cache."""

    def __init__(self):
        super().__init__(row=1)
        self.hf, self.tokenizer = self.oracle.hf, self.oracle.processor.tokenizer
        self.banned = unreadable(shared("llava"))
        self.settings = {"max_new_tokens": 6, "suppress_tokens": self.banned}

    def following(self, ids, inputs=None):
        return next_logits(self.hf, inputs or self.inputs, ids)

    def text(self, logits_after):
        ids = greedy(lambda ids: logits_after(ids).index_fill(0, torch.tensor(self.banned), -torch.inf), 6)
        return self.tokenizer.decode(ids).strip()


def test_contrastive_decoding():
    plain = Looped()
    found = recipe("contrastive-decoding").contrastive_decoding(plain.model, DATA, length, [4], 0.3, **plain.settings)
    pixels, side = plain.inputs["pixel_values"], plain.hf.config.vision_config.patch_size
    noise = torch.randn(pixels[0, 0].numel() // side**2, 3 * side**2, generator=torch.Generator().manual_seed(0))
    noise = rearrange(noise, "(h w) (c y x) -> 1 c (h y) (w x)", h=pixels.shape[2] // side, y=side, x=side)
    noisy = dict(plain.inputs) | {"pixel_values": 0.3**0.5 * pixels + 0.7**0.5 * noise}
    expected = plain.text(lambda ids: contrasted(plain.following(ids), plain.following(ids, noisy), 4, 0.1))
    assert found.texts["edited"].values[1, 0] == expected != plain.text(plain.following)
    assert found.texts["control"].values[1, 0] == plain.text(plain.following)


def test_attention_boosting():
    plain = Looped()
    found = recipe("attention-boosting").attention_boosting(plain.model, DATA, length, [2.0], 1.0, **plain.settings)
    blind, prompt = plain.oracle.encode(DATA.assign(image=None), [1]), plain.inputs["input_ids"].shape[1]
    softmax, calls = torch.nn.functional.softmax, []

    def boosting(scores, *args, **kwargs):
        # The vision tower's matrices are of another size.
        calls.extend([scores] * (scores.shape[-1] >= prompt))
        if len(calls) > 2:
            scores = scores.clone()
            scores[..., prompt - 1 :, plain.visual] += 2 * scores[..., prompt - 1 :, plain.visual].abs()
        return softmax(scores, *args, **kwargs)

    def logits_after(ids):
        calls.clear()
        # The hook makes the attention eager.
        with plain.oracle.hook("vision.0.pattern", lambda _: None), mock.patch("torch.nn.functional.softmax", boosting):
            logits = plain.following(ids)
        return contrasted(logits, plain.following(ids, blind), 1, 0.1)

    unboosted = plain.text(lambda ids: contrasted(plain.following(ids), plain.following(ids, blind), 1, 0.1))
    assert found.texts["edited"].values[1, 0] == plain.text(logits_after) != unboosted


def test_layer_correction():
    plain = Looped()
    found = recipe("layer-correction").layer_correction(plain.model, DATA, length, "llm.1:3", [30.0], **plain.settings)

    def logits_after(ids):
        seen = []
        with plain.oracle.hook("llm.1", seen.append), plain.oracle.hook("llm.2", seen.append):
            logits = plain.following(ids)
        earlier = plain.hf.lm_head(plain.hf.model.language_model.norm(torch.cat(seen)[:, -1])).detach()
        top = logits.softmax(-1).topk(20)
        candidates = top.indices[: torch.searchsorted(top.values.cumsum(0), 0.9) + 1]
        sureness = earlier.softmax(-1)[:, candidates].amax(1)
        mixed = logits + 30 * sureness.max() * earlier[sureness.argmax()]
        return torch.full_like(logits, -torch.inf).index_copy(0, candidates, mixed[candidates])

    assert found.texts["edited"].values[1, 0] == plain.text(logits_after) != plain.text(plain.following)


def test_token_pruning(plain):
    found = recipe("token-pruning").token_pruning(plain.model, DATA.assign(right="Yes", wrong="No"), [2, 5])
    attention = plain.at("llm.1.pattern")[:, -1, plain.visual].mean(0)
    dropped = plain.visual[attention.argsort(descending=True)[5:]].tolist()
    with removed(list(plain.oracle.hf.model.language_model.layers[2:]), dropped, 0):
        assert_near(found["by attention"][0].sel(kept=5), plain.answer())
