"""Youtu-LLM: DeepSeek-V3 with no experts."""

from typing import Literal

from archzoo import Architecture
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM
from archzoo_deepseek.deepseek_v3 import DeepseekV3Config, weights
from archzoo_hunyuan import examples


class YoutuConfig(DeepseekV3Config):
    vocab_size: int = 128256
    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 32
    num_attention_heads: int = 16
    mlp_bias: Literal[False] = False
    max_position_embeddings: int = 131072
    tie_word_embeddings: bool = True

    def has_experts(self, i: int) -> bool:
        return False


class YoutuForCausalLM(DeepseekMoeForCausalLM):
    pass


YOUTU = Architecture(
    entry_class=YoutuForCausalLM,
    config=YoutuConfig,
    weights=weights,
    model_type="youtu",
    examples=examples.YOUTU,
)
