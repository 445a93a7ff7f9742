"""Ministral 3: Mistral, with queries that grow with each multiple of RoPE's original length."""

from typing import Annotated, Any, Literal

from pydantic import FiniteFloat, PositiveInt, model_validator
from torch import Tensor

from archzoo import Architecture, key
from archzoo.layers import Attention, RopeKeys, RopeSpec, Rotary, Scoring
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM
from archzoo_mistral import examples

_BETA, _LENGTH = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, _LENGTH: 16384, _BETA: 0.1}
_KEYS = RopeKeys(inert=(_BETA, "max_position_embeddings"))


class Ministral3Config(LlamaConfig):
    section = "text_config"

    vocab_size: int = 131072
    intermediate_size: int = 14336
    num_hidden_layers: int = 34
    num_key_value_heads: int = 8
    head_dim: int = 128
    sliding_window: int | None = None
    max_position_embeddings: int = 262144
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rms_norm_eps: float = 1e-5
    rope: Annotated[RopeSpec, _KEYS] = RopeSpec()
    beta: FiniteFloat = key(0.0, f"rope_scaling.{_BETA}", f"rope_parameters.{_BETA}")
    stated_length: PositiveInt | None = key(
        None, f"rope_scaling.{_LENGTH}", f"rope_parameters.{_LENGTH}"
    )
    """Dynamic RoPE has an original length of its own, which the queries do not go by."""

    @model_validator(mode="before")
    @classmethod
    def _assumed(cls, raw: Any) -> Any:
        """The wrapper ties its head. With no RoPE table there is YaRN, whatever `rope_theta` is."""
        raw = {"tie_word_embeddings": raw.get("model_type") == "mistral3"} | raw
        if raw.get("rope_parameters") is not None or raw.get("rope_scaling"):
            return raw
        return raw | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}

    def query_scale(self, positions: Tensor) -> Tensor:
        length = self.stated_length if self.rope.kind == "dynamic" else self.rope.original_length
        multiples = positions // (length or self.max_position_embeddings)
        return 1 + self.beta * multiples.float().log1p()

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rotary=Rotary(self.rope),
            window=self.sliding_window,
            scoring=Scoring(query_scale=self.query_scale if self.beta else None),
        )


class Ministral3ForCausalLM(LlamaForCausalLM):
    pass


MINISTRAL3 = Architecture(
    entry_class=Ministral3ForCausalLM,
    config=Ministral3Config,
    weights=WEIGHTS,
    model_type="ministral3",
    model_types=["mistral3"],
    class_names=["Mistral3ForConditionalGeneration"],
    examples=examples.MINISTRAL3,
)
