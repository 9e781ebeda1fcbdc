"""flash_attn's two kernels on the CPU, so that transformers' own path for flash attention runs without a GPU."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
from transformers import modeling_flash_attention_utils as utils


def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """`[row, token, head, d]`, with the last query at the last key."""
    back = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    allowed = (back >= 0) | (not causal)
    if window_size[0] >= 0:
        allowed &= (back <= window_size[0]) & (-back <= window_size[1])
    heads_first = (part.transpose(1, 2) for part in (q, k, v))
    mixed = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, allowed, scale=softmax_scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).contiguous()


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    parts = ((q[None, a:b], k[None, c:d], v[None, c:d]) for (a, b), (c, d) in spans)
    return torch.cat([dense(*part, 0, softmax_scale, causal, window_size)[0] for part in parts])


@contextmanager
def flash_attention(hf):
    kernels = (dense, varlen, None, utils._pad_input, utils._unpad_input)
    found = kernels, (utils._lazy_define_process_function(varlen), dict)
    hf.config._attn_implementation = "flash_attention_2"
    with (
        mock.patch.object(utils, "lazy_import_flash_attention", return_value=found),
        mock.patch("transformers.integrations.flash_attention.get_target_dtype", return_value=None),
    ):
        yield
