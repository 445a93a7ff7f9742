"""A task's generation options and a checkpoint's, combined as transformers' `generate` does."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.generation import logits_process

from archzoo.engine.sampling import Processor, Sampling
from archzoo.errors import Unsupported

_DEFAULTS = {"temperature": 1.0, "top_k": 50}
"""transformers' own, where they are not those of `Sampling`."""
_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_PROCESSED = (
    *("sequence_bias", "no_repeat_ngram_size", "bad_words_ids", "forced_bos_token_id"),
    *("forced_eos_token_id", "exponential_decay_length_penalty", "suppress_tokens"),
    "begin_suppress_tokens",
)
_HONOURED = {
    *(*_WHEN_SAMPLING, *_PROCESSED, "do_sample", "repetition_penalty", "eos_token_id"),
    *("min_length", "min_new_tokens", "max_length"),
}
_NEUTRAL = {
    **dict.fromkeys(("n", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("penalty_alpha", "encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("watermarking_config", "stop_strings", "dola_layers", "max_time"), None),
    **dict.fromkeys(("force_words_ids", "constraints"), None),
    "num_beams": 1,
    "skip_special_tokens": True,
    "encoder_repetition_penalty": 1,
}
"""Options that are not supported, with the value that asks for nothing."""
_NEUTRAL_WHEN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_NO_EFFECT = {
    *("use_cache", "pad_token_id", "bos_token_id", "length_penalty", "early_stopping"),
    *("renormalize_logits", "cache_implementation"),
}


def sampling_for(
    task: Mapping[str, Any],
    checkpoint: Mapping[str, Any],
    prompt_length: int,
    max_gen_toks: int,
    eos_token_id: int | None,
    until: Sequence[str],
    device: torch.device,
) -> Sampling:
    """`task` is from `normalize_gen_kwargs`, and `checkpoint` is the generation config."""
    stated = {k: v for k, v in checkpoint.items() if v is not None and k != "max_length"}
    asked: dict[str, Any] = _DEFAULTS | stated | dict(task)
    neutral = _NEUTRAL | (_NEUTRAL_WHEN_SAMPLING if asked["do_sample"] else {})
    for name, value in neutral.items():
        if asked.get(name) not in (None, value):
            whose = "the task" if name in task else "the checkpoint's generation config"
            raise Unsupported(f"{whose} sets {name}={asked[name]!r:.60}, which is not supported")
    # What is left is an option of `Sampling`, or is refused by it.
    own = {k: v for k, v in task.items() if k not in {*_HONOURED, *neutral, *_NO_EFFECT}}
    if asked["do_sample"]:
        own |= {name: asked.get(name) for name in _WHEN_SAMPLING}
        own["top_k"] = max(own["top_k"] or 0, 0)
    # As in `hf`, a checkpoint's max_new_tokens wins over the task's limit.
    limit = asked.get("max_length") or prompt_length + max_gen_toks
    count = asked.get("max_new_tokens") or limit - prompt_length
    least = asked.get("min_new_tokens") or (asked.get("min_length") or 0) - prompt_length
    ends = asked.get("eos_token_id")
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    processors = _processors(asked, prompt_length, prompt_length + count, ends, device)
    stop_ids = set(own.pop("stop_token_ids", ()))
    if not own.pop("ignore_eos", False):
        stop_ids |= {*ends, eos_token_id} - {None}
    options = {
        "max_new_tokens": count,
        "min_new_tokens": min(max(least, 0), count),
        "repetition_penalty": None if processors else asked.get("repetition_penalty"),
        "logits_processor": processors,
        "stop": until,
        "stop_token_ids": stop_ids,
        "ignore_eos": True,  # config.json may name end tokens that the generation config does not
        "skip_special_tokens": False,  # as `hf` looks for stop strings
    }
    return Sampling(**options | own)


def _processors(
    asked: Mapping[str, Any], start: int, end: int, ends: list[int], device: torch.device
) -> list[Processor]:
    """transformers' own, in its order, for what the sampler lacks. The answer spans start:end."""
    if all(asked.get(name) in _off(name) for name in _PROCESSED):
        return []
    hf: Any = logits_process
    first = start + (start == 1 and asked.get("forced_bos_token_id") is not None)
    makers = {
        "sequence_bias": hf.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda penalty: hf.RepetitionPenaltyLogitsProcessor(float(penalty)),
        "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda words: hf.NoBadWordsLogitsProcessor(words, ends or None),
        "forced_bos_token_id": hf.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda token: hf.ForcedEOSTokenLogitsProcessor(end, token, device),
        "exponential_decay_length_penalty": (
            lambda decay: hf.ExponentialDecayLengthPenalty(decay, ends, start)
        ),
        "suppress_tokens": lambda ids: hf.SuppressTokensLogitsProcessor(ids, device),
        "begin_suppress_tokens": (
            lambda ids: hf.SuppressTokensAtBeginLogitsProcessor(ids, first, device)
        ),
    }
    return [make(asked[name]) for name, make in makers.items() if asked.get(name) not in _off(name)]


def _off(name: str) -> tuple[Any, ...]:
    return (None, [], 0) if name == "no_repeat_ngram_size" else (None, [])
