"""Spectra against a dense solver, and each trap in the maths of attention as a Markov chain."""

from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
import transformers

import vlmscope as vs
from support import tiny
from support.subjects import SMOLVLM, shared
from vlmscope import Edit, Graph, Read, Sweep, ops, studies, tokens
from vlmscope.ops import mixing

N = 300


def attention(mask=None, sharpness=3.0, seed=0, side=N):
    """Of low-rank scores, as a head's are."""
    q, k = torch.randn(2, 3, side, 8, generator=torch.Generator().manual_seed(seed))
    scores = sharpness * q @ k.mT / 8**0.5
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)


def dense(pattern, k):
    return torch.linalg.eigvals(pattern.double()).abs().topk(k).values.float()


CAUSAL = torch.ones(N, N, dtype=torch.bool).tril()
WINDOWS = torch.block_diag(torch.ones(200, 200), torch.ones(60, 60), torch.ones(40, 40)).bool()
MIXED = torch.randperm(N, generator=torch.Generator().manual_seed(0))
NEARBY = (-(torch.arange(N)[:, None] - torch.arange(N)).abs() / 20.0).softmax(-1)
MATRICES = {
    "diffuse": attention(sharpness=1),
    "sharp": attention(sharpness=12),
    "causal": attention(CAUSAL),
    "prefix": attention(CAUSAL | (torch.arange(N) < 250)),
    "windows": attention(WINDOWS),
    "shuffled windows, where 1 is repeated": attention(WINDOWS)[:, MIXED][..., MIXED],
    "windows that barely leak": attention(WINDOWS) * (1 - 1e-6) + 1e-6 / N,
    "local": 0.99 * NEARBY + 0.01 * attention(),
    "uniform": torch.full((N, N), 1 / N),
    "a cycle": 0.9 * torch.eye(N).roll(1, 0) + 0.1 / N,
    "the previous token, ill-conditioned": 0.99 * torch.eye(N)[torch.arange(-1, N - 1).clamp_min(0)]
    + 0.01 * attention(),
    "rows that do not sum to 1": attention()[:, :200, :200],
}


@pytest.mark.parametrize("name", MATRICES)
def test_the_largest_moduli_equal_a_dense_solvers(name):
    state, expected = torch.get_rng_state(), dense(MATRICES[name], 4)
    for k in (1, 2, 4):
        torch.testing.assert_close(ops.Spectrum(k)(MATRICES[name]), expected[..., :k], atol=1e-4, rtol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["sharp", "causal", "prefix", "windows", "local"])
def test_structure_and_iteration_spare_the_dense_solver_every_large_matrix(name):
    with mock.patch("numpy.linalg.eigvals", wraps=np.linalg.eigvals) as solver:
        ops.SpectralGap()(MATRICES[name])
    assert all(len(call.args[0]) <= 60 for call in solver.call_args_list)


def test_eigenvalues_are_complex_and_go_by_modulus_so_a_symmetric_solver_would_be_wrong():
    pattern = MATRICES["sharp"]
    assert (torch.linalg.eigvals(pattern).imag.abs() > 1e-3).float().mean() > 0.1
    assert (torch.linalg.eigvalsh(pattern).abs().topk(2).values - ops.Spectrum(2)(pattern)).abs().max() > 0.05


def test_a_causal_gap_is_blind_to_all_but_the_diagonal_and_the_other_measures_are_not():
    pattern = attention(CAUSAL)
    on_first = torch.diag_embed(diagonal := pattern.diagonal(dim1=1, dim2=2))
    on_first[..., 0] += 1 - diagonal
    torch.testing.assert_close(ops.SpectralGap()(on_first), 1 - diagonal[:, 1:].amax(-1))
    torch.testing.assert_close(ops.SpectralGap()(on_first), ops.SpectralGap()(pattern))
    for op in (ops.SingularValues(1), ops.EffectiveRank(), ops.Entropy() >> ops.Mean()):
        assert (op(on_first) - op(pattern)).abs().min() > 0.5


def test_the_other_measures_equal_scipys():
    pattern = attention(side=20)[0]
    singular = scipy.linalg.svdvals(pattern)
    np.testing.assert_allclose(ops.SingularValues(3)(pattern), singular[:3], rtol=1e-4)
    np.testing.assert_allclose(ops.EffectiveRank()(pattern), np.exp(scipy.stats.entropy(singular)), rtol=1e-4)
    np.testing.assert_allclose(ops.Entropy()(pattern), scipy.stats.entropy(pattern, axis=-1), rtol=1e-4)


@pytest.mark.parametrize("name", ["diffuse", "causal", "prefix", "windows"])
def test_the_stationary_distribution_is_where_a_long_walk_ends(name):
    walk = MATRICES[name].double()
    for _ in range(40):
        walk = torch.nn.functional.normalize(walk @ walk, p=1, dim=-1)
    torch.testing.assert_close(ops.Stationary()(MATRICES[name]), walk.mean(-2).float(), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="rows that sum to 1"):
        ops.Stationary()(MATRICES["rows that do not sum to 1"])


def test_the_principal_component_is_an_oblique_projection_that_takes_only_the_first_eigenvalue():
    pattern = MATRICES["diffuse"]
    kept, removed = ops.KeepPrincipal()(pattern), ops.RemovePrincipal()(pattern)
    torch.testing.assert_close(kept + removed, pattern)
    torch.testing.assert_close(kept @ pattern, kept)
    torch.testing.assert_close(dense(removed, 3), dense(pattern, 4)[:, 1:], atol=1e-4, rtol=0)
    assert (kept - 1 / N).abs().max() > 0.3 / N
    assert torch.equal(ops.KeepPrincipal(0)(pattern), pattern)
    assert not ops.KeepPrincipal()(MATRICES["causal"]).triu(1).any()


def test_tokens_that_attend_only_among_themselves_keep_their_share_and_leak_to_no_earlier_token():
    pattern = torch.tensor([[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0, 0, 1, 0], [0.25, 0, 0.25, 0.5]])
    torch.testing.assert_close(ops.Stationary()(pattern), torch.tensor([2.5, 0, 1.5, 0]) / 4)
    torch.testing.assert_close(ops.KeepPrincipal()(pattern), torch.linalg.matrix_power(pattern, 64))


def test_the_cosine_of_row_norms_is_high_with_no_attention_at_all():
    values = torch.randn(N, 64, generator=torch.Generator().manual_seed(0))
    unmixed, uniform = (
        dict(zip(mixing.ALIGNMENTS, mixing.alignment(matrix, values).tolist(), strict=True))
        for matrix in (torch.eye(N), MATRICES["uniform"])
    )
    assert unmixed["row norms of output"] > 0.98 and unmixed["mean share of output"] < 0.1
    assert uniform["principal of output"] == pytest.approx(1, abs=1e-4) and uniform["principal of values"] < 0.1


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "vit"])
def test_alignment_and_the_edit_equal_what_hooks_give_for_the_heads_outputs(name):
    """With the identity for attention, the heads' outputs are the values."""
    subject = shared(name)
    site, data = subject.site, subject.data[:2]
    pattern = Read(f"{site}.pattern", tokens.all, ops.Alignment(), heads=[2, 0])
    kept = Edit(f"{site}.pattern", tokens.all, ops.KeepPrincipal(Sweep("dose", [0, 1])))
    found = subject.model.run(Graph(kept, alignment=pattern, heads=Read(f"{site}.heads")), data)
    for row in range(2):
        seen = subject.oracle.record(subject.inputs(row), f"{site}.pattern", f"{site}.heads")
        with subject.oracle.hook(f"{site}.pattern", lambda a: torch.eye(a.shape[-1]).expand_as(a)):
            values = subject.oracle.record(subject.inputs(row), f"{site}.heads")[f"{site}.heads"][0][:, 0]
        walk = seen[f"{site}.pattern"][0][0].double()
        principal = torch.linalg.matrix_power(walk / walk.sum(-1, keepdim=True), 2**20).float() @ values
        subject.assert_same(found["heads"][row, 1].dropna("token"), principal)
        for part, x in [("output", seen[f"{site}.heads"][0][:, 0]), ("values", values)]:
            expected = {
                "row norms": x.norm(dim=-1).sum(-1) / x.norm(dim=(1, 2)) / x.shape[1] ** 0.5,
                "mean share": x.mean(1).norm(dim=-1) * x.shape[1] ** 0.5 / x.norm(dim=(1, 2)),
                "principal": (x * principal).sum((1, 2)) / x.norm(dim=(1, 2)) / principal.norm(dim=(1, 2)),
            }
            for measure, value in expected.items():
                np.testing.assert_allclose(
                    found["alignment"][row, 0].sel(feature=f"{measure} of {part}"), value[[2, 0]], atol=1e-3
                )


def test_the_values_are_refused_where_there_are_none(idle):
    with pytest.raises(ValueError, match="VALUES exists only"):
        idle.model.run(Graph(x=Read("llm.1", tokens.all, ops.Dot(ops.VALUES))), idle.data)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "paligemma", "mllama", "vit"])
def test_the_study_measures_each_head_and_the_mean_head_and_draws_its_figures(name):
    subject = shared(name)
    tower, data = subject.site[:-2], subject.data[:2]
    found = studies.attention_spectra(subject.model, data)
    patterns = [
        subject.oracle.record(subject.inputs(row), f"{tower}.1.pattern")[f"{tower}.1.pattern"][0][0] for row in (0, 1)
    ]
    of_heads, of_mean = (
        np.mean([1 - dense(p if each else p.mean(0), 2)[..., 1].mean() for p in patterns]) for each in (1, 0)
    )
    assert found.curve(tower, "gap", "mean of the heads")["value"][1] == pytest.approx(of_heads, abs=1e-4)
    assert found.curve(tower, "gap")["value"][1] == pytest.approx(of_mean, abs=1e-4)
    assert abs(of_heads - of_mean) > 1e-3
    if name == "idefics3":
        setter = found.gap_tokens().query("sample == 0 and site == 'llm.1.pattern'")["position"].item()
        assert setter == 1 + patterns[0].mean(0).diagonal()[1:].argmax()
        visual = subject.model.token_table("llm.0", data[0])["kind"].values == "visual"
        mass = found.measures["llm", "mean head"]["mass on the image"][0, 1]
        assert mass == pytest.approx(patterns[0].mean(0)[:, visual].sum(-1).mean().item(), abs=1e-5)
    assert "cosine" in found.sentence and found.summary()
    for plot in (found.plot_maps, found.plot_stationary) if name != "vit" else (found.plot, found.plot_alignment):
        assert plot().axes


def test_the_gap_shrinks_where_attention_sharpens_with_depth():
    def trend(sharpness):
        config = transformers.ViTConfig(**tiny.PATCHES | {"num_hidden_layers": 8})
        hf = tiny.randomised(transformers.ViTModel, config, 0)
        for block, factor in zip(hf.layers, sharpness, strict=True):
            block.attention.q_proj.weight.data *= factor
            block.attention.k_proj.load_state_dict(block.attention.q_proj.state_dict())
        return studies.attention_spectra(vs.wrap(hf, tiny.vit()[1]), shared("vit").data).trend("vision")

    rising = np.geomspace(0.3, 3, 8)
    assert trend(rising).value < -0.01 < 0.01 < trend(rising[::-1]).value


@pytest.mark.real
def test_spectra_of_real_attention_at_full_size_equal_a_dense_solvers():
    model = vs.load(SMOLVLM, device="cpu", processor_kwargs={"do_image_splitting": False})
    sites, heads = ["vision.0.pattern", "vision.2.pattern"], [1, 7]
    graph = Graph(whole=Read(sites, heads=heads), top=Read(sites, tokens.all, ops.Spectrum(3), heads=heads))
    found = model.run(graph, vs.scenes.pedestrians(1)[1])
    assert found["whole"].shape[-1] == 1024
    np.testing.assert_allclose(found["top"], dense(torch.tensor(found["whole"].values), 3), atol=1e-4)
