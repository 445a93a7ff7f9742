"""ChatGLM 2 and 3, and GLM-4 as first published: GLM's maths under other keys and names."""

from typing import Any, Literal

from pydantic import PositiveFloat, model_validator

from archzoo import Architecture, Config, Stored, WeightMap, key
from archzoo.layers import RopeSpec
from archzoo_glm import examples
from archzoo_glm.glm import GlmConfig, GlmForCausalLM
from archzoo_glm.rope_ratio import Meaning, meaning


class ChatGLMConfig(Config):
    vocab_size: int = key(65024, "padded_vocab_size")
    hidden_size: int = 4096
    ffn_hidden_size: int = 13696
    num_hidden_layers: int = key(28, "num_layers")
    num_attention_heads: int = 32
    multi_query_attention: bool = False
    multi_query_group_num: int = 1
    kv_channels: int = 128
    max_position_embeddings: int = key(2048, "seq_length")
    add_qkv_bias: bool = False
    layernorm_epsilon: float = 1e-5
    rope_ratio: PositiveFloat = 1.0
    rope_ratio_scales: Meaning | None = None
    name: str = key("", "_name_or_path")
    # Switches of the original code that no published checkpoint uses.
    rmsnorm: Literal[True] = True
    post_layer_norm: Literal[True] = True
    original_rope: Literal[True] = True
    add_bias_linear: Literal[False] = False
    apply_residual_connection_post_layernorm: Literal[False] = False
    quantization_bit: Literal[0] = 0
    pre_seq_len: None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_chatglm_6b(cls, raw: Any) -> Any:
        if "position_encoding_2d" in raw or "inner_hidden_size" in raw:
            raise ValueError("the first ChatGLM-6B is not supported; ChatGLM 2, 3 and GLM-4 are")
        return raw

    def rope(self) -> RopeSpec:
        ratio, length = self.rope_ratio, self.max_position_embeddings
        if (self.rope_ratio_scales or meaning(ratio, self.name, self.vocab_size, length)) == "base":
            return RopeSpec(partial=0.5, interleaved=True, theta=10000 * ratio)
        return RopeSpec(partial=0.5, interleaved=True, kind="linear", factor=ratio)


class ChatGLMForConditionalGeneration(GlmForCausalLM):
    def __init__(self, c: ChatGLMConfig) -> None:
        glm = GlmConfig(
            vocab_size=c.vocab_size,
            hidden_size=c.hidden_size,
            intermediate_size=c.ffn_hidden_size,
            num_hidden_layers=c.num_hidden_layers,
            num_attention_heads=c.num_attention_heads,
            num_key_value_heads=c.multi_query_group_num if c.multi_query_attention else None,
            head_dim=c.kv_channels,
            attention_bias=c.add_qkv_bias,
            rms_norm_eps=c.layernorm_epsilon,
            rope=c.rope(),
        )
        super().__init__(glm)


def weights(c: ChatGLMConfig) -> WeightMap:
    groups = 1 if c.multi_query_attention else c.num_attention_heads
    return WeightMap(
        {
            "embed": "transformer.embedding.word_embeddings",
            "norm": "transformer.encoder.final_layernorm",
            "head": "transformer.output_layer",
        },
        blocks="transformer.encoder.layers.{i}",
        block={
            "{attn,mlp}_norm": "{input,post_attention}_layernorm",
            "attn.{q,k,v}": Stored("self_attention.query_key_value", groups=groups),
            "attn.o": "self_attention.dense",
            "mlp.{gate,up}": "mlp.dense_h_to_4h",
            "mlp.down": "mlp.dense_4h_to_h",
        },
    )


CHATGLM = Architecture(
    entry_class=ChatGLMForConditionalGeneration,
    config=ChatGLMConfig,
    weights=weights,
    model_type="chatglm",
    class_names=["ChatGLMModel"],
    examples=examples.CHATGLM,
    reference="archzoo_glm.references:chatglm",
)
