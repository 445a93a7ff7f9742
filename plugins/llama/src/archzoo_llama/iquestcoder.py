"""IQuestCoder: Llama with other defaults."""

from typing import Literal

from archzoo import Architecture
from archzoo_llama import examples
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM


class IQuestCoderConfig(LlamaConfig):
    vocab_size: int = 76800
    hidden_size: int = 5120
    intermediate_size: int = 27648
    num_hidden_layers: int = 80
    num_attention_heads: int = 40
    num_key_value_heads: int | None = 8
    head_dim: int | None = 128
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    # transformers refuses these two as well, so nothing could prove them right.
    clip_qkv: None = None
    use_sliding_window: Literal[False] = False


class IQuestCoderForCausalLM(LlamaForCausalLM):
    pass


IQUESTCODER = Architecture(
    entry_class=IQuestCoderForCausalLM,
    config=IQuestCoderConfig,
    weights=WEIGHTS,
    model_type="iquestcoder",
    class_names=["LlamaForCausalLM"],
    examples=examples.IQUESTCODER,
)
