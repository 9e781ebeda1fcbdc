"""Answers, against the plain model's logits with the answer's tokens appended by hand."""

import json

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import tiny
from support.oracle import picture
from support.planning import counted, rows
from vlmscope import Column, Edit, Graph, Read, Sweep, ops, tokens

V = torch.linspace(-1, 1, 32)


def ids_of(subject, text):
    return subject.model.processor.tokenizer.encode(text, add_special_tokens=False)


@torch.no_grad()
def token_log_probs(subject, row, ids):
    """Of each token in turn, by making generate say it."""
    inputs = subject.inputs(row)
    start = inputs["input_ids"].shape[1]
    calls = iter(ids)
    output = subject.oracle.hf.generate(
        **inputs,
        max_new_tokens=len(ids),
        do_sample=False,
        prefix_allowed_tokens_fn=lambda *_: [next(calls)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert output.sequences[0, start:].tolist() == ids
    return torch.cat(output.logits).log_softmax(-1)[range(len(ids)), ids].numpy()


def test_answers_of_several_tokens_are_scored_as_generation_would_say_them(any_vlm):
    first, second = ids_of(any_vlm, " fire hydrant")[:4], ids_of(any_vlm, " zebra")[:3]
    vector, answers = any_vlm.vector("llm.1"), [ops.Tokens(first), ops.Tokens(second), first[1] + 1]
    graph = Graph(
        Edit("llm.1", tokens.at(-1) | tokens.generated, ops.Add(vector, Sweep("scale", [0, 2]))),
        each=Read("logits", tokens.last, ops.LogProbs(answers)),
        apart=Read("logits", tokens.last, ops.LogitDiff(Sweep("which", answers[1:]), answers[0])),
        hidden=Read("llm.2", tokens.all, ops.Mean()),
    )
    result = any_vlm.model.run(graph, any_vlm.data)

    def steer(hidden):
        hidden[:, -1] += 2 * vector
        return hidden

    with any_vlm.oracle.hook("llm.1", steer):
        expected = np.array([token_log_probs(any_vlm, 1, ids).sum() for ids in (first, second, [first[1] + 1])])
    np.testing.assert_allclose(result["each"][1, 1, 0], expected, atol=1e-3)
    np.testing.assert_allclose(result["apart"][1, 1], expected[1:] - expected[0], atol=1e-3)
    alone = any_vlm.model.run(Graph(*graph.edits, hidden=graph.reads["hidden"]), any_vlm.data)
    any_vlm.assert_same(result["hidden"][:, :, 0], alone["hidden"])


def test_each_rows_own_phrases_add_their_spellings_and_share_the_prompt(llava, tmp_path):
    data = llava.data[:2].assign(right=["zebra", "Yes"], wrong=["No", "fire hydrant"])
    graph = Graph(x=Read("logits", tokens.last, ops.LogProbs([Column("right"), Column("wrong")])))
    with counted(llava) as seen:
        read = llava.model.run(graph, data, store=tmp_path)["x"]
    assert rows(seen["vision"]) == 2 * 3 and rows(seen["llm"]) == 2 * 4
    spellings = [token_log_probs(llava, 0, ids_of(llava, text)).sum() for text in (" zebra", " Zebra")]
    assert read.sel(sample=0, feature="right") == pytest.approx(np.logaddexp(*spellings), abs=1e-3)
    one_token = llava.model.run(Graph(x=Read("logits", tokens.last, ops.LogProbs("Yes"))), data)["x"]
    assert read.sel(sample=1, feature="right") == pytest.approx(float(one_token[1, 0]), abs=1e-4)
    with counted(llava) as seen:
        llava.assert_same(llava.model.run(graph, data, store=tmp_path)["x"], read)
    assert not seen["llm"]


def test_a_number_in_a_column_is_a_word_and_not_a_token_id(llava):
    by_row, literal = (ops.LogProbs(answer) for answer in ([Column("count")], ["3"]))
    reads = {"by_row": Read("logits", tokens.last, by_row), "literal": Read("logits", tokens.last, literal)}
    result = llava.model.run(Graph(**reads), llava.data.assign(count=3))
    llava.assert_same(result["by_row"], result["literal"])


def test_the_answer_is_hidden_from_an_op_that_mixes_tokens(llava):
    blend = vs.op(lambda hidden: hidden + hidden.mean(0))
    first, *rest = ids_of(llava, " zebra")
    long = ops.LogProbs([ops.Tokens([first, *rest]), ops.Tokens([first + 1])])
    short = ops.LogProbs([first + 1])
    graph = Graph(
        Edit("llm.1", tokens.all, blend),
        long=Read("logits", tokens.last, long),
        short=Read("logits", tokens.last, short),
    )
    result = llava.model.run(graph, llava.data)
    llava.assert_same(result["long"][:, 1], result["short"][:, 0])


@pytest.mark.parametrize(
    ("read", "call"),
    [
        (Read("logits", tokens.visual, ops.LogProbs("zebra")), "run"),
        (Read("logits", tokens.last, vs.op(lambda logits: logits.flip(0)) >> ops.LogProbs("zebra")), "run"),
    ],
)
def test_several_tokens_are_refused_where_they_cannot_be_scored(idle, read, call):
    with pytest.raises(ValueError, match="several tokens"):
        getattr(idle.model, call)(Graph(x=read), idle.data)


def test_the_log_likelihood_of_a_response(any_vlm):
    data = any_vlm.data[:2].assign(response=["A cat.", "Describe the zebra."])
    read = any_vlm.model.run(Graph(x=Read("logits", tokens.response, ops.LogLikelihood())), data)["x"]
    for row in range(2):
        own = read[row].dropna("token")
        assert "".join(own["token_text"].values).strip() == data.cells("response")[row]
        np.testing.assert_allclose(own, token_log_probs(any_vlm, row, own["token_id"].values.tolist()), atol=1e-3)


def test_kl_compares_with_the_unedited_run(any_vlm):
    edit = Edit("llm.1", tokens.all, ops.Add(any_vlm.vector("llm.1"), Sweep("scale", [0, 3])))
    graph = Graph(edit, damage=Read("logits", tokens.last, ops.KL()), output=any_vlm.output)
    result = any_vlm.model.run(graph, any_vlm.data)
    plain, edited = torch.tensor(any_vlm.plain()), torch.tensor(result["output"].values)
    distributions = (torch.distributions.Categorical(logits=logits) for logits in (plain[:, None], edited))
    np.testing.assert_allclose(result["damage"], torch.distributions.kl_divergence(*distributions), atol=1e-4)
    assert (result["damage"][:, 1] > 1e-3).all()


def test_generate_continues_a_prefilled_response(any_vlm):
    steps = Read("logits", tokens.at(-1) | tokens.generated)
    result = any_vlm.model.generate(
        Graph(x=steps), any_vlm.data[:2].assign(response=["A cat.", "The"]), max_new_tokens=3
    )
    said = result["x"][0].dropna("token")["token_id"].values.tolist()[1:]
    prefill = any_vlm.model.token_table("llm.0", any_vlm.data[0].assign(response="A cat.")).query("kind == 'response'")
    expected = token_log_probs(any_vlm, 0, [*prefill.token_id, *said])[len(prefill) :]
    log_probs = torch.tensor(result["x"].values[0, : len(said)]).log_softmax(-1)
    assert log_probs.argmax(-1).tolist() == said
    np.testing.assert_allclose(log_probs.amax(-1), expected, atol=1e-3)


def test_what_a_generated_token_attends_to_can_be_drawn(vlm):
    data, read = vlm.data[0], Read("llm.2.pattern", tokens.generated, ops.MeanHead(), keys=tokens.visual)
    attention = vlm.model.generate(Graph(x=read), data, max_new_tokens=3, min_new_tokens=3)["x"][0]
    table = vlm.model.token_table("llm.2", data)
    assert attention["key_position"].values.tolist() == table.query("kind == 'visual'").position.tolist()
    painted = vs.overlay(data.pictures(0)[0], table, attention[1]).axes[0].images[1].get_array()
    assert painted[0, 0] == attention[1, 0]


def test_chat_template_options_are_applied_and_recorded():
    hf, processor = tiny.llava()
    processor.chat_template += "{% if enable_thinking is defined and not enable_thinking %} No{% endif %}"
    data, graph = vs.Samples(image=picture(40, 40, 0), prompt="A cat."), Graph(x=Read("logits", tokens.last))
    usual, brief = vs.wrap(hf, processor), vs.wrap(hf, processor, chat_template_kwargs={"enable_thinking": False})
    texts = ["".join(model.token_table("llm.0", data).token_text) for model in (usual, brief)]
    assert texts[1] == texts[0] + " No"
    assert json.loads(brief.run(graph, data)["x"].attrs["chat_template_kwargs"]) == {"enable_thinking": False}
    with pytest.raises(ValueError, match="would do nothing"):
        vs.wrap(hf, processor, chat_template_kwargs={"enable_thinkng": False})


def test_an_edit_of_generated_tokens_reaches_only_an_answers_later_tokens(llava):
    read = Graph(x=Read("logits", tokens.last, ops.LogProbs(["zebra", "Yes"])))
    graph = Graph(Edit("llm.1", tokens.generated, ops.Add(V, 5))) + read
    edited, plain = (llava.model.run(one, llava.data)["x"] for one in (graph, read))
    llava.assert_same(edited[:, 1], plain[:, 1])
    llava.assert_different(edited[:, 0], plain[:, 0])
    # An answer takes the place of a response.
    llava.assert_same(llava.model.run(graph, llava.data.assign(response="A cat."))["x"], edited)
    with pytest.raises(ValueError, match="response=None"):
        mixing = Graph(Edit("llm.1", tokens.all, vs.op(lambda hidden: hidden + hidden.mean(0))))
        llava.model.run(mixing + read, llava.data.assign(response="A cat."))


def test_a_word_of_one_token_has_its_longer_spellings_too(llava):
    spellings = [ids_of(llava, text) for text in ("cat", " cat", " Cat")]
    assert [len(ids) > 1 for ids in spellings] == [False, False, True]
    expected = np.logaddexp.reduce([token_log_probs(llava, 0, ids).sum() for ids in spellings])
    graph = Graph(x=Read("logits", tokens.last, ops.LogProbs("cat")))
    assert float(llava.model.run(graph, llava.data)["x"][0, 0]) == pytest.approx(expected, abs=1e-4)
    generated = llava.model.generate(graph, llava.data, max_new_tokens=2)
    assert float(generated["x"][0].squeeze()) == pytest.approx(expected, abs=1e-4)


def test_where_nothing_can_follow_the_spellings_of_one_token_serve(llava):
    graph = Graph(word=Read("logits", tokens.visual, ops.LogProbs("cat")), all=Read("logits", tokens.visual))
    result, ids = llava.model.run(graph, llava.data[0]), ids_of(llava, "cat") + ids_of(llava, " cat")
    expected = torch.tensor(result["all"].values).log_softmax(-1)[..., ids].logsumexp(-1, keepdim=True)
    llava.assert_same(result["word"], expected)


def test_steering_every_step_reaches_the_first_token_after_a_prefill(llava):
    def steer(hidden):
        hidden[:, -1] += 5 * V
        return hidden

    data, steps = llava.data[0].assign(response="A cat."), tokens.last | tokens.generated
    graph = Graph(Edit("llm.1", steps, ops.Add(V, 5)), x=Read("logits", steps))
    found = llava.model.generate(graph, data, max_new_tokens=2)["x"].values[0, 0]
    with llava.oracle.hook("llm.1", steer):
        llava.assert_same(found, llava.oracle.output(llava.model.encode(data)))
