"""Holding a sequence to a grammar, through llguidance."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence, Set
from functools import lru_cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from archzoo.engine.constraints import Bitmask, Constraint, MaskRow, set_bits
from archzoo.engine.grammar_trial import fault_of
from archzoo.errors import BadRequest, Unsupported
from archzoo.kernels.specs import cdiv

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_THREADS = 8
_EXCERPT = re.compile(r"\n +\d+ \|.*|\n<non-verbose/>", re.DOTALL)
"""What follows the reason in llguidance's errors."""


class Grammar:
    """A compiled grammar, which sequences share.

    A matcher's copies share its lexer, and with it a lock and a limit on states. So the grammar is
    compiled once for each thread that makes masks, and again when a lexer has met its limit.
    """

    def __init__(self, vocabulary: "Vocabulary", source: str, name: str) -> None:
        """`name` says in an error where it came from."""
        if fault := fault_of(source):
            raise BadRequest(f"cannot follow the {name}: {fault}")
        self.vocabulary, self._source, self.name = vocabulary, source, name
        self.fingerprint = zlib.crc32(source.encode())
        self.starts: dict[int, LLMatcher] = {}
        """One for each lexer. They are copied, and never advanced."""
        self._sequences = count()
        self.compile(0)

    def next_lexer(self) -> int:
        if (lexer := next(self._sequences) % self.vocabulary.threads) not in self.starts:
            self.compile(lexer)
        return lexer

    def compile(self, lexer: int) -> None:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.vocabulary.tokenizer, self._source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise _refusal(matcher, self.name)
        self.starts[lexer] = matcher


class Vocabulary:
    """A tokenizer as llguidance needs it. Making one takes about a second."""

    def __init__(self, tokenizer: Any, outputs: int, end_tokens: Set[int], threaded: bool) -> None:
        """`outputs` is the width of the logits. A process that may fork cannot be `threaded`."""
        from llguidance import LLExecutor, hf

        vocab = tokenizer.get_vocab()
        size = max(vocab.values()) + 1
        self.end_tokens = frozenset(t for t in end_tokens if 0 <= t < min(size, outputs))
        if not self.end_tokens:
            raise Unsupported("structured output needs an end token, and this checkpoint has none")
        try:
            self.tokenizer = hf.from_tokenizer(
                tokenizer, max(size, outputs), sorted(self.end_tokens)
            )
        except ValueError as error:
            raise Unsupported(
                "structured output needs a tokenizer.json with byte-level tokens or byte "
                f"fallback: {error!s:.200}"
            ) from None
        added = tokenizer.get_added_vocab().items()
        self.special = {text: t for text, t in added if self.tokenizer.is_special_token(t)}
        """The tokens that a grammar must name by id, since no text in it matches them."""
        self._words = cdiv(self.tokenizer.vocab_size, 32)
        self.threads = min(_MAX_THREADS, cdiv(os.cpu_count() or 1, 2)) if threaded else 1
        self._executor = LLExecutor(self.threads) if threaded else None
        self.compile = lru_cache(16)(partial(Grammar, self))
        """Remembers the latest grammars, as a server's clients send the same ones again."""

    def write_masks(self, matchers: list[tuple["LLMatcher", int]], bitmask: Bitmask) -> None:
        """Each matcher's mask into its row. With threads, the GIL is given up only once."""
        from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

        fits = bitmask.shape[1] == self._words  # or the tokenizer has ids that the head lacks
        masks = bitmask if fits else np.empty((len(bitmask), self._words), np.int32)
        if self._executor is not None:
            fill_next_token_bitmask_par(self._executor, matchers, masks)
        else:
            for matcher, row in matchers:
                fill_next_token_bitmask(matcher, masks, row)
        if not fits:
            rows, words = [row for _, row in matchers], min(self._words, bitmask.shape[1])
            bitmask[rows, :words], bitmask[rows, words:] = masks[rows, :words], 0


class GrammarConstraint(Constraint):
    """One sequence's place in a grammar.

    The end tokens are allowed only where the grammar is complete. Before `min_length` they are
    allowed only if nothing else is.
    """

    def __init__(self, grammar: Grammar, start: int, min_length: int, end_tokens: Set[int]) -> None:
        """The grammar begins at position `start`."""
        self._grammar, self._vocabulary = grammar, grammar.vocabulary
        self.fingerprint, self._lexer = grammar.fingerprint, grammar.next_lexer()
        self._original: LLMatcher | None = None
        """What its matcher is a copy of."""
        self._start, self._min_length, self._end_tokens = start, min_length, end_tokens
        self._more_ends = end_tokens - grammar.vocabulary.end_tokens
        self._state: tuple[LLMatcher, int, list[int]] | None = None
        """A matcher, the length of the sequence that it has read, and the guesses past that."""

    def applies(self, length: int) -> bool:
        return True

    @staticmethod
    def fill(rows: Sequence[MaskRow], bitmask: Bitmask) -> None:
        # A matcher is in one place at a time, so a draft's positions take a batch each.
        batches = defaultdict[tuple[Vocabulary, int], list[MaskRow]](list)
        depths = defaultdict[GrammarConstraint, int](int)
        for row in sorted(rows, key=lambda row: row.constraint._lexer):  # a thread takes a run
            batches[row.constraint._vocabulary, depths[row.constraint]].append(row)
            depths[row.constraint] += 1
        for (vocabulary, _), batch in sorted(batches.items(), key=lambda item: item[0][1]):
            found = [(row.constraint._advance(row, bitmask), row) for row in batch]
            if ready := [(matcher, row) for matcher, row in found if matcher is not None]:
                vocabulary.write_masks([(matcher, row.row) for matcher, row in ready], bitmask)
            for matcher, row in ready:
                row.constraint._amend(matcher, row, bitmask)

    def release(self) -> None:
        self._state = None

    def _advance(self, row: MaskRow, bitmask: Bitmask) -> "LLMatcher | None":
        """The matcher after the row's tokens; None if the row's mask is already written."""
        _, _, tokens, ahead = row
        ends = self._vocabulary.end_tokens
        if len(tokens) + len(ahead) > self._start and (ahead or tokens)[-1] in ends:
            bitmask[row.row] = 0  # under `ignore_eos`, or in a row that nobody will read
            set_bits(bitmask[row.row], ends, True)
            return None
        state, self._state = self._state, None  # after Ctrl-C in here, start afresh
        if state is None:
            self._original = self._grammar.starts[self._lexer]
            state = self._original.deep_copy(), self._start, []
        matcher, length, guesses = state
        wanted = [*tokens[length:], *ahead]
        kept = len(guesses)
        while guesses[:kept] != wanted[:kept]:
            kept -= 1
        # Some grammars cannot roll back, and a wrong guess may have met a limit.
        if kept < len(guesses) and not matcher.rollback(len(guesses) - kept):
            return self._advance(row, bitmask)
        read = kept + matcher.try_consume_tokens(wanted[kept:])
        if read < len(wanted):  # a lexer at its limit takes no token, and says so only here
            matcher.compute_bitmask()
        certain = min(read, len(tokens) - length)
        if not matcher.is_error():
            self._state = matcher, length + certain, wanted[certain:read]
            if read < len(wanted):  # a guess that the grammar forbids is never kept
                bitmask[row.row] = 0
                return None
        return matcher

    def _retry(self, row: MaskRow, bitmask: Bitmask) -> None:
        """Others may have used up the lexer. The error is this sequence's if a new one fails."""
        if alone := self._original is self._grammar.starts[self._lexer]:
            self._grammar.compile(self._lexer)
        self._state = None
        if (matcher := self._advance(row, bitmask)) is not None:
            self._vocabulary.write_masks([(matcher, row.row)], bitmask)
            self._amend(matcher, row, bitmask, alone)

    def _amend(
        self, matcher: "LLMatcher", row: MaskRow, bitmask: Bitmask, alone: bool = False
    ) -> None:
        if matcher.is_error() and not alone:
            self._retry(row, bitmask)
        elif matcher.is_error():
            bitmask[row.row], self.error = 0, _refusal(matcher, self._grammar.name)
        elif len(row.tokens) + len(row.ahead) < self._min_length and not matcher.is_stopped():
            mask = bitmask[row.row].copy()
            set_bits(mask, self._end_tokens, False)
            if mask.any():
                bitmask[row.row] = mask
        elif self._more_ends and matcher.is_accepting():
            set_bits(bitmask[row.row], self._more_ends, True)


def _refusal(matcher: "LLMatcher", name: str) -> BadRequest:
    reason = " ".join(_EXCERPT.sub("", matcher.get_error()).split())
    if name != "grammar":  # the place is in Lark that the user never saw
        reason = re.sub(r"at \d+\(\d+\): ", "", reason)
    if reason == "NoExtensionBias":
        reason = "no token can continue it"
    return BadRequest(f"cannot follow the {name}: {reason:.500}")
