"""The decoding loop, against transformers' own and against loops with no cache."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

import vlmscope as vs
from support import families, tiny
from support.oracle import picture
from support.plain_decoding import contrasted, greedy, next_logits, unreadable
from support.planning import assert_alike, counted
from support.releases import IS_OLDEST_TRANSFORMERS
from support.subjects import shared
from vlmscope import Baseline, Edit, Graph, Read, Ref, Run, Sweep, ops, tokens
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.running import progress
from vlmscope.engine.runtime import kv_cache

STEPS = tokens.last | tokens.generated
EVERY_MODEL = [*families.VLMS, *families.DISCOVERED]
CHOSEN = Read("logits", STEPS, ops.TopK(1))


def text_of(subject, ids):
    return subject.model.processor.tokenizer.decode(ids, skip_special_tokens=True).strip()


def by_transformers(subject, row, count=1, **options):
    inputs = subject.inputs(row)
    ids = subject.oracle.hf.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :].tolist()
    ends = np.atleast_1d(options.get("eos_token_id", subject.oracle.hf.generation_config.eos_token_id)).tolist()
    cut = [next((one[: n + 1] for n, token in enumerate(one) if token in ends), one) for one in ids]
    return [text_of(subject, one) for one in cut[:count]]


def without(banned, logits):
    return logits.index_fill(0, torch.tensor(banned), -torch.inf)


def early_ends(subject, **options):
    """End tokens at which the rows stop after different numbers of steps."""
    ids = subject.model.generate(Graph(x=Read("llm.0", STEPS)), subject.data, **options)["x"]["token_id"].values
    return [int(ids[0, 2]), int(ids[1, 5])]


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_greedy_decoding_and_beam_search_give_transformers_own_tokens(name):
    subject = shared(name)
    data, rows = subject.data[[0, 1] * 4], (0, 1)
    plain = {"max_new_tokens": 7, "suppress_tokens": unreadable(subject)}
    ends = plain | {"eos_token_id": early_ends(subject, **plain)}
    searches = [plain | {"num_beams": 2}, ends | {"num_beams": 3}]
    if name == "llama4" and IS_OLDEST_TRANSFORMERS:
        searches = []  # There transformers' own beam search fails on this model's tiles.
    for options in [plain, ends, *searches]:
        texts = subject.model.generate(Graph(), data, **options)["text"].values.tolist()
        assert texts == [by_transformers(subject, row, do_sample=False, **options)[0] for row in rows] * 4, options


@pytest.mark.parametrize("penalty", [-1.0, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_beam_search_ranks_and_stops_as_transformers_does(vlm, penalty, early_stopping):
    options = {"max_new_tokens": 9, "num_beams": 3, "num_return_sequences": 3, "no_repeat_ngram_size": 2}
    options |= {"length_penalty": penalty, "early_stopping": early_stopping, "suppress_tokens": unreadable(vlm)}
    written = vlm.model.generate(Graph(x=Read("llm.0", tokens.generated)), vlm.data, **options)["x"]["token_id"]
    options["eos_token_id"] = sorted(set(written.values[:, 0, [2, 5]].ravel().tolist()))
    texts = vlm.model.generate(Graph(), vlm.data, **options)["text"]
    assert texts.dims == ("sample", "draw")
    assert texts.values.tolist() == [by_transformers(vlm, row, 3, **options) for row in range(len(vlm.data))]


def test_beam_search_under_an_edit_equals_a_hook_and_its_reads_are_of_the_best_text(vlm):
    vector, options = 3 * vlm.vector("llm.1"), {"max_new_tokens": 5, "num_beams": 3, "suppress_tokens": unreadable(vlm)}
    steer = Edit("llm.1", STEPS, ops.Add(vector, Sweep("scale", [0, 1])))
    result = vlm.model.generate(Graph(steer, x=Read("llm.2", tokens.generated)), vlm.data, **options)

    def at_last(hidden):
        hidden[:, -1] += vector
        return hidden

    with vlm.oracle.hook("llm.1", at_last):
        expected = [by_transformers(vlm, row, **options)[0] for row in range(len(vlm.data))]
    assert result["text"][:, 1].values.tolist() == expected != result["text"][:, 0].values.tolist()
    for row, text in enumerate(expected):
        assert text.startswith(text_of(vlm, result["x"]["token_id"].values[row, 1].tolist()))


@pytest.mark.parametrize("name", [*families.VLMS, "qwen3_vl_moe", "glm4v", "lfm2_vl"])
def test_contrastive_decoding_equals_a_loop_with_no_cache(name):
    subject = shared(name)
    data, hf, banned, doses = subject.data[:2], subject.oracle.hf, unreadable(subject), [0, 0.5, 4]
    # The other prompt has another length, and its picture another shape.
    contrast = Edit("logits", STEPS, ops.Contrast(data[::-1], Sweep("dose", doses), cutoff=0))
    options = {"max_new_tokens": 4, "suppress_tokens": banned}
    result = subject.model.generate(Graph(contrast, x=Read("logits", STEPS, ops.LogSoftmax())), data, **options)
    for row in (0, 1):
        own, other = subject.inputs(row), subject.inputs(1 - row)
        for number, dose in enumerate(doses):
            seen = []

            def logits_after(ids, own=own, other=other, dose=dose, seen=seen):
                seen.append(contrasted(next_logits(hf, own, ids), next_logits(hf, other, ids), dose, 0))
                return without(banned, seen[-1])

            assert result["text"].values[row, number] == text_of(subject, greedy(logits_after, 4))
            np.testing.assert_allclose(result["x"][row, number], torch.stack(seen).log_softmax(-1), atol=5e-3)


def test_streams_share_each_steps_pass_and_finished_rows_leave_it(vlm):
    data, blocks = vlm.data[:2], len(vlm.model.sites("llm.*"))
    blind = Run(data.assign(image=None))
    graph = Graph(Edit("logits", STEPS, ops.Contrast(blind, Sweep("dose", [0, 1, 2]))))
    with counted(vlm) as seen:
        whole = vlm.model.generate(graph + Graph(x=CHOSEN), data, max_new_tokens=4)
    assert [call for call in seen["llm"] if call[1] == 1] == [(12, 1)] * blocks * 3

    ids = whole["x"]["index"].values[..., 0]
    end = int(ids[0, 0, 1])
    left = [int((ids[..., :step] != end).all(-1).sum()) for step in (1, 2, 3)]
    with counted(vlm) as seen:
        vlm.model.generate(graph, data, max_new_tokens=4, eos_token_id=end)
    assert left[-1] < 6 and [rows for rows, length in seen["llm"] if length == 1][::blocks] == [
        2 * n for n in left if n
    ]


def test_a_donor_runs_only_for_the_points_that_use_it(vlm):
    data = vlm.data[:2]
    graph = Graph(Edit("logits", STEPS, ops.Contrast(data[::-1], Sweep("dose", [vs.UNEDITED, 1]))))
    with counted(vlm) as seen:
        vlm.model.generate(graph, data, max_new_tokens=2, min_new_tokens=2)
    assert {call for call in seen["llm"] if call[1] == 1} == {(6, 1)}


def in_rounds(subject, graph, data, **options):
    """Decode again until the donors' forward passes have been fed the text, as is done in a sandbox."""

    def foreign(*args):
        return Generation(*args, is_foreign=True)

    with mock.patch("vlmscope.engine.Generation", foreign):
        return subject.model.generate(graph, data, planner=False, **options)


OTHERS = vs.Samples(image=[picture(90, 50, 5), picture(40, 70, 6)], prompt=["Yes the cat", "A dog. No cat. A dog."])
V = torch.linspace(-2, 2, 32)
NOISY = Graph(Edit("llm.0", STEPS, ops.Add(V)), Edit("llm.1", tokens.visual, ops.Zero()))
IN_STEP = {
    "a later site": [Edit("llm.1", STEPS, ops.Patch(OTHERS, site="llm.2"))],
    "keys and values": [Edit(["llm.1.k", "llm.2.v"], STEPS, ops.Patch(OTHERS, dose=Sweep("dose", [0.5, 1])))],
    "heads": [Edit("llm.1.heads", tokens.generated, ops.Patch(OTHERS), heads=Sweep("which", [0, [1, 3]]))],
    "a pattern": [Edit("llm.1.pattern", STEPS, ops.Patch(Run(graph=NOISY)), keys=tokens.visual | tokens.generated)],
    "some steps": [Edit("llm.1", tokens.generated & ~tokens.first(tokens.generated), ops.Patch(OTHERS))],
    "a baseline": [Edit("llm.0", STEPS, ops.Add(V)), Edit("llm.2", STEPS, ops.Patch(Baseline(), dose=0.5))],
    "swept runs": [Edit("logits", STEPS, ops.Contrast(Sweep("run", [Run(OTHERS), Run(graph=NOISY)]), cutoff=0))],
    "a donor's donor": [
        Edit("logits", STEPS, ops.Contrast(Run(graph=Graph(Edit("llm.1", STEPS, ops.Patch(OTHERS)))), cutoff=0))
    ],
    "one donor": [Edit("llm.2", STEPS, ops.Patch(OTHERS[0]))],
    "padded keys": [
        Edit("llm.1:.scores", STEPS, ops.Scale(3), keys=tokens.visual),
        Edit("logits", STEPS, ops.Contrast(OTHERS.assign(prompt="A cat. " * 30), cutoff=0)),
    ],
    "a dropping donor": [
        Edit("logits", STEPS, ops.Contrast(Run(graph=Graph(Edit("llm.0", tokens.visual, ops.Drop()))), cutoff=0))
    ],
}


@pytest.mark.parametrize("edits", IN_STEP.values(), ids=IN_STEP)
def test_streams_equal_whole_passes_over_the_same_text(vlm, edits, monkeypatch):
    monkeypatch.setattr(kv_cache, "_WORTH_A_BUFFER", 0)
    monkeypatch.setattr(kv_cache, "_ROOM", 2)
    data = vlm.data[:2]
    graph = Graph(*edits, x=Read("llm.3", STEPS), attention=Read("llm.2.pattern", STEPS), chosen=CHOSEN)
    options = {"max_new_tokens": 6, "suppress_tokens": unreadable(vlm)}
    written = vlm.model.generate(graph, data, **options)["x"]["token_id"]
    options["eos_token_id"] = int(written.values[0].reshape(-1, 6)[0, 3])
    expected = in_rounds(vlm, graph, data, **options)
    assert_alike(vlm.model.generate(graph, data, **options), expected)
    assert_alike(vlm.model.generate(graph, data, use_cache=False, **options), expected)


@pytest.mark.parametrize("site", ["logits", "llm.1.k"])
def test_each_beam_has_a_donor_that_follows_it(vlm, site):
    data, hf, options = vlm.data[:1], vlm.oracle.hf, {"max_new_tokens": 5, "suppress_tokens": unreadable(vlm)}
    edit = Edit(site, STEPS, ops.Patch(OTHERS[0], dose=0.7))
    prompt = vlm.inputs(0)["input_ids"].shape[1]

    def edited(ids, scores):
        """Each beam's log-probabilities, from a pass over its text."""
        texts = data[[0] * len(ids)].assign(
            response=[ops.Tokens(one) if one else None for one in ids[:, prompt:].tolist()]
        )
        where = tokens.last | tokens.response
        donors = OTHERS[[0] * len(ids)].assign(response=list(texts.cells("response")))
        graph = Graph(Edit(site, where, ops.Patch(donors, dose=0.7)), x=Read("logits", tokens.at(-1), ops.LogSoftmax()))
        return torch.tensor(twin.run(graph, texts)["x"].values).where(scores > -torch.inf, -torch.inf)

    twin = vs.wrap(*tiny.idefics3())
    expected = hf.generate(**vlm.inputs(0), num_beams=3, logits_processor=[edited], **options)[0, prompt:]
    assert vlm.model.generate(Graph(edit), data, num_beams=3, **options)["text"].item() == text_of(vlm, expected)


def test_another_model_follows_the_text(vlm):
    other, processor = tiny.idefics3(1)
    banned, inputs = unreadable(vlm), vlm.inputs(1)
    graph = Graph(Edit("logits", STEPS, ops.Contrast(Run(model=vs.wrap(other, processor)), dose=2, cutoff=0)))

    def logits_after(ids):
        own = next_logits(vlm.oracle.hf, inputs, ids)
        return without(banned, contrasted(own, next_logits(other, inputs, ids), 2, 0))

    texts = vlm.model.generate(graph, vlm.data[:2], max_new_tokens=5, suppress_tokens=banned)["text"]
    assert texts.values[1] == text_of(vlm, greedy(logits_after, 5))


SAMPLING = {"do_sample": True, "max_new_tokens": 6, "seed": 3}


@pytest.mark.parametrize("extra", [{}, {"repetition_penalty": 3.0}, {"num_beams": 2}], ids=str)
def test_a_draw_does_not_depend_on_its_batch_and_sweep_points_draw_alike(vlm, extra):
    graph = Graph(Edit("llm.1", STEPS, ops.Add(V, Sweep("scale", [vs.UNEDITED, 0, 2]))))
    options = SAMPLING | {"num_return_sequences": 2, "pad_token_id": 2, "eos_token_id": 2} | extra
    options["suppress_tokens"] = [token for token in unreadable(vlm) if token != 2]
    with counted(vlm) as seen:
        texts = vlm.model.generate(graph, vlm.data[:2], **options)["text"]
    assert texts.dims == ("sample", "scale", "draw") and max(rows for rows, _ in seen["llm"]) >= 12
    assert (texts == vlm.model.generate(graph, vlm.data[:2], batch_size=1, planner=False, **options)["text"]).all()
    assert (texts[:, 0] == texts[:, 1]).all() and (texts[:, 0] != texts[:, 2]).any()
    assert (texts[..., 0] != texts[..., 1]).any()


def test_a_seed_gives_what_transformers_draws_with_that_samples_own_seed(vlm):
    options = {
        "do_sample": True,
        "max_new_tokens": 6,
        "top_p": 0.9,
        "temperature": 1.3,
        "suppress_tokens": unreadable(vlm),
    }
    texts = vlm.model.generate(Graph(), vlm.data, seed=3, **options)["text"].values.tolist()
    for row, text in enumerate(texts):
        torch.manual_seed(int(np.random.SeedSequence([3, row]).generate_state(1)[0]))
        assert [text] == by_transformers(vlm, row, **options)


def test_draws_follow_the_edited_distribution(vlm):
    ids = [vlm.model.processor.tokenizer.encode(word, add_special_tokens=False)[0] for word in (" cat", " dog", " Yes")]
    logits = torch.full((vlm.model.anatomy.sites["logits"].width,), -torch.inf)
    logits[ids] = torch.tensor([0.6, 0.3, 0.1]).log()
    graph = Graph(Edit("logits", STEPS, ops.Replace(logits)))
    texts = vlm.model.generate(graph, vlm.data[0], do_sample=True, seed=0, max_new_tokens=10, num_return_sequences=60)
    words = " ".join(texts["text"].values.ravel()).split()
    counts = [words.count(word) for word in ("cat", "dog", "Yes")]
    assert sum(counts) == 600 and chisquare(counts, [360, 180, 60]).pvalue > 0.01


def test_each_draw_has_its_own_reads_also_in_a_store(vlm, tmp_path):
    said = Read("logits", tokens.generated, ops.LogLikelihood())
    options = SAMPLING | {"num_return_sequences": 3, "suppress_tokens": unreadable(vlm)}
    result = vlm.model.generate(Graph(said=said), vlm.data[:2], **options)
    stored = vlm.model.generate(Graph(said=said), vlm.data[:2], store=tmp_path / "draws.zarr", **options)
    assert_alike(stored, result)
    ids = result["said"]["token_id"].values[1, 2].tolist()
    expected = [next_logits(vlm.oracle.hf, vlm.inputs(1), ids[:n]).log_softmax(-1)[ids[n]] for n in range(6)]
    np.testing.assert_allclose(result["said"][1, 2], expected, atol=1e-4)


def test_a_users_callbacks_see_every_row_and_token(vlm):
    shapes, streamed = [], []
    (cat,) = vlm.model.processor.tokenizer.encode(" cat", add_special_tokens=False)

    def noting(ids, scores):
        shapes.append(len(scores))
        return scores

    def allowed(row, ids):
        return [cat + row]

    options = {"max_new_tokens": 3, "eos_token_id": cat, "prefix_allowed_tokens_fn": allowed}
    texts = vlm.model.generate(Graph(), vlm.data[:2], logits_processor=[noting], **options)["text"].values.tolist()
    assert shapes == [2] * 3 and texts == ["cat", text_of(vlm, [cat + 1] * 3)]
    assert vlm.model.generate(Graph(), vlm.data[:2], num_beams=2, **options)["text"].values[1] == texts[1]

    streamer = transformers.TextStreamer(vlm.model.processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    streamer.on_finalized_text = lambda text, stream_end=False: streamed.append(text)
    text = vlm.model.generate(Graph(), vlm.data[0], max_new_tokens=2, streamer=streamer, sequence_bias=[[[cat], 99.0]])[
        "text"
    ].item()
    assert "".join(streamed).strip() == text == "cat cat"


def test_the_bar_moves_with_each_token(vlm):
    with mock.patch.object(progress.Meter, "advance", autospec=True) as advance:
        vlm.model.generate(Graph(), vlm.data[0], max_new_tokens=20, min_new_tokens=20)
    assert [call.args[1] for call in advance.call_args_list].count(1 / 20) == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_return_sequences": 2}, "do_sample=True or at least num_beams=2"),
        ({"num_beams": 0}, "whole number"),
        ({"guidance_scale": 2}, "ops.Contrast"),
        ({"prompt_lookup_num_tokens": 2}, "drafts several tokens"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "loop of its own"),
        ({"num_beams": 2, "num_beam_groups": 2}, "num_beam_groups"),
    ],
)
def test_settings_that_the_loop_would_pass_over_are_refused(vlm, options, message):
    with pytest.raises(ValueError, match=message):
        vlm.model.generate(Graph(), vlm.data[0], **options)


def test_a_step_with_no_token_left_is_an_error(vlm):
    best = int(vlm.plain()[0].argmax())
    graph = Graph(Edit("logits", STEPS, ops.Contrast(Baseline(), cutoff=1)))
    with pytest.raises(ValueError, match="Every token is ruled out"):
        vlm.model.generate(graph, vlm.data[0], suppress_tokens=[best])


def test_a_ref_to_earlier_layers_sees_the_current_step(vlm):
    @vs.op
    def mixed(logits, early):
        return logits + 2 * early.amax(0)

    reads = {site: Read(site, STEPS, ops.Lens()) for site in ("llm.1", "llm.2")}
    graph = Graph(Edit("logits", STEPS, mixed([Ref(site) for site in reads])), **reads)
    banned, hf = unreadable(vlm), vlm.oracle.hf
    texts = vlm.model.generate(graph, vlm.data, max_new_tokens=5, suppress_tokens=banned)["text"]

    def logits_after(ids):
        seen = []
        with vlm.oracle.hook("llm.1", seen.append), vlm.oracle.hook("llm.2", seen.append):
            logits = next_logits(hf, vlm.inputs(1), ids)
        return without(banned, logits + 2 * hf.lm_head(hf.model.text_model.norm(torch.cat(seen)[:, -1])).amax(0))

    assert texts.values[1] == text_of(vlm, greedy(logits_after, 5))


@pytest.mark.parametrize(
    "setting",
    [{"repetition_penalty": 2.0, "num_beams": 2}, {"no_repeat_ngram_size": 1}, {"encoder_repetition_penalty": 30.0}],
    ids=str,
)
def test_padding_that_is_the_end_token_does_not_reach_a_processor(vlm, setting):
    options = setting | {"max_new_tokens": 5, "pad_token_id": 2, "eos_token_id": 2, "sequence_bias": [[[2], 4.0]]}
    options["suppress_tokens"] = [token for token in unreadable(vlm) if token != 2]
    texts = vlm.model.generate(Graph(), vlm.data[:2], **options)["text"].values.tolist()
    assert texts == [by_transformers(vlm, row, **options)[0] for row in (0, 1)]


def test_a_checkpoints_own_mode_of_decoding_is_overruled_and_its_stop_strings_hold(vlm):
    options = {"max_new_tokens": 6, "suppress_tokens": unreadable(vlm)}
    options["stop_strings"] = [vlm.model.generate(Graph(), vlm.data[0], **options)["text"].item()[:2]]
    expected = vlm.model.generate(Graph(), vlm.data, **options)["text"]
    hf, processor = tiny.idefics3()
    hf.generation_config.update(guidance_scale=3.0, prefill_chunk_size=4, stop_strings=options.pop("stop_strings"))
    assert (vs.wrap(hf, processor).generate(Graph(), vlm.data, **options)["text"] == expected).all()


def test_keys_are_edited_and_read_in_a_static_cache(vlm):
    graph = Graph(Edit("llm.1.k", tokens.visual | STEPS, ops.Scale(2)), x=Read("llm.2.v", STEPS))
    static = vlm.model.generate(graph, vlm.data, max_new_tokens=3, cache_implementation="static")
    assert_alike(static, vlm.model.generate(graph, vlm.data, max_new_tokens=3))


def test_a_donor_with_another_vocabulary_cannot_follow_the_text(vlm):
    other = vs.wrap(*tiny.idefics3(1))
    vocabulary = other.processor.tokenizer.get_vocab()
    first, second = list(set(vocabulary) - set(other.processor.tokenizer.added_tokens_encoder))[:2]
    swapped = vocabulary | {first: vocabulary[second], second: vocabulary[first]}
    with mock.patch.object(other.processor.tokenizer, "get_vocab", return_value=swapped):
        for edit in (
            Edit("llm.2", STEPS, ops.Patch(Run(model=other))),
            Edit("logits", tokens.last, ops.Contrast(Run(model=other))),
        ):
            with pytest.raises(ValueError, match="different vocabularies"):
                vlm.model.generate(Graph(edit), vlm.data)
        vlm.model.generate(Graph(Edit("llm.2", tokens.last, ops.Patch(Run(model=other)))), vlm.data, max_new_tokens=1)


def test_a_long_row_does_not_change_the_rotary_frequencies_of_a_short_one():
    hf, tokenizer = tiny.language_model()
    size = hf.config.head_dim // 2
    hf.config.rope_parameters |= {"rope_type": "longrope", "short_factor": [1.0] * size, "long_factor": [9.0] * size}
    hf.config.rope_parameters |= {"original_max_position_embeddings": 60, "factor": 4.0}
    longrope = type(hf)(hf.config).eval()
    longrope.load_state_dict(hf.state_dict())
    model, data = vs.wrap(longrope, tokenizer), vs.Samples(prompt=["A cat.", "A cat. " * 40])
    read = Graph(x=Read("logits", STEPS))
    alone = model.generate(read, data[0], max_new_tokens=3)["x"][0]
    np.testing.assert_allclose(model.generate(read, data, max_new_tokens=3)["x"][0], alone, atol=1e-4)
    idle = Graph(Edit("logits", STEPS, ops.Contrast(data[1], dose=0, cutoff=0)))
    np.testing.assert_allclose(model.generate(idle + read, data[0], max_new_tokens=3)["x"][0], alone, atol=1e-4)
