"""The decoder-only text models of transformers."""

import re

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

# Of audio, images or bytes, or no causal model of its own.
NOT_TEXT_DECODERS = r"moshi|musicgen.*|emu3|git|xlnet|cpmant|blt|.*_assistant|bert-generation"


def text_decoders():
    def is_one(name):
        config = transformers.CONFIG_MAPPING[name]
        return not (
            name in MODEL_FOR_MASKED_LM_MAPPING_NAMES
            or "text_config" in config.sub_configs
            or getattr(config, "is_encoder_decoder", False)
            or hasattr(config, "decoder_layers")
            or re.fullmatch(NOT_TEXT_DECODERS, name)
        )

    return list(filter(is_one, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
