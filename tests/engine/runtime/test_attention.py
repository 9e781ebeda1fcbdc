"""Patterns in chunks, in 16 bits and under flash attention."""

import inspect
import runpy
import textwrap

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.llama.modeling_llama import LlamaAttention

import vlmscope as vs
from support import tiny
from support.flash import flash_attention
from support.planning import assert_alike
from support.subjects import build, shared
from vlmscope import Edit, Graph, Read, Ref, ops, tokens
from vlmscope.check import check
from vlmscope.engine.plan import jobs, strategy

ANSWER = Read("logits", tokens.last)
OPS = {
    "whole": None,
    "entropy": ops.Entropy() >> ops.Mean(),
    "gap": ops.MeanHead() >> ops.SpectralGap(),
    "spectrum": ops.Rearrange("... -> ...") >> ops.Spectrum(2),
    "alignment": ops.Alignment(),
    "sums": ops.Reduce("head query key -> query head", "max"),
    "received": ops.Reduce("head query key -> key", "mean"),
    "own": vs.op(lambda pattern: pattern.square().sum(-2), axes="head feature", across="token feature"),
}


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_chunks_give_what_the_whole_pattern_gives(name, monkeypatch):
    subject = shared(name)
    reads = {
        f"{s} {key}": Read(f"{s}.pattern", tokens.all, op) for key, op in OPS.items() for s in ("vision.2", "llm.2")
    }
    graph = Graph(
        Edit("vision.0.pattern", tokens.visual, ops.Zero(), heads=1),
        Edit("llm.1.scores", tokens.text, ops.Replace(-9.0), keys=tokens.visual),
        **reads,
        top=Read("llm.0.pattern", tokens.after(tokens.visual), ops.TopK(2), heads=[3, 0]),
        scores=Read("llm.0.scores", tokens.text, keys=tokens.visual),
        change=Read("llm.3.pattern", tokens.text, ops.Mean() >> ops.Add(Ref("mean"), -1)),
        mean=Read("llm.2.pattern", tokens.text, ops.Mean()),
        answer=ANSWER,
    )
    whole = subject.model.run(graph, subject.data[:2])
    monkeypatch.setattr(jobs, "ATTENTION_CHUNK", 800)
    assert_alike(subject.model.run(graph, subject.data[:2]), whole)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        held = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and not leaf.is_meta)
        self.size = max([self.size, *(leaf.untyped_storage().nbytes() // 4 for leaf in held)])
        return result


@pytest.mark.parametrize(
    ("nodes", "matrices"),
    [
        (Graph(x=Read("llm.0.pattern", tokens.last)), 0.1),
        (Graph(x=Read("llm.0.pattern", tokens.all, ops.Entropy())), 0.2),
        (Graph(Edit("llm.0.pattern", tokens.all, ops.Zero(), keys=tokens.at(0)), x=Read("llm.0", tokens.last)), 0.2),
        (Graph(x=Read("llm.0.pattern", tokens.all, ops.SpectralGap())), 1),
        (Graph(x=Read("llm.0.pattern", tokens.all, ops.MeanHead() >> ops.SpectralGap())), 1),
    ],
)
def test_no_tensor_is_as_large_as_all_the_heads_matrices(llava, nodes, matrices, monkeypatch):
    data = vs.Samples(prompt=" cat" * 600)
    monkeypatch.setattr(jobs, "ATTENTION_CHUNK", 50_000)
    with Largest() as largest:
        llava.model.run(nodes, data, planner=False)
    assert 600 * 32 < largest.size <= matrices * len(llava.model.token_table("llm.0", data)) ** 2


def sharpened(dtype, factor):
    hf, processor = tiny.llava()
    for projection in (
        hf.model.language_model.layers[1].self_attn.q_proj,
        hf.model.language_model.layers[1].self_attn.k_proj,
    ):
        projection.weight.data *= factor
    return vs.wrap(hf.to(dtype), processor)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 8), (torch.float16, 300)])
def test_large_scores_in_16_bits_give_the_pattern_of_exact_arithmetic(dtype, factor):
    reads = {part: Read(f"llm.1.{part}") for part in ("q", "k", "pattern")}
    found = sharpened(dtype, factor).run(Graph(**reads), vs.Samples(prompt="Describe the cat and the dog."))
    q, k = (torch.tensor(found[part].values[0]).double() for part in "qk")
    scores = q @ k.repeat_interleave(2, 0).mT / 8**0.5
    assert scores.abs().max() > factor**2
    expected = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1)
    np.testing.assert_allclose(found["pattern"][0], expected, atol=5e-3)


def test_a_pattern_that_overflows_is_an_error():
    with pytest.raises(ValueError, match="overflows in float16"):
        sharpened(torch.float16, 6e4).run(Graph(x=Read("llm.1.pattern", tokens.last)), vs.Samples(prompt="A cat."))


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "mistral3", "idefics2"])
def test_flash_attention_gives_the_patterns_and_edits_of_sdpa(name):
    subject, steps = build(name), tokens.last | tokens.generated
    for layer in subject.model.hf_model.get_submodule(subject.case.paths["llm"].blocks) if name == "mistral3" else ():
        layer.self_attn.config.sliding_window = 12
    graph = Graph(
        Edit("vision.0.pattern", tokens.left(), ops.Zero(), heads=1),
        Edit("vision.0.v", tokens.right(), ops.Zero(), heads=2),
        Edit("llm.1.scores", steps, ops.Zero()),
        seen=Read("vision.1.pattern"),
        asked=Read("llm.2.pattern", tokens.text | tokens.generated),
        answer=Read("logits", steps),
    )
    expected = subject.model.generate(graph, subject.data, max_new_tokens=3)
    with flash_attention(subject.model.hf_model):
        assert_alike(subject.model.generate(graph, subject.data, max_new_tokens=3), expected)
        assert name != "qwen2_5_vl" or [verdict.passed for verdict in check(subject.model)] == [True] * 8


def rename_kernel_variable(folder, monkeypatch):
    """Give Llama's attention the forward of a transformers that has another name for one local variable."""
    source = textwrap.dedent(inspect.getsource(LlamaAttention.forward)).replace("attention_interface", "attend")
    (folder / "renamed.py").write_text(source)
    namespace = runpy.run_path(folder / "renamed.py", vars(inspect.getmodule(LlamaAttention)))
    monkeypatch.setattr(LlamaAttention, "forward", namespace["forward"])
    monkeypatch.setattr(strategy, "is_hooked_or_patched", lambda module: False)


def test_sites_inside_attention_do_not_depend_on_a_variables_name(tmp_path, monkeypatch):
    subject = build("llava")
    graph = Graph(
        Edit("llm.0.v", tokens.visual, ops.Scale(0.5)),
        Edit("llm.1.pattern", tokens.last, ops.Zero(), keys=tokens.visual),
        pattern=Read("llm.2.pattern", tokens.last),
        answer=ANSWER,
    )
    expected = subject.model.run(graph, subject.data)
    subject.assert_different(expected["answer"], subject.plain())

    rename_kernel_variable(tmp_path, monkeypatch)
    assert_alike(vs.wrap(*tiny.llava()).run(graph, subject.data), expected)


def test_check_names_the_variable_that_eager_attention_lacks(tmp_path, monkeypatch):
    rename_kernel_variable(tmp_path, monkeypatch)
    hf, processor = tiny.llava()
    hf.set_attn_implementation("eager")
    verdict = next(verdict for verdict in check(vs.wrap(hf, processor)) if "rows sum" in verdict.name)
    assert verdict.passed is False and "'attention_interface'" in verdict.detail
