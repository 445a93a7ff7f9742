"""Tiny transformers models on which faults show, and the comparison of a checkpoint with one.

Nothing here comes from the conformance suite or from a plugin's own examples and references.
"""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from typer.testing import CliRunner

import archzoo
from archzoo.cli.main import app

ROOT = Path(__file__).parents[2]
SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MINISTRAL3 = SIZES | {
    "head_dim": 24,
    "max_position_embeddings": 128,
    "rope_parameters": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 16.0,
        "llama_4_scaling_beta": 0.1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 8,
        "rope_theta": 100.0,
        "rope_type": "yarn",
        "type": "yarn",
    },
    "sliding_window": None,
}
NO_SPECIAL_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
LENGTH, PROMPT = 40, 5
REPRESENTATIVES = (
    "llama",
    "gpt2",
    "gpt_oss",
    "deepseek_v3",
    "qwen3_next",
    "lfm2",
    "nemotron_h",
    "gemma4_text",
)
"""Between them they have every kind of layer, so `make test` gives them the expensive checks."""


def shipped():
    """The architectures of this repository's plugins, whatever else is installed."""
    plugins = {path.name for path in (ROOT / "plugins").iterdir()}
    return {name: a for name, a in archzoo.architectures().items() if a.plugin in plugins}


def ids(length=LENGTH, seed=0):
    return torch.randint(97, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def build(model_type, **config):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    transformers.utils.logging.disable_progress_bar()
    settings = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(NO_SPECIAL_TOKENS | config)
    )
    model = transformers.AutoModelForCausalLM.from_config(
        settings, attn_implementation="eager", dtype=torch.float32
    )
    return randomized(model, gain_offset=int("gemma" in model_type and "4" not in model_type))


def randomized(model, gain_offset=0):
    """Weights that keep the variance, but for an embedding so small that epsilon matters."""
    generator = torch.Generator().manual_seed(0)
    head = model.get_output_embeddings().weight
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.3, generator=generator)
        elif "norm" in name.rsplit(".", 2)[-2] or weight.ndim == 1:
            weight.uniform_(0.5, 1.5, generator=generator).sub_(gain_offset)
        elif weight is model.get_input_embeddings().weight and weight is not head:
            weight.normal_(std=0.003, generator=generator)
        else:
            transposed = model.config.model_type == "gpt2" and ".c_" in name
            gain = 1.3 if "q_proj" in name or "k_proj" in name else 1.0
            weight.normal_(
                std=gain / weight.shape[0 if transposed else -1] ** 0.5, generator=generator
            )
        weight.copy_(weight.bfloat16())
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # each token's experts
            order = torch.rand(len(table), model.config.n_routed_experts, generator=generator)
            table.copy_(order.argsort()[:, : table.shape[1]])
    return model.eval()


def write(folder, config, tensors=None):
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        (folder / "model.safetensors").unlink(missing_ok=True)
        save_file(copies, folder / "model.safetensors")
    return folder


def renamed(tensors, names):
    """The tensors, with each replacement made in turn in their names."""
    result = {}
    for name, tensor in tensors.items():
        for old, new in names.items():
            name = name.replace(old, new)
        result[name] = tensor
    return result


def load(folder, **options):
    return archzoo.load(folder, "cpu", **{"max_length": 64, "cache_tokens": 512} | options)


def forward(reference, tokens, **inputs):
    return reference(torch.tensor([tokens]), use_cache=False, **inputs).logits[0]


class Forcing:
    """A logits processor, for either library, that keeps each row and forces the next token."""

    def __init__(self, tokens):
        self.tokens, self.rows = tokens, []

    def __call__(self, history, logits):
        self.rows.append(logits[0].clone())
        forced = torch.full_like(logits, -1e9)
        forced[0, self.tokens[history.shape[1]]] = 0
        return forced


def decoded(model, *requests):
    """For each (tokens, prompt length), all in one batch: the logits of every decoding step."""
    forcings = [Forcing(tokens) for tokens, _ in requests]
    sampling = [
        archzoo.Sampling(max_new_tokens=len(t) - prompt, logits_processor=f, ignore_eos=True)
        for (t, prompt), f in zip(requests, forcings, strict=True)
    ]
    model.generate([tokens[:prompt] for tokens, prompt in requests], sampling=sampling)
    return [torch.stack(forcing.rows) for forcing in forcings]


def generated(reference, tokens, prompt):
    """The same from transformers' `generate`, on a copy, since dynamic RoPE keeps state."""
    forcing = Forcing(tokens)
    copy.deepcopy(reference).generate(
        torch.tensor([tokens[:prompt]]),
        attention_mask=torch.ones(1, prompt, dtype=torch.long),
        max_new_tokens=len(tokens) - prompt,
        do_sample=False,
        # Phi-3 means to recompute at LongRoPE's switch; some releases lose the KV cache instead.
        use_cache=reference.config.model_type != "phi3",
        logits_processor=[forcing],
    )
    return torch.stack(forcing.rows)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def assert_gives(folder, expected):
    """By prefill and by decode, against logits that do not depend on the sequence's length."""
    with load(folder) as model:
        assert_close(model.logits([ids()])[0], expected)
        assert_close(decoded(model, (ids(), PROMPT))[0], expected[PROMPT - 1 : -1])


def assert_matches(folder, reference):
    """By prefill against one forward pass, and by decode against `generate`."""
    with load(folder) as model:
        assert_close(model.logits([ids()])[0], forward(copy.deepcopy(reference), ids()))
        assert_close(decoded(model, (ids(), PROMPT))[0], generated(reference, ids(), PROMPT))


def check(model):
    """The report of `archzoo check MODEL`."""
    threads, words = torch.get_num_threads(), ["check", str(model), "--device=cpu", "--json"]
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    torch.set_num_threads(threads)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)
