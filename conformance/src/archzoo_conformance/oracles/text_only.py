"""Causal classes for the language models that transformers has only inside a multimodal model."""

import sys
from functools import cache
from typing import Any
from unittest.mock import patch

import transformers
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


@cache
def causal_class(model_type: str) -> Any:
    """The wrapper's class without its towers, built from the language model's config; or None.

    The forward pass, the head and the tensors' names are all the wrapper's own.
    """
    text = transformers.CONFIG_MAPPING[model_type]
    for outer in vars(sys.modules[text.__module__]).values():
        holds = isinstance(outer, type) and getattr(outer, "sub_configs", {}).get("text_config")
        if holds is text and outer.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            name = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[outer.model_type]
            return _without_towers(getattr(transformers, name), text)
    return None


def _without_towers(wrapper: Any, text: Any) -> Any:
    code = vars(sys.modules[wrapper.__module__])
    stem = wrapper.__name__.removesuffix("ForConditionalGeneration")
    body, decoder = code.get(f"{stem}Model"), code.get(f"{stem}TextModel")
    if body is None or decoder is None:
        return None

    def build_body(self: Any, config: Any) -> None:
        PreTrainedModel.__init__(self, config)
        self.language_model = decoder._from_config(config.text_config)
        self.post_init()

    outer = wrapper.config_class
    # Its validators hold the towers' sizes to the language model's.
    unchecked = type(outer.__name__, (outer,), {"validate": lambda self: None})

    def build(self: Any, config: Any) -> None:
        whole = unchecked(tie_word_embeddings=config.tie_word_embeddings)
        whole._attn_implementation = config._attn_implementation
        whole._experts_implementation = config._experts_implementation
        whole.text_config = config
        with patch.object(body, "__init__", build_body):
            wrapper.__init__(self, whole)

    members = {"__init__": build, "__module__": wrapper.__module__, "config_class": text}
    return type(wrapper.__name__, (wrapper,), members)
