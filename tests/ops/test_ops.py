"""The ops' algebra, as seeded properties over random shapes, judged by NumPy and SciPy."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch
from jaxtyping import TypeCheckError
from torch.testing import assert_close

import vlmscope as vs
from vlmscope import ops
from vlmscope.ops import kernels


@pytest.fixture(params=range(12))
def case(request):
    rng = np.random.default_rng(request.param)
    d, batch = int(rng.integers(4, 20)), rng.integers(1, 5, size=rng.integers(1, 4)).tolist()

    def draw(*shape):
        return torch.from_numpy(rng.normal(size=shape))

    span = draw(int(rng.integers(1, 4)), d) * 10.0 ** rng.integers(-3, 4)
    return SimpleNamespace(
        h=draw(*batch, d), other=draw(*batch, d), v=draw(d), span=span, a=rng.normal(), b=rng.normal()
    )


def test_projection_leaves_the_least_squares_residual(case):
    h = case.h.flatten(0, -2).numpy()
    fitted = scipy.linalg.lstsq(case.span.numpy().T, h.T)[0].T @ case.span.numpy()
    assert_close(ops.ProjectOut(case.span)(case.h).flatten(0, -2).numpy(), h - fitted)


def test_projection_is_idempotent_and_linear_in_its_dose(case):
    full = ops.ProjectOut(case.span)
    assert_close((full >> full)(case.h), full(case.h))
    assert_close(ops.ProjectOut(case.span, dose=case.a)(case.h), case.h + case.a * (full(case.h) - case.h))
    assert_close(ops.ProjectOut(case.span, dose=2)(case.h).norm(dim=-1), case.h.norm(dim=-1))


def test_projection_depends_only_on_the_span(case):
    redundant = torch.cat([-3 * case.span, case.span.sum(0, keepdim=True)]).float()
    assert_close(ops.ProjectOut(redundant)(case.h), ops.ProjectOut(case.span)(case.h), atol=1e-4, rtol=0)


def test_a_centred_projection_moves_the_coordinate_to_the_centre(case):
    moved = ops.ProjectOut(case.span, center=case.v)(case.h)
    assert_close(moved @ case.span.T, (case.v @ case.span.T).expand(*case.h.shape[:-1], -1))


def test_a_directional_patch_takes_that_part_from_the_donor_and_keeps_the_rest(case):
    patched = ops.Patch(case.other, case.span)(case.h)
    rest = torch.from_numpy(scipy.linalg.null_space(case.span.numpy()))
    assert_close(patched @ case.span.T, case.other @ case.span.T)
    assert_close(patched @ rest, case.h @ rest)


def test_a_whole_patch_interpolates(case):
    assert torch.equal(ops.Patch(case.other)(case.h), case.other)
    assert_close(ops.Patch(case.other, dose=case.a)(case.h), (1 - case.a) * case.h + case.a * case.other)


def test_additions_compose(case):
    assert_close((ops.Add(case.v, case.a) >> ops.Add(case.v, case.b))(case.h), case.h + (case.a + case.b) * case.v)


def test_pooling_commutes_with_affine_ops(case):
    edit = ops.ProjectOut(case.span, dose=case.a, center=case.v)
    assert_close((edit >> ops.Mean())(case.h), edit(case.h.mean(-2)))
    assert_close((ops.Dot(case.v) >> ops.Mean())(case.h), (ops.Mean() >> ops.Dot(case.v))(case.h))


def test_readouts_match_numpy(case):
    h = case.h.numpy()
    assert_close(ops.Norm()(case.h).numpy(), np.linalg.norm(h, axis=-1))
    assert_close(ops.Dot(case.span.numpy())(case.h).numpy(), h @ case.span.numpy().T)
    assert_close(ops.TopK(2)(case.h).numpy(), -np.sort(-h)[..., :2])
    assert_close(ops.Reduce("... t d -> ... d", "max")(case.h).numpy(), h.max(-2))
    assert_close(ops.Rearrange("... t d -> ... d t")(case.h).numpy(), h.swapaxes(-1, -2))
    assert_close(ops.Einsum("... d, d -> ...", case.v)(case.h).numpy(), h @ case.v.numpy())


def test_an_answer_adds_the_probabilities_of_its_tokens(case):
    p = scipy.special.softmax(case.h.numpy(), axis=-1)
    assert_close(ops.LogitDiff([0, 2], 1)(case.h).numpy(), np.log((p[..., 0] + p[..., 2]) / p[..., 1]))
    assert_close(ops.LogProbs([3, [0, 1]])(case.h).numpy(), np.log(np.stack([p[..., 3], p[..., :2].sum(-1)], -1)))


def test_overwriting(case):
    assert not ops.Zero()(case.h).any()
    assert torch.equal(ops.Replace(case.v)(case.h), case.v.expand_as(case.h))


def test_an_affine_eraser_and_its_function_agree(case):
    read, write = case.span, torch.linalg.pinv(case.span)
    eraser = SimpleNamespace(proj_left=write, proj_right=read, bias=case.v)
    expected = ops.ProjectOut(case.span, center=case.v)(case.h)
    assert_close(ops.Erase(eraser)(case.h), expected)
    assert_close(ops.Erase(lambda h: h - (h - case.v) @ read.T @ write.T)(case.h), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_ops_compute_in_float32_and_return_the_activations_dtype(case, dtype):
    chain, h = ops.ProjectOut(case.span) >> ops.Add(case.v) >> ops.Mean(), case.h.to(dtype)
    before = h.clone()
    assert torch.equal(chain(h), chain(h.float()).to(dtype))
    assert torch.equal(h, before)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("causal", [False, True])
def test_spectra_match_a_dense_solver(seed, causal):
    scores = 3 * torch.randn(2, 3, 9, 9, generator=torch.Generator().manual_seed(seed))
    pattern = (scores + torch.full((9, 9), -torch.inf).triu(1) if causal else scores).softmax(-1)
    moduli = -np.sort(-np.abs([[*map(scipy.linalg.eigvals, own)] for own in pattern.double().numpy()]))
    np.testing.assert_allclose(ops.Spectrum(4)(pattern), moduli[..., :4], atol=1e-5)
    np.testing.assert_allclose(ops.SpectralGap()(pattern), 1 - moduli[..., 1], atol=1e-5)


def test_a_rotation_has_no_gap_though_its_eigenvalues_are_complex():
    cycle = torch.eye(3).roll(1, 0)
    assert_close(ops.Spectrum(4)(cycle), torch.tensor([1, 1, 1, torch.nan]), equal_nan=True)
    assert abs(ops.SpectralGap()(cycle)) < 1e-6


def test_an_op_keeps_its_own_copy_of_its_arguments():
    vector = torch.ones(3)
    op = ops.Add(vector)
    vector.zero_()
    assert op(torch.zeros(3)).tolist() == [1, 1, 1]


def test_a_users_function_is_an_op():
    @vs.op
    def double(hidden):
        return 2 * hidden

    @vs.op
    def shift(hidden, by, times=1):
        return hidden + times * by

    h = torch.arange(6.0).reshape(2, 3)
    assert torch.equal(double(h), 2 * h)
    assert torch.equal((double >> shift(np.ones(3), times=2) >> double() >> ops.Mean())(h), (4 * h + 4).mean(0))
    with pytest.raises(TypeError, match=r"shift.*missing a required argument: 'by'"):
        shift(times=2)


def test_shapes_are_enforced_in_these_tests():
    with pytest.raises(TypeCheckError):
        kernels.component(torch.ones(2, 3), torch.ones(1, 4))
