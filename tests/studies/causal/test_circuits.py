"""Attribution, head and path patching, alignment search and latents, against plain hooks and planted truths."""

import numpy as np
import pytest
import torch
from PIL import Image

import vlmscope as vs
from support import tiny
from support.oracle import picture
from support.planted import planted_path
from vlmscope import Edit, Graph, Read, ops, studies, tokens
from vlmscope.studies.causal.directions import PROBE

ANSWER = ops.LogitDiff(10, 11)
CLEAN = vs.Samples(image=[picture(32, 32, n) for n in range(2)], prompt="What is this?")
OTHER = CLEAN.assign(image=[picture(32, 32, n) for n in range(2, 4)])


def answer(subject, data):
    output = subject.oracle.output(subject.oracle.encode(data, [0]))
    return float(output[10] - output[11])


def test_head_patching_is_that_of_a_plain_hook(llava):
    donor = llava.oracle.record(llava.oracle.encode(CLEAN, [0]), "llm.2.heads")["llm.2.heads"][0]
    with llava.oracle.hook("llm.2.heads", lambda heads: torch.cat([heads[:1], donor[1:2], heads[2:]])):
        patched = answer(llava, OTHER)
    found = studies.head_patching(llava.model, CLEAN[0], OTHER[0], ANSWER)
    expected = (patched - answer(llava, OTHER)) / (answer(llava, CLEAN) - answer(llava, OTHER))
    assert found.table.query("site == 'llm.2.heads' and unit == 1")["value"].item() == pytest.approx(expected, abs=1e-3)
    assert found.plot().axes[0].images[0].get_array().shape == (4, 4) and "of 16 effects" in found.sentence


def test_attribution_is_verified_and_agrees_where_the_difference_is_small(llava):
    faint = np.asarray(CLEAN.cells("image")[0]) // 2 + 60
    clean = vs.Samples(image=faint + np.random.default_rng(0).integers(0, 3, faint.shape, np.uint8), prompt="What?")
    sites = ["vision.1.heads", "llm.*.heads", "llm.*.neurons", "llm.1.mlp"]
    found = studies.attribution(llava.model, clean, clean.assign(image=faint), ANSWER, sites)
    assert len(found.table) == 3 + 16 + 4 * 48 + 1 and found.table["patched"].count() == 25
    verified = found.table.dropna(subset="patched")
    np.testing.assert_allclose(verified["value"], verified["patched"], atol=0.03 * verified["patched"].abs().max())
    assert found.agreement["pearson"] > 0.99 and "Patched for real" in found.sentence
    site, unit = found.top(1).iloc[0][["site", "unit"]]
    names = [label.get_text() for label in found.plot().axes[0].get_yticklabels()]
    assert names[0] == found.circuit(1).table["name"].item() and (site, unit) in found.circuit(1)


@pytest.mark.parametrize(
    ("sites", "regions"), [("pixels", (2, 2)), ("llm.embed", (2, 2)), ("llm.*.heads", None), ("llm.*.neurons", None)]
)
def test_integrated_gradients_add_up_to_the_difference_in_the_output(llava, sites, regions):
    options = {"sites": sites, "regions": regions, "verify": 0}
    found = studies.attribution(llava.model, CLEAN, OTHER, ANSWER, steps=64 if sites == "pixels" else 24, **options)
    whole = found.totals["patched"].item()
    assert found.table["value"].sum() == pytest.approx(whole, abs=2e-3)
    # Those sites are all that the picture reaches the answer through.
    assert sites.endswith("neurons") or whole == pytest.approx(1, abs=1e-3)
    assert abs(studies.attribution(llava.model, CLEAN, OTHER, ANSWER, **options).table["value"].sum() - whole) > 0.02
    assert not regions or found.plot_regions().axes


def test_path_patching_finds_a_planted_path():
    model = planted_path()
    found = studies.path_patching(model, CLEAN, OTHER, ANSWER, "llm.2.v", 1).table.set_index(["site", "unit"])["value"]
    assert found.pop(("llm.0.heads", 2)) == pytest.approx(1, abs=1e-3) and found.abs().max() < 1e-3
    # Head 0 shares those values, and is no part of the path.
    for receiver, head in [("llm.2.v", 0), ("llm.2.k", 1), ("llm.2.q", 1), ("llm.3.v", 1)]:
        assert studies.path_patching(model, CLEAN, OTHER, ANSWER, receiver, head).table["value"].abs().max() < 1e-3


def test_a_path_leaves_out_what_goes_through_another_head(llava):
    """With plain hooks, as its definition goes."""
    oracle, sites = llava.oracle, ["llm.0.heads", "llm.1.heads"]
    clean, other = (oracle.record(oracle.encode(data, [0]), *sites) for data in (CLEAN, OTHER))
    projection, seen = oracle.hf.model.language_model.layers[2].self_attn.q_proj, []
    with (
        oracle.hook(sites[0], lambda heads: torch.cat([heads[:3], clean[sites[0]][0][3:]])),
        oracle.hook(sites[1], lambda heads: other[sites[1]][0]),
        projection.register_forward_hook(lambda *call: seen.append(call[2])),
    ):
        answer(llava, OTHER)
    with projection.register_forward_hook(lambda *call: torch.cat([seen[0][..., :8], call[2][..., 8:]], -1)):
        patched = answer(llava, OTHER)
    expected = (patched - answer(llava, OTHER)) / (answer(llava, CLEAN) - answer(llava, OTHER))
    found = studies.path_patching(llava.model, CLEAN[0], OTHER[0], ANSWER, "llm.2.q", 0)
    assert found.table["value"][3] == pytest.approx(expected, abs=1e-4) and abs(expected) > 1e-3


def test_the_planted_circuit_is_faithful_and_random_ones_are_not():
    ranking = studies.attribution(planted_path(), CLEAN, OTHER, ANSWER, verify=2)
    assert set(ranking.top(2)[["site", "unit"]].itertuples(index=False)) == {("llm.0.heads", 2), ("llm.2.heads", 1)}
    pictures = vs.Samples(image=[picture(32, 32, n) for n in range(4, 20)], prompt="What is this?")
    order = np.argsort(ranking.pairs.answers(data=pictures))
    order = order if ranking.pairs.difference.sum() > 0 else order[::-1]
    low, high = pictures[order[:8]], pictures[order[8:]]
    found = studies.circuit_faithfulness(ranking, high, low, sizes=[1, 2, 4], controls=59)
    np.testing.assert_allclose(found.table["value"], [0, 1, 1], atol=1e-3)
    assert found.significant and found.table["random"].max() < 0.3 and found.plot().axes
    assert "flatters" in studies.circuit_faithfulness(ranking, CLEAN, OTHER, controls=2).sentence

    # The same heads carry any difference, so pairs that differ either way show no circuit of a property.
    mixed = studies.circuit_faithfulness(ranking, pictures[order[np.r_[:4, 12:16]]], pictures[order[np.r_[8:12, 4:8]]])
    assert not mixed.significant and "not shown to differ the same way" in mixed.sentence


def test_the_planted_circuit_is_enough_and_needed_and_half_of_it_is_only_needed():
    model = planted_path()
    pictures = vs.Samples(image=[picture(32, 32, n) for n in range(4, 20)], prompt="What is this?")
    order = np.argsort(model.run(Graph(answer=Read("logits", tokens.last, ANSWER)), pictures)["answer"].values)
    low, high = pictures[order[:8]], pictures[order[8:]]
    circuit = vs.Circuit.of(model, [("llm.0.heads", 2), ("llm.2.heads", 1)])
    whole = studies.evaluate_circuit(model, circuit, high, low, ANSWER, controls=4)
    np.testing.assert_allclose(whole.table["value"], [1, 1], atol=1e-3)
    assert whole.table["random"].max() < 0.8 and whole.plot().axes
    half = studies.evaluate_circuit(model, vs.Circuit.of(model, list(circuit)[:1]), high, low, ANSWER, controls=4)
    np.testing.assert_allclose(half.table["value"], [0, 1], atol=1e-3)
    assert not half.significant


def test_a_ranking_of_both_towers_and_several_kinds_is_tested_as_patching_by_hand_would(llava, any_difference):
    sites = ["vision.:2.heads", "llm.*.heads", "llm.*.neurons"]
    ranking = studies.attribution(llava.model, CLEAN, OTHER, ANSWER, sites, verify=0)
    circuit = ranking.circuit(20)
    assert {site.partition(".")[0] for site, _ in circuit} == {"vision", "llm"}
    found = studies.circuit_faithfulness(ranking, CLEAN, OTHER, sizes=[20], controls=2)
    patched = ranking.pairs.answers(*(~circuit).edit(tokens.all, ops.Patch(OTHER)).edits, data=CLEAN)
    assert found.table["value"].item() == pytest.approx(ranking.pairs.share(patched - ranking.pairs.low), abs=1e-3)


@pytest.mark.parametrize("study", [studies.causal_tracing, studies.head_patching, studies.attribution])
def test_a_difference_of_a_hundredth_of_a_logit_has_no_shares(llava, study):
    faint = Image.blend(picture(32, 32, 0), picture(32, 32, 2), 0.02)
    with pytest.raises(ValueError, match=r"differ by only 0\.0"):
        study(llava.model, CLEAN[0], CLEAN[0].assign(image=[faint]), ANSWER)


@pytest.mark.slow
def test_alignment_search_finds_the_causal_direction_where_a_probe_picks_a_decoy():
    """Red decides the answer, with much noise. Green follows the label more closely, and nothing reads it."""
    hf, processor = tiny.vit()
    rng, weight = np.random.default_rng(0), hf.embeddings.patch_embeddings.projection.weight.data
    basis = torch.linalg.qr(torch.from_numpy(rng.normal(size=(24, 24)))).Q.float()
    weight.copy_(basis[:, :3, None, None].expand_as(weight) / 64)
    for block in hf.layers:
        for layer in (block.attention.o_proj, block.mlp.fc2):
            layer.weight.data.zero_()
    labels = np.arange(160) % 2
    sign = 2 * labels - 1
    colours = 128 + np.transpose(
        [sign * rng.uniform(5, 40, 160), 100 * sign + rng.normal(size=160), rng.normal(0, 20, 160)]
    )
    data = vs.Samples(image=[np.full((32, 32, 3), colour, np.uint8) for colour in colours], label=labels)
    answer = Read("vision.2", tokens.visual, ops.Mean() >> ops.Dot(basis[:, 0]))
    found = studies.alignment_search(vs.wrap(hf, processor), data, answer, "vision.0", tokens.visual, ranks=[1])
    accuracy = found.table["value"]
    assert found.significant and found.rank == 1 and accuracy["learned subspace", 1] > 0.95
    assert accuracy[PROBE, 1] < 0.2 and accuracy["no patch", 0] == 0
    assert abs(found.directions[PROBE].vector @ basis[:, 0]) < 0.3
    assert abs(found.subspaces[1].vector[0] @ basis[:, 0]) > 0.9
    assert "beats" in found.sentence and found.plot().axes


class Identity:
    def encode(self, hidden):
        return torch.cat([hidden, -hidden], -1).relu()

    def decode(self, latents):
        return 0.5 * torch.subtract(*latents.chunk(2, -1))


def test_a_latents_strongest_patch_is_where_it_was_planted(encoder):
    data = vs.Samples(image=[picture(40, 60, n) for n in range(3)], push=[0.0, 50.0, 20.0])
    marked = Edit("vision.0", tokens.box(0.5, 0.75, 0.75, 1), ops.Add(torch.eye(24)[3], vs.Column("push")))
    model = encoder.model.edited(Graph(marked))
    found = studies.latent_patches(model, data, "vision.0", Identity(), [3, 5], top=2)
    strongest = found.table.query("latent == 3")
    assert strongest[["sample", "x0", "y0", "x1", "y1"]].values.tolist() == [[n, 20, 45, 30, 60] for n in (1, 2)]
    hidden = model.run(Graph(x=Read("vision.0", tokens.visual)), data)["x"].values.reshape(-1, 24)
    assert found.explained == pytest.approx(1 - np.square(hidden / 2).mean(0).sum() / hidden.var(0).sum(), abs=1e-3)
    assert len(found.plot().axes) == 4 and "explains" in found.sentence
