"""Reading and editing the stream, input embeddings, and runs over some of the blocks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny_models
from archzoo import ArchzooError
from archzoo.testing import module_of
from engine_watch import PAGE
from tiny_models import assert_greedy, assert_logits_match, close, logits_of, streams_of, tokens

GREEDY = {"ignore_eos": True, "logprobs": True}
PUSH = torch.linspace(-2, 2, 32)
PROMPTS = [tokens(length, seed=length) for length in (20, 1, 33)]
CRAMPED = pytest.mark.parametrize(
    "options", [{}, {"max_batch_tokens": 4, "cache_tokens": 3 * PAGE}], ids=["roomy", "cramped"]
)


def pushed(reference, block):
    module = [*reference.model.layers, reference.model.norm][block]
    return module.register_forward_pre_hook(lambda _, x: (x[0] + PUSH, *x[1:]))


def push_in_place(h, span):
    h += PUSH


@CRAMPED
@pytest.mark.parametrize(
    "block, push", [(0, push_in_place), (1, lambda h, span: h + PUSH), (2, push_in_place)]
)
def test_edits_equal_hooks_and_stay_out_of_the_prefix_cache(load, reference, options, block, push):
    model = load(**options)
    model.generate(PROMPTS[:1], 1)
    with model.intercept(block, push), pushed(reference, block):
        for completion in model.generate(PROMPTS, 14, **GREEDY):
            assert_greedy(completion, reference)
        assert_logits_match(model, reference)
        close(model.hidden_states(PROMPTS[:1])[0], streams_of(reference, PROMPTS[0]))
    for completion in model.generate(PROMPTS[::-1], 3, **GREEDY):
        assert_greedy(completion, reference)


@CRAMPED
def test_a_reader_sees_every_position_that_is_fed_and_no_other(load, reference, options):
    model, seen = load(**options), {}

    def note(h, span):
        assert span.prompt_length == len(PROMPTS[span.sequence // 2])
        rows = seen.setdefault(span.sequence, {})
        rows.update(zip(range(span.start, span.end), h, strict=True))

    ends = list(range(0, tiny_models.VOCAB, 4))
    with model.intercept(1, note), model.intercept(1, push_in_place):
        results = model.generate(PROMPTS, 12, n=2, temperature=1.0, seed=0, stop_token_ids=ends)
    for index, done in enumerate(results):
        fed = done.prompt_token_ids + done.token_ids[:-1]
        close(torch.stack(list(seen[index].values())), streams_of(reference, fed)[1])


def test_an_intercept_touches_no_other_call(load, reference):
    model = load()
    [expected] = model.generate([tokens(5)], 20, ignore_eos=True)
    earlier = model.stream(tokens(5), 20, ignore_eos=True)
    text = next(earlier)
    with model.intercept(1, push_in_place), ThreadPoolExecutor(1) as pool:
        assert model.generate([tokens(5)], 4)[0].token_ids != expected.token_ids[:4]
        pool.submit(assert_logits_match, model, reference).result()
    for function, error, message in [
        (lambda h, span: 1 / 0, ZeroDivisionError, "zero"),
        (lambda h, span: h[0], ArchzooError, r"None or a tensor \[2, 32\], not \[32\]"),
        (lambda h, span: h * torch.nan, ArchzooError, "not finite"),
        (lambda h, span: model.release_cache(), ArchzooError, "inside its own"),
    ]:
        with model.intercept(1, function), pytest.raises(error, match=message):
            model.generate([[3, 4]])
    assert text + "".join(earlier) == expected.text
    with pytest.raises(ArchzooError, match=r"block is 3.*0 to 2"), model.intercept(3, print):
        pass


@CRAMPED
@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "granite"])
def test_input_embeddings(load, tmp_path, options, model_type):
    extra = {"embedding_multiplier": 3.0} if model_type == "granite" else {}
    reference = tiny_models.save(tmp_path, model_type=model_type, **extra)
    model = load(tmp_path, **options)
    vectors = torch.randn(2, 19, 32, generator=torch.Generator().manual_seed(0)) / 4
    close(torch.stack(model.logits(vectors)), reference(inputs_embeds=vectors).logits)
    *ours, zeros = model.generate([*vectors, [0] * 19], 10, repetition_penalty=1.5)
    theirs = reference.generate(inputs_embeds=vectors, max_new_tokens=10, repetition_penalty=1.5)
    assert [c.token_ids for c in ours] == theirs.tolist()
    assert ours[0].prompt_token_ids == [] and zeros.prompt_token_ids == [0] * 19
    assert_greedy(model.generate([[0] * 19], 3, **GREEDY)[0], reference)


@pytest.mark.parametrize(
    "prompt, message",
    [
        (torch.zeros(3, 31), r"\[3, 31\].*\[tokens, 32\]"),
        (torch.zeros(3), "token ids are integers"),
        (torch.zeros(0, 32), "empty"),
        (torch.zeros(257, 32), "max_length is 256"),
        (torch.full((3, 32), torch.inf), "not finite"),
    ],
)
def test_bad_input_embeddings(model, prompt, message):
    with pytest.raises(ArchzooError, match=f"prompt 1 .*{message}"):
        model.generate([[3], prompt])


@CRAMPED
@pytest.mark.parametrize("cut", [0, 1, 2])
def test_a_prefill_stops_at_a_block_and_resumes_beside_other_work(load, reference, options, cut):
    model, ran = load(**options), []
    blocks = module_of(model).blocks
    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(lambda *_, index=index: ran.append(index))
    streams = [h[0] for h in model.hidden_states(PROMPTS, [cut])]
    assert set(ran) == set(range(cut))
    ran.clear()
    for ids, logits in zip(PROMPTS, model.logits(streams, from_block=cut), strict=True):
        close(logits, logits_of(reference, ids))
    assert set(ran) == set(range(cut, 2))

    [expected] = model.generate([tokens(3)], 12, ignore_eos=True)
    bystander = model.stream(tokens(3), 12, ignore_eos=True)
    text = next(bystander)
    [rest] = model.hidden_states(streams[0], from_block=cut)
    close(rest, streams_of(reference, PROMPTS[0])[cut:])
    assert text + "".join(bystander) == expected.text
    assert_greedy(model.generate(PROMPTS[2:], 3, **GREEDY)[0], reference)
