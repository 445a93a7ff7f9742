"""Scores, the stream, weight updates and determinism on a GPU, against transformers on the CPU."""

import pytest
import torch
import torch.nn.functional as F

import archzoo
import tiny_models
from archzoo import ArchzooError
from tiny_models import assert_greedy, close, logits_of, streams_of, tokens

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
CONFIG = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIG |= {"max_position_embeddings": 2048}
GREEDY = {"ignore_eos": True, "logprobs": True}
PROMPTS = [tokens(length, seed=length) for length in (150, 1, 64, 65)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny_models.save(folder, tiny_models.byte_level(), **CONFIG)


def load(saved, **options):
    return archzoo.load(saved[0], DEVICE, "float32", **{"cache_tokens": 32768} | options)


def assert_generates(model, reference):
    for completion in model.generate(PROMPTS, 6, **GREEDY):
        assert_greedy(completion, reference)


@pytest.mark.parametrize("options", [{}, {"cache_tokens": 256, "max_batch_tokens": 50}], ids=str)
def test_readouts(saved, options):
    reference = saved[1]
    with load(saved, **options) as model:
        starts = [140, 1, 1, 64]
        for _ in "cold", "from the prefix cache":
            results = model.score(PROMPTS, starts, top_k=2)
            for ids, start, scores in zip(PROMPTS, starts, results, strict=True):
                rows = logits_of(reference, ids).log_softmax(-1)[start - 1 : -1]
                close(scores.logprobs, rows[range(len(rows)), ids[start:]])
                close(scores.top.logprobs, rows.topk(2).values)
        streams = [streams_of(reference, ids) for ids in PROMPTS]
        for ours, theirs in zip(model.hidden_states(PROMPTS), streams, strict=True):
            close(ours, theirs)
        means = torch.stack([reference.model.norm(stream[-1]).mean(0) for stream in streams])
        close(model.embed(PROMPTS, "mean"), F.normalize(means))
        for done in model.generate(PROMPTS, 6, top_logprobs=3, ignore_eos=True):
            rows = logits_of(reference, done.prompt_token_ids + done.token_ids)[-7:-1]
            best = torch.tensor([list(top.values()) for top in done.top_logprobs])
            close(best, rows.log_softmax(-1).topk(3).values)


def test_edits_embeddings_and_block_ranges_beside_a_decoding_request(saved):
    reference, push = saved[1], torch.linspace(-2, 2, 128)
    with load(saved, max_batch_tokens=100) as model:
        [expected] = model.generate("hello", 80, ignore_eos=True)
        bystander = model.stream("hello", 80, ignore_eos=True)
        text, on_gpu = next(bystander), push.to(DEVICE)
        halfway = [h[0] for h in model.hidden_states(PROMPTS, [1])]
        for ids, logits in zip(PROMPTS, model.logits(halfway, from_block=1), strict=True):
            close(logits, logits_of(reference, ids))
        with (
            model.intercept(1, lambda h, span: h + on_gpu),
            reference.model.layers[1].register_forward_pre_hook(lambda _, x: (x[0] + push, *x[1:])),
        ):
            assert_generates(model, reference)
        assert_generates(model, reference)
        vectors = model.get_embed_and_head()[0][PROMPTS[0]]
        by_vectors, by_ids = model.generate([vectors, PROMPTS[0]], 6, ignore_eos=True)
        assert by_vectors.token_ids == by_ids.token_ids
        assert text + "".join(bystander) == expected.text


def test_an_update_keeps_the_graphs_and_shared_ends_drop_them(saved):
    other = tiny_models.build(seed=1, **CONFIG)
    with load(saved) as model, load(saved) as target:
        assert_generates(model, saved[1])
        graphs = dict(model._engine.runner.graphs.captured)
        with pytest.raises(ArchzooError, match="not finite"):
            model.update_weights(
                {"model.norm.weight": torch.full((128,), torch.nan, device=DEVICE)}
            )
        model.update_weights({name: w.to(DEVICE) for name, w in other.state_dict().items()})
        assert_generates(model, other)
        assert graphs and graphs.items() <= model._engine.runner.graphs.captured.items()
        name = "model.layers.1.self_attn.v_proj.weight"
        assert torch.equal(model.get_weight(name).cpu(), other.state_dict()[name])

        model.set_embed_and_head(*target.get_embed_and_head())
        other.model.embed_tokens, other.lm_head = saved[1].model.embed_tokens, saved[1].lm_head
        assert_generates(model, other)


def test_a_released_cache_leaves_the_gpu_to_a_trainer(saved):
    with load(saved, cache_tokens=1 << 20) as model:  # 1 GiB
        assert_generates(model, saved[1])
        held = torch.cuda.memory_reserved()
        model.release_cache()
        assert held - torch.cuda.memory_reserved() > 1e9
        trainers = torch.full((1 << 28,), torch.nan, device=DEVICE)
        assert_generates(model, saved[1])
        assert trainers.isnan().all() and model._engine.runner.graphs.captured


def test_deterministic_results_are_the_same_to_the_bit(saved):
    def results(model, prompts):
        options = {"temperature": 1.0, "top_p": 0.9, "seed": 1, "top_logprobs": 2}
        return (
            model.generate(prompts, 50, ignore_eos=True, **options)[-1],
            model.logits(prompts)[-1].tolist(),
            model.score(prompts)[-1].logprobs.tolist(),
            model.embed(prompts, "mean")[-1].tolist(),
        )

    with load(saved, deterministic=True) as model:
        alone = results(model, PROMPTS[:1])
        assert results(model, PROMPTS[::-1]) == alone
        [scores] = model.score([PROMPTS[0] + alone[0].token_ids], len(PROMPTS[0]))
        assert scores.logprobs.tolist() == alone[0].logprobs
    with load(saved, deterministic=True, cache_tokens=320, max_batch_tokens=37) as cramped:
        assert results(cramped, [tokens(100), PROMPTS[0]]) == alone


def test_a_rows_log_softmax_does_not_depend_on_its_alignment():
    from archzoo.engine.runner.sampler import log_softmax

    rows = (4 * torch.randn(1, 50257, device=DEVICE)).repeat(9, 1)
    assert (log_softmax(rows) == log_softmax(rows[3:4])).all()
