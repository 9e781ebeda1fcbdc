"""A reasoning model's thought and its answer."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import tiny
from support.plain_decoding import next_logits
from support.subjects import shared
from vlmscope import Edit, Graph, Read, ops, tokens

V = torch.linspace(-2, 2, 32)
BEFORE_THE_ANSWER = tokens.predicting(tokens.first(tokens.answer))


def encoded(vlm, text):
    return vlm.model.processor.tokenizer.encode(text, add_special_tokens=False)


def picked(vlm, selector, response, prompt="Yes?"):
    data = vlm.data[0].assign(prompt=prompt, response=response)
    ids = vlm.model.run(Graph(x=Read("llm.0", selector, ops.Norm())), data)["x"]["token_id"]
    return vlm.model.processor.tokenizer.decode(ids.values.ravel()).strip(" ")


def writing(vlm, replies):
    """Settings under which the rows write those replies, whatever the edits."""
    scripts = [[*encoded(vlm, reply), 2] for reply in replies]
    length = vlm.model.encode(vlm.data[: len(replies)])["input_ids"].shape[1]

    def allowed(row, ids):
        return [scripts[row][min(len(ids) - length, len(scripts[row]) - 1)]]

    return {"prefix_allowed_tokens_fn": allowed, "eos_token_id": 2, "max_new_tokens": max(map(len, scripts))}


@pytest.mark.parametrize(
    ("response", "thought", "answer"),
    [
        ("<think>the cat</think>\n\nYes the dog", "<think>the cat</think>\n\n", "Yes the dog"),
        ("[THINK]the cat[/THINK] Yes", "[THINK]the cat[/THINK]", "Yes"),
        ("<think></think>No <think>a</think>", "<think></think>", "No <think>a</think>"),
    ],
)
def test_a_response_splits_into_its_thought_and_its_answer(vlm, response, thought, answer):
    assert (picked(vlm, tokens.thought, response), picked(vlm, tokens.answer, response)) == (thought, answer)


def test_a_mark_in_the_question_or_in_an_answer_opens_no_thought(vlm):
    question = "What does <think> mean?"
    assert picked(vlm, tokens.answer, "Yes <think> No", question) == "Yes <think> No"
    with pytest.raises(ValueError, match="no such part"):
        picked(vlm, tokens.thought, "Yes <think> No", question)


def test_an_answer_is_read_after_the_thought_that_the_model_wrote(vlm):
    thoughts = ["<think>the cat</think>\n", "<think>the dog and the cat</think>"]
    graph = Graph(x=Read("logits", BEFORE_THE_ANSWER, ops.LogitDiff(10, 11)))
    result = vlm.model.generate(graph, vlm.data[:2], **writing(vlm, [thought + "Yes" for thought in thoughts]))["x"]
    logits = [next_logits(vlm.oracle.hf, vlm.inputs(row), encoded(vlm, text)) for row, text in enumerate(thoughts)]
    vlm.assert_same(result, [one[10] - one[11] for one in logits])

    unfinished = writing(vlm, [thoughts[0] + "Yes", "<think>the dog"])
    with pytest.raises(ValueError, match="selects no token in sample 1"):
        vlm.model.generate(graph, vlm.data[:2], **unfinished)
    assert list(vlm.model.generate(graph, vlm.data[:2], skip_empty=True, **unfinished).left_out) == [1]


def test_an_edit_of_the_thought_ends_where_the_thought_does(vlm):
    thought, answer = "<think>the cat</think>", " Yes the dog"
    graph = Graph(Edit("llm.1", tokens.thought, ops.Add(V)), x=Read("llm.1", tokens.generated))
    options = writing(vlm, [thought + answer])
    added = (
        vlm.model.generate(graph, vlm.data[0], **options)["x"]
        - (vlm.model.generate(Graph(**graph.reads), vlm.data[0], **options)["x"])
    )
    is_thought = np.arange(added.sizes["token"]) < len(encoded(vlm, thought))
    np.testing.assert_allclose(added[0], is_thought[:, None] * V.numpy(), atol=1e-4)


def test_an_edit_cannot_go_by_the_answer_to_come(idle):
    with pytest.raises(ValueError, match="goes by tokens that come later"):
        idle.model.generate(Graph(Edit("llm.1", BEFORE_THE_ANSWER, ops.Zero())), idle.data)
    with pytest.raises(ValueError, match="no one text"):
        idle.model.generate(Graph(Edit("llm.1", tokens.thought, ops.Zero())), idle.data, num_beams=2)


@pytest.mark.parametrize(
    ("opening", "response"), [("<think>\n", "the cat</think>Yes"), ("<think>\n\n</think>\n\n", "Yes")]
)
def test_a_template_may_open_the_thought_or_give_an_empty_one(opening, response):
    hf, processor = tiny.idefics3()
    processor.chat_template = processor.chat_template.replace("assistant:", f"assistant:{opening}")
    subject = SimpleNamespace(model=vs.wrap(hf, processor), data=shared("idefics3").data)
    assert picked(subject, tokens.thought, response).startswith("<think>")
    assert picked(subject, tokens.answer, response) == "Yes"
