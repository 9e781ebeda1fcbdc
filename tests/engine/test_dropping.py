"""`ops.Drop`, against really taking the tokens out."""

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import families, tiny
from support.plain_decoding import greedy, next_logits, removed
from support.planning import assert_alike, counted
from support.subjects import shared
from vlmscope import Edit, Grad, Graph, Read, Ref, Sweep, ops, tokens

STEPS = tokens.last | tokens.generated
LAST = Read("logits", tokens.last)
PRUNE = Edit("llm.1", tokens.visual, ops.Drop())
# Qwen3-VL adds its picture between blocks by the tokens' places, and Gemma 4's blocks have inputs of their own.
REMOVABLE = [name for name in families.VLMS if name not in ("qwen3_5", "mllama", "qwen3_vl", "gemma4", "blip-2")]


def without_tokens(subject, row, where, after):
    blocks = subject.oracle.hf.get_submodule(subject.oracle.paths["llm"].blocks)[after + 1 :]
    columns = subject.model.run(Graph(x=Read("llm.0", where, ops.Norm())), subject.data[row])["x"]["position"]
    return removed(list(blocks), set(columns.values.ravel().tolist()), subject.inputs(row)["input_ids"].shape[1])


@pytest.mark.parametrize("name", REMOVABLE)
def test_a_drop_equals_removing_the_tokens_in_a_run_and_in_generation(name):
    subject = shared(name)
    where, data = tokens.visual & ~tokens.first(tokens.visual), subject.data[:2]
    graph = Graph(Edit(Sweep("after", ["llm.0", "llm.1"]), where, ops.Drop()))
    banned = sorted(subject.model.processor.tokenizer.added_tokens_decoder)
    options = {"max_new_tokens": 3, "suppress_tokens": banned}
    ran = subject.model.run(graph + Graph(x=LAST), data)["x"]
    written = subject.model.generate(graph + Graph(x=Read("logits", STEPS)), data, **options)
    assert_alike(
        written, subject.model.generate(graph + Graph(x=Read("logits", STEPS)), data, planner=False, **options), 1e-3
    )
    for row, after in np.ndindex(2, 2):
        seen = []

        def logits_after(ids, row=row, seen=seen):
            seen.append(next_logits(subject.oracle.hf, subject.inputs(row), ids))
            return seen[-1].index_fill(0, torch.tensor(banned), -torch.inf)

        with without_tokens(subject, row, where, after):
            greedy(logits_after, 3)
        subject.assert_same(ran[row, after], seen[0])
        subject.assert_same(written["x"][row, after], torch.stack(seen))
    subject.assert_different(ran[:, 0], subject.plain()[:2])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "blip-2", "mllama", "glm4v", "qwen3_vl_moe"])
def test_a_drop_equals_hiding_the_tokens_from_every_later_attention(name):
    subject = shared(name)
    where = tokens.at(2) | tokens.at(3) if name == "mllama" else tokens.visual & ~tokens.at(0)
    later = [site for site in subject.model.sites() if site.startswith("llm") and site.endswith("scores")][1:]
    hidden = Edit(later, ~where, ops.Replace(-torch.inf), keys=where)
    read = Graph(x=Read("logits", STEPS))
    dropped = subject.model.generate(Graph(Edit("llm.0", where, ops.Drop())) + read, subject.data[:2], max_new_tokens=3)
    assert_alike(dropped, subject.model.generate(Graph(hidden) + read, subject.data[:2], max_new_tokens=3), 1e-3)


def test_the_later_blocks_get_fewer_tokens_and_explain_says_how_many(vlm):
    data, graph = vlm.data[0], Graph(Edit("llm.0", tokens.visual, ops.Drop()), x=LAST)
    kinds = vlm.model.token_table("llm.0", data)["kind"]
    whole, left = len(kinds), int((kinds != "visual").sum())
    with counted(vlm) as seen:
        vlm.model.run(graph, data)
    assert [length for _, length in seen["llm"]] == [whole, left, left, left]
    assert f"saves {3 * (whole - left) / (4 * whole):.0%} of the LLM's work" in vlm.model.explain(graph, data)


def test_drops_by_attention_combine_with_reads_inside_blocks_gradients_and_each_other(vlm):
    weakest = tokens.visual & ~tokens.top(Ref("attention"), Sweep("kept", [1, 5]))
    graph = Graph(
        Edit("llm.1", weakest, ops.Drop()),
        Edit("llm.2", tokens.at(1), ops.Drop()),
        attention=Read("llm.0.pattern", tokens.last, ops.MeanHead(), keys=tokens.visual),
        later=Read("llm.2.pattern", tokens.last, keys=tokens.visual),
        answer=Read("logits", tokens.last, ops.LogitDiff("zebra", "giraffe")),
        slope=Grad("llm.0", tokens.visual, of="answer"),
    )
    result = vlm.model.run(graph, vlm.data)
    assert_alike(result, vlm.model.run(graph, vlm.data, planner=False, batch_size=1))
    assert ((result["later"] > 0).sum("feature") == result["later"]["kept"]).all()


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_a_drop_is_the_same_with_any_cache_and_with_eager_attention(vlm, options):
    graph = Graph(Edit("llm.1", tokens.left(), ops.Drop()), x=Read("logits", STEPS))
    options = options | {
        "max_new_tokens": 3,
        "suppress_tokens": sorted(vlm.model.processor.tokenizer.added_tokens_decoder),
    }
    hf, processor = tiny.idefics3()
    hf.set_attn_implementation("eager")
    expected = vlm.model.generate(graph, vlm.data, max_new_tokens=3, suppress_tokens=options["suppress_tokens"])
    assert_alike(vlm.model.generate(graph, vlm.data, **options), expected)
    assert_alike(vs.wrap(hf, processor).generate(graph, vlm.data, **options), expected)


def test_an_edited_model_drops_tokens_in_its_own_calls(vlm):
    graph = Graph(Edit("llm.1", tokens.visual, ops.Drop()))
    inputs = vlm.model.encode(vlm.data[:2])
    expected = vlm.model.generate(graph + Graph(x=Read("logits", STEPS)), vlm.data[:2], max_new_tokens=3)["x"]
    with vlm.model.edited(graph) as hf:
        output = hf.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    vlm.assert_same(torch.stack(output.logits, 1), expected)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (Graph(Edit("llm.1", tokens.visual, ops.Drop()), x=Read("llm.2")), "that are dropped at llm.1"),
        (Graph(Edit("llm.1", tokens.last, ops.Drop()), x=LAST), "dropped at llm.1"),
        (Graph(PRUNE, x=Read("llm.2.scores", tokens.last)), "takes keys"),
        (Graph(PRUNE, Edit("llm.2.pattern", tokens.last, ops.Replace(0.1), keys=tokens.visual), x=LAST), "takes keys"),
        (Graph(PRUNE, x=Read("llm.2.pattern", tokens.last, ops.Alignment())), "takes keys"),
        (Graph(Edit("llm.3", tokens.visual, ops.Drop()), x=LAST), "cannot change any result"),
        (Graph(Edit("llm.1.mlp", tokens.visual, ops.Drop()), x=LAST), "residual stream"),
        (Graph(Edit("vision.0", tokens.left(), ops.Drop()), x=LAST), "residual stream"),
        (Graph(Edit("llm.1", tokens.visual, ops.Zero() >> ops.Drop()), x=LAST), "an edit by itself"),
        (Graph(x=Read("llm.1", tokens.visual, ops.Drop())), "an edit by itself"),
    ],
)
def test_what_would_use_dropped_tokens_is_refused(idle, graph, message):
    with pytest.raises(ValueError, match=message):
        idle.model.run(graph, idle.data)


def test_tokens_that_choose_the_next_one_and_recurrent_blocks_are_refused(vlm):
    for where in (tokens.last, tokens.generated):
        with pytest.raises(ValueError, match="chooses the next one"):
            vlm.model.generate(Graph(Edit("llm.1", where, ops.Drop())), vlm.data)
    with pytest.raises(ValueError, match="other means than attention"):
        shared("qwen3_5").run(Edit("llm.embed", tokens.visual, ops.Drop()))
