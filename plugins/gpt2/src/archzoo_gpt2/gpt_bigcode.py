"""GPTBigCode (StarCoder): GPT-2 with multi-query attention, and matrices stored [out, in]."""

from typing import Literal

from archzoo import Architecture, Stored, WeightMap
from archzoo.layers import Attention, Scoring
from archzoo_gpt2 import examples, gpt2


class GPTBigCodeConfig(gpt2.GPT2Config):
    activation_function: str = "gelu_pytorch_tanh"
    multi_query: bool = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=1 if self.multi_query else None,
            bias=True,
            scoring=Scoring(scale=None if self.scale_attn_weights else 1.0),
        )


class GPTBigCodeForCausalLM(gpt2.GPT2LMHeadModel):
    pass


def weights(c: GPTBigCodeConfig) -> WeightMap:
    groups = 1 if c.multi_query else c.num_attention_heads
    return WeightMap(
        gpt2.WEIGHTS.model,
        blocks="transformer.h.{i}",
        block={
            "{attn,mlp}_norm": "ln_{1,2}",
            "attn.{q,k,v}": Stored("attn.c_attn", groups=groups),
            "attn.o": "attn.c_proj",
            "mlp.{up,down}": "mlp.c_{fc,proj}",
        },
        ignore=["transformer.bias"],  # the causal mask
    )


GPT_BIGCODE = Architecture(
    entry_class=GPTBigCodeForCausalLM,
    config=GPTBigCodeConfig,
    weights=weights,
    model_type="gpt_bigcode",
    examples=examples.GPT_BIGCODE,
)
