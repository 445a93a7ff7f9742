"""Qwen3.5's dense language model, alone or from a multimodal checkpoint."""

from typing import Annotated

from archzoo import Architecture
from archzoo.layers import RopeKeys, RopeSpec
from archzoo_qwen3next import examples
from archzoo_qwen3next.hybrid import HybridConfig, HybridForCausalLM, weight_map
from archzoo_qwen3next.mtp import MTP

# Text has the same position on all three axes, so M-RoPE's sections make no difference.
TEXT_ROPE = RopeKeys(inert=("mrope_section", "mrope_interleaved"))
PROJECTIONS = {
    "delta.{q,k,v}": "linear_attn.in_proj_qkv",
    "delta.{z,b,a}": "linear_attn.in_proj_{}",
}


class Qwen3_5Config(HybridConfig):
    section = "text_config"

    vocab_size: int = 248320
    hidden_size: int = 4096
    intermediate_size: int = 12288
    num_hidden_layers: int = 32
    num_key_value_heads: int = 4
    rope: Annotated[RopeSpec, TEXT_ROPE] = RopeSpec(partial=0.25)


class Qwen3_5ForCausalLM(HybridForCausalLM):
    pass


QWEN3_5 = Architecture(
    entry_class=Qwen3_5ForCausalLM,
    config=Qwen3_5Config,
    weights=lambda c: weight_map(c, PROJECTIONS),
    model_type="qwen3_5_text",
    model_types=["qwen3_5"],
    class_names=["Qwen3_5ForConditionalGeneration"],
    examples=examples.QWEN3_5,
    mtp=MTP,
)
