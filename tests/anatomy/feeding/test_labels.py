"""Per-pixel maps as labels of tokens, and the probes and erasers that are fitted to them."""

import numpy as np
import pytest
import torch
from einops import reduce
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

import vlmscope as vs
from support import families, tiny
from support.oracle import picture
from support.subjects import shared
from vlmscope import Edit, Graph, Read, Sweep, ops, tokens

RNG = np.random.default_rng(0)


def labelled(encoder, values, column="map", **options):
    """The tiny ViT has 4 x 4 patches of 8 pixels."""
    data = vs.Samples(image=[picture(32, 32, 0)], **{column: [values]})
    return encoder.model.token_labels("vision.0", data, column, **options).values.reshape(4, 4)


def by_patch(values, how):
    return reduce(values, "(r y) (c x) -> r c", how, y=8, x=8)


def test_each_reduction_equals_the_same_over_a_grid_of_patches(encoder):
    sparse, amounts = RNG.random((32, 32)) < 0.01, RNG.random((32, 32))
    classes = RNG.choice([0, 3, 7], (32, 32))
    np.testing.assert_array_equal(labelled(encoder, sparse), by_patch(sparse, "any"))
    np.testing.assert_allclose(labelled(encoder, amounts, reduce="mean"), by_patch(amounts, "mean"))
    counts = np.stack([by_patch(classes == c, "sum") for c in (0, 3, 7)])
    np.testing.assert_array_equal(labelled(encoder, classes, reduce="majority"), np.array([0, 3, 7])[counts.argmax(0)])


def test_invalid_pixels_are_left_out(encoder):
    depth = np.full((32, 32), 4.0)
    depth[:8, :8], depth[:4, 8:16], depth[8, 8], depth[9, 9] = 0, 0, np.nan, np.inf
    expected = np.full((4, 4), 4.0)
    expected[0, 0] = np.nan
    np.testing.assert_allclose(labelled(encoder, depth, "Depth (m)"), expected)
    void = np.where(depth == 0, 255, 0)
    np.testing.assert_array_equal(labelled(encoder, void, invalid=255), expected * 0)


def test_a_map_means_the_same_in_every_kind_of_file(encoder, tmp_path):
    depth, mask = RNG.integers(1, 60_000, (64, 64)).astype(np.uint16), RNG.random((32, 32)) < 0.01
    Image.fromarray(depth).save(tmp_path / "16.PNG")
    np.save(tmp_path / "depth.npy", depth)
    for file in ("16.PNG", "depth.npy"):
        found = labelled(encoder, str(tmp_path / file), "depth")
        np.testing.assert_allclose(found, reduce(depth.astype(float), "(r y) (c x) -> r c", "mean", y=16, x=16))
    for mode in ("1", "L", "P", "RGB", "RGBA"):
        Image.fromarray(mask).convert(mode).save(tmp_path / "mask.png")
        np.testing.assert_array_equal(labelled(encoder, tmp_path / "mask.png"), by_patch(mask, "any"))


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.arange(1024).reshape(32, 32) % 3, {}, "sample 0: the maps hold 1 and 2 besides 0"),
        (np.ones((32, 64)), {}, "64 x 32, which does not fit"),
        (picture(32, 32, 0), {"reduce": "mean"}, "in colour"),
        (RNG.random((32, 32)), {"reduce": "majority"}, "whole numbers"),
        (np.full((32, 32), np.nan), {}, "No visual token has a valid pixel"),
        (np.ones((32, 32)), {"reduce": "max"}, "any, majority, mean"),
        (None, {}, "one map per image"),
    ],
)
def test_a_map_that_is_unclear_is_refused(encoder, values, options, message):
    with pytest.raises(ValueError, match=message):
        labelled(encoder, values, **options)


@pytest.mark.parametrize("name", families.VLMS)
def test_labels_follow_each_familys_crops_tiles_and_merges(name):
    """The mean of a ramp over a box is its value at the centre of the part that lies in the picture."""
    subject = shared(name)
    data = subject.data[:2]
    data = data.assign(x=[np.tile(np.arange(w) + 0.5, (h, 1)) for w, h in (im.size for im in data.cells("image"))])
    for site in ("vision.embed", "projector", "llm.embed"):
        if site in subject.case.unplaced:
            with pytest.raises(ValueError, match="cannot be placed"):
                subject.model.token_labels(site, data, "x", "mean")
            continue
        labels = subject.model.token_labels(site, data, "x", "mean")
        for row, table in subject.model.token_table(site, data).query("kind == 'visual'").groupby("sample"):
            width, height = data.cells("image")[row].size
            x0, x1, y0, y1 = *table[["x0", "x1"]].clip(0, width).T.values, *table[["y0", "y1"]].clip(0, height).T.values
            expected = np.where((x1 - x0 > 1e-6) & (y1 - y0 > 1e-6), (x0 + x1) / 2, np.nan)
            np.testing.assert_array_equal(labels["position"][row, : len(table)], table["position"])
            np.testing.assert_allclose(labels[row, : len(table)], expected, atol=0.5)


def test_a_scenes_depth_and_mask_fit_its_geometry():
    data = vs.scenes.pedestrians(2, maps=True)
    for empty, occupied in ((0, 1), (2, 3)):
        mask, depth = data.cells("mask")[occupied], data.cells("depth")[occupied]
        differs = np.any(np.array(data.cells("image")[empty]) != np.array(data.cells("image")[occupied]), -1)
        assert not (differs & ~mask).any() and differs.sum() > 0.95 * mask.sum()
        assert np.nanmedian(depth[mask]) == pytest.approx(data["distance"][occupied])
        # On flat ground, 1 / depth grows by 1 / (focal length * eye height) with each row of pixels.
        np.testing.assert_allclose(np.diff(1 / data.cells("depth")[empty][-150:, 256]), 1 / 512 / 1.4, rtol=1e-3)
        assert np.isnan(depth[0, 256])


def test_some_draws_the_same_visual_tokens_at_every_site_and_in_any_batch(vlm):
    graph = Graph(x=Read(["llm.0", "llm.2"], tokens.some(5)), y=Read("llm.0", tokens.some(10**6)))
    first, second = (vlm.model.run(graph, vlm.data, batch_size=size) for size in (1, 3))
    visual = vlm.model.token_table("llm.0", vlm.data).query("kind == 'visual'").groupby("sample")["position"]
    np.testing.assert_array_equal(first["x"]["position"], second["x"]["position"])
    for row, positions in visual:
        assert len(set(first["x"]["position"][row].values) & set(positions)) == 5
        assert set(first["y"]["position"][row].values) - {-1} == set(positions)


def tokens_with_a_concept(classes=2, samples=60):
    """Correlated features, so that a probe's direction is not the difference of the class means."""
    rng = np.random.default_rng(1)
    target = rng.integers(classes, size=(samples, 30))
    x = (rng.normal(size=(samples, 30, 12)) + 1.5 * np.eye(12)[target]) @ rng.normal(size=(12, 12))
    return x.astype(np.float32), target, np.resize(["train", "train", "val", "test"], samples)


def test_a_token_probe_equals_scikit_learn_on_the_flattened_tokens():
    x, target, split = tokens_with_a_concept()
    holes = np.where(RNG.random(target.shape) < 0.2, np.nan, target)
    scores = vs.fit_probes(x, holes, split, penalty=30).scores.set_index("metric")["value"]
    train, test = ((split == part)[:, None] & ~np.isnan(holes) for part in ("train", "test"))
    x = (x - x[train].mean(0)) / x[train].std(0)
    said = LogisticRegression(C=1 / 30).fit(x[train], target[train]).decision_function(x[test])
    assert scores["ap"] == pytest.approx(average_precision_score(target[test], said), abs=1e-3)
    assert scores["f1"] == pytest.approx(f1_score(target[test], said > 0), abs=5e-3)


def test_intervals_resample_pictures_so_repeating_their_tokens_does_not_narrow_them():
    x, target, split = tokens_with_a_concept()
    once, often = (vs.fit_probes(x.repeat(n, 1), target.repeat(n, 1), split, penalty=n).scores for n in (1, 10))
    np.testing.assert_allclose(often[["low", "high"]], once[["low", "high"]], atol=5e-3)


def test_an_mlp_reads_what_a_linear_probe_cannot():
    x, _, split = tokens_with_a_concept()
    x = np.random.default_rng(0).normal(size=x.shape)
    for target, metric in [((x[..., 0] > 0) ^ (x[..., 1] > 0), "kappa"), (50 + 9 * x[..., 0] ** 2, "r2")]:
        linear, mlp = (
            s.set_index("metric")["value"][metric]
            for s in (vs.fit_probes(x, target, split).scores, vs.mlp_scores(x, target, split))
        )
        assert linear < 0.2 and mlp > 0.8


def test_labels_of_one_tower_are_refused_for_another(vlm):
    data = vlm.data[:2].assign(mask=[np.tri(50, 90), np.tri(70, 40)])
    acts = vlm.model.run(Graph(x=Read("llm.0", tokens.visual)), data)["x"]
    with pytest.raises(ValueError, match=r"llm\.0 has other tokens"):
        vs.fit_probes(acts, vlm.model.token_labels("vision.0", data, "mask"))


@pytest.mark.parametrize("method", ["leace", "mean", "iterated"])
@pytest.mark.parametrize("classes", [2, 3])
def test_an_outside_classifier_learns_before_erasure_and_fails_after(method, classes):
    x, target, split = tokens_with_a_concept(classes, 200)
    eraser, train, test = vs.fit_eraser(x, target, split, method=method), split == "train", split == "test"

    def auc(hidden):
        fitted = LogisticRegression().fit(hidden[train].reshape(-1, 12), target[train].ravel())
        chances = fitted.predict_proba(hidden[test].reshape(-1, 12))
        return roc_auc_score(target[test].ravel(), chances[:, 1] if classes == 2 else chances, multi_class="ovr")

    assert auc(x) > 0.8
    assert auc(eraser(torch.tensor(x)).numpy()) < 0.57
    assert eraser.rank > classes - 1 if method == "iterated" else eraser.rank == classes - 1


def test_leace_erases_a_target_of_any_unit():
    x, _, split = tokens_with_a_concept()
    erased = vs.fit_eraser(x, 1e-7 * x[..., 0], split)(torch.tensor(x))[split == "train"].flatten(0, 1)
    covariance = np.cov(erased.T, x[split == "train"][..., 0].ravel())[-1, :-1]
    np.testing.assert_allclose(covariance, 0, atol=1e-3)


def test_erasers_and_probes_as_directions_work_in_a_graph_and_know_their_model(encoder, tmp_path):
    model, masks = encoder.model, list(RNG.random((20, 4, 4)) < 0.5)
    data = vs.Samples(image=[picture(32, 32, n) for n in range(20)], mask=masks)
    acts, labels = model.run(Graph(x=Read("vision.*")), data)["x"], model.token_labels("vision.0", data, "mask")
    vs.fit_eraser(acts.sel(site="vision.1"), labels).save(tmp_path)
    eraser, probes = vs.Eraser.load(tmp_path), vs.fit_probes(acts, labels)
    erasing = Graph(Edit("vision.1", tokens.all, ops.Erase(eraser)), x=Read("vision.1"))
    encoder.assert_same(model.run(erasing, data)["x"], eraser(torch.tensor(acts.sel(site="vision.1").values)))

    site = Sweep("layer", ["vision.0", "vision.1"])
    removing = Graph(Edit(site, tokens.all, ops.ProjectOut(probes, center=probes)), x=Read(site))
    for name, found in model.run(removing, data)["x"].groupby("layer"):
        own = ops.ProjectOut(probes.direction(name), center=probes.center(name))
        encoder.assert_same(found.squeeze("layer"), own(torch.tensor(acts.sel(site=name).values)))
    for graph in (erasing, removing):
        with pytest.raises(ValueError, match="came from another model"):
            vs.wrap(*tiny.vit(seed=1)).run(graph, data)


@pytest.mark.parametrize("name", ["vit", "clip", "llava"])
def test_a_randomised_model_has_the_same_sites_and_other_weights(name):
    subject, before = shared(name), torch.get_rng_state()
    graph, twins = Graph(x=Read("vision.1")), [subject.model.randomised(seed) for seed in (0, 0, 1)]
    first, again, other, own = (model.run(graph, subject.data[0])["x"] for model in (*twins, subject.model))
    assert twins[0].sites() == subject.model.sites() and torch.equal(before, torch.get_rng_state())
    np.testing.assert_array_equal(first, again)
    subject.assert_different(first, other)
    subject.assert_different(first, own)
