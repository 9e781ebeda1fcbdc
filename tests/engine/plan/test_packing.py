"""Prompts with a common start share the LLM's work on it, and give what they give alone."""

from unittest import mock

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import families
from support.oracle import picture
from support.planning import assert_alike, counted
from support.subjects import shared
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens

V, DOSES = torch.linspace(-1, 1, 32), Sweep("dose", [0, 1.5])
QUESTIONS = ["What is this?", "What is this? A cat.", "Is there a pedestrian ahead?", "What is this?", "A dog."]
DATA = vs.Samples(image=[picture(90, 50, 0), picture(50, 90, 1)] * 4, prompt=[*QUESTIONS, *QUESTIONS[:3]])
READS = Graph(
    answer=Read("logits", tokens.last),
    pooled=Read("llm.*", tokens.visual, ops.Mean()),
    text=Read("llm.2.heads", tokens.text, heads=[2, 0]),
    pattern=Read("llm.3.pattern", tokens.last | tokens.at(2)),
)
UNPACKED = {"qwen3_vl", "qwen3_5", "paligemma", "gemma3", "gemma4", "mllama", "blip-2"}
PACKING = [name for name in families.VLMS if name not in UNPACKED]


@pytest.mark.parametrize("name", PACKING)
def test_questions_about_one_picture_share_its_tokens(name):
    model = shared(name).model
    graph = READS + Graph(Edit("llm.1", tokens.visual | tokens.last, ops.Add(V, DOSES)))
    assert "share their common start" in model.explain(graph, DATA)
    assert_alike(model.run(graph, DATA), model.run(graph, DATA, planner=False))

    steps = tokens.last | tokens.generated
    graph = Graph(Edit("llm.1", steps, ops.Add(V, DOSES)), logits=Read("logits", steps), x=Read("llm.2", steps))
    assert_alike(*(model.generate(graph, DATA, max_new_tokens=3, planner=on) for on in (True, False)))


def test_each_distinct_prefix_runs_once(llava):
    data = DATA[::2].assign(response=["A cat.", "A dog.", "Yes", "A dog."])
    encoded = llava.model.encode(data)
    prompts = [
        ids[mask == 1].tolist() for ids, mask in zip(encoded["input_ids"], encoded["attention_mask"], strict=True)
    ]
    prefixes = {tuple(ids[: n + 1]) for ids in prompts for n in range(len(ids))}
    graph = Graph(scores=Read("logits", tokens.last | tokens.response))
    with counted(llava) as seen:
        planned = llava.model.run(graph, data)
    assert seen["llm"] == [(1, len(prefixes))] * 4
    assert_alike(planned, llava.model.run(graph, data, planner=False))


def test_generation_runs_the_picture_once_for_all_questions(llava):
    with counted(llava) as seen:
        llava.model.generate(Graph(), DATA[::2], max_new_tokens=2, min_new_tokens=2)
    assert [count for count, _ in seen["llm"]] == [1] * 4 + [4] * 4


EDITS = {
    "last": Edit(Sweep("layer", ["llm.embed", "llm.0.mlp", "llm.2"]), tokens.last, ops.Add(V, DOSES)),
    "from the end": Edit("llm.0", tokens.at(-20), ops.Add(V, DOSES)),
    "by row": Edit("llm.0", tokens.some(3), ops.Add(V, DOSES)),
    "donors": Edit("llm.0", tokens.visual, ops.Patch(DATA.assign(image=[picture(90, 50, 2), picture(50, 90, 3)] * 4))),
    "mixing": Edit("llm.0", tokens.all, ops.Einsum("t d, d -> t d", V) >> vs.op(lambda h: h + h.mean(0))),
    "per token": Edit("llm.1", tokens.at(3) | tokens.last, ops.Replace(torch.stack([V, -V]))),
    "knockout": Edit("llm.1.pattern", tokens.last, ops.Zero(), keys=tokens.visual, heads=Sweep("cut", [0, 1])),
    "vision": Edit("vision.0", tokens.left(), ops.Add(V[:24], DOSES)),
    "vision by row": Edit("vision.0", tokens.some(2), ops.Add(V[:24], DOSES)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_only_the_rows_that_it_is_for(vlm, edit):
    graph = READS + Graph(EDITS[edit])
    assert_alike(vlm.model.run(graph, DATA), vlm.model.run(graph, DATA, planner=False))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_prompts_keep_to_a_sliding_window(attention):
    subject = shared("mistral3")
    graph, hf = (
        Graph(Edit("llm.0", tokens.last, ops.Add(V, DOSES)), answer=Read("logits", tokens.last)),
        subject.oracle.hf,
    )
    unbounded = subject.model.run(graph, DATA)
    try:
        hf.set_attn_implementation(attention)
        with mock.patch.object(hf.config.text_config, "sliding_window", 7):
            for call in (subject.model.run, subject.model.generate):
                planned = call(graph, DATA)
                assert_alike(planned, call(graph, DATA, planner=False))
    finally:
        hf.set_attn_implementation("sdpa")
    subject.assert_different(planned["answer"], unbounded["answer"])


def test_distinct_prompts_do_not_have_their_pictures_processed_ahead(vlm):
    data = vs.Samples(image=[picture(44, 40, n) for n in range(6)], prompt=[f"A cat {n}." for n in range(6)])
    images = type(vlm.model.processor.image_processor)
    with mock.patch.object(images, "__call__", autospec=True, side_effect=images.__call__) as process:
        table = vlm.model.token_table("llm.0", data)
    assert process.call_count == 2  # One is for the small rerun.
    lengths = [vlm.oracle.encode(data, [row])["input_ids"].shape[1] for row in range(6)]
    np.testing.assert_array_equal(table.groupby("sample").size(), lengths)
