"""Mistral Small 4: DeepSeek-V3 with a softmax router, and Ministral 3's growing queries."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, PositiveInt, model_validator
from torch import Tensor

from archzoo import Architecture, key
from archzoo.layers import LatentAttention, RopeKeys, RopeSpec, Router
from archzoo_deepseek import deepseek_v3
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM
from archzoo_mistral import examples

_BETA, _LENGTH = "llama_4_scaling_beta", "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, _LENGTH: 8192, _BETA: 0.1}
_KEYS = RopeKeys(partial=None, inert=(_BETA, "max_position_embeddings", _SHARE))


class Mistral4Config(deepseek_v3.DeepseekV3Config):
    vocab_size: int = 131072
    hidden_size: int = 4096
    intermediate_size: int = 12288
    num_hidden_layers: int = 36
    first_k_dense_replace: int = 0
    num_attention_heads: int = 32
    q_lora_rank: int | None = 1024
    kv_lora_rank: int = 256
    qk_nope_head_dim: int = 64
    n_routed_experts: int = key(128, "num_local_experts")
    num_experts_per_tok: int = 4
    n_group: Literal[1] = 1
    topk_group: Literal[1] = 1
    routed_scaling_factor: float = Field(1.0, ge=1, le=1)
    max_position_embeddings: int = 1048576
    rope: Annotated[RopeSpec, _KEYS] = RopeSpec()
    beta: FiniteFloat = key(0.0, f"rope_scaling.{_BETA}", f"rope_parameters.{_BETA}")
    stated_length: PositiveInt = key(8192, f"rope_scaling.{_LENGTH}", f"rope_parameters.{_LENGTH}")
    rotated: FiniteFloat | None = key(
        None, f"rope_scaling.{_SHARE}", f"rope_parameters.{_SHARE}", _SHARE
    )

    @model_validator(mode="after")
    def _rotates_the_rope_part(self) -> Self:
        size, head = self.qk_rope_head_dim, self.qk_nope_head_dim + self.qk_rope_head_dim
        if self.rotated is not None and abs(head * self.rotated - size) >= 1:
            raise ValueError(f"{_SHARE}={self.rotated} must be qk_rope_head_dim's share of a head")
        return self

    @model_validator(mode="before")
    @classmethod
    def _scaled_unless_stated(cls, raw: Any) -> Any:
        """With no RoPE table there is YaRN, whatever `rope_theta` is."""
        if raw.get("rope_parameters") is not None or raw.get("rope_scaling"):
            return raw
        return raw | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}

    def query_scale(self, positions: Tensor) -> Tensor:
        scaled = self.rope.kind in ("yarn", "llama3", "longrope")
        length = self.rope.original_length if scaled else None
        return 1 + self.beta * (positions // (length or self.stated_length)).float().log1p()

    def attention(self, i: int) -> LatentAttention:
        layer = deepseek_v3.DeepseekV3Config.attention(self, i)
        assert isinstance(layer, LatentAttention)
        layer.query_scale = self.query_scale if self.beta else None
        return layer

    def router(self) -> Router:
        sizes = self.hidden_size, self.n_routed_experts, self.num_experts_per_tok
        return Router(*sizes, normalize=bool(self.norm_topk_prob))


class Mistral4ForCausalLM(DeepseekMoeForCausalLM):
    pass


MISTRAL4 = Architecture(
    entry_class=Mistral4ForCausalLM,
    config=Mistral4Config,
    weights=deepseek_v3.weights,
    model_type="mistral4",
    examples=examples.MISTRAL4,
    reference="archzoo_mistral.references:native",
)
