"""Molmo 3's language model: Llama with a QK norm, which is either Qwen3's or OLMo's."""

from typing import Literal

from archzoo import Architecture, Module, Stored, WeightMap
from archzoo.layers import Attention, RMSNorm, RopeSpec, Rotary
from archzoo_llama import llama
from archzoo_molmo import examples

TOWERS = [
    *("model.vision_*", "model.vit.*", "model.connector.*", "model.build_*", "model.x_norm.*"),
    *("model.grounding*", "model.*patch_*", "model.mask_*", "model.loc_q.*"),
]
"""What sees images, and what points at things in them."""


class Molmo3Config(llama.LlamaConfig):
    section = "text_config"

    vocab_size: int = 152064
    hidden_size: int = 2560
    intermediate_size: int = 9728
    num_hidden_layers: int = 36
    num_key_value_heads: int = 8
    head_dim: int = 128
    qk_norm_type: Literal["qwen3", "olmo"] = "qwen3"
    mlp_bias: Literal[False] = False
    max_position_embeddings: int = 16384
    tie_word_embeddings: Literal[False] = False
    rope: RopeSpec = RopeSpec(theta=5e6)

    def rotary(self, i: int) -> Rotary:
        return Rotary(self.rope)

    def attention(self, i: int) -> Module:
        norm = RMSNorm.per_head if self.qk_norm_type == "qwen3" else RMSNorm.over_all_heads
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            out_bias=False,
            qk_norm=norm(self.rms_norm_eps),
            rotary=self.rotary(i),
        )


class Molmo3ForCausalLM(llama.LlamaForCausalLM):
    pass


def weight_map(attn: str, mlp: str) -> WeightMap:
    """As published, with these prefixes in a block, and as transformers holds it."""
    published, held = "model.transformer", "model.language_model"
    table = Stored(published + ".wte.{s}", weight="", shards=("embedding", "new_embedding"))
    return WeightMap(
        {
            "embed": [table, f"{held}.embed_tokens"],
            "norm": [f"{published}.ln_f", f"{held}.norm"],
            "head": "lm_head",
        },
        # transformers saves Molmo 3's biases under their own names, in the published blocks.
        blocks=[published + ".blocks.{i}", held + ".layers.{i}", published + ".blocks.{i}"],
        block={
            "{attn,mlp}_norm": ["{attn,ff}_norm", "{input,post_attention}_layernorm"],
            "attn.{q,k,v}": [attn + "att_proj", "self_attn.{}_proj"],
            "attn.{q,k}_norm": [attn + "{}_norm", "self_attn.{}_norm"],
            "attn.o": [attn + "attn_out", "self_attn.o_proj"],
            "mlp.{up,gate}": [mlp + "ff_proj", "mlp.{}_proj"],
            "mlp.down": [mlp + "ff_out", "mlp.down_proj"],
        },
        ignore=TOWERS,
    )


MOLMO3 = Architecture(
    entry_class=Molmo3ForCausalLM,
    config=Molmo3Config,
    weights=weight_map("", ""),
    model_type="molmo3_text",
    model_types=["molmo3"],
    class_names=["Molmo3ForConditionalGeneration"],
    examples=examples.MOLMO3,
)
