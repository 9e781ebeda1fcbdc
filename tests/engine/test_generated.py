"""Generated text and long answers on every family. `test_pairs.py` has their combinations, on one."""

from unittest import mock

import numpy as np
import pytest
import torch
import xarray as xr

import vlmscope as vs
from support import families
from support.planning import assert_alike, counted, memory_for, rows
from support.subjects import shared
from vlmscope import Edit, Grad, Graph, Read, Sweep, ops, tokens
from vlmscope.engine.program import execution

STEPS = tokens.last | tokens.generated
SAID = Read("logits", tokens.generated, ops.LogLikelihood() >> ops.Sum())


def ids_of(subject, text):
    return subject.model.processor.tokenizer.encode(text, add_special_tokens=False)


def in_words(subject, count=4):
    """Settings under which a random model writes whole words."""
    allowed = {token for word in ("cat", "dog", "Yes", "No", "the") for token in ids_of(subject, f" {word}")}
    suppressed = sorted(set(range(subject.model.anatomy.sites["logits"].width)) - allowed)
    return {"max_new_tokens": count, "suppress_tokens": suppressed}


def continued(subject, row, ids, data=None):
    """The inputs of one sample with some tokens after its prompt."""
    data = subject.data if data is None else data
    return subject.model.encode(data[row].assign(response=ops.Tokens(ids) if ids else None))


def log_likelihood(subject, row, ids):
    logits = subject.oracle.hf(**continued(subject, row, ids[:-1])).logits[0, -len(ids) :]
    return logits.log_softmax(-1)[range(len(ids)), ids].sum()


def plain_gradient(subject, site, outcome):
    """Of a function that may make several passes. Their terms are cut to the shortest, and added up."""
    offsets = []

    def tap(hidden):
        offsets.append(torch.zeros_like(hidden, requires_grad=True))
        return hidden + offsets[-1]

    with subject.oracle.hook(site, tap):
        terms = torch.autograd.grad(outcome(), offsets)
    terms = [term.flatten(0, -2) for term in terms]
    return sum(term[: min(map(len, terms))] for term in terms)


def test_a_read_of_the_finished_text_equals_one_made_while_decoding(any_vlm):
    push = ops.Add(any_vlm.vector("llm.0"), Sweep("scale", [0, 3]))
    graph = Graph(
        Edit("llm.0", STEPS, push),
        hidden=Read("llm.2", STEPS),
        top=Read("logits", STEPS, ops.LogSoftmax() >> ops.TopK(2)),
    )
    options = {"data": any_vlm.data[:2], **in_words(any_vlm)}
    decoded = any_vlm.model.generate(graph, **options)
    replayed = any_vlm.model.generate(graph + Graph(said=SAID), **options)
    assert_alike({name: replayed[name] for name in decoded}, decoded, atol=10 * any_vlm.tolerance)


def test_the_likelihood_of_a_text_is_what_generate_gave_its_tokens_and_has_a_gradient(any_vlm):
    each = Read("logits", tokens.generated, ops.LogLikelihood())
    graph = Graph(each=each, said=SAID, where=Grad("llm.0", tokens.all, of="said"))
    options = in_words(any_vlm, 3)
    result = any_vlm.model.generate(graph, any_vlm.data[:2], **options)
    plain = any_vlm.oracle.hf.generate(
        **any_vlm.inputs(1), **options, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    ids = plain.sequences[0, -3:].tolist()
    assert result["each"]["token_id"][1].values.tolist() == ids
    np.testing.assert_allclose(result["each"][1], torch.cat(plain.logits).log_softmax(-1)[range(3), ids], atol=1e-3)
    expected = plain_gradient(any_vlm, "llm.0", lambda: log_likelihood(any_vlm, 1, ids))
    np.testing.assert_allclose(result["where"][1].dropna("token"), expected, atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("site", ["vision.0", "llm.0"])
def test_the_gradient_of_a_long_answer_adds_up_its_spellings(any_vlm, site):
    if any_vlm.is_real and site == "vision.0":
        pytest.skip("Three passes through the real tower and back take a minute.")
    forms = [ids_of(any_vlm, text)[:3] for text in (" zebra crossing", " Giraffe neck", " fire hydrant")]
    answer = ops.LogitDiff([ops.Tokens(forms[0]), ops.Tokens(forms[1])], ops.Tokens(forms[2]))
    graph = Graph(answer=Read("logits", tokens.last, answer), x=Grad(site, tokens.all, ops.Sum("token"), of="answer"))
    result = any_vlm.model.run(graph, any_vlm.data[:2])
    length = any_vlm.inputs(0)["input_ids"].shape[1]

    def outcome():
        first, second, third = (log_likelihood(any_vlm, 0, form) for form in forms)
        return torch.logaddexp(first, second) - third

    if site == "llm.0":
        expected = plain_gradient(any_vlm, site, outcome)[:length].sum(0)
    else:
        shift = torch.zeros(result["x"].shape[-1], requires_grad=True)
        real = len(any_vlm.model.token_table(site, any_vlm.data[0]))
        with any_vlm.oracle.hook(site, lambda hidden: hidden + shift):
            if any_vlm.oracle.record(continued(any_vlm, 0, []), site)[site][0].shape[:-1].numel() != real:
                pytest.skip("This tower has padding, which the shift would move too.")
            (expected,) = torch.autograd.grad(outcome(), shift)
    np.testing.assert_allclose(result["x"][0], expected, atol=5e-3, rtol=1e-2)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl"])
@pytest.mark.parametrize("site", ["llm.1.pattern", "llm.1.k", "llm.1.neurons", "vision.1.pattern", "pixels"])
def test_a_gradient_through_several_sequences_is_the_sum_of_each_ones(name, site):
    subject = shared(name)
    zebra, hydrant = (ops.Tokens(ids_of(subject, text)[:3]) for text in (" zebra", " hydrant"))
    where = tokens.visual if site.startswith(("vision", "pixels")) else tokens.text
    keys = where if site.endswith("pattern") else None

    def gradient(data, read):
        graph = Graph(answer=read, x=Grad(site, where, ops.TimesActivation(), keys=keys, of="answer"))
        return subject.model.run(graph, data)["x"]

    likelihood = Read("logits", tokens.response, ops.LogLikelihood() >> ops.Sum())
    first, second = (gradient(subject.data.assign(response=form), likelihood) for form in (zebra, hydrant))
    together = gradient(subject.data, Read("logits", tokens.last, ops.LogitDiff(zebra, hydrant)))
    np.testing.assert_allclose(together, first.values - second.values, atol=2e-4)


def test_a_patch_at_generated_tokens_has_its_donor_fed_the_same_ones(any_vlm):
    if any_vlm.is_real:
        pytest.skip("The loop without a cache takes a minute on the real model.")
    data, options = any_vlm.data[:2], in_words(any_vlm)
    donors = data.assign(prompt=["Describe the dog.", "Yes"])
    graph = Graph(Edit("llm.2", STEPS, ops.Patch(donors, dose=0.8)), x=Read("llm.2", STEPS))
    result = any_vlm.model.generate(graph, data, **options)

    ids = []
    for step in range(1, 5):
        (theirs,) = any_vlm.oracle.record(continued(any_vlm, 1, ids, donors), "llm.2")["llm.2"]
        patched = []

        def patch(hidden, step=step, theirs=theirs, patched=patched):
            hidden[:, -step:] = torch.lerp(hidden[:, -step:], theirs[:, -step:], 0.8)
            patched.append(hidden[0, -step:])
            return hidden

        with any_vlm.oracle.hook("llm.2", patch):
            logits = any_vlm.oracle.output(continued(any_vlm, 1, ids))
        logits[options["suppress_tokens"]] = -torch.inf
        ids.append(int(logits.argmax()))
    assert result["text"][1] == any_vlm.model.processor.tokenizer.decode(ids).strip()
    np.testing.assert_allclose(result["x"][1], patched[0], atol=2e-3)


def test_a_patch_of_dose_zero_samples_what_the_plain_model_does(llava):
    options = {"do_sample": True, "seed": 3, **in_words(llava, 6)}
    donors = llava.data.assign(prompt="A cat.")
    graph = Graph(Edit("llm.2", STEPS, ops.Patch(donors, dose=Sweep("dose", [0, 1]))))
    patched = llava.model.generate(graph, llava.data, **options)["text"]
    plain = llava.model.generate(Graph(), llava.data, **options)["text"]
    assert patched[:, 0].values.tolist() == plain.values.tolist() != patched[:, 1].values.tolist()


@pytest.mark.parametrize("name", families.DISCOVERED)
def test_a_discovered_model_has_gradients_of_long_answers_and_of_its_text(name):
    subject = shared(name)
    forms = [ids_of(subject, text)[:3] for text in (" zebra", " hydrant")]
    answer = Read("logits", tokens.last, ops.LogitDiff(*map(ops.Tokens, forms)))
    result = subject.model.run(Graph(answer=answer, x=Grad("llm.1", of="answer")), subject.data[0])
    expected = plain_gradient(
        subject, "llm.1", lambda: log_likelihood(subject, 0, forms[0]) - log_likelihood(subject, 0, forms[1])
    )
    np.testing.assert_allclose(result["x"][0], expected[: result["x"].sizes["token"]], atol=2e-3, rtol=1e-2)
    each = Read("logits", tokens.generated, ops.LogLikelihood())
    said = subject.model.generate(Graph(each=each), subject.data[0], **in_words(subject, 3))["each"][0]
    expected = log_likelihood(subject, 0, said["token_id"].values.tolist())
    assert float(said.sum()) == pytest.approx(expected.item(), abs=1e-3)


def forcing(subject, *texts):
    """Settings under which each row writes its own text, and then ends."""
    replies = [[*ids_of(subject, text), 2] for text in texts]
    prompts = subject.model.encode(subject.data[: len(texts)])["input_ids"].shape[1]

    def allowed(row, ids):
        return [replies[row][min(len(ids) - prompts, len(replies[row]) - 1)]]

    return {"data": subject.data[: len(texts)], "prefix_allowed_tokens_fn": allowed, "max_new_tokens": 12}


def test_a_written_word_has_all_its_tokens_and_only_as_a_whole_word(llava):
    zebra = tokens.word("zebra")
    graph = Graph(word=Read("llm.1", zebra, ops.Norm()), before=Read("llm.1", tokens.predicting(zebra), ops.Norm()))
    options = forcing(llava, " the zebra Yes", " the zebras")
    with pytest.raises(ValueError, match=r"sample 1.*wrote ' the zebras.*skip_empty=True"):
        llava.model.generate(graph, **options)
    result = llava.model.generate(graph, skip_empty=True, **options)
    assert list(result.left_out) == [1] and result["text"].values.tolist() == ["the zebra Yes"]
    assert "".join(result["word"]["token_text"][0].values).strip() == "zebra"
    assert (result["before"]["position"] == result["word"]["position"] - 1).all()


def test_a_word_that_only_some_points_write_is_nan_at_the_others_and_so_is_its_gradient(llava):
    dog, options = ids_of(llava, " dog")[0], in_words(llava, 3)
    toward_dog = llava.oracle.hf.lm_head.weight[dog].detach()
    graph = Graph(
        Edit("llm.norm", STEPS, ops.Add(toward_dog, Sweep("push", [-99, 99]))),
        said=Read("logits", tokens.word("dog") & tokens.generated, ops.LogLikelihood() >> ops.Sum()),
        where=Grad("llm.1", tokens.visual, ops.Norm() >> ops.Mean(), of="said"),
        last=Read("llm.1", tokens.last, ops.Norm()),
    )
    with pytest.raises(ValueError, match="skip_empty=True"):
        llava.model.generate(graph, llava.data, **options)
    result = llava.model.generate(graph, llava.data, skip_empty=True, **options)
    assert not result.left_out and result["last"].notnull().all()
    for name in ("said", "where"):
        assert result[name].notnull().values.tolist() == [[False, True]] * len(llava.data)


def test_the_least_likely_generated_token_can_be_the_final_one(llava):
    each = Read("logits", tokens.generated, ops.LogLikelihood())
    surprise = Read("logits", tokens.generated, ops.LogLikelihood() >> vs.op(lambda values: -values))
    chose = Read("llm.2", tokens.predicting(tokens.top(vs.Baseline(surprise), 1)), ops.Norm())
    result = llava.model.generate(Graph(each=each, chose=chose), llava.data, **in_words(llava, 2))
    least = result["each"]["position"].isel(token=result["each"].argmin("token"))
    assert result["chose"]["position"].values.ravel().tolist() == (least - 1).values.tolist()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Edit("llm.1", tokens.word("dog") & tokens.generated, ops.Zero()), "before a word is finished"),
        (Edit("llm.1", tokens.top(vs.Baseline(Read("llm.0", op=ops.Norm())), 1), ops.Zero()), "before the text"),
        (Edit("llm.1", STEPS, ops.Scale(vs.Baseline(SAID))), "before the text"),
    ],
)
def test_an_edit_cannot_go_by_what_is_written_after_it(idle, edit, message):
    with pytest.raises(ValueError, match=message):
        idle.model.generate(Graph(edit), idle.data)


def test_a_text_that_was_written_under_noise_cannot_be_read_under_other_noise(llava):
    def noisy(seeded):
        @vs.op
        def noise(hidden):
            generator = torch.Generator().manual_seed(0) if seeded else None
            return hidden.add_(torch.randn(hidden.shape, generator=generator))

        return Graph(Edit("llm.1", STEPS, noise), x=Read("llm.2", STEPS))

    with pytest.raises(ValueError, match="other numbers each time"):
        llava.model.generate(noisy(seeded=False) + Graph(said=SAID), llava.data, **in_words(llava))
    graph = noisy(seeded=True)
    decoded, replayed = (
        llava.model.generate(one, llava.data, **in_words(llava))["x"] for one in (graph, graph + Graph(said=SAID))
    )
    llava.assert_same(replayed, decoded)


def test_a_store_resumes_without_decoding_again(llava, tmp_path):
    graph = Graph(said=SAID, dog=Read("llm.1", tokens.word("dog") & tokens.generated, ops.Mean()))
    options = {"store": tmp_path / "run.zarr", "skip_empty": True, **in_words(llava, 8)}
    options["sequence_bias"] = [[ids_of(llava, " dog"), 1.5]]
    first = llava.model.generate(graph, llava.data, **options)
    with counted(llava) as seen:
        again = llava.model.generate(graph, llava.data, **options)
    assert not seen["llm"] and again.left_out == first.left_out
    assert_alike(again, first)
    stored = xr.open_zarr(tmp_path / "run.zarr", consolidated=False)
    assert stored["text"].values.tolist() == first["text"].values.tolist()


def test_an_edit_in_generate_mixes_the_attentions_own_values_with_and_without_the_cache():
    subject = shared("gemma3")
    graph = Graph(Edit("llm.1.pattern", STEPS, by_values(ops.VALUES)), x=Read("llm.3", STEPS))
    with mock.patch.object(subject.oracle.hf.config.text_config, "sliding_window", 5):
        cached, uncached = (
            subject.model.generate(graph, subject.data[0], use_cache=on, **in_words(subject)) for on in (True, False)
        )
        plain = subject.model.generate(Graph(x=graph.reads["x"]), subject.data[0], **in_words(subject))
    assert_alike(cached, uncached)
    subject.assert_different(cached["x"], plain["x"])


@vs.op
def by_values(pattern, values):
    return pattern * values.norm(dim=-1)[:, None]


def test_a_processors_output_has_long_answers_and_their_gradients(any_vlm):
    data = any_vlm.data[:2]
    graph = Graph(
        Edit("llm.0", STEPS, ops.Patch(any_vlm.model.encode(data[::-1]), dose=0.5)),
        answer=Read("logits", tokens.last, ops.LogitDiff("zebra", "the")),
    )
    for more in (Graph(), Graph(x=Grad("llm.1" if any_vlm.is_real else ["vision.1"], op=ops.Norm(), of="answer"))):
        batch, samples = (any_vlm.model.run(graph + more, given) for given in (any_vlm.model.encode(data), data))
        for name in samples:
            np.testing.assert_allclose(batch[name], samples[name], atol=2e-3, rtol=1e-3)


def test_many_answers_are_split_when_memory_runs_out():
    subject = shared("paligemma")
    graph = Graph(x=Read("logits", tokens.last, ops.LogProbs([f"zebra{letter}s" for letter in "abcdefgh"])))
    whole = subject.model.run(graph, subject.data[0])
    with memory_for(3, torch.OutOfMemoryError()):
        assert_alike(subject.model.run(graph, subject.data[0]), whole)


def test_an_answers_spellings_share_the_prompt_under_a_patch_and_a_gradient(llava):
    graph = Graph(
        Edit("llm.0", tokens.visual, ops.Patch(llava.data[1].assign(image=llava.data.cells("image")[0]), dose=0.5)),
        answer=Read("logits", tokens.last, ops.LogitDiff("zebra", "fire hydrant")),
        x=Grad("llm.1", tokens.visual, of="answer"),
    )
    with counted(llava) as seen:
        planned = llava.model.run(graph, llava.data[0])
    assert rows(seen["llm"]) == 4 + 1 and rows(seen["vision"]) == 3
    assert_alike(planned, llava.model.run(graph, llava.data[0], planner=False))


def test_explain_lists_the_runs_of_a_generation_and_does_not_decode(llava):
    blind = vs.Run(graph=Graph(Edit("projector", tokens.visual, ops.Zero())))
    graph = Graph(said=SAID, where=Grad("llm.1", of="said"), seen=Read("logits", STEPS, ops.KL(blind)))
    with counted(llava) as seen:
        text = llava.model.explain(graph, llava.data, max_new_tokens=5)
    assert not seen["llm"]
    assert "1. decode up to 5 tokens" in text and "the samples, under 1 edit" in text
    assert "2. with the generated tokens given, read 'said', 'where', 'seen'" in text
    assert "decode up to 32 tokens" in llava.model.explain(Graph(), llava.data, generate=True)


class Bar:
    """Stands in for a progress bar, and notes how full it is at each of the model's passes."""

    def __init__(self, title, total, shown, delay):
        self.total, self.n, self.steps = total, 0, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def update(self, ticks):
        self.n += ticks
        self.steps.append(self.n / self.total)


@pytest.mark.parametrize("generates", [False, True])
def test_one_bar_counts_every_run_of_a_call(llava, generates):
    norms = Read("llm.0", tokens.visual, ops.Norm())
    graph = Graph(
        Edit("llm.1", tokens.top(vs.Baseline(norms), 2), ops.Scale(Sweep("factor", [0, 2]))),
        answer=Read("logits", tokens.last, ops.LogProbs(["zebra", "fire hydrant"])),
    )
    bars = []
    with mock.patch.object(execution, "progress_bar", lambda *args: bars.append(Bar(*args)) or bars[-1]):
        if generates:
            llava.model.generate(graph, llava.data, batch_size=1, **in_words(llava))
        else:
            llava.model.run(graph, llava.data, batch_size=1)
    (bar,) = bars
    assert bar.steps[-1] == pytest.approx(1) and np.diff([0, *bar.steps]).max() < 0.2


def test_a_text_too_short_for_a_read_keeps_its_row_whatever_else_is_read(vlm, monkeypatch):
    monkeypatch.setitem(execution._MOST_TOGETHER, "given", 1)
    data = vs.Samples(image=[vlm.data.pictures(0)[0]] * 6, prompt=["A cat.", "Yes", "No dog", "the", "cat", "dog"])
    settings = in_words(vlm)
    firsts = vlm.model.generate(Graph(), data, **settings | {"max_new_tokens": 1})["text"].values.tolist()
    settings["eos_token_id"] = ids_of(vlm, f" {firsts[0]}")
    size = Read("llm.1", tokens.generated, ops.Mean() >> ops.Norm())
    alone = vlm.model.generate(Graph(size=size), data, **settings)["size"]
    assert 0 < alone.isnull().sum() < len(data)
    np.testing.assert_allclose(vlm.model.generate(Graph(size=size, said=SAID), data, **settings)["size"], alone, 1e-4)


def test_a_bias_of_sequences_can_be_a_dict(vlm):
    (cat,) = ids_of(vlm, " cat")
    texts = vlm.model.generate(Graph(), vlm.data, max_new_tokens=1, sequence_bias={(cat,): 100.0})["text"]
    assert set(texts.values) == {"cat"}


@pytest.mark.parametrize("count", [1, 3, 4])
def test_a_ref_with_a_value_for_each_head_goes_to_that_head_at_every_token(vlm, count):
    where = tokens.after(tokens.at(-count - 1))
    means = Read("llm.1.heads", tokens.visual, ops.Mean())
    sizes = Read("llm.1.heads", tokens.visual, ops.Mean() >> ops.Norm())
    edits = [Edit("llm.2.heads", where, op) for op in (ops.Replace(vs.Ref("means")), ops.Scale(vs.Ref("sizes")))]
    results = vlm.model.run(Graph(*edits, means=means, sizes=sizes, edited=Read("llm.2.heads", where)), vlm.data)
    expected = (results["means"] * results["sizes"]).values[:, :, None].repeat(count, 2)
    np.testing.assert_allclose(results["edited"], expected, atol=1e-5)
