"""A GGUF file's end tokens and sampling defaults, as generation_config.json."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from archzoo_gguf.container import decimal

_END_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_END_MARKERS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
"""GGUF keeps one EOS of a model's several. Like llama.cpp, this knows the others by their text."""
_END_CONTROLS = {
    *("</s>", "<eos>", "[EOS]", "[EOT]", "<EOT>", "_<EOT>", "[e~["),
    *("<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>"),
}
"""These count only as control tokens: `</s>` is plain HTML in Qwen's and Gemma's vocabularies."""
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    found = {"eos_token_id": sorted(_end_ids(metadata))} | _sampling(metadata)
    if suppressed := metadata.get("tokenizer.ggml.suppress_tokens"):
        found["suppress_tokens"] = suppressed
    return found


def marker_ids(tokens: list[str]) -> set[int]:
    """The tokens that are end markers by their text, whatever type the file gives them."""
    found = {token: i for i, token in enumerate(tokens) if token in _END_MARKERS}
    if found.keys() >= {"<|return|>", "<|call|>"} or found.keys() >= {"<|flush|>", "<|calls|>"}:
        found.pop("<|end|>", None)  # in these chat formats it ends a message within the turn
    return set(found.values())


def _end_ids(metadata: Mapping[str, Any]) -> set[int]:
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    typed = enumerate(zip(tokens, metadata.get("tokenizer.ggml.token_type", []), strict=False))
    ends = {i for i, (token, kind) in typed if kind == TokenType.CONTROL and token in _END_CONTROLS}
    stated = (metadata.get(f"tokenizer.ggml.{role}_token_id") for role in _END_ROLES)
    return ends | marker_ids(tokens) | {i for i in stated if i is not None}


def _sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF has no `do_sample`: llama.cpp samples unless the temperature is 0 or less."""
    prefix = "general.sampling."
    stated = {k.removeprefix(prefix): decimal(v) for k, v in metadata.items() if prefix in k}
    options = {ours: stated[theirs] for theirs, ours in _SAMPLING.items() if theirs in stated}
    if "top_k" in options:
        options["top_k"] = max(options["top_k"], 0)
    if options:
        options = options | {"do_sample": True} if options.get("temperature", 1) > 0 else {}
    if "penalty_repeat" in stated and stated.get("penalty_last_n") != 0:
        options["repetition_penalty"] = stated["penalty_repeat"]
    return options
