"""Structured outputs, and checks of them that know nothing of llguidance."""

import json
import re

import jsonschema
import regex
import torch

from archzoo import Sampling
from tiny_models import logits_of

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "日"]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PATTERN = r"(hell| w)[a-z]{6,14}-[0-9]{2,9}"
CHOICES = ["he", "hello", "é日", "<end>", "a/b\n"]
GRAMMAR = 'start: "(" start ")" | /[0-9]/'


def samplings(**options):
    kinds = {"json_schema": SCHEMA}, {"regex": PATTERN}, {"choices": CHOICES}, {"grammar": GRAMMAR}
    return [Sampling(**kind, **options) for kind in kinds]


def assert_follows(completion, sampling):
    text = completion.text
    assert completion.finish_reason == "stop"
    if sampling.json_schema:
        jsonschema.validate(json.loads(text), sampling.json_schema)
    elif sampling.regex:
        assert re.fullmatch(sampling.regex, text)
    elif sampling.choices:
        assert text in sampling.choices
    else:
        assert re.fullmatch(r"\(*[0-9]\)*", text) and text.count("(") == text.count(")")


def assert_best_allowed(completion, tokenizer, reference, pattern=PATTERN):
    """Each token is the reference's best among those after which the pattern can still match."""
    texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    prompt, said = completion.prompt_token_ids, ""
    rows = logits_of(reference, prompt + completion.token_ids)[len(prompt) - 1 :]
    for token, row in zip(completion.token_ids, rows, strict=False):
        allowed = [
            i for i, t in enumerate(texts) if regex.fullmatch(pattern, said + t, partial=True)
        ]
        allowed += [tokenizer.eos_token_id] * bool(re.fullmatch(pattern, said))
        assert token in allowed
        torch.testing.assert_close(row[token], row[allowed].max(), atol=2e-4, rtol=0)
        said += texts[token]
