"""Packed weights, an FP8 cache and adapters under CUDA graphs, against the CPU."""

import copy

import pytest
import torch

import archzoo
import tiny_models
from archzoo.kernels.reference.elementwise import dense
from archzoo.quant.quantiser import parse_quantize
from tiny_models import edit_json, editing_weights, logits_of, tokens

pytestmark = pytest.mark.gpu
CONFIG = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIG |= {"max_position_embeddings": 2048}
PROMPTS = [tokens(length, length) for length in (5, 70, 33)]


@pytest.fixture
def reference(tmp_path):
    return tiny_models.save(tmp_path, **CONFIG)


def load(folder, device="cuda", **options):
    return archzoo.load(folder, device, "float32", cache_tokens=32768, **options)


def assert_generates(model, logits_for, tolerance=1e-3):
    """Alone and in a batch, twice so that the graphs are replayed."""
    for prompts in [PROMPTS[:1], PROMPTS] * 2:
        for completion in model.generate(prompts, 12, logprobs=True):
            prompt, new = completion.prompt_token_ids, completion.token_ids
            rows = logits_for(prompt + new)[len(prompt) - 1 : -1].log_softmax(-1)
            chosen = rows.gather(1, torch.tensor(new)[:, None])[:, 0]
            for wanted in rows.amax(-1), torch.tensor(completion.logprobs):
                torch.testing.assert_close(chosen, wanted, atol=tolerance, rtol=0)
    assert model._engine.runner.graphs.captured


@pytest.mark.filterwarnings("ignore:groups of 32")
@pytest.mark.parametrize("name", ["fp8", "int8", "int4-32"])
def test_quantize(tmp_path, reference, name):
    with load(tmp_path, quantize=name) as model:
        for key, weight in reference.state_dict().items():
            rounded = model.get_weight(key).cpu()
            assert (rounded - weight).norm() <= 0.12 * weight.norm()
            weight.copy_(rounded)
        assert_generates(model, lambda ids: logits_of(reference, ids))


def test_a_stored_checkpoint_is_unpacked_on_the_gpu_as_on_the_cpu(tmp_path, reference):
    """Any words are valid GPTQ codes, so these are drawn."""
    torch.manual_seed(0)
    with editing_weights(tmp_path) as stored:
        for name in [name for name in stored if "self_attn" in name]:
            module, (rows, columns) = name.removesuffix("weight"), stored.pop(name).shape
            for part, shape in ("qweight", (columns // 8, rows)), ("qzeros", (4, rows // 8)):
                stored[module + part] = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
            stored[module + "scales"] = (0.01 + 0.005 * torch.rand(4, rows)).half()
            stored[module + "g_idx"] = torch.arange(columns, dtype=torch.int32) % 4
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    edit_json(tmp_path / "config.json", quantization_config=config)
    with load(tmp_path) as model, load(tmp_path, "cpu") as plain:
        assert_generates(model, lambda ids: plain.logits([ids])[0])


def test_an_fp8_cache(tmp_path, reference):
    """A key on the edge between two codes may round either way, which moves a logit a little."""
    with editing_weights(tmp_path) as stored:
        stored["model.layers.1.self_attn.k_scale"] = torch.tensor(0.002)  # clamps many keys
        stored["model.layers.1.self_attn.v_scale"] = torch.tensor(0.5)
    options = {"kv_cache_dtype": "fp8"}
    with load(tmp_path, **options) as model, load(tmp_path, "cpu", **options) as plain:
        assert (plain.logits(PROMPTS)[1] - logits_of(reference, PROMPTS[1])).abs().max() > 0.5
        assert_generates(model, lambda ids: plain.logits([ids])[0], tolerance=0.05)


def test_adapters_come_and_go(tmp_path, reference):
    from peft import LoraConfig, get_peft_model

    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(reference), config).eval().requires_grad_(False)
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    with load(tmp_path) as model:
        before = model.logits(PROMPTS)
        for source, expected in (None, reference), (tmp_path / "lora", adapted), (None, reference):
            model.set_adapter(source)
            assert_generates(model, lambda ids, expected=expected: logits_of(expected, ids))
        assert all(map(torch.equal, model.logits(PROMPTS), before))


@pytest.mark.filterwarnings("ignore:the adapter is merged")
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_captured_graphs_see_an_update_under_an_adapter(tmp_path, model_type):
    """DoRA's norms and the merged experts are recomputed in place."""
    from peft import PeftModel

    from peft_adapters import train

    config = CONFIG | {"model_type": model_type, "intermediate_size": 128}
    base, newer = tiny_models.save(tmp_path, **config), tiny_models.build(seed=1, **config)
    adapter = tmp_path / "lora"
    adapted = train(adapter, base, lora_alpha=1, use_dora=model_type == "llama")
    with load(tmp_path, adapter=adapter) as model:
        assert_generates(model, lambda ids: logits_of(adapted, ids))
        model.update_weights(newer.state_dict())
        both = PeftModel.from_pretrained(newer, adapter, torch_device="cpu").requires_grad_(False)
        assert_generates(model, lambda ids: logits_of(both, ids))


@pytest.mark.parametrize("name", ["int4-32", "int8", "fp8", "mxfp4"])
def test_a_gpu_rounds_weights_as_a_cpu_does(name):
    weight = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    places = torch.device("cpu"), torch.device("cuda")
    here, there = (parse_quantize(name).pack(weight, place, torch.float32) for place in places)
    assert torch.equal(dense(here, torch.float32), dense(there, torch.float32).cpu())
