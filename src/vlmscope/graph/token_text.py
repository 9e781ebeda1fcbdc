"""The text of tokens. Many tokenizers spell a Chinese character or an emoji in several, each with some of its bytes."""

from __future__ import annotations

import codecs
import re
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

_UNREADABLE = "\N{REPLACEMENT CHARACTER}"


def token_texts(
    ids: Int[np.ndarray, "..."], tokenizer: Any, positions: Int[np.ndarray, "..."] | None = None
) -> Shaped[np.ndarray, "..."]:
    r"""Return each token's text, and nothing for an id of -1.

    Among tokens whose `positions` follow one another along the last axis, a character goes to the one that completes
    it. Bytes that make no character are escaped, as in `\xe7`.
    """
    distinct, where = np.unique(ids, return_inverse=True)
    alone = [tokenizer.decode(token) if token >= 0 and tokenizer is not None else "" for token in distinct.tolist()]
    broken = {token: text for token, text in zip(distinct.tolist(), alone, strict=True) if _UNREADABLE in text}
    texts = np.array(alone, dtype=object)[where.reshape(-1)]
    if broken:
        pieces = {token: _bytes_of(token, text, tokenizer) for token, text in broken.items()}
        is_broken = np.isin(ids, list(broken))
        # Whether each token's bytes may be completed by the next one's.
        goes_on = np.zeros(ids.shape, bool)
        if positions is not None and ids.ndim:
            goes_on[..., :-1] = is_broken[..., 1:] & (np.diff(positions) == 1)
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        for place in np.flatnonzero(is_broken):
            texts[place] = decoder.decode(pieces[int(ids.flat[place])], final=not goes_on.flat[place])
    return texts.astype(str).reshape(ids.shape)


def _bytes_of(token: int, text: str, tokenizer: Any) -> bytes:
    piece = tokenizer.convert_ids_to_tokens(token)
    if isinstance(piece, bytes):
        return piece
    fallback = re.fullmatch("<0x(..)>", piece)
    if fallback:
        return bytes.fromhex(fallback[1])
    alphabet = _byte_alphabet()
    return bytes(alphabet[letter] for letter in piece) if set(piece) <= alphabet.keys() else text.encode()


@cache
def _byte_alphabet() -> dict[str, int]:
    """Return the byte that each letter stands for in the vocabulary of a byte-level tokenizer."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
