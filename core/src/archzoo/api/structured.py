"""From a call's sampling options and tools to the grammar of each of its samples."""

import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from archzoo.api.call_grammar import CallGrammar
from archzoo.api.lark import ANY_TEXT, Lark, either
from archzoo.engine.engine import Engine
from archzoo.engine.grammar import Grammar, Vocabulary
from archzoo.engine.sampling import Sampling
from archzoo.errors import BadRequest, Unsupported
from archzoo.tokenizer.reply_format import Reply
from archzoo.tokenizer.tokenizer import Tokenizer

_NEWLINES = r"/\n{1,2}/?"


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._made = WeakKeyDictionary[Tokenizer, tuple[int, Vocabulary]]()

    def compile(
        self,
        texts: Sequence[Tokenizer],
        replies: Sequence[Reply | None],
        samplings: Sequence[Sampling],
    ) -> list[Grammar | None]:
        """For each prompt, its grammar or None. Equal ones are compiled once."""
        by_source, by_identity = dict[Any, Grammar](), dict[Any, Grammar]()

        def compiled(text: Tokenizer, reply: Reply | None, sampling: Sampling) -> Grammar | None:
            tools = reply and reply.tools
            if (option := sampling._structure()) is None and not (tools and tools.held):
                return None
            if (key := (text, id(sampling), reply and reply.prefix)) not in by_identity:
                vocabulary = self._vocabulary(text)
                name = " and ".join(filter(None, [option, "tools' schemas" if tools else None]))
                try:
                    source = _source(Lark(vocabulary.special), reply, sampling)
                except RecursionError:
                    raise BadRequest(f"cannot follow the {name}: it nests too deep") from None
                except UnicodeError as error:
                    raise BadRequest(f"cannot follow the {name}: {error}") from None
                if (text, source) not in by_source:
                    by_source[text, source] = vocabulary.compile(source, name)
                by_identity[key] = by_source[text, source]
            return by_identity[key]

        return [compiled(*own) for own in zip(texts, replies, samplings, strict=True)]

    def _vocabulary(self, text: Tokenizer) -> Vocabulary:
        """An adapter can bring a tokenizer and a head of its own."""
        engine, tokenizer = self._engine, text.require("structured output")
        outputs, on_gpu = engine.module.head.outputs, engine.options.device.type == "cuda"
        with self._lock:
            if text not in self._made or self._made[text][0] != outputs:
                made = Vocabulary(tokenizer, outputs, text.end_tokens, threaded=on_gpu)
                self._made[text] = outputs, made
            return self._made[text][1]


def _source(lark: Lark, reply: Reply | None, sampling: Sampling) -> str:
    output = lark.output(sampling)
    if reply is None:
        assert output is not None
        return lark.finish(output)
    return lark.finish(f"{_thinking(lark, reply)} {_answer(lark, reply, output)}")


def _thinking(lark: Lark, reply: Reply) -> str:
    """What may come before the answer. The prompt may have opened the thinking, or closed it."""
    if reply.format.thinking is None:
        return ""
    opening, closing = reply.format.thinking
    gap = "" if reply.format.answer else _NEWLINES
    if not reply.prefix and reply.format.may_think:
        return f"({lark.literal(opening)} {lark.until(closing)} {gap})?"
    _, opened, rest = reply.prefix.rpartition(opening.strip())
    if opened and closing.strip() not in rest:
        return f"{lark.until(closing)} {gap}"
    return gap if opened and rest.endswith(closing) else ""


def _answer(lark: Lark, reply: Reply, output: str | None) -> str:
    markup, tools = reply.format, reply.tools
    opening = "" if markup.answer in reply.prefix else lark.literal(markup.answer)
    if tools is None:
        return f"{opening} {output}"
    if markup.calls is None:
        raise Unsupported(
            "no plugin says how this chat template's tool calls are written, so they cannot be "
            "required, strict or combined with structured output"
        )
    grammar = CallGrammar(lark, markup.calls, tools)
    if tools.required:
        return grammar.calls()
    if output is None and not opening:
        return grammar.text_or_calls()
    return either([f"{opening} {output or ANY_TEXT}", grammar.calls()])
