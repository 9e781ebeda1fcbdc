"""Every fitter and study, with its defaults, on data whose labels can be told only by a leak."""

from unittest import mock

import numpy as np
import pytest
import torch
import xarray as xr
from PIL import ImageEnhance

import vlmscope as vs
from support.oracle import picture
from support.subjects import shared
from vlmscope import ops, studies
from vlmscope.fit.rows import Rows

FAMILY = np.arange(60).repeat(4)
COINS = np.random.default_rng(0).integers(0, 2, 60)[FAMILY]
SPLIT = np.array(["Training", "train", "dev", "test", "TEST"] * 12)[FAMILY]


def near_copies(**columns):
    """Four of each of 60 random vectors, whose labels are coin tosses."""
    rng = np.random.default_rng(1)
    values = rng.normal(size=(60, 100))[FAMILY] + 0.01 * rng.normal(size=(240, 100))
    coords = {name: ("sample", cells) for name, cells in ({"label": COINS} | columns).items()}
    return xr.DataArray(values, dims=["sample", "feature"], coords=coords)


def accuracy(scores):
    return scores.set_index("metric").loc["accuracy"]


FITTERS = [lambda acts, **options: vs.fit_probes(acts, "label", **options).scores]
FITTERS.append(lambda acts, **options: vs.mlp_scores(acts, "label", **options))


@pytest.mark.parametrize("fit", FITTERS, ids=["linear", "mlp"])
@pytest.mark.parametrize("name", ["twin", "Group", "group_", "picture_id", "split"])
def test_coin_tosses_are_not_readable_by_default(fit, name):
    acts = near_copies(**{name: SPLIT if name == "split" else FAMILY.astype(str)})
    assert accuracy(fit(acts))["value"] < 0.72
    assert accuracy(fit(acts, split=False, groups="sample"))["value"] > 0.85


def test_ties_add_up_and_empty_cells_tie_nothing():
    acts = near_copies(
        twin=np.where(FAMILY < 30, FAMILY, np.nan), town=np.where(FAMILY < 30, 99 + np.arange(240), FAMILY)
    )
    split = np.array(vs.fit_probes(acts, "label", groups="town", shuffles=0).split).reshape(60, 4)
    assert (split == split[:, :1]).all() and len(set(split[30:, 0])) == 3


def test_a_group_column_that_is_the_target_ties_nothing():
    assert vs.fit_probes(near_copies(group=COINS), "group", shuffles=0).classes == (0, 1)


@pytest.mark.parametrize(
    "fit",
    [
        lambda acts: vs.fit_probes(acts, "label", shuffles=0).direction(),
        lambda acts: vs.fit_eraser(acts, "label"),
        lambda acts: vs.fit_eraser(acts, "label", method="mean"),
        lambda acts: vs.reading_vector(acts, acts * 0.5),
    ],
)
def test_rows_marked_test_do_not_touch_a_fit(fit):
    acts = near_copies(split=SPLIT)
    assert fit(acts.where(np.char.lower(SPLIT)[:, None] != "test", 7 * acts + 3)) == fit(acts)
    with pytest.raises(ValueError, match="split=False"):
        fit(near_copies(split=["test"] * 240))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fitters_take_16_bit_tensors_that_hold_a_gradient(dtype):
    acts, labels = torch.tensor(near_copies().values).to(dtype).requires_grad_(), torch.tensor(COINS).to(dtype)
    plain = acts.detach().float().numpy()
    assert vs.fit_probes(acts, labels, shuffles=0) == vs.fit_probes(plain, COINS.astype(float), shuffles=0)
    assert vs.fit_eraser(acts, labels) == vs.fit_eraser(plain, COINS)
    assert vs.mlp_scores(acts, labels).equals(vs.mlp_scores(plain, COINS))
    assert vs.reading_vector(acts[:9], acts[9:18]) == vs.reading_vector(plain[:9], plain[9:18])


def test_many_whole_numbers_are_classes_or_amounts_by_name_or_else_refused():
    ids = np.arange(240) % 12
    acts = near_copies(class_id=ids, distance=ids, species=ids, serial=np.arange(240))
    tasks = {name: vs.fit_probes(acts, name, shuffles=0).task for name in ("class_id", "distance", "serial")}
    assert tasks == {"class_id": "multiclass", "distance": "regression", "serial": "regression"}
    for target in ("species", ids):
        with pytest.raises(ValueError, match=r"12 different whole numbers.*task="):
            vs.fit_probes(acts, target)
        assert len(vs.fit_probes(acts, target, task="classification", shuffles=0).classes) == 12


def twins(**columns):
    """Two slightly different copies of each of 20 pictures, whose labels are coin tosses."""
    images = [ImageEnhance.Brightness(picture(32, 32, n)).enhance(level) for n in range(20) for level in (1, 1.02)]
    masks = [np.random.default_rng(n).random((2, 2)) < 0.5 for n in range(20) for _ in range(2)]
    label = np.array(["no", "yes"])[np.arange(20) % 2].repeat(2)
    return vs.Samples(image=images, prompt="Is this bright?", label=label, mask=masks, **columns)


PAIR, MARKED = np.arange(20).repeat(2), np.array(["train"] * 20 + ["val"] * 8 + ["test"] * 12)
STUDIES = {
    "layer_profile": studies.layer_profile,
    "concept_flow": lambda model, data: studies.concept_flow(model, data).scores,
    "concept_study": studies.concept_study,
    "principal_ablation": studies.principal_ablation,
    "dense_profile": lambda model, data: studies.dense_profile(model, data, "mask"),
}


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.slow
def test_every_fit_in_a_study_follows_the_datas_columns(name):
    model, begin, fits = shared("vit").model, Rows.__init__, []

    def noting(rows, *args, **kwargs):
        begin(rows, *args, **kwargs)
        fits.append(rows)

    with mock.patch.object(Rows, "__init__", noting):
        STUDIES[name](model, twins(twin=PAIR))
        assert fits and all((rows.sides[::2] == rows.sides[1::2]).all() and len(set(rows.units)) == 20 for rows in fits)
        fits.clear()
        STUDIES[name](model, twins(split=MARKED))
        assert fits and all((rows.sides == MARKED).all() for rows in fits)


def test_reading_vectors_are_tested_on_whole_test_groups():
    model, data = shared("vit").model, twins(group=PAIR, split=MARKED)
    assert studies.reading_vectors(model, data, data.assign(image=data.cells("image")[::-1])).test_groups == 6


@pytest.mark.parametrize("columns", [{"twin": PAIR}, {"twin": PAIR, "split": MARKED}], ids=["made", "marked"])
def test_interventions_take_only_held_out_rows_and_count_twins_once(columns):
    model, data = shared("idefics3").model, twins(**columns)
    profile = studies.layer_profile(model, data)
    test = np.array(profile.probes.split) == "test"
    arguments = profile.probes, "llm.0", profile.reads["acts"], ops.LogitDiff("Yes", "No")
    dose = studies.dose_response(model, data, *arguments, controls=2)
    assert (dose.samples, dose.groups) == (test.sum(), test.sum() // 2)
    decay = studies.patch_decay(model, data, *arguments[:2])
    assert decay.pairs == test.sum() // 2 and decay.p == 1
    with pytest.raises(ValueError, match="Every row of the data is a training sample"):
        studies.patch_decay(model, data[np.array(profile.probes.split) == "train"], *arguments[:2])
