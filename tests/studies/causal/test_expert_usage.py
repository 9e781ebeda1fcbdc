import numpy as np
import pytest
import torch

import vlmscope as vs
from support import families, tiny
from support.oracle import picture
from support.subjects import shared
from vlmscope import Graph, Read, ops, studies, tokens

DATA = vs.Samples(image=[picture(40, 40, seed) for seed in range(5)], prompt="What is this?")


def test_a_planted_picture_expert_is_found_and_is_the_only_one_whose_ban_costs():
    """Only the picture's tokens have dimension 0, by which every router picks expert 3. No other expert writes."""
    hf, processor = tiny.qwen3_5_moe()
    with torch.no_grad():
        hf.get_input_embeddings().weight[:, 0] = -3
        hf.model.visual.merger.linear_fc2.bias[0] = 30
        for block in hf.model.language_model.layers:
            block.mlp.gate.weight[3, 0] = 20
            block.mlp.experts.down_proj[[0, 1, 2, 4, 5]] = 0
            for name, weight in block.named_parameters():
                if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")):
                    weight[..., 0, :] = 0
    model = vs.wrap(hf, processor)
    found = studies.expert_usage(model, DATA)
    planted = found.table.query("unit == 3")
    assert (planted["picture"] == 1).all() and (planted["text"] == 0).all()
    assert set(found.circuit(4)) == {(f"llm.{block}.experts", 3) for block in range(4)}

    banned = found.circuit(4).ban(tokens.all) + Graph(kl=Read("logits", tokens.last, ops.KL()))
    cost = found.cost["value"]
    assert cost["picture", 1] == pytest.approx(model.run(banned, DATA)["kl"].mean().item(), rel=1e-2)
    assert cost["picture", 1] > 20 * cost["text", 1] and "expert 3" in found.sentence and found.plot().axes


@pytest.mark.parametrize("name", families.MIXTURES)
def test_the_shares_add_up_to_the_experts_that_each_token_gets(name):
    model = shared(name).model
    table = studies.expert_usage(model, DATA[:2], ops.LogitDiff(10, 11), controls=1).table
    chosen = model.hf_model.config.get_text_config()
    chosen = getattr(chosen, "num_experts_per_tok", None) or chosen.top_k_experts
    np.testing.assert_allclose(table.groupby("site")[["picture", "text"]].sum(), chosen, rtol=1e-5)


def test_a_dense_model_and_too_many_bans_are_refused(llava):
    with pytest.raises(ValueError, match="no mixture of experts"):
        studies.expert_usage(llava.model, DATA)
    with pytest.raises(ValueError, match="From 1 to 4 of"):
        studies.expert_usage(shared("qwen3_5_moe").model, DATA[:1], counts=[5])
