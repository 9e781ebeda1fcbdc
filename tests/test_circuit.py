"""Circuits as values."""

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import tiny
from vlmscope import Edit, ops, tokens

MIXED = [("vision.0.heads", 1), ("llm.1.heads", 0), ("llm.2.heads", 3), ("llm.2.neurons", 7), "llm.0.mlp"]


def test_its_edit_is_that_of_each_component(llava):
    circuit = vs.Circuit.of(llava.model, MIXED)
    by_hand = [
        Edit("vision.0.heads", tokens.all, ops.Zero(), heads=1),
        Edit("llm.1.heads", tokens.last, ops.Zero(), heads=0),
        Edit("llm.2.heads", tokens.last, ops.Zero(), heads=3),
        Edit("llm.2.neurons", tokens.last, ops.Scale(9), neurons=7),
        Edit("llm.0.mlp", tokens.last, ops.Zero()),
    ]
    how = {"heads": ops.Zero(), "mlp": ops.Zero(), "neurons": ops.Scale(9)}
    found = llava.run(*circuit.edit({"vision": tokens.all, "llm": tokens.last}, how).edits)
    llava.assert_same(found, llava.run(*by_hand))
    llava.assert_different(found, llava.plain())


def test_it_and_its_complement_together_are_all(llava):
    circuit = vs.Circuit.of(llava.model, MIXED[:3])
    both = circuit.edit(tokens.all, ops.Scale(0.5)) + (~circuit).edit(tokens.all, ops.Scale(0.5))
    whole = Edit(["vision.:2.heads", "llm.*.heads"], tokens.all, ops.Scale(0.5))
    llava.assert_same(llava.run(*both.edits), llava.run(whole))
    assert ~~circuit == circuit and not circuit & ~circuit and len(circuit | ~circuit) == circuit.total


def test_a_complement_leaves_out_what_overlaps_the_circuit(llava):
    rest = ~vs.Circuit.of(llava.model, MIXED)
    assert "llm.2.mlp" not in rest and ("llm.0.neurons", 0) not in rest
    assert "llm.1.mlp" in rest and ("llm.2.neurons", 6) in rest


def test_random_circuits_match_in_kind_and_overlap_as_chance_says(llava):
    circuit = vs.Circuit.of(llava.model, MIXED)
    drawn = [circuit.random(seed) for seed in range(600)]
    kinds = {tuple(sorted(one.table["site"].str.replace(r"\d+", "", regex=True))) for one in [circuit, *drawn[:20]]}
    assert len(kinds) == 1 and len(set(drawn)) > 500
    shared = np.mean([len(circuit & one) for one in drawn])
    assert shared == pytest.approx(circuit.overlap(drawn[0])["by chance"], abs=0.08)


def test_it_is_saved_and_drawn_with_its_names(llava, tmp_path):
    circuit = vs.Circuit.of(llava.model, MIXED)
    circuit.save(tmp_path)
    assert vs.Circuit.load(tmp_path) == circuit and list(vs.Circuit.load(tmp_path)) == list(circuit)
    assert "llm.2 neuron 7" in repr(circuit) and "llm.0 MLP" in circuit._repr_html_()
    assert {"7", "3", "all"} <= {text.get_text() for text in circuit.plot().axes[0].texts}


def test_another_models_circuit_and_a_unit_that_is_not_there_are_refused(llava):
    hf, processor = tiny.llava()
    torch.nn.init.normal_(hf.model.language_model.layers[0].mlp.down_proj.weight)
    other = vs.Circuit.of(vs.wrap(hf, processor), MIXED)
    with pytest.raises(ValueError, match="other weights"):
        vs.Circuit.of(llava.model, MIXED).overlap(other)
    with pytest.raises(ValueError, match="heads 0 to 3, and not 4"):
        vs.Circuit.of(llava.model, [("llm.0.heads", 4)])
