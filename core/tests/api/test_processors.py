"""With one logits processor for a whole call, each sequence gets what it gets alone."""

import itertools
import threading
from collections import Counter, defaultdict
from functools import partial

import pytest
import torch

import archzoo

PROMPTS = [[5], [6, 7, 8], [9, 10]]
SCRIPT = [20, 31, 42, 53]
STEPS = len(SCRIPT) * len(PROMPTS)


def forced(logits, token):
    return torch.full_like(logits, -1e9).index_fill(1, torch.tensor([token]), 0)


class Counts:
    """It holds what `copy.deepcopy` refuses."""

    def __init__(self, held=None):
        self.step, self.torch, self.lock, self.held = 0, torch, threading.Lock(), held

    def __call__(self, ids, logits):
        self.step += 1
        return forced(logits, SCRIPT[self.step - 1])

    method = __call__


class Slotted:
    __slots__ = ("rest",)

    def __init__(self):
        self.rest = SCRIPT[::-1]

    def __call__(self, ids, logits):
        return forced(logits, self.rest.pop())


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("step", torch.tensor(-1))

    def forward(self, ids, logits):
        return forced(logits, SCRIPT[self.step.add_(1)])


class Matcher:
    """As xgrammar's: a handle to state that only `fork` can copy."""

    def __init__(self, step=0):
        self.handle = memoryview(bytearray([step]))

    def fork(self):
        return Matcher(self.handle[0])

    def advance(self):
        self.handle[0] += 1
        return SCRIPT[self.handle[0] - 1]


def taking(advance):
    return lambda ids, logits: forced(logits, advance())


def wrapping(inner):
    return lambda ids, logits: inner(ids, logits)


def with_nonlocal():
    start = None

    def step(ids):
        nonlocal start
        start = start or ids.shape[1]
        return ids.shape[1] - start

    return lambda ids, logits: forced(logits, SCRIPT[step(ids)])


def with_history(history, ids, logits):
    history.append(ids)
    return forced(logits, SCRIPT[len(history) - 1])


def with_dict():
    state = {}
    return lambda ids, x: forced(x, SCRIPT[ids.shape[1] - state.setdefault("start", ids.shape[1])])


def with_default():
    return lambda ids, logits, history=[]: with_history(history, ids, logits)


def with_class_attribute():
    class Remembers:
        history = []  # noqa: RUF012

        def __call__(self, ids, logits):
            return with_history(self.history, ids, logits)

    return Remembers()


def in_a_script(source):
    scope = dict(globals())
    exec(source, scope)
    return scope["f"]


STATEFUL = {
    "object": Counts,
    "slots": Slotted,
    "module": Module,
    "method": lambda: Counts().method,
    "wrapped": lambda: wrapping(Counts()),
    "decorated": lambda: torch.no_grad()(with_nonlocal()),
    "partial": lambda: partial(with_history, []),
    "nonlocal": with_nonlocal,
    "dict": with_dict,
    "default": with_default,
    "class attribute": with_class_attribute,
    "matcher": lambda: taking(Matcher().advance),
    "pop": lambda: taking(SCRIPT[::-1].pop),
    "iterator": lambda: taking(partial(next, itertools.cycle([*SCRIPT, 3]))),
    "generator": lambda: taking(partial(next, (token for token in SCRIPT))),
    "global object": lambda: in_a_script("p = Counts(); f = lambda ids, x: p(ids, x)"),
    "global": lambda: in_a_script(
        "n = -1\ndef f(ids, x):\n global n; n += 1; return forced(x, SCRIPT[n])"
    ),
}


def said(model, processor, prompts=PROMPTS, **options):
    results = model.generate(prompts, len(SCRIPT), logits_processor=processor, **options)
    return [result.token_ids for result in results]


@pytest.mark.parametrize("make", STATEFUL.values(), ids=STATEFUL)
def test_each_sequence_has_its_own_state(model, make):
    assert said(model, make(), n=2) == [SCRIPT] * 6


def test_a_lone_sequence_gets_the_callers_object_and_a_batch_leaves_it_fresh(model):
    processor = Counts()
    each = [archzoo.Sampling(max_new_tokens=4, logits_processor=processor.method) for _ in PROMPTS]
    assert [result.token_ids for result in model.generate(PROMPTS, sampling=each)] == [SCRIPT] * 3
    assert processor.step == 0
    assert said(model, processor, PROMPTS[:1]) == [SCRIPT] and processor.step == 4


def test_a_sequences_processors_keep_the_state_that_they_have_in_common(model):
    history = []
    both = (
        lambda ids, logits: history.append(ids) or logits,
        lambda ids, logits: forced(logits, SCRIPT[len(history) - 1]),
    )
    assert said(model, both) == [SCRIPT] * 3


def test_what_a_processor_records_reaches_the_caller(model):
    lengths, firsts, by_first, tally, box, calls = [], set(), defaultdict(list), Counter(), [0], 0

    def record(ids, logits):
        nonlocal calls
        calls, first = calls + 1, ids[0, 0].item()
        box[0] += 1
        tally["calls"] += 1
        lengths.append(ids.shape[1])
        firsts.add(first)
        by_first[first].append(ids.shape[1])
        return logits

    class Recorder:
        def __init__(self):
            self.seen = []

        def __call__(self, ids, logits):
            return self.seen.append(ids.shape[1]) or logits

    recorder = Recorder()
    said(model, [record, recorder], n=2, ignore_eos=True)
    expected = {p[0]: sorted([*range(len(p), len(p) + 4)] * 2) for p in PROMPTS}
    assert {first: sorted(seen) for first, seen in by_first.items()} == expected
    assert sorted(lengths) == sorted(recorder.seen) == sorted(itertools.chain(*expected.values()))
    assert (calls, box, tally["calls"], firsts) == (2 * STEPS, [2 * STEPS], 2 * STEPS, {5, 6, 9})


def test_tokenizers_models_and_tables_are_not_copied(model, reference):
    vocabulary = {str(token): token for token in range(5000)}
    held = [model, model.tokenizer, reference, vocabulary, list(vocabulary), torch.empty(1 << 22)]
    seen = []

    class Holds(Counts):
        def __call__(self, ids, logits):
            seen.append(list(map(id, self.held)))
            return super().__call__(ids, logits)

    assert said(model, Holds(held)) == [SCRIPT] * 3
    assert seen == [list(map(id, held))] * STEPS


class Node:
    def __init__(self):
        self.children = {}


@pytest.mark.parametrize("kind", [dict, Node])
def test_a_trie_is_shared_and_the_place_in_it_is_not(model, kind):
    def children(node):
        return node if kind is dict else node.children

    root, seen = kind(), set()
    for path in SCRIPT, *itertools.product(range(60, 66), repeat=4):
        node = root
        for token in path:
            node = children(node).setdefault(token, kind())

    class Walks:
        def __init__(self):
            self.rows = {0: root}

        def __call__(self, ids, logits):
            token, self.rows[0] = next(iter(children(self.rows[0]).items()))
            seen.add(id(self.rows[0]))
            return forced(logits, token)

    assert said(model, Walks()) == [SCRIPT] * 3
    assert len(seen) == len(SCRIPT)


@pytest.mark.parametrize("kind", [list, set])
def test_using_up_a_shared_table_is_refused(model, kind):
    words = kind(map(str, range(2000)))
    with pytest.raises(archzoo.BadRequest, match=r"takes entries out.*processor of its own"):
        said(model, taking(lambda: len(words.pop())))


def test_transformers_processors_give_what_transformers_gives_alone(model, reference):
    import transformers as hf

    def make():
        return [
            hf.SequenceBiasLogitsProcessor([[[11], 2.0], [[11, 12], 9.0]]),
            hf.NoRepeatNGramLogitsProcessor(2),
            hf.WatermarkLogitsProcessor(reference.config.vocab_size, "cpu"),
            hf.UnbatchedClassifierFreeGuidanceLogitsProcessor(2.0, reference),
        ]

    def alone(prompt):
        options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
        processors = hf.LogitsProcessorList(make())
        ids = reference.generate(torch.tensor([prompt]), logits_processor=processors, **options)
        return ids[0, len(prompt) :].tolist()

    processors, expected = make(), [alone(prompt) for prompt in PROMPTS]
    for _ in range(2):
        assert said(model, processors, ignore_eos=True) == expected


def test_state_that_cannot_be_copied_is_refused(model):
    with pytest.raises(archzoo.BadRequest, match=r"its map cannot be copied.*processor of its own"):
        said(model, taking(partial(next, map(int, (token for token in SCRIPT)))))
