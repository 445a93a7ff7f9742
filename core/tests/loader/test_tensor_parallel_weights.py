"""Quantised weights and adapters on several ranks, and the bytes that a rank reads."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

import archzoo
import quantised_models as write
import tiny_models
from archzoo.kernels.specs import Packed
from archzoo.testing import module_of
from peft_adapters import train
from tensor_ranks import Threads, assert_outputs, everywhere, outputs
from tiny_models import VOCAB, close, edit_json, logits_of, tokens

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IDS = tokens(12)
MAPS = Path("/proc/self/maps")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AWQ = {"quant_method": "awq", "group_size": 32}
ONE_BLOCK = {"num_hidden_layers": 1, "intermediate_size": 192}
"""Two ranks cut its `down` in the middle of a group of 64."""
TWO_HEADS = {"num_key_value_heads": 2, "vocab_size": 16, "hidden_size": 128}


def requantised(config, pack, **sizes):
    def save(folder):
        write.save(folder, **ONE_BLOCK | sizes)
        return write.requantise(
            folder, config, lambda _, w: pack(w), sizes.get("model_type", "llama")
        )

    return save


def compressed(**weights):
    groups = [{"targets": ["Linear"], "weights": weights}]
    return lambda folder: write.compressed(folder, groups, **ONE_BLOCK)


FORMATS = {
    "gptq": requantised(GPTQ, lambda w: write.gptq(w, group=64)),
    "gptq 3 bits, fused": requantised(
        GPTQ | {"bits": 3}, lambda w: write.gptq(w, 3, 64), model_type="phi3"
    ),
    "gptq in activation order": requantised(GPTQ, lambda w: write.gptq(w, group=64, shuffle=1)),
    "awq, head by head": requantised(AWQ, write.awq, model_type="gpt_neox"),
    "awq, by expert": requantised(
        AWQ, write.awq, model_type="mixtral", intermediate_size=96, num_local_experts=4
    ),
    "packed with zeros": compressed(num_bits=4, strategy="group", group_size=64, symmetric=False),
    "fp8 blocks": compressed(type="float", strategy="block", block_structure=[64, 64]),
    "int8 rows": compressed(strategy="channel"),
}


def plain_weights(reference):
    state = reference.state_dict()
    return {name: w for name, w in state.items() if w.ndim < 3 and ".gate." not in name}


@pytest.mark.parametrize("save", FORMATS.values(), ids=FORMATS)
def test_a_stored_format_stays_packed(tmp_path, save):
    reference = save(tmp_path)
    weights = {k: w for k, w in plain_weights(reference).items() if "layers" in k}

    def work(model):
        block = module_of(model).blocks[0]
        for linear in block.attn.qkv, block.attn.o, block.mlp.down:
            assert isinstance(linear.weight, Packed)
        return outputs(model, IDS, weights)

    assert_outputs(everywhere(Threads(), 2, tmp_path, work), reference, IDS, weights)


@pytest.mark.filterwarnings("ignore:no kernel reads")
def test_bitsandbytes(tmp_path):
    options = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    reference = write.bitsandbytes(tmp_path, options, num_hidden_layers=1, intermediate_size=86)
    assert_outputs(everywhere(Threads(), 2, tmp_path, outputs, IDS), reference, IDS)


@pytest.mark.parametrize("name", ["int8", "fp8dq-per_tensor", "int4-32"])
def test_quantize_gives_the_weights_that_one_process_gets(tmp_path, name):
    reference = write.save(tmp_path, **ONE_BLOCK)
    with archzoo.load(tmp_path, "cpu", quantize=name) as model:
        weights = {key: model.get_weight(key) for key in reference.state_dict()}
    reference.load_state_dict(weights)
    found = everywhere(Threads(), 2, tmp_path, outputs, IDS, weights, quantize=name)
    assert_outputs(found, reference, IDS, weights)


def adapted_and_not(base, adapter, count, ids=IDS):
    def work(model):
        model.set_adapter(adapter)
        found = outputs(model, ids)
        model.set_adapter(None)
        return found, model.logits([IDS])[0]

    return everywhere(Threads(), count, base, work)


TABLES = ["embed_tokens", "lm_head"]
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@pytest.mark.filterwarnings("ignore:the adapter is merged")
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"target_modules": TABLES + PROJECTIONS}),
        ({"tie_word_embeddings": True}, {"vocab": VOCAB + 30, "embeddings": True}),
        ({}, {"target_modules": ["q_proj"], "modules_to_save": ["k_proj", "o_proj", "lm_head"]}),
        ({"model_type": "mixtral", "intermediate_size": 12}, {}),
        ({"model_type": "mixtral", "intermediate_size": 13, "experts_implementation": "eager"}, {}),
        (
            {"model_type": "gpt_oss", "num_local_experts": 5, "head_dim": 8},
            {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
        ),
    ],
    ids=["all", "more tokens", "saved modules", "by width", "by expert", "transposed"],
)
def test_an_adapter_gives_pefts_logits_and_comes_off(tmp_path, config, options):
    base = tiny_models.save(tmp_path / "base", num_hidden_layers=1, **config)
    adapted, ids = train(tmp_path / "lora", base, **options), [options.get("vocab", 9) - 1, *IDS]
    found, bare = adapted_and_not(tmp_path / "base", tmp_path / "lora", 4, ids)
    assert_outputs(found, adapted, ids)
    close(bare, logits_of(base, IDS))


def test_an_adapter_on_weights_in_activation_order(tmp_path):
    base = FORMATS["gptq in activation order"](tmp_path / "base")
    options = {"target_modules": ["down_proj"], "modules_to_save": ["o_proj"]}
    adapted = train(tmp_path / "lora", base, **options)
    assert_outputs(adapted_and_not(tmp_path / "base", tmp_path / "lora", 2)[0], adapted, IDS)


def test_an_adapter_with_nothing_but_added_rows(checkpoint, reference, tmp_path):
    grown = copy.deepcopy(reference)
    grown.resize_token_embeddings(VOCAB + 30, mean_resizing=False)
    rows = {
        "input_embeddings": grown.get_input_embeddings().weight[VOCAB:].clone(),
        "output_embeddings": grown.get_output_embeddings().weight[VOCAB:].clone(),
    }
    save_file(rows, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", r=2, lora_alpha=1)
    ids = [VOCAB + 29, VOCAB // 2, *IDS]
    assert_outputs(adapted_and_not(checkpoint, tmp_path, 2, ids)[0], grown, ids)


class Reads(TorchDispatchMode):
    """Counts the bytes that torch's operations take from where the system has mapped a file."""

    def __init__(self, path):
        super().__init__()
        self.path, self.count = str(path), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in () if func.is_view or func.__name__.startswith("set_") else args:
            if torch.is_tensor(tensor) and self.is_mapped(tensor):
                self.count += (result if func is torch.ops.aten.index.Tensor else tensor).nbytes
        return result

    def is_mapped(self, tensor):
        if tensor.untyped_storage().resizable():
            return False
        lines = (line for line in MAPS.read_text().splitlines() if line.endswith(self.path))
        spans = ([int(end, 16) for end in line.split()[0].split("-")] for line in lines)
        return any(start <= tensor.data_ptr() < stop for start, stop in spans)


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux's list of mapped files")
@pytest.mark.parametrize(
    ("save", "most"),
    [
        (lambda folder: write.save(folder, model_type="gpt2", max_position_embeddings=16), 0.52),
        (lambda folder: write.save(folder, model_type="gpt_neox"), 0.51),
        (
            lambda folder: write.save(
                folder, model_type="mixtral", intermediate_size=31, **TWO_HEADS
            ),
            0.52,
        ),
        (requantised(GPTQ, lambda w: write.gptq(w, group=64), **TWO_HEADS), 0.55),
        (requantised(AWQ, write.awq, **TWO_HEADS), 0.55),
    ],
    ids=["transposed", "head by head", "by expert", "gptq", "awq"],
)
def test_a_rank_reads_only_its_slice(tmp_path, save, most):
    """Every rank needs the norms, and a quantised weight's zeros."""
    save(tmp_path)
    file = tmp_path / "model.safetensors"

    def read(count):
        with Reads(file) as reads:
            archzoo.load(tmp_path, "cpu", cache_tokens=32, tensor_parallel=count).close()
        return reads.count

    whole = read(1)
    assert whole == pytest.approx(file.stat().st_size, rel=0.03)
    assert all(half <= most * whole for half in Threads().run(read, 2, count=2))
