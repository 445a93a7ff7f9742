"""For every shipped architecture and every key that its reference reads, a copy that ignores the
key and a copy with a wrong default each fail from one plain example.

The keys come from the plugin's fields and the text of the reference, not from the suite's search.
`pytest -rP` prints the score.
"""

import inspect
import json
import re
import sys
import typing
from contextlib import ExitStack
from importlib import import_module
from itertools import chain

import pytest
import transformers

import archzoo
from archzoo import testing
from archzoo.layers import RopeKeys, RopeSpec
from archzoo_conformance import suite
from archzoo_conformance.checks import defaults, depth, keys
from archzoo_conformance.comparison import PLAIN, outcome
from archzoo_conformance.keys.search import Search
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint
from wrong_plugins import ABSENT, defaulting, ignoring, plain
from zoo import kit

pytestmark = pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")

SAME_LOGITS = {
    "bailing_hybrid": ["num_nextn_predict_layers", "tie_word_embeddings"],
    "dbrx": ["tie_word_embeddings"],
    "deepseek_v3": ["num_nextn_predict_layers"],
    "gemma3_text": ["attn_logit_softcapping"],
    # Gemma 4's reference fails on a `rope_scaling` that is not nested by layer type.
    "gemma4_text": ["rope_scaling", "num_experts", "top_k_experts", "moe_intermediate_size"],
    "gemma4_unified_text": ["rope_scaling"],
    "glm4_moe": ["num_nextn_predict_layers"],
    "granitemoehybrid": ["mamba_d_head"],
    "grok-1": ["rope_scaling"],
    "hy_v4": ["layer_types"],
    "iquestcoder": ["clip_qkv", "use_sliding_window"],
    # Either list of layers is read only beside the other.
    "kimi_linear": ["kda_layers", "full_attn_layers", "tie_word_embeddings"],
    "nemotron_h": ["attention_bias", "sliding_window", "tie_word_embeddings"],
    "olmoe": ["head_dim"],
    "qwen3_5_moe_text": ["intermediate_size"],
}
"""Keys that a reference ignores, refuses or requires, so that such a copy is not wrong."""


def reference_text(architecture):
    """Its source, and whether it is transformers' own class."""
    if architecture.model_type in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[architecture.model_type]
        parts = config, sys.modules[transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config].__module__]
        return "".join(map(inspect.getsource, parts)), True
    module, _, name = architecture.reference.partition(":")
    names = vars(import_module(module))
    text = inspect.getsource(names[name])
    used = [value for name, value in names.items() if re.match("_[^_]", name) and name in text]
    return text + "".join(
        inspect.getsource(v) if callable(v) else json.dumps(v) for v in used
    ), False


def read_fields(architecture):
    """Each field that the reference names, with the keys that spell it."""
    text, native = reference_text(architecture)
    for name, paths in testing.spellings(architecture).items():
        field = architecture.config.model_fields[name]
        words = "|".join(path.rpartition(".")[2] for path in paths)
        named = re.search(rf"\b({words})\b" if native else f'"({words})"', text)
        has_default = native or re.search(rf'\.get\(\s*"({words})"', text)
        if field.annotation is RopeSpec:
            yield name, field, [], has_default
        elif named and name not in ("model_type", "architectures"):
            yield name, field, paths, has_default


def rope_keys(field):
    """The paths of the base, and those of the scaling."""
    own = next((item for item in field.metadata if isinstance(item, RopeKeys)), RopeKeys())
    table = ".".join(filter(None, ["rope_parameters", own.layer_type]))
    return [own.theta, f"{table}.rope_theta"], [*filter(None, [own.scaling]), table]


def ignored(architecture):
    for name, field, paths, _ in read_fields(architecture):
        if field.annotation is RopeSpec:
            base, scaling = rope_keys(field)
            yield base[0], ignoring(architecture, *base)
            yield from ((path, ignoring(architecture, path)) for path in scaling)
        elif name != "tie_word_embeddings" or not field.default:  # a stored head unties it
            yield name, ignoring(architecture, *paths)


def wrong_defaults(architecture):
    for name, field, paths, has_default in read_fields(architecture):
        if field.annotation is RopeSpec and has_default:
            base, _ = rope_keys(field)
            yield base[0], defaulting(architecture, base, 2 * field.default.theta)
        elif has_default and (value := near_miss(architecture, field)) is not ABSENT:
            yield name, defaulting(architecture, paths, value)


def near_miss(architecture, field):
    """A default that a copy from a sister family might have. A field of one value has none."""
    default, text = field.default, str(field.annotation)

    def layers(raw):
        own = getattr(architecture.config.model_fields.get("num_hidden_layers"), "default", 4)
        return range(raw.get("num_hidden_layers", own))

    if "list" in text or "tuple" in text:
        kinds = re.findall(r"'(\w+)'", text) or ([False, True] if "bool" in text else None)
        return [3] if kinds is None else lambda raw: [kinds[i % 5 < 4] for i in layers(raw)]
    if "Literal" in text or field.annotation is type(None):
        return ABSENT
    if default is None:
        kind = typing.get_args(field.annotation)[0]
        return True if kind is bool else 4096 if "int" in text else 30.0
    if isinstance(default, str):
        return "relu" if default else ABSENT
    return not default if isinstance(default, bool) else default * 2 or 1


def fails(architecture, key, known_runs):
    """By the cases of `defaults`, `keys` and `depth`, those that name the key first."""
    with ExitStack() as stack:
        options = suite.Options([PLAIN], only=["prefill"])
        if next(suite.run("", architecture, options)).status == "failed":
            return True
        tiny = stack.enter_context(TinyCheckpoint(architecture, architecture.examples[0], 0))
        search = Search([("example 0", tiny)])
        if tiny.is_native:  # then the runs do not depend on the plugin
            search.runs._runs = known_runs
        cases = chain(
            reversed(list(defaults.cases(search))), keys.cases(search), depth.cases(search)
        )
        cases = sorted(cases, key=lambda case: key not in case[0] and "stated" not in case[0])
        return any(outcome(case).status == "failed" for _, case in cases)


@pytest.mark.sample("gptj")
@pytest.mark.parametrize("name", kit.shipped())
def test_every_misread_key_is_caught(name, results):
    right, known_runs = plain(archzoo.architectures()[name]), {}
    found = results(right, "prefill", "keys", "defaults", "depth", "wrapper")
    failed = [(r.case, r.reason) for r in found if r.status == "failed"]
    assert not failed, str(failed)
    mutants = [
        (key, make, wrong) for make in (ignored, wrong_defaults) for key, wrong in make(right)
    ]
    passed = [
        (key, make.__name__) for key, make, wrong in mutants if not fails(wrong, key, known_runs)
    ]
    missed = [(key, kind) for key, kind in passed if key not in SAME_LOGITS.get(name, ())]
    caught = len(mutants) - len(passed)
    print(f"{name}: caught {caught} of {caught + len(missed)}", *missed)
    assert missed == [] and caught >= 12
