"""Small models in which a concept's fate is planted."""

import numpy as np
import torch
from PIL import ImageEnhance

import vlmscope as vs
from support import tiny
from support.oracle import picture


def lit(levels=(0.5, 1.3), twins=30, start=0, **columns):
    """Each of some pictures at several levels of brightness."""
    images = [ImageEnhance.Brightness(picture(32, 32, start + n)).enhance(x) for n in range(twins) for x in levels]
    labels = ["no", "yes"] if len(levels) == 2 else list(range(len(levels)))
    columns = {"label": labels * twins, "twin": np.arange(twins).repeat(len(levels))} | columns
    return vs.Samples(image=images, prompt="Is this bright?", **columns)


def copying_model(block):
    """An LLM whose blocks do nothing, but for one that copies the mean visual token to the end of the prompt."""
    hf, processor = tiny.idefics3()
    processor.image_processor.do_image_splitting = False
    llm = hf.model.text_model
    for layer in llm.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    llm.norm, ids = torch.nn.Identity(), []

    def copy(module, args, hidden):
        if hidden.shape[1] == 1:
            return hidden
        visual = (ids[-1] == hf.config.image_token_id)[..., None]
        return torch.cat([hidden[:, :-1], (hidden * visual).sum(1, True) / visual.sum(1, True).clamp(min=1)], 1)

    hf.get_input_embeddings().register_forward_pre_hook(lambda module, args: ids.__setitem__(slice(None), args))
    llm.layers[block].register_forward_hook(copy)
    return vs.wrap(hf, processor)


def planted_path():
    """Head 2 of block 0 moves the picture into dimension 0, which only block 2's values read, and its head 1 writes to
    dimension 1, which is the answer. Head 0 of block 1 writes where nothing reads."""
    hf, processor = tiny.llava()
    llm = hf.model.language_model
    for layer in llm.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    for norm in (llm.norm, *(layer.input_layernorm for layer in llm.layers)):
        # With so large an epsilon, a norm is the identity.
        norm.variance_epsilon = 1e12
        norm.weight.data.fill_(1e6)
    for block, head, dimension in [(0, 2, 0), (2, 1, 1), (1, 0, 5)]:
        llm.layers[block].self_attn.o_proj.weight.data[dimension, 8 * head] = 1
    receiver = llm.layers[2].self_attn
    for matrix in (receiver.q_proj, receiver.v_proj, hf.lm_head):
        matrix.weight.data.zero_()
    receiver.v_proj.weight.data[0, 0] = hf.lm_head.weight.data[10, 1] = 1
    for projection in (hf.model.multi_modal_projector.linear_2.weight, hf.model.multi_modal_projector.linear_2.bias):
        projection.data[:2] = 0
    return vs.wrap(hf, processor)
