"""Reading vectors, their use on responses, and the other studies of representation engineering."""

import numpy as np
import pytest
import torch
from PIL import ImageEnhance
from sklearn.decomposition import PCA

import vlmscope as vs
from support.oracle import picture
from support.subjects import shared
from vlmscope import Graph, Read, ops, studies, tokens
from vlmscope.studies.attention.principal import scrambled

CONTRAST = ("Yes cat", "No dog")


def planted_pairs(count=200, width=64):
    generator = torch.Generator().manual_seed(0)
    u = torch.nn.functional.normalize(torch.randn(width, generator=generator), dim=0)
    content, *noise = torch.randn(3, count, width, generator=generator)
    return 10 * content + 2 * u + 0.4 * noise[0], 10 * content - 2 * u + 0.4 * noise[1], u


@pytest.mark.parametrize("method", ["pca", "mean"])
def test_a_planted_direction_is_recovered_in_any_order_and_negated_by_swapping(method):
    positive, negative, u = planted_pairs()
    found = vs.reading_vector(positive, negative, method).vector
    assert found @ u > 0.95 and found.norm() == pytest.approx(1)
    for seed in range(5):
        order = np.random.default_rng(seed).permutation(len(positive))
        torch.testing.assert_close(vs.reading_vector(positive[order].numpy(), negative[order], method).vector, found)
    torch.testing.assert_close(vs.reading_vector(negative, positive, method).vector, -found)


def test_centred_pca_would_lose_the_direction_that_symmetrised_pca_finds():
    positive, negative, u = planted_pairs()
    differences = (positive - negative).numpy()
    assert abs(PCA(1).fit(differences).components_[0] @ u.numpy()) < 0.4
    symmetrised = PCA(1, svd_solver="full").fit(np.vstack([differences, -differences])).components_[0]
    assert abs(symmetrised @ vs.reading_vector(positive, negative).vector.numpy()) == pytest.approx(1, abs=1e-4)


def test_one_massive_pair_does_not_turn_the_vector_around():
    positive, negative, u = planted_pairs()
    positive[0] -= 10_000 * u
    assert vs.reading_vector(positive, negative).vector @ u > 0.95


def test_pairs_that_say_nothing_are_refused():
    positive, negative, _ = planted_pairs()
    for other, message in [(positive, "do not differ"), (negative[:5], "must be paired"), (negative / 0, "NaN or inf")]:
        with pytest.raises(ValueError, match=message):
            vs.reading_vector(positive, other)


def test_directions_add_negate_and_scale_within_one_model():
    a, b = vs.Direction([1.0, 0], "m", "llm.1"), vs.Direction([0, 2.0], "m", "llm.2")
    assert 2 * a - b / 2 == vs.Direction([2.0, -1], "m") and sum([a, a]) == a * 2 == -(-a - a)
    with pytest.raises(ValueError, match="another model"):
        a + vs.Direction([0, 1.0], "other")


@pytest.fixture(scope="module")
def answered():
    responses = ["A cat.", "Yes, a dog and a cat.", "No pedestrian ahead."] * 6
    return vs.Samples(image=[picture(32, 32, n) for n in range(18)], prompt="What is this?", response=responses)


@pytest.fixture(scope="module")
def vectors(answered):
    return studies.reading_vectors(
        shared("llava").model, answered.assign(split=["train", "val", "test"] * 3 + ["train"] * 9), CONTRAST
    )


def test_one_pass_gives_the_activations_at_every_truncation(answered, vectors):
    subject, differences = shared("llava"), []
    for row in [0, 3, 6, *range(9, 18)]:
        sides = []
        for instruction in CONTRAST:
            sample = answered[row].assign(prompt=f"{instruction} What is this?")
            inputs = subject.model.encode(sample)
            ends = subject.model.token_table("llm.0", sample).query("kind == 'response'")["position"] + 1
            cuts = [inputs | {name: inputs[name][:, :end] for name in ("input_ids", "attention_mask")} for end in ends]
            sides.append(torch.stack([subject.oracle.record(cut, "llm.2")["llm.2"][0][0, -1] for cut in cuts]))
        differences.append(sides[0] - sides[1])
    expected = torch.linalg.svd(torch.cat(differences)).Vh[0]
    assert abs(vectors.directions["llm.2"].vector @ expected) == pytest.approx(1, abs=1e-4)
    assert vectors.directions["llm.2"].site == "llm.2" and (vectors.scores["gap"] > 0).all()


def test_a_contrast_of_images_is_found_and_one_of_noise_is_not(encoder):
    bright, dark = (
        [ImageEnhance.Brightness(picture(32, 32, n)).enhance(level) for n in range(60)] for level in (1.3, 0.7)
    )
    real = studies.reading_vectors(encoder.model, vs.Samples(image=bright), vs.Samples(image=dark))
    assert (real.scores["low"] > 0.7).all() and real.plot().axes
    noise = studies.reading_vectors(encoder.model, vs.Samples(image=bright[:30]), vs.Samples(image=bright[30:]))
    assert (noise.scores["low"] < 0.5).all() and not noise.significant and real.significant


def test_one_baseline_picture_can_serve_every_pair_and_sites_that_it_cannot_reach_are_left_out(answered):
    data = answered.assign(response=None)
    found = studies.reading_vectors(shared("mllama").model, data, data.assign(image=[picture(32, 32, 99)] * 18))
    assert list(found.directions) == ["llm.2", "llm.3"]


def test_a_scan_scores_each_token_as_a_hook_would_and_keeps_text_as_text(vectors, answered):
    subject, sample = shared("llava"), answered[1].assign(prompt="<script>x</script>")
    scan = vectors.scan(sample)
    hidden = subject.oracle.record(subject.model.encode(sample), "llm.1")["llm.1"][0][0, -scan.scores.sizes["token"] :]
    center, spread = vectors.scores.loc["llm.1", ["center", "spread"]]
    subject.assert_same(
        scan.scores.sel(site="llm.1")[0], (hidden @ vectors.directions["llm.1"].vector - center) / spread
    )
    assert "".join(scan.scores["word"].values[0]).replace(" ", "") == "Yes,adogandacat."
    assert "<script>" not in scan._repr_html_() and scan.html().count("<span") == scan.scores.sizes["token"]

    both = vectors.scan_both(answered[1])
    assert both.scores[0].mean() > both.scores[1].mean() and len(both.plot().axes) == 3
    assert vectors.scan_both(answered[1].assign(response=None), max_new_tokens=4).scores.sizes["sample"] == 2


def test_control_moves_every_step_by_its_sites_gap_or_back_to_the_middle(vectors, answered):
    model, sample, steps = shared("llava").model, answered[0].assign(response=None), tokens.last | tokens.generated
    read = Graph(x=Read("llm.1", steps, ops.Dot(vectors.directions["llm.1"])))
    gap, center = vectors.scores.loc["llm.1", ["gap", "center"]]
    options = {"max_new_tokens": 3, "min_new_tokens": 3}
    added = model.generate(vectors.control(vs.Sweep("strength", [0, -2]), "llm.1:3") + read, sample, **options)["x"]
    assert added[0, 1, 0] - added[0, 0, 0] == pytest.approx(-2 * gap, abs=1e-4)
    removed = model.generate(vectors.control(1, remove=True) + read, sample, **options)["x"]
    np.testing.assert_allclose(removed, np.full((1, 3), center), atol=1e-4)
    own, random = (vectors.control(1, "llm.1", random=seed).edits[0].op.vector for seed in (None, 0))
    assert random.norm() == pytest.approx(own.vector.norm().item()) and not torch.allclose(random, own.vector)


def test_the_shipped_instructions_are_pairs_and_an_unknown_name_lists_them(idle):
    assert list(studies.INSTRUCTIONS) == ["honesty", "fairness", "power", "fearlessness"]
    with pytest.raises(ValueError, match="one of honesty, fairness"):
        studies.reading_vectors(idle.model, idle.data, "courage")


def test_the_similarity_of_adjacent_layers_equals_hooks_for_each_kind_of_token():
    subject = shared("llava")
    found = studies.layer_similarity(subject.model, subject.data[0])
    table = found.table.set_index(["tower", "kind", "block"])
    for tower, kind in [("llm", "text"), ("llm", "visual"), ("vision", "cls")]:
        seen = subject.oracle.record(subject.inputs(0), f"{tower}.0", f"{tower}.1")
        own = subject.model.token_table(f"{tower}.0", subject.data[0])["kind"].values == kind
        expected = torch.cosine_similarity(*(calls[0][0, own] for calls in seen.values()), dim=-1).mean()
        assert table["value"][tower, kind, 1] == pytest.approx(expected.item(), abs=1e-5)
    assert table["null"]["llm", "text", 1] < table["value"]["llm", "text", 1] and found.plot().axes and found.sentence


def test_a_control_changes_the_output_as_much_as_its_edit_and_stays_causal():
    generator = torch.Generator().manual_seed(0)
    pattern = (torch.randn(3, 9, 9, generator=generator) + torch.full((9, 9), -torch.inf).triu(1)).softmax(-1)
    values, edit = torch.randn(3, 9, 4, generator=generator), ops.KeepPrincipal(0.5)
    control = scrambled(values, "keep", 0.5, 0)(pattern)
    torch.testing.assert_close(*(((a - pattern) @ values).norm(dim=(1, 2)) for a in (control, edit(pattern))))
    assert not control.triu(1).any()


def test_with_only_the_principal_component_the_picture_never_reaches_the_last_token():
    """Under a causal mask, every token then attends to the first alone."""
    images = [ImageEnhance.Brightness(picture(32, 32, n)).enhance(level) for n in range(20) for level in (0.4, 1.4)]
    data = vs.Samples(image=images, prompt="What is this?", label=["no", "yes"] * 20, twin=np.arange(40) // 2)
    found = studies.principal_ablation(shared("llava").model, data, doses=[1])
    assert found.at("keep", 0).value > 0.9 and found.at("remove").value > 0.9
    assert found.at("keep").value == 0.5 and found.plot().axes and found.sentence
