"""Phi-3 and Phi-4: Llama with fused projections, a sliding window, partial RoPE and LongRoPE."""

from typing import Annotated, Any, Literal

from pydantic import model_validator

from archzoo import Architecture, WeightMap
from archzoo.layers import Attention, RopeKeys, RopeSpec, Rotary
from archzoo_llama import examples, llama

ROPE_KEYS = RopeKeys(kinds=(("su", "longrope"), ("yarn", "longrope")))


class Phi3Config(llama.LlamaConfig):
    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    max_position_embeddings: int = 4096
    sliding_window: int | None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rms_norm_eps: float = 1e-5
    rope: Annotated[RopeSpec, ROPE_KEYS] = RopeSpec(partial=1)

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rotary=Rotary(self.rope, recompute=True),
            window=self.sliding_window,
        )

    @model_validator(mode="before")
    @classmethod
    def _trained_length(cls, raw: Any) -> Any:
        """This key, or else its default, overrules the one in the RoPE table."""
        return {"original_max_position_embeddings": 4096} | raw if isinstance(raw, dict) else raw


class Phi3ForCausalLM(llama.LlamaForCausalLM):
    pass


WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        "attn_norm": "input_layernorm",
        "attn.{q,k,v}": "self_attn.qkv_proj",
        "attn.o": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.{gate,up}": "mlp.gate_up_proj",
        "mlp.down": "mlp.down_proj",
    },
)

PHI3 = Architecture(
    entry_class=Phi3ForCausalLM,
    config=Phi3Config,
    weights=WEIGHTS,
    model_type="phi3",
    examples=examples.PHI3,
)
