"""A draft never changes the output, and proposes what it would with no cache at all."""

import gc
import random
import weakref
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from types import SimpleNamespace

import pytest
import torch

import archzoo
import draft_models
import sampler_cases
import tiny_models
from archzoo import ArchzooError, Sampling
from draft_models import TARGET, acceptance, poison, prompts_of, rounds_of
from engine_watch import assert_idle, steps_of, under_way
from tensor_ranks import Threads, everywhere
from tiny_models import assert_greedy, logits_of

KINDS = pytest.mark.parametrize("kind", ["model", "eagle"])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return draft_models.save_pair(tmp_path_factory.mktemp("speculation"))


@KINDS
@pytest.mark.parametrize(
    "options",
    [{}, {"draft_tokens": 1}, {"cache_tokens": 112, "max_batch_tokens": 14, "draft_tokens": 5}],
    ids=["roomy", "one token", "chunked and preempted"],
)
def test_greedy_output_is_the_targets_and_the_drafts_cache_is_right(pair, kind, options):
    prompts, counts = prompts_of(1, 15, 16, 17, 33, 5), [30, 20, 2, 1, 17, 29]
    samplings = [Sampling(max_new_tokens=count, logprobs=True) for count in counts]
    with pair.load(kind, **options) as model, rounds_of(model) as rounds, steps_of(model) as rows:
        completions = model.generate(prompts, sampling=samplings)
        assert_idle(model)
    assert [len(c.token_ids) for c in completions] == counts
    for completion in completions:
        assert_greedy(completion, pair.target)
    pair.assert_proposes(kind, rounds)
    assert 0.1 < acceptance(completions) < 1
    assert sum(c.drafted_tokens for c in completions) == sum(len(r.proposed) for r in rounds)
    assert max(rows, default=0) <= options.get("max_batch_tokens", 1024)


@KINDS
def test_requests_with_a_bias_penalties_or_a_bitmask_are_drafted_for(pair, kind):
    samplings = sampler_cases.samplings(7)
    with pair.load(kind) as model:
        completions = model.generate(prompts_of(*range(3, 10)), sampling=samplings)
        stats = model.stats()
    sampler_cases.assert_best(completions, samplings, pair.target)
    assert all(c.drafted_tokens for c in completions) and acceptance(completions) > 0.1
    assert stats.accepted_tokens / stats.drafted_tokens == acceptance(completions)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "model", "eagle"])
@pytest.mark.parametrize("sizes", [{"max_sequences": 3}, {"cache_tokens": 96}], ids=str)
def test_penalties_hold_while_calls_preempt_each_other_and_the_model_changes(pair, kind, sizes):
    draw, started = random.Random(0), []
    with pair.load(kind, max_batch_tokens=12, **sizes) as model, ExitStack() as calls:
        model._engine.loop.overlap = True
        for own in sampler_cases.samplings(14, 30):
            prompts = prompts_of(*draw.sample(range(1, 36), draw.randint(1, 3)), seed=len(started))
            options = own.model_dump(exclude_unset=True)
            sequences, step = calls.enter_context(under_way(model, prompts, **options))
            started += zip(prompts, sequences, repeat(own))
            for _ in range(draw.randrange(20)):
                step()
            draw.choice([model.release_cache, step, partial(model.score, prompts)])()
        while model._engine.busy:
            step()
        assert model.stats().preemptions
    completions = [
        SimpleNamespace(prompt_token_ids=prompt, **seq.take_output()._asdict())
        for prompt, seq, _ in started
    ]
    sampler_cases.assert_best(completions, [own for *_, own in started], pair.target)


def test_a_draft_gets_the_targets_bias_and_penalties(pair):
    samplings = [own for own in sampler_cases.samplings(7) if not own.min_new_tokens]
    with pair.load("target") as model:
        assert acceptance(model.generate(prompts_of(*range(3, 9)), sampling=samplings)) == 1


@KINDS
def test_shared_pages_hold_the_drafts_keys_for_the_right_next_token(pair, kind):
    [stem] = prompts_of(32)
    with pair.load(kind) as model:
        model.score([[*stem, 1, 2]])  # it fills pages, and never drafts
        [first] = model.generate([stem[:10]], 40, repetition_penalty=1.3)
        [second] = model.generate([stem[:11]], 40)
        prompts = [[*stem, 1, 5], [*stem, 2, 5], [*stem, 1], stem]
        prompts += [(c.prompt_token_ids + c.token_ids)[:35] for c in (first, second)]
        with rounds_of(model) as rounds, steps_of(model) as rows:
            completions = model.generate(prompts, 6)
    assert rows[0] == 2 + 18 + 1 + 16 + 3 + 3
    pair.assert_proposes(kind, rounds)
    for completion in completions:
        assert_greedy(completion, pair.target)


@KINDS
def test_deterministic_samples_and_logprobs_equal_the_targets_to_the_bit(pair, kind):
    common = {"max_new_tokens": 10, "seed": 3, "top_logprobs": 2}
    samplings = [
        Sampling(**common),
        Sampling(**common, temperature=0.4, n=2),
        Sampling(**common, temperature=0.8, top_k=5, top_p=0.9, min_p=0.05),
        Sampling(**common, temperature=0.5, presence_penalty=1.0),
    ]
    prompts = prompts_of(3, 14, 6, 4)
    with pair.load(deterministic=True) as alone, pair.load(kind, deterministic=True) as model:
        completions = model.generate(prompts, sampling=samplings)
        assert completions == alone.generate(prompts, sampling=samplings)
    assert acceptance(completions[1:]) > 0.1
    assert completions[-1].accepted_tokens > 0


@KINDS
def test_sampled_tokens_have_transformers_distribution(pair, kind):
    """The third token is the one that a proposal decides. Its law sums over all the paths to it."""
    [prompt], temperature, top_k, count = prompts_of(3), 0.7, 4, 500

    def law(tokens):
        best = logits_of(pair.target, tokens)[-1].topk(top_k)
        shares = (best.values / temperature).softmax(0).tolist()
        return zip(best.indices.tolist(), shares, strict=True)

    paths = {(): 1.0}
    for _ in range(3):
        paths = {(*t, new): p * q for t, p in paths.items() for new, q in law([*prompt, *t])}
    with pair.load(kind, draft_tokens=1) as model:
        options = {"temperature": temperature, "top_k": top_k, "n": count // 4}
        completions = [c for s in range(4) for c in model.generate([prompt], 3, seed=s, **options)]
    assert 0.2 < acceptance(completions) < 0.95
    assert all(c.drafted_tokens == 1 for c in completions)
    seen = Counter(tuple(c.token_ids) for c in completions)
    assert seen.keys() <= paths.keys()
    cells = [(seen[path], count * p) for path, p in paths.items() if count * p >= 5]
    cells.append((count - sum(n for n, _ in cells), count - sum(mean for _, mean in cells)))
    chi_square = sum((n - mean) ** 2 / mean for n, mean in cells)
    assert len(cells) > 20
    assert torch.special.gammaincc(*torch.tensor([len(cells) - 1, chi_square]) / 2) > 1e-3


def test_a_trained_eagle_is_accepted_far_above_chance_but_not_with_the_wrong_layers(pair, tmp_path):
    def rate(**changes):
        draft = pair.eagle.save(tmp_path, **changes)
        with pair.load(draft=draft, draft_tokens=1) as model:
            completions = model.generate(prompts_of(*[10] * 48, seed=7), 12)
        return acceptance(completions), [token for c in completions for token in c.token_ids]

    right, tokens = rate()
    as_outputs = {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}
    wrong, same = rate(**as_outputs)
    assert rate(eagle_aux_hidden_state_layer_ids=None, eagle_config=as_outputs)[0] == right
    assert same == tokens
    chance = Counter(tokens).most_common(1)[0][1] / len(tokens)
    assert right > 3 * chance and right > wrong + 0.1


def test_a_draft_that_is_the_target_gives_four_tokens_a_step_greedy_or_sampled(pair):
    with pair.load("target", max_length=30) as model:
        for options in {}, {"temperature": 1.0, "top_p": 0.9, "seed": 0}:
            with steps_of(model) as rows:
                [completion] = model.generate(prompts_of(11), 64, **options)
            assert rows == [11, 4, 4, 4, 4, 2]
            assert (len(completion.token_ids), completion.finish_reason) == (19, "length")
            assert completion.accepted_tokens == completion.drafted_tokens == 13


def test_a_crowded_step_drafts_fewer_tokens_or_none(pair):
    """Latecomers leave the draft more rows to catch up on than one pass can hold."""
    with (
        pair.load("target", cache_tokens=8192) as model,
        steps_of(model) as rows,
        under_way(model, prompts_of(*[2] * 100), max_new_tokens=9) as (first, step),
    ):
        step(), step()
        late = model.generate(prompts_of(*[1] * 100), 3)
        while model._engine.busy:
            step()
    assert rows[:6] == [200, 200, 200, 200, 200, 200]
    assert first[0].accepted == first[0].drafted == 1 + 1
    assert not any(c.drafted_tokens for c in late)


@KINDS
def test_intercepts_processors_and_readers_share_steps_with_drafted_requests(pair, kind):
    def run(model):
        with under_way(model, prompts_of(9), max_new_tokens=60) as ([seq], step):
            with model.intercept(1, lambda h, span: h * 0.5):
                edited = model.generate(prompts_of(4), 4)
            flipped = model.generate(prompts_of(5), 4, logits_processor=lambda ids, x: -x)
            states = model.hidden_states(prompts_of(6), 1)[0]
            logits = model.logits(prompts_of(7))[0]
            while not seq.done:
                step()
        return (edited, flipped, seq.tokens), (states, logits)

    with pair.load() as alone, pair.load(kind) as model, rounds_of(model) as rounds:
        (ours, our_tensors), (theirs, their_tensors) = run(model), run(alone)
    assert ours == theirs
    torch.testing.assert_close(our_tensors, their_tensors, atol=1e-4, rtol=0)
    pair.assert_proposes(kind, rounds, 12)


@KINDS
def test_the_model_can_change_or_be_interrupted_under_a_request(pair, kind):
    other = tiny_models.build(seed=2, **TARGET)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pair.load(kind) as model:
        engine = model._engine
        with under_way(model, prompts_of(14), max_new_tokens=50) as ([seq], step):
            for change in (model.release_cache, model.release_weights, None):
                step(), step()
                if change is not None:
                    change()
            hook = engine.loop.proposer.draft.module.head.register_forward_hook(interrupt)
            with hook, pytest.raises(KeyboardInterrupt):
                step()
            step(), step()
            before = seq.tokens.tolist()
            model.update_weights(other.state_dict())
            while not seq.done:
                step()
        assert_idle(model)
        weight = weakref.ref(engine.loop.proposer.draft.module)
        del engine, hook, step
    assert logits_of(pair.target, before)[13:-1].argmax(-1).tolist() == before[14:]
    after = seq.tokens.tolist()
    assert logits_of(other, after)[len(before) - 1 : -1].argmax(-1).tolist() == after[len(before) :]
    gc.collect()
    assert weight() is None


@KINDS
def test_tensor_ranks_propose_and_accept_what_one_process_does(pair, kind):
    def work(model):
        options = {"temperature": 0.5, "seed": 1}
        found = model.generate(prompts_of(3, 20), 15) + model.generate(prompts_of(9), 15, **options)
        return [(c.token_ids, c.drafted_tokens, c.accepted_tokens) for c in found]

    with pair.load(kind, backs_off=True) as model:
        alone = work(model)
    assert any(accepted for *_, accepted in alone)
    assert everywhere(Threads(), 2, pair.folder / "target", work, draft=pair.folder / kind) == alone


LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
FAMILIES = {
    "windows": {"model_type": "gemma2", "sliding_window": 6, "head_dim": 16},
    "dynamic rotary": {
        "rope_scaling": {"rope_type": "dynamic", "factor": 4.0},
        "max_position_embeddings": 16,
    },
    "keys computed anew": {
        "model_type": "phi3",
        "rope_scaling": LONG,
        "original_max_position_embeddings": 24,
    },
    "norms after": {"model_type": "olmo2"},
    "parallel blocks": {"model_type": "gpt_neox"},
    "experts": {"model_type": "mixtral", "num_local_experts": 3},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_as_target_and_as_draft(pair, tmp_path, family):
    tiny_models.save(tmp_path, **TARGET | FAMILIES[family])
    prompts, options = prompts_of(3, 13), {"max_length": 64, "cache_tokens": 256}
    with archzoo.load(tmp_path, "cpu", **options) as alone:
        expected = alone.generate(prompts, 30, logprobs=True)
        [streams] = alone.hidden_states(prompts[1:], draft_models.LAYERS)
    for draft in tmp_path, pair.folder / "eagle":
        with poison(archzoo.load(tmp_path, "cpu", draft=draft, **options)) as model:
            completions = model.generate(prompts, 30, logprobs=True)
            for ours, theirs in zip(completions, expected, strict=True):
                assert ours.token_ids == theirs.token_ids
                assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
            if draft == tmp_path:
                assert acceptance(completions) == 1
                continue
            read = []
            with model._engine.loop.proposer.draft.module.fc.register_forward_pre_hook(
                lambda _, inputs, read=read: read.append(inputs[0].tensor().clone())
            ):
                model.generate(prompts[1:], 1)
    torch.testing.assert_close(read[0], torch.cat(list(streams), 1))


@KINDS
def test_a_small_draft_leaves_the_target_its_windows(pair, tmp_path, kind):
    config = {"model_type": "gemma2", "sliding_window": 6, "head_dim": 32}
    target = tiny_models.save(tmp_path, **TARGET | config)
    with poison(archzoo.load(tmp_path, "cpu", draft=pair.folder / kind, cache_tokens=96)) as model:
        with rounds_of(model) as rounds:
            [completion] = model.generate(prompts_of(100), 30, logprobs=True)
        assert_idle(model)
    assert_greedy(completion, target)
    if kind == "model":
        pair.assert_proposes(kind, rounds, 5)


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worded")
    tiny_models.save(folder, tiny_models.byte_level())
    return folder


@pytest.mark.parametrize("vocab", [270, 352])
def test_text_stops_and_streams_alike_with_a_vocabulary_padded_otherwise(worded, tmp_path, vocab):
    draft_models.save_near(tmp_path, tiny_models.build(), tiny_models.byte_level(), 0.02, vocab)
    with archzoo.load(worded, "cpu") as alone, archzoo.load(worded, "cpu", draft=tmp_path) as model:
        [whole] = model.generate("hello", 24)
        assert [whole] == alone.generate("hello", 24) and max(whole.token_ids) >= 270
        # A draft that lacks the target's spare ids misreads them, and is right only at times.
        assert acceptance(model.generate(list("abcdefgh"), 6)) > (0.3 if vocab > 320 else 0)
        letters = [letter for letter in whole.text if letter.isascii()]
        stops = [{"stop": letter} for letter in letters[:4]]
        for options in stops + [{"stop_token_ids": [token]} for token in whole.token_ids[1:5]]:
            [cut] = model.generate("hello", 24, **options)
            assert [cut] == alone.generate("hello", 24, **options)
            assert cut.finish_reason == "stop" and cut.accepted_tokens < len(cut.token_ids)
            assert "".join(model.stream("hello", 24, **options)) == cut.text
        assert_idle(model)


def test_a_draft_whose_logits_are_not_finite_does_no_harm(pair):
    with pair.load("model") as model:
        model._engine.loop.proposer.draft.module.head.weight.fill_(torch.nan)
        assert_greedy(model.generate(prompts_of(5), 12, logprobs=True)[0], pair.target)


@KINDS
def test_random_weights_need_only_the_configs(pair, kind, tmp_path):
    (tmp_path / "config.json").write_bytes((pair.folder / kind / "config.json").read_bytes())
    with pair.load(draft=tmp_path, random_weights=True) as model:
        assert model.generate(prompts_of(5), 8)[0].drafted_tokens


def test_drafts_that_cannot_work_are_refused(pair, worded, tmp_path):
    target, draft = pair.folder / "target", pair.folder / "model"
    tiny_models.save(tmp_path / "other", tiny_models.sentencepiece())
    tiny_models.refused(worded, "its tokenizer is not the target's", draft=tmp_path / "other")
    tiny_models.refused(worded, "40 tokens", "320", draft=draft)
    tiny_models.refused(target, "nowhere", draft=tmp_path / "nowhere")
    tiny_models.refused(target, "pipeline_parallel", "draft=", draft=draft, pipeline_parallel=2)
    for count in 0, 17, True, 2.0:
        tiny_models.refused(target, "draft_tokens", draft_tokens=count)
    tiny_models.save(tmp_path / "short", model_type="gpt2", **TARGET, max_position_embeddings=32)
    tiny_models.refused(target, "max_length=32", draft=tmp_path / "short")
    (stateful := tmp_path / "stateful").mkdir()
    example = archzoo.architectures()["lfm2"].examples[0]
    tiny_models.edit_json(stateful / "config.json", **{**example, "model_type": "lfm2"})
    tiny_models.refused(target, "the draft", "recurrent state", draft=stateful)
    with pytest.raises(ArchzooError, match="is a draft"):
        archzoo.load(pair.folder / "eagle")


@pytest.mark.sample("roomy-overlapped-model", "cramped-overlapped-eagle")
@KINDS
@pytest.mark.parametrize("overlap", [False, True], ids=["sequential", "overlapped"])
@pytest.mark.parametrize(
    "sizes", [{}, {"cache_tokens": 160, "max_batch_tokens": 14}], ids=["roomy", "cramped"]
)
def test_a_draft_catches_up_after_plain_steps(pair, kind, overlap, sizes):
    """Requests come, end and are aborted while rounds and plain steps take turns."""
    draw, started = random.Random(1), []
    with (
        pair.load(kind, backs_off=True, **sizes) as model,
        rounds_of(model) as rounds,
        ExitStack() as calls,
    ):
        loop = model._engine.loop
        loop.overlap = overlap
        for turn in range(16):
            prompts = [[*prompts_of(20)[0], *prompts_of(turn % 3 * 7, seed=turn)[0]]]
            prompts += [seq.tokens.tolist() for seq in started[-2:-1] if len(seq.tokens) < 60]
            options = {"max_new_tokens": 40, "logprobs": True, "stop_token_ids": [turn]}
            sequences, step = calls.enter_context(under_way(model, prompts, **options))
            started += sequences
            for credit, steps in (-9, draw.choice([1, 2, 5, 20])), (9, draw.randint(1, 3)):
                loop.backoff._credit = credit
                for _ in range(steps):
                    step()
                if turn % 5 == 4:
                    started[-1].done = True
        assert model.stats().cached_prompt_tokens > 16 * 16
    for seq in (seq for seq in started if seq.generated):
        output = seq.take_output()._asdict()
        assert_greedy(
            SimpleNamespace(prompt_token_ids=[*seq.request.prompt], **output), pair.target
        )
    pair.assert_proposes(kind, rounds, 40)


@pytest.mark.parametrize("kind", ["model", "eagle", "ngram"])
def test_a_draft_that_fails_leaves_overlapped_steps_and_is_tried_again(pair, kind):
    """The penalty forbids what n-grams propose, and the drafts propose only a banned token."""
    options = {"logit_bias": {0: -100}, "frequency_penalty": 2.0}
    with pair.load(kind, backs_off=True) as model, steps_of(model) as rows, ExitStack() as hooks:
        loop, passes, overlapped = model._engine.loop, [], []
        loop.overlap = True
        loop.runner.observers.append(lambda _: overlapped.append(loop._unread is not None))
        if kind != "ngram":
            draft = loop.proposer.draft.module
            draft.head.weight.fill_(torch.nan)
            hooks.enter_context(draft.blocks[0].register_forward_hook(lambda *_: passes.append(1)))
        [completion] = model.generate(prompts_of(50), 200, **options)
        tries = [step for step, count in enumerate(rows) if 1 < count < 50]
        assert len(tries) < 16 and tries[-1] > 60 and completion.accepted_tokens < 6
        assert sum(overlapped) > 160 and len(passes) < 60
        assert model.generate(prompts_of(200), 12, logit_bias={7: 100})[0].drafted_tokens


def test_a_draft_that_becomes_right_takes_over_again(pair):
    with pair.load("target", backs_off=True) as model, steps_of(model) as rows:
        head = model._engine.loop.proposer.draft.module.head
        with under_way(model, prompts_of(5), max_new_tokens=240) as ([seq], step):
            with head.register_forward_hook(lambda *call: -call[2]):
                while seq.generated < 14:
                    step()
            assert rows[-10:] == [1] * 10
            while not seq.done:
                step()
    assert rows[-21:-1] == [4] * 20


def test_a_long_match_is_proposed_at_once_though_short_ones_have_failed(pair):
    with (
        pair.load("ngram", backs_off=True) as model,
        steps_of(model) as rows,
        under_way(model, [[1, 2]], max_new_tokens=20, logit_bias={7: 100}) as ([seq], step),
    ):
        step()
        model._engine.loop.backoff._credit = -9
        while not seq.done:
            step()
    assert rows == [2, *[1] * 6, 4, 4, 4, 1]
