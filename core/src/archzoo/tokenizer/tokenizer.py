"""A checkpoint's tokenizer, chat template and end tokens."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from archzoo.checkpoint.source import Source
from archzoo.errors import ArchzooError
from archzoo.tokenizer.files import staged
from archzoo.tokenizer.slow import FILES, open_other

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Tokenizer:
    """The tokenizer is opened when it is first needed, so token ids work even without one."""

    def __init__(self, source: Source, config: Mapping[str, Any], trust_remote_code: bool) -> None:
        self._source = source
        self._config = config
        self._trust_remote_code = trust_remote_code
        self._generation = source.json("generation_config.json") or {}
        self._stated_ends = _end_ids(config, "config.json")
        if isinstance(section := config.get("text_config"), Mapping):
            self._stated_ends |= _end_ids(section, "config.json")
        self._stated_ends |= _end_ids(self._generation, "generation_config.json")
        self._lock = threading.Lock()
        self._absence = f"{source.name} has no tokenizer"

    @cached_property
    def tokenizer(self) -> Any:
        """A transformers tokenizer, or None. A tokenizer.json is taken exactly as it stands."""
        source = self._source
        if source.matching(["tokenizer.json"]):
            from transformers import PreTrainedTokenizerFast

            with staged(source, ["tokenizer.json"]) as folder:
                try:
                    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
                except Exception as error:
                    raise ArchzooError(
                        f"cannot read the tokenizer of {source.name}: {error!r}"
                    ) from error
            tokenizer.name_or_path = source.name
            return tokenizer
        if source.json("tokenizer_config.json") is None and not source.matching(FILES):
            return None
        source.fetch(FILES)
        try:
            tokenizer = open_other(source, self._config, self._trust_remote_code)
        except ArchzooError as error:
            self._absence = f"{source.name} has no tokenizer.json; {error}"
            return None
        # From settings alone, transformers makes up a tokenizer of nothing but special tokens.
        if tokenizer.get_vocab().keys() <= {
            *tokenizer.all_special_tokens,
            *tokenizer.added_tokens_encoder,
        }:
            self._absence = f"{source.name} has a tokenizer_config.json, but no tokenizer.json"
            return None
        return tokenizer

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Those of the config, the generation config and the tokenizer together."""
        own = None if self.tokenizer is None else self.tokenizer.eos_token_id
        return frozenset(self._stated_ends if own is None else {*self._stated_ends, own})

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        stated = self._generation
        options = {k: stated[k] for k in _SAMPLING_DEFAULTS if stated.get(k) is not None}
        if options.get("top_k") == -1:  # other engines' way to keep every token
            options["top_k"] = 0
        if stated.get("do_sample"):
            return {"temperature": 1.0} | options
        return {k: v for k, v in options.items() if k == "repetition_penalty"}

    def require(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise ArchzooError(f"{purpose} needs a tokenizer (token ids do not): {self._absence}")
        return self.tokenizer

    def require_template(self) -> None:
        if not self.require("chat").chat_template:
            raise ArchzooError(f"{self._source.name} has no chat template; use generate instead")

    def encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        tokenizer = self.require("a text prompt")
        for text in texts:
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise ArchzooError(
                    f"the prompt {text!r:.60} is not valid Unicode: {error}"
                ) from None
        with self._lock:  # a call may reset the Rust tokenizer's padding and truncation
            encoded = tokenizer(list(texts), add_special_tokens=add_special_tokens, verbose=False)
        ids: list[list[int]] = encoded["input_ids"]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and spare ids past the tokenizer's last, give no text."""
        known = [token for token in ids if token < self._size]
        text: str = self.tokenizer.decode(
            known, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def render(self, conversation: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        """A conversation through the chat template, ready for the assistant's turn."""
        tokenizer = self.require("chat")
        if not isinstance(options, Mapping):
            raise ArchzooError(f"template_options must be a mapping, not {options!r:.80}")
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        if "chat_template" not in options:
            self.require_template()
        try:
            text: str = tokenizer.apply_chat_template(list(conversation), tokenize=False, **options)
        except Exception as error:
            raise ArchzooError(f"the chat template refused the conversation: {error}") from error
        return text

    @cached_property
    def _size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1


def _end_ids(config: Mapping[str, Any], file: str) -> set[int]:
    stated = config.get("eos_token_id")
    ids = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(type(token) is int for token in ids):
        raise ArchzooError(f"{file}: eos_token_id must be an id or a list of ids, not {stated!r}")
    return set(ids)
