"""Decoding by hand: one unpadded sample, plain hooks, no KV cache, and a whole forward pass for each token."""

from contextlib import ExitStack, contextmanager

import torch


def appended(hf, inputs, ids):
    """A processor's output for one sample, with some tokens after its prompt."""
    longer, count = dict(inputs), len(ids)
    longer["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([ids], dtype=torch.long)], 1)
    is_suffix = int(hf.config.model_type == "paligemma")
    for name, fill in [("attention_mask", 1), ("mm_token_type_ids", 0), ("token_type_ids", is_suffix)]:
        if name in inputs:
            longer[name] = torch.nn.functional.pad(inputs[name], (0, count), value=fill)
    if (mask := inputs.get("cross_attention_mask")) is not None:
        longer["cross_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * count], 1)
    return longer


@torch.no_grad()
def next_logits(hf, inputs, ids):
    return hf(**appended(hf, inputs, ids), use_cache=False).logits[0, -1].float()


def unreadable(subject):
    """The tokens that would make two texts look alike, and a picture's placeholder, which no later pass can be fed."""
    tokenizer = subject.model.processor.tokenizer
    texts = {token: tokenizer.decode(token, skip_special_tokens=True).strip() for token in range(len(tokenizer))}
    readable = {token for token, text in texts.items() if text.isascii() and text.isalnum()}
    return sorted(set(range(subject.model.anatomy.sites["logits"].width)) - readable)


def greedy(logits_after, count, ends=()):
    """`logits_after` takes the new tokens so far."""
    ids = []
    while len(ids) < count and not (ids and ids[-1] in ends):
        ids.append(int(logits_after(ids).argmax()))
    return ids


def contrasted(logits, other, dose, cutoff):
    probabilities = logits.softmax(-1)
    return ((1 + dose) * logits - dose * other).masked_fill(probabilities < cutoff * probabilities.max(), -torch.inf)


@contextmanager
def removed(blocks, columns, prompt_length):
    """Really take some of the prompt's tokens out, from the first of those blocks on."""

    def shorten(block, args, kwargs):
        hidden = args[0]
        if block is blocks[0]:
            kept[:] = [column for column in range(hidden.shape[1]) if column not in columns]
            assert hidden.shape[1] >= prompt_length
            hidden = hidden[:, kept]
        kwargs = dict(kwargs)
        if kwargs.get("attention_mask") is not None:
            kwargs["attention_mask"] = kwargs["attention_mask"][:, :, kept][..., kept]
        if kwargs.get("position_embeddings") is not None:
            kwargs["position_embeddings"] = tuple(part[..., kept, :] for part in kwargs["position_embeddings"])
        return (hidden, *args[1:]), kwargs

    kept = []
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(shorten, with_kwargs=True))
        yield
