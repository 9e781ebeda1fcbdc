"""Answers as a real model spells them."""

from collections import defaultdict

import numpy as np
import pytest
import torch

import vlmscope as vs
from support.subjects import shared
from vlmscope import Column, Graph, Read, ops, tokens

pytestmark = pytest.mark.real

COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella, handbag,
tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot,
hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier,
toothbrush"""
QUESTIONS = {str(n): f"What is {n} plus 0?" for n in range(11)}
QUESTIONS |= {name.strip(): f'Which word is "{name.strip()}"?' for name in COCO.split(",")}


def own_replies(subject, data):
    """Return the log-probability of the reply in which the model says each row's word, by transformers alone.

    It decodes greedily among all the tokens that go on with the word, in any letter case.
    """
    hf, tokenizer = subject.oracle.hf, subject.model.processor.tokenizer
    by_text, words = defaultdict(list), data.cells("word")
    for token, text in enumerate(tokenizer.batch_decode([[token] for token in range(len(tokenizer))])):
        by_text[text.lower()].append(token)
    inputs = subject.oracle.encode(data, range(len(data)), padding=True, padding_side="left")
    start, end = inputs["input_ids"].shape[1], tokenizer.eos_token_id

    def allowed(row, ids):
        said = tokenizer.decode(ids[start:], skip_special_tokens=True).lower()
        rests = [whole[len(said) :] for whole in (words[row], f" {words[row]}") if whole.startswith(said)]
        return [token for rest in rests for n in range(len(rest)) for token in by_text[rest[: n + 1]]] or [end]

    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": end}
    output = hf.generate(**inputs, max_new_tokens=8, prefix_allowed_tokens_fn=allowed, **options)
    replies = output.sequences[:, start:]
    assert [text.strip().lower() for text in tokenizer.batch_decode(replies, skip_special_tokens=True)] == list(words)
    log_probs = torch.stack(output.logits, 1).log_softmax(-1).gather(-1, replies[..., None])[..., 0]
    return log_probs.where(replies != end, 0).sum(-1).numpy()


def test_the_models_own_reply_scores_at_least_its_probability():
    subject, words = shared("real-smolvlm"), np.array(list(QUESTIONS))
    prompts = [f"Question: {one}\nAnswer the question using a single word or phrase." for one in QUESTIONS.values()]
    data = vs.Samples(prompt=prompts, word=list(QUESTIONS))
    own = own_replies(subject, data)
    graph = Graph(x=Read("logits", tokens.last, ops.LogProbs([Column("word")])))
    scores = subject.model.run(graph, data)["x"].values[:, 0]
    assert len(words) == 11 + 80 and np.median(own) > np.log(0.3)
    assert list(words[scores < own - 1e-3]) == [] and np.all(scores <= 0)
