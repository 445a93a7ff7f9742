"""Write the index of multimodal wrappers whose language model is a family of this repository.

Those that the family's own plugin claims are left to it.

python scripts/wrapper_index.py

tests/zoo/test_wrappers.py holds each entry to transformers. What it finds to differ is listed here.
"""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any

import transformers
from transformers.core_model_loading import revert_weight_conversion

from archzoo.registry import plugin_index
from archzoo_conformance.oracles import library
from archzoo_conformance.scaffold.port.family import _glob

INDEX = Path(__file__).resolve().parents[1] / "core/src/archzoo/registry/wrapper_index.json"
NO_WINDOW = {"use_sliding_window": False, "layer_types": None}
SAME_AS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen2_vl_text": ("qwen2", {}),
    "qwen2_5_vl_text": ("qwen2", {}),
    "qwen2_5_omni_text": ("qwen2", {}),
    "qwen3_vl_text": ("qwen3", NO_WINDOW),
    "qwen3_vl_moe_text": ("qwen3_moe", NO_WINDOW | {"norm_topk_prob": True}),
    "qwen3_omni_moe_text": ("qwen3_moe", NO_WINDOW),
    "glm4v_text": ("glm4", {"attention_bias": True, "head_dim": None}),
    "glm_ocr_text": ("glm4", {"attention_bias": False}),
    "glm4v_moe_text": ("glm4_moe", {"use_qk_norm": False}),
    "hy_v4_vl_text": ("hy_v4", {}),
}
"""Language models that are another family with M-RoPE, and the keys that they fix."""
DIFFERS: dict[str, dict[str, Any]] = {
    "aya_vision": {"scales": ["cohere"]},
    "cohere2_vision": {"overrides": {"logit_scale": 1.0}},
    "exaone4_5": {"aliases": ["exaone4_5_text"]},
    "fuyu": {"flat": True},
    "kimi_k25": {"aliases": ["kimi_k2"], "renames": {r"\.layers\.": ".blocks."}},
    "ovis2_5": {"renames": {"^": "llm."}},
    "qianfan_ocr": {"renames": {r"\.layers\.": ".encoder.layers."}},
    "cosmos3_omni": {
        "renames": {"o_proj": "to_out", r"\.([qkv])_proj": r".to_\1", r"\.([qk])_norm": r".norm_\1"}
    },
    "llava_next": {"scales": ["granite"]},
    "qwen2_vl": {"flat": True},
    "qwen2_5_vl": {"flat": True},
}
REFUSED = {
    "mllama": ("llama", "some of its blocks attend to images, and its embedding has more rows"),
    "paligemma": ("gemma", "its prompt is a prefix with bidirectional attention"),
    "shieldgemma2": ("gemma3_text", "it classifies images"),
}
SPEAKING = {"qwen2_5_omni": "token2wav", "qwen3_omni_moe": "code2wav"}
"""Those whose text comes from their thinker, which is a wrapper itself; and their vocoder."""
COMPLETED: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": {"num_attention_heads": 16}},
    "fast_vlm": {"vision_config": {"model_type": "clip_vision_model"}},
    "perception_lm": {
        "vision_config": {"model_type": "clip_vision_model", "model_args": {"embed_dim": 8}}
    },
    "cohere_compass": {"text_config": {"rope_parameters": {"full_attention": None}}},
}
"""Those whose default config does not build, or only with the package timm."""
FILLED_IN = "glmasr", "voxtral"
"""Those that complete the language model's config with defaults of their own."""
INERT = re.compile(r".*_token_id|use_cache|tie_word_embeddings|router_aux_loss_coef|rope_type")


def classes() -> dict[str, str]:
    auto = transformers.models.auto.modeling_auto
    return {
        **auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        **auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        **auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }


def entries() -> Iterator[tuple[str, dict[str, Any]]]:
    plugins = [set(entry.model_types) for entry in plugin_index.entries().values()]
    for name, kind in sorted(classes().items()):
        config = transformers.CONFIG_MAPPING[name]
        if name in REFUSED:
            yield name, {"classes": [kind], "holds": REFUSED[name][0], "refusal": REFUSED[name][1]}
        elif name in SPEAKING:
            yield name, around_thinker(name, kind)
        elif "text_config" in config.sub_configs and not name.endswith("_assistant"):
            text = config().text_config.model_type
            family = SAME_AS.get(text, (text,))[0]
            if any(family in claimed and name not in claimed for claimed in plugins):
                yield name, describe(config, getattr(transformers, kind)) | DIFFERS.get(name, {})


def around_thinker(name: str, kind: str) -> dict[str, Any]:
    thinker = f"{name}_thinker"
    entry = describe(
        transformers.CONFIG_MAPPING[thinker], getattr(transformers, classes()[thinker])
    )
    towers = ["talker.*", f"{SPEAKING[name]}.*", *(f"thinker.{top}" for top in entry["towers"])]
    return entry | {"classes": [kind], "within": "thinker_config", "towers": towers}


def describe(config: Any, kind: Any) -> dict[str, Any]:
    default = config()
    text = default.text_config.model_type
    family, overrides = SAME_AS.get(text, (text, {}))
    fixed = config.sub_configs["text_config"] is not transformers.AutoConfig
    entry = {
        "classes": [kind.__name__],
        "holds": family,
        "fixed": fixed,
        "aliases": [text] * (text in SAME_AS),
        "tied": bool(getattr(default, "tie_word_embeddings", False)),
        "defaults": defaults(config, text, family),
        "overrides": overrides,
        "mrope": text in SAME_AS,
        "towers": towers(
            library.skeleton(config(**deepcopy(COMPLETED.get(config.model_type, {}))), kind)
        ),
    }
    return {field: value for field, value in entry.items() if value}


def defaults(config: Any, text: str, family: str) -> dict[str, Any]:
    """Where config.json names its language model and says no more, what is not the family's."""
    if text in SAME_AS:
        assumed = {"head_dim": None} | declared(text)
    elif config.model_type in FILLED_IN:
        assumed = dict(config.sub_configs_defaults["text_config"].init_kwargs)
    else:
        return {}
    usual = declared(family)
    return {k: v for k, v in assumed.items() if usual.get(k) != v and not INERT.fullmatch(k)}


def declared(model_type: str) -> dict[str, Any]:
    """A config class's defaults, before any is derived from another."""
    config = transformers.CONFIG_MAPPING[model_type]
    table: dict[str, Any] = {"partial_rotary_factor": 1.0} | config().rope_parameters
    return {field.name: field.default for field in fields(config)} | table


def language_model(model: Any) -> Any:
    """The outermost module that has the text's config: a decoder, or a whole causal LM."""
    text = model.config.get_text_config()
    inner = (m for m in model.modules() if isinstance(m, transformers.PreTrainedModel))
    return next(module for module in inner if module.config is text)


def towers(model: Any) -> list[str]:
    """The top modules of all other tensors, as they are held and as they are saved."""
    parts = language_model(model), model.get_output_embeddings()
    own = {id(t) for part in parts if part for t in part.state_dict(keep_vars=True).values()}
    others = {
        k: t.detach() for k, t in model.state_dict(keep_vars=True).items() if id(t) not in own
    }
    names = {*others, *revert_weight_conversion(model, others)}
    tops = {re.sub(r"^((?:model\.)?+[^.]+\.).*", r"\1*", name) for name in names}
    skipped = map(_glob, model._keys_to_ignore_on_load_unexpected or ())
    return sorted(tops | set(filter(None, skipped)))


@library.quiet()
def index() -> str:
    lines = [f'  "{name}": {json.dumps(entry)}' for name, entry in entries()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    INDEX.write_text(index(), encoding="utf-8")
