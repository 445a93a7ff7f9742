"""A checkpoint's tokenizer, chat templates, end tokens and generation config."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from archzoo.checkpoint.source import Source
from archzoo.errors import ArchzooError, BadCheckpoint, BadRequest, Unsupported
from archzoo.tokenizer.chat_template import ChatTemplate
from archzoo.tokenizer.detokenizer import Decoder
from archzoo.tokenizer.fast import open_tekken, open_tokenizer_json
from archzoo.tokenizer.files import CONFIG, TEKKEN, TOKENIZER_JSON, NoTemporarySpace, TokenizerFiles
from archzoo.tokenizer.messages import parse_conversation
from archzoo.tokenizer.reply_format import ReplyFormat, reply_format
from archzoo.tokenizer.slow import open_slow, own_code

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Tokenizer:
    """Reads its files at once, and parses them on first use: importing transformers is slow.

    Token ids work without a tokenizer. `base` is the model's tokenizer, if `source` is an adapter;
    it supplies whatever the adapter lacks.
    """

    def __init__(
        self,
        source: Source,
        config: Mapping[str, Any],
        trust_remote_code: bool,
        base: "Tokenizer | None" = None,
    ) -> None:
        self._source = source
        self._config = config
        self._trust_remote_code = trust_remote_code
        self._generation = source.json("generation_config.json") or {}
        self._stated_ends = _end_ids(config, "config.json")
        if isinstance(section := config.get("text_config"), Mapping):
            self._stated_ends |= _end_ids(section, "config.json")
        self._stated_ends |= _end_ids(self._generation, "generation_config.json")
        self._files: TokenizerFiles = TokenizerFiles(source)
        self._template_files: list[TokenizerFiles] = [self._files]
        if base is not None:
            self._files = self._files if self._files.vocabulary else base._files
            self._generation = self._generation or base._generation
            self._stated_ends |= base._stated_ends
            self._template_files += base._template_files
        self._lock = threading.Lock()
        self._absence = f"{source.name} has no tokenizer"
        if trust_remote_code and self._files.vocabulary not in ([TOKENIZER_JSON], [TEKKEN]):
            # A checkpoint's own code can read any file, so it must run while the folder is there.
            with suppress(ArchzooError):
                _ = own_code(self._files, config) and self.tokenizer

    def for_adapter(self, source: Source) -> "Tokenizer":
        """With an adapter's own vocabulary and chat templates; this one if it has neither."""
        own = Tokenizer(source, self._config, self._trust_remote_code, base=self)
        files = own._template_files[0]
        return own if files.vocabulary or files.chat_templates() else self

    @cached_property
    def tokenizer(self) -> Any:
        """A transformers tokenizer, or None."""
        if (tokenizer := self._open()) is not None:
            found = (files.chat_templates() for files in self._template_files)
            templates = next(filter(None, found), {})
            named = templates.keys() - {"default"}
            tokenizer.chat_template = (
                templates if named else templates.get("default", tokenizer.chat_template)
            )
            tokenizer.name_or_path = self._source.name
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
        if options.get("top_k") == -1:  # vLLM's way to keep every token
            options["top_k"] = 0
        if stated.get("do_sample"):
            return {"temperature": 1.0} | options
        return {k: v for k, v in options.items() if k == "repetition_penalty"}

    def require(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise Unsupported(f"{purpose} needs a tokenizer (token ids do not): {self._absence}")
        return self.tokenizer

    def require_template(self) -> None:
        if not self.require("chat").chat_template:
            raise Unsupported(
                f"{self._source.name} has no chat template; "
                "put a chat_template.jinja into its folder, or use generate"
            )

    def encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        tokenizer = self.require("a text prompt")
        for text in texts:
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise BadRequest(f"the prompt {text!r:.60} is not valid Unicode: {error}") from None
        with self._lock:  # a call may reset the Rust tokenizer's padding and truncation
            encoded = tokenizer(list(texts), add_special_tokens=add_special_tokens, verbose=False)
        ids: list[list[int]] = encoded["input_ids"]
        return ids

    def decoder(self, skip_special_tokens: bool = True) -> Decoder:
        return self._decoders[skip_special_tokens]

    def render(
        self, conversation: object, options: Mapping[str, Any], name: str = "the conversation"
    ) -> str:
        """A conversation through the chat template, ready for the assistant's turn."""
        messages, template = parse_conversation(conversation, name), self._template(options)
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        return template.render(messages, options)

    def reply_format(self, options: Mapping[str, Any], with_tools: bool) -> ReplyFormat | None:
        """How answers are marked up under the chat template that these options choose."""
        return self._reply_formats(self._template(options), with_tools)

    def _template(self, options: Mapping[str, Any]) -> ChatTemplate:
        tokenizer = self.require("chat")
        if not isinstance(options, Mapping):
            raise BadRequest(f"template_options must be a mapping, not {options!r:.80}")
        chosen, tools = options.get("chat_template"), options.get("tools")
        if chosen is None:
            self.require_template()
        elif not isinstance(chosen, str):
            raise BadRequest(f"chat_template must be a name or a template, not {chosen!r:.80}")
        try:
            text = tokenizer.get_chat_template(chosen, tools)
        except ValueError as error:  # several templates, and no default
            raise BadRequest(str(error)) from None
        if text == chosen and "{" not in text:
            raise BadRequest(f"{self._source.name} has no chat template named {chosen!r:.80}")
        return self._templates(text, bool(tools))

    def _open(self) -> Any:
        files, name = self._files, self._files.source.name
        if files.vocabulary == [TOKENIZER_JSON]:
            try:
                return open_tokenizer_json(files, self._config)
            except ArchzooError:
                raise
            except Exception as error:
                raise BadCheckpoint(f"cannot read the tokenizer of {name}: {error!r}") from error
        if not files.json(CONFIG) and not files.vocabulary:
            return None
        try:
            if files.vocabulary == [TEKKEN]:
                return open_tekken(files)
            if files.vocabulary or own_code(files, self._config):
                tokenizer = open_slow(files, self._config, self._trust_remote_code)
                # Without its vocabulary file, a class makes a tokenizer of special tokens alone.
                special = {*tokenizer.all_special_tokens, *tokenizer.added_tokens_encoder}
                if not tokenizer.get_vocab().keys() <= special:
                    return tokenizer
            self._absence = f"{name} has a tokenizer's settings, but no tokenizer.json"
        except NoTemporarySpace:
            raise
        except ArchzooError as error:
            self._absence = f"{name} has no tokenizer.json; {error}"
        except Exception as error:
            reason = " ".join(str(error).split())
            self._absence = f"{name} has no tokenizer.json; its tokenizer failed: {reason}"
        return None

    @cached_property
    def _templates(self) -> Callable[[str, bool], ChatTemplate]:
        return lru_cache(maxsize=16)(partial(ChatTemplate, self.tokenizer))

    @cached_property
    def _reply_formats(self) -> Callable[[ChatTemplate, bool], ReplyFormat | None]:
        return lru_cache(maxsize=16)(partial(reply_format, self.tokenizer))

    @cached_property
    def _decoders(self) -> dict[bool, Decoder]:
        size = max(self.require("decoding").get_vocab().values()) + 1
        return {skip: Decoder(self.tokenizer, size, skip) for skip in (True, False)}


def _end_ids(config: Mapping[str, Any], file: str) -> set[int]:
    stated = config.get("eos_token_id")
    ids = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(type(token) is int for token in ids):
        raise BadCheckpoint(f"{file}: eos_token_id must be an id or a list of ids, not {stated!r}")
    return set(ids)
