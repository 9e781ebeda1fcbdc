"""What a model remembers between calls saves work, stays within its bound, and is never stale."""

import os
from unittest import mock

import peft
import pytest
import torch

import vlmscope as vs
from support import tiny
from support.oracle import picture
from support.planning import assert_alike, counted, rows
from vlmscope import Edit, Graph, Read, ops, tokens
from vlmscope.anatomy.feeding import feed

V = torch.linspace(-1, 1, 32)
DATA = vs.Samples(image=[picture(40, 40, seed) for seed in range(3)], prompt=["A cat.", "What is this?", "A dog."])


def dosed(dose, where=tokens.visual, site="llm.2"):
    return Graph(Edit(site, where, ops.Add(V, dose)), answer=Read("logits", tokens.last))


@pytest.mark.parametrize("where", [tokens.visual, tokens.last])
def test_the_next_call_opens_no_picture_and_resumes_at_the_edited_block(llava, where):
    llava.model.run(dosed(1, where), DATA)
    explanation = llava.model.explain(dosed(2, where), DATA)
    with counted(llava) as seen, mock.patch.object(feed, "open_image", wraps=feed.open_image) as opened:
        warm = llava.model.run(dosed(2, where), DATA)
    assert [call.args[0].size for call in opened.call_args_list] == [(224, 56)]  # That is the small rerun's own.
    ((count, length),) = seen["llm"]
    assert not seen["vision"] and count == 3 and (length == 1) == (where is tokens.last)
    assert "features of 3 pictures" in explanation and "checkpoints at llm.2" in explanation
    assert "0 vision and 3 llm block" in explanation
    assert_alike(warm, llava.model.run(dosed(2, where), DATA, planner=False))


def test_a_later_site_starts_from_the_checkpoint_before_it_and_other_prompts_keep_the_features(llava):
    llava.model.run(dosed(1, site="llm.0"), DATA)
    with counted(llava) as seen:
        later = llava.model.run(dosed(1), DATA)
    assert len(seen["llm"]) == 3
    other = DATA[::-1].assign(prompt="Describe the cat.")
    with counted(llava) as seen:
        asked = llava.model.generate(dosed(1), other, max_new_tokens=2)
    assert not seen["vision"]
    assert_alike(later, llava.model.run(dosed(1), DATA, planner=False))
    assert_alike(asked, llava.model.generate(dosed(1), other, max_new_tokens=2, planner=False))


def test_an_encoder_resumes_too(encoder):
    def graph(dose):
        return Graph(Edit("vision.1", tokens.visual, ops.Add(V[:24], dose)), x=Read("vision.2"))

    encoder.model.run(graph(1), DATA)
    with counted(encoder) as seen:
        warm = encoder.model.run(graph(2), DATA)
    assert rows(seen["vision"]) == 3
    assert_alike(warm, encoder.model.run(graph(2), DATA, planner=False))


def vision_block(model):
    return model.hf_model.model.vision_tower.encoder.layers[0]


def llm_block(model):
    return model.hf_model.model.language_model.layers[0]


CHANGES = {
    "vision weight": lambda model: vision_block(model).mlp.fc1.weight.data.mul_(2),
    "two neurons swapped": lambda model: (w := llm_block(model).mlp.up_proj.weight.data).copy_(w.roll(1, 0)),
    "embedding": lambda model: model.hf_model.get_input_embeddings().weight.data.mul_(2),
    "projector": lambda model: next(model.hf_model.model.multi_modal_projector.parameters()).data.neg_(),
    "buffer": lambda model: model.hf_model.model.language_model.rotary_emb.inv_freq.mul_(3),
    "attribute": lambda model: setattr(llm_block(model).self_attn, "scaling", 2.0),
    "configuration": lambda model: setattr(model.hf_model.config, "vision_feature_layer", 1),
    "vision hook": lambda model: vision_block(model).register_forward_hook(lambda module, args, output: -output),
    "llm hook": lambda model: llm_block(model).mlp.register_forward_hook(lambda module, args, output: -output),
    "processor": lambda model: setattr(model.processor.image_processor, "image_mean", (0.1, 0.1, 0.9)),
    "template": lambda model: setattr(model.processor, "chat_template", "A dog." + model.processor.chat_template),
    "dtype": lambda model: model.hf_model.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_never_answered_from_the_cache(llava, change):
    model = vs.wrap(*tiny.llava())
    before = model.run(dosed(1, tokens.last), DATA)
    CHANGES[change](model)
    after = model.run(dosed(1, tokens.last), DATA)
    assert_alike(after, model.run(dosed(1, tokens.last), DATA, planner=False))
    llava.assert_different(after["answer"], before["answer"])


def test_a_hook_fires_on_every_call():
    model, calls = vs.wrap(*tiny.llava()), []
    vision_block(model).register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        model.run(dosed(1), DATA)
    assert len(calls) == 3


def test_an_adapter_can_be_toggled(llava):
    hf, processor = tiny.llava()
    adapted = peft.get_peft_model(hf, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    model = vs.wrap(adapted, processor)
    on = model.run(dosed(1), DATA)
    with adapted.disable_adapter():
        off = model.run(dosed(1), DATA)
    assert_alike(off, llava.model.run(dosed(1), DATA, planner=False))
    assert_alike(model.run(dosed(1), DATA), on)
    llava.assert_different(on["answer"], off["answer"])


def test_a_picture_that_changes_is_encoded_again(llava, tmp_path):
    picture(40, 40, 0).save(file := tmp_path / "a.bmp")
    data, written = vs.Samples(image=[file, held := picture(40, 40, 1)], prompt="A cat."), file.stat()
    llava.model.run(dosed(1), data)
    picture(40, 40, 2).save(file)
    os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))
    held.paste(picture(40, 40, 3))
    assert_alike(llava.model.run(dosed(1), data), llava.model.run(dosed(1), data, planner=False))


def test_the_cache_keeps_to_its_limit_and_can_be_cleared_or_turned_off(llava):
    model, data = vs.wrap(llava.model.hf_model, llava.model.processor), DATA.assign(prompt="A cat.")
    model.run(Graph(x=Read("llm.0")), data[0])
    one = model.cache.size
    assert one == 4 * 32 * (model.token_table("llm.0", data[0])["kind"] == "visual").sum()

    def encodings():
        with counted(llava) as seen:
            model.run(dosed(1), data, batch_size=1)
        return rows(seen["vision"]) // 3

    model.cache.limit = 2.5 * one
    assert [encodings(), encodings(), model.cache.size] == [2, 1, 2 * one]
    model.cache.clear()
    assert (model.cache.size, encodings()) == (0, 3)
    model.cache.limit = 0
    assert (model.cache.size, encodings(), encodings()) == (0, 3, 3)
    assert "the cache is off" in model.explain(dosed(1), data)


def test_the_cache_is_given_up_before_a_pass_is_halved(llava):
    llava.model.run(dosed(1, site="llm.0"), DATA)
    linear = torch.nn.functional.linear

    def short_of_memory(*args):
        if llava.model.cache.size:
            raise torch.OutOfMemoryError
        return linear(*args)

    with mock.patch("torch.nn.functional.linear", short_of_memory):
        result = llava.model.run(dosed(1), DATA)
    assert_alike(result, llava.model.run(dosed(1), DATA, planner=False))
