"""A model that changes after it was wrapped, against one that is wrapped afterwards and against plain hooks."""

import copy
import random
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import accelerate
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import vlmscope as vs
from support import tiny
from support.oracle import picture
from support.planning import assert_alike, counted
from support.subjects import build
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens
from vlmscope.anatomy.checks.rerun import Rerun, process_small
from vlmscope.anatomy.families import FAMILIES

DATA = vs.Samples(image=[picture(90, 50, 0), picture(40, 70, 1)], prompt=["What is this?", "Describe the cat."])
ANSWER = Read("logits", tokens.last)


def graph_with(dose):
    where, heads, neurons = Sweep(
        "where", [("llm.1.heads", 1, None), ("llm.2.neurons", None, 3), ("llm.2", None, None)]
    )
    return Graph(Edit(where, tokens.all, ops.Scale(dose), heads=heads, neurons=neurons), x=ANSWER)


def blocks_of(model, tower):
    return [model.hf_model.get_submodule(model.anatomy.sites[site].path) for site in model.sites(f"{tower}.*")]


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["o_proj", "down_proj", "fc2"], init_lora_weights=False, **options)


def patch_forward(tower, model, size):
    kind = type(blocks_of(model, tower)[0].mlp)
    forward = kind.forward
    return mock.patch.object(kind, "forward", lambda self, hidden: size * forward(self, hidden))


def patch_one_late_block(model, size):
    """It acts in one block and at the later tokens, as most published patches do."""
    kind = type(blocks_of(model, "llm")[0].self_attn)
    forward = kind.forward

    def patched(self, *args, **kwargs):
        output, *rest = forward(self, *args, **kwargs)
        if self.layer_idx == 1:
            output = torch.cat([output[:, :-4], size * output[:, -4:]], dim=1)
        return output, *rest

    return mock.patch.object(kind, "forward", patched)


def scaled_attention(*args, size, **kwargs):
    output, weights = sdpa_attention_forward(*args, **kwargs)
    return size * output, weights


def register_attention(model, size):
    return mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=partial(scaled_attention, size=size))


def patch_function(name, model, size):
    function = getattr(F, name)
    return mock.patch.object(F, name, lambda *args, **kwargs: size * function(*args, **kwargs))


def use_library_function(model, size):
    """No code of the user's runs, and no attribute of the model changes."""
    return mock.patch.object(F, "silu", partial(F.leaky_relu, negative_slope=size))


def patch_processor(model, size):
    kind = type(model.processor.image_processor)
    name = "normalize" if kind.__name__.endswith("Pil") else "rescale_and_normalize"
    method = getattr(kind, name)
    return mock.patch.object(kind, name, lambda *args, **kwargs: size * method(*args, **kwargs))


def replace_block(tower, model, size):
    block = copy.deepcopy(blocks_of(model, tower)[1])
    with torch.no_grad():
        next(block.mlp.parameters()).mul_(size)
    container = model.hf_model.get_submodule(model.anatomy.sites[f"{tower}.1"].path.rpartition(".")[0])
    return mock.patch.dict(container._modules, {"1": block})


def scale_weight(model, size):
    next(blocks_of(model, "vision")[0].mlp.parameters()).data.mul_(size)
    return ExitStack()


def add_adapter(model, size):
    name = f"of {size}".replace(".", "")
    model.hf_model.add_adapter(lora(), name)
    return ExitStack()


def assign_processor(model, size):
    processor = copy.deepcopy(model.processor)
    processor.image_processor.image_std = [size] * 3
    model.processor = processor
    return ExitStack()


def assign_model(model, size):
    other = copy.deepcopy(model.hf_model)
    other.get_input_embeddings().weight.data.mul_(size)
    model.hf_model = other
    return ExitStack()


CHANGES = {
    "a vision class's forward": partial(patch_forward, "vision"),
    "an LLM class's forward": partial(patch_forward, "llm"),
    "one block's later tokens": patch_one_late_block,
    "the attention function": register_attention,
    "F.silu": partial(patch_function, "silu"),
    "F.scaled_dot_product_attention": partial(patch_function, "scaled_dot_product_attention"),
    "a partial of a library's function": use_library_function,
    "the processor's method": patch_processor,
    "a vision block": partial(replace_block, "vision"),
    "an LLM block": partial(replace_block, "llm"),
    "a weight": scale_weight,
    "an adapter": add_adapter,
    "model.processor": assign_processor,
    "model.hf_model": assign_model,
}


def assert_follows(model, folder):
    """Compare the cached and the stored results with a fresh model's, and return those."""
    fresh = vs.wrap(model.hf_model, model.processor)
    expected = fresh.run(graph_with(0.0), DATA, planner=False)
    assert_alike(model.run(graph_with(0.0), DATA), expected)
    assert_alike(model.storing(folder).run(graph_with(0.0), DATA), expected)
    with torch.no_grad():
        plain = model.hf_model(**fresh.encode(DATA[0])).logits[0, -1]
    np.testing.assert_allclose(model.run(graph_with(1.0), DATA)["x"][0, 2], plain, atol=1e-4)
    return expected["x"].values


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_and_so_is_another_of_its_kind_and_its_removal(change, tmp_path):
    model = vs.wrap(*tiny.llava())
    seen = [assert_follows(model, tmp_path)]
    for size in (0.5, 1.5):
        with CHANGES[change](model, size):
            seen.append(assert_follows(model, tmp_path))
    assert_follows(model, tmp_path)
    assert np.abs(np.diff(seen, axis=0)).max(axis=(1, 2, 3)).min() > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(("family", "seed"), [("llava", 0), ("idefics3", 1), ("qwen2_5_vl", 2), ("aya_vision", 3)])
def test_random_changes_give_what_a_fresh_model_gives(family, seed, tmp_path):
    model, dice, undoings = vs.wrap(*getattr(tiny, family)()), random.Random(seed), []
    torch.manual_seed(seed)
    assert_follows(model, tmp_path)
    with ExitStack() as everything:
        everything.callback(lambda: [undoing.close() for undoing in reversed(undoings)])
        for _ in range(8):
            if undoings and dice.random() < 0.3:
                undoings.pop().close()
            else:
                undoings.append(ExitStack())
                undoings[-1].enter_context(dice.choice(list(CHANGES.values()))(model, dice.uniform(0.3, 1.7)))
            assert_follows(model, tmp_path)


def test_a_patch_that_was_on_at_wrapping_ends_with_its_removal():
    subject = build("llava")
    plain = subject.plain()
    with patch_forward("llm", subject.model, 0.5):
        subject.model = vs.wrap(subject.model.hf_model, subject.model.processor)
        subject.assert_different(subject.run(), plain)
    subject.assert_same(subject.run(), plain)
    subject.assert_same(subject.plain(), plain)


@pytest.mark.parametrize("adapt", [peft.get_peft_model, lambda hf, config: hf.add_adapter(config)])
def test_an_edit_of_heads_reaches_an_adapter_that_was_added_later(adapt):
    subject = build("llava")
    subject.run()
    adapt(subject.model.hf_model, lora())
    with subject.oracle.hook("llm.1.heads", torch.zeros_like):
        expected = subject.plain()
    subject.assert_same(subject.run(Edit("llm.1.heads", tokens.all, ops.Zero())), expected)


def test_an_offloaded_model_runs_a_patch_of_an_instance():
    subject = build("llava")
    hf, processor = tiny.llava()
    for model in (hf, subject.oracle.hf):
        model.model.language_model.layers[1].mlp.act_fn.forward = torch.tanh
    subject.model = vs.wrap(accelerate.cpu_offload(hf, torch.device("cpu")), processor)
    for _ in range(2):
        subject.assert_same(subject.run(), subject.plain())


def test_a_chat_template_and_a_library_are_not_taken_for_a_patch(any_vlm):
    anatomy = any_vlm.model.anatomy
    for generates in (False, True):
        assert not any(Rerun(anatomy, process_small(anatomy), DATA, generates).brief.user_code.values())


def test_a_store_is_refused_under_a_patch_or_autocast_and_serves_again_afterwards(tmp_path):
    model = vs.wrap(*tiny.llava())
    first = model.run(graph_with(0.0), DATA, store=tmp_path)
    for context, message in [
        (patch_function("silu", model, 0.99), "another patch"),
        (torch.autocast("cpu", torch.bfloat16), "autocast"),
    ]:
        with context, pytest.raises(ValueError, match=message):
            model.run(graph_with(0.0), DATA, store=tmp_path)
    assert_alike(model.run(graph_with(0.0), DATA, store=tmp_path), first, atol=0)


def test_a_patch_of_the_llm_keeps_the_cached_pictures():
    subject = build("llava")
    subject.run()
    with patch_forward("llm", subject.model, 0.5), counted(subject) as seen:
        found = subject.run()
        assert not seen["vision"]
        subject.assert_same(found, subject.plain())


def test_a_failed_assignment_leaves_the_model_as_it_was(llava):
    with pytest.raises(TypeError, match="transformers model"):
        llava.model.hf_model = "a name"
    llava.assert_same(llava.run(), llava.plain())


def test_a_patch_that_acts_on_one_sample_by_a_setting_that_changes_is_followed(tmp_path):
    model, settings = vs.wrap(*tiny.llava()), {"factor": 1.0}
    prompts = ["What is this?" * (12 if row == 5 else 1) for row in range(20)]
    data = vs.Samples(image=[picture(60 - row, 40, row) for row in range(20)], prompt=prompts)
    kind = type(blocks_of(model, "llm")[0].mlp)
    forward = kind.forward

    def patched(self, hidden):
        return forward(self, hidden) * (settings["factor"] if hidden.shape[1] > 60 else 1)

    with mock.patch.object(kind, "forward", patched):
        for settings["factor"] in (1.0, 0.0):
            expected = vs.wrap(model.hf_model, model.processor).run(graph_with(0.0), data, 1, planner=False)
            for own in (model, model.storing(tmp_path)):
                assert_alike(own.run(graph_with(0.0), data, 1), expected)


def test_a_store_follows_a_patch_that_acts_on_none_of_the_samples_that_it_recomputes(tmp_path):
    model, settings = vs.wrap(*tiny.llava()), {"factor": 1.0}
    prompts = ["What is this?" * (2 if row == 5 else 3 if row == 0 else 1) for row in range(20)]
    data = vs.Samples(image=[picture(60 - row, 40, row) for row in range(20)], prompt=prompts)
    length, kind = len(model.token_table("llm.0", data[5])), type(blocks_of(model, "llm")[0].mlp)
    forward = kind.forward

    def patched(self, hidden):
        return forward(self, hidden) * (settings["factor"] if hidden.shape[1] == length else 1)

    with mock.patch.object(kind, "forward", patched):
        first = model.run(graph_with(0.0), data, 1, store=tmp_path)
        assert_alike(model.run(graph_with(0.0), data, 1, store=tmp_path), first)
        settings["factor"] = 0.0
        with pytest.raises(ValueError, match="another patch"):
            model.run(graph_with(0.0), data, 1, store=tmp_path)


def test_a_patch_of_an_activation_function_that_picks_a_token_equals_the_plain_model():
    subject, silu = build("llava"), F.silu
    subject.data = subject.data[[0, 0]].assign(prompt=["A cat.", "Describe the cat and the dog."])
    with mock.patch.object(
        F, "silu", lambda hidden, **_: silu(hidden).index_fill(1, torch.tensor(hidden.shape[1] - 1), 0)
    ):
        subject.assert_same(subject.run(), subject.plain())


def test_a_hook_on_the_whole_model_is_not_passed_over_in_silence():
    subject = build("llava")
    negating = subject.model.hf_model.register_forward_hook(lambda _, args, out: replace(out, logits=-out.logits))
    with negating, pytest.raises(ValueError, match="whole model has a forward hook"):
        subject.run()
    subject.assert_same(subject.run(), subject.plain())


def test_an_edited_model_follows_a_patch_that_its_original_noticed_first():
    with mock.patch.dict(FAMILIES, clear=True):
        model = vs.wrap(*tiny.llava())
        edited = model.edited(Graph(Edit("llm.0", tokens.all, ops.Scale(0.5))))
        measured = edited.anatomy.family.geometry
        edited.run(Graph(x=ANSWER), DATA)
        assert edited.anatomy.family.geometry is measured
        with patch_function("silu", model, 0.5):
            for one in (model, edited):
                one.run(Graph(x=ANSWER), DATA)
                assert one.anatomy.family.geometry is not measured
