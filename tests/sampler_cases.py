"""Greedy requests with a bias, penalties or a minimum length, and transformers' verdict on them."""

import math
from collections import Counter

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from archzoo import Sampling
from tiny_models import logits_of

ENDS = list(range(4, 34))
_OPTIONS = [
    {"repetition_penalty": 1.8},
    {},
    {"repetition_penalty": 0.6, "frequency_penalty": 0.5},
    {"presence_penalty": -1.5, "frequency_penalty": 0.7, "logprobs": True},
    {"logit_bias": {7: 9.0, 9: -math.inf, 11: 8.0}, "frequency_penalty": 2.0},
    {"logit_bias": dict.fromkeys(ENDS, 20.0), "stop_token_ids": ENDS, "min_new_tokens": 7},
    {"logit_bias": {3: 2.0}},
]


def samplings(count, new=20):
    options = (_OPTIONS[i % len(_OPTIONS)] for i in range(count))
    return [Sampling(max_new_tokens=new, ignore_eos=True, **own) for own in options]


def assert_best(completions, samplings, reference):
    """Each token is the best of the reference's logits, once the options have been applied."""
    for completion, sampling in zip(completions, samplings, strict=True):
        prompt, new = completion.prompt_token_ids, completion.token_ids
        assert len(new) == (8 if sampling.min_new_tokens else sampling.max_new_tokens)
        repetition = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
        for step, raw in enumerate(logits_of(reference, prompt + new)[len(prompt) - 1 : -1]):
            logits = raw.clone()
            for token, bias in sampling.logit_bias.items():
                logits[token] += bias
            [logits] = repetition(torch.tensor([prompt + new[:step]]), logits[None])
            for token, times in Counter(new[:step]).items():
                logits[token] -= sampling.presence_penalty + times * sampling.frequency_penalty
            if step < sampling.min_new_tokens:
                logits[ENDS] = -math.inf
            assert logits.max() - logits[new[step]] < 2e-4, (sampling, step)
            if sampling.logprobs:
                assert abs(completion.logprobs[step] - raw.log_softmax(0)[new[step]]) < 2e-4
