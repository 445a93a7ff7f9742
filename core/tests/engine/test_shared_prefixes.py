"""Grouping decoding sequences by the pages that they share."""

from array import array
from itertools import count

from archzoo.engine.runner.shared_prefixes import MIN_SAVED_TOKENS, prefix_groups
from archzoo.engine.scheduler import Chunk
from engine_watch import sequence_of

PAGE = MIN_SAVED_TOKENS // 2


def groups_of(*prefixes, own=1):
    """Each letter is a page. Every sequence goes on with `own` pages that nobody shares."""
    fresh, chunks = count(1000), []
    for prefix in prefixes:
        seq = sequence_of(1)
        seq.tables = [array("i", [*map(ord, prefix), *(next(fresh) for _ in range(own))])]
        end = len(seq.tables[0]) * PAGE
        chunks.append(Chunk(seq, end - 1, end, True))
    return [tuple(group) for group in prefix_groups(chunks, PAGE)]


def test_a_long_common_prefix_makes_one_group():
    assert groups_of("abcdx", "abcd", "z", "abcdx") == [(4, [0, 1, 3])]


def test_a_short_one_gives_way_to_longer_ones_within_it():
    assert groups_of("abcd", "axyz", "abcd", "axyz", "a") == [(4, [0, 2]), (4, [1, 3])]


def test_a_small_saving_makes_no_group():
    assert groups_of("ab", "cd") == groups_of("a", "a") == groups_of("ab", "ab", own=9) == []
    assert groups_of("ab", "ab") == [(2, [0, 1])]
