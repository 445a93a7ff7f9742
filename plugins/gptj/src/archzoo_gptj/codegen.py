"""CodeGen: GPT-J, with q, v and k stored as one, in groups."""

from archzoo import Architecture, Stored, WeightMap
from archzoo_gptj import examples, gptj


class CodeGenConfig(gptj.GPTJConfig):
    head_dim: int | None = None
    """It sets no size, but is all that marks CodeGen2-1B and CodeGen2-3.7B, with eight groups."""


class CodeGenForCausalLM(gptj.GPTJForCausalLM):
    pass


def weights(c: CodeGenConfig) -> WeightMap:
    return WeightMap(
        gptj.WEIGHTS.model,
        blocks="transformer.h.{i}",
        block={
            "norm": "ln_1",
            "attn.{q,v,k}": Stored("attn.qkv_proj", groups=8 if c.head_dim in (128, 256) else 4),
            "attn.o": "attn.out_proj",
            "mlp.{up,down}": "mlp.fc_{in,out}",
        },
        ignore=["*.attn.causal_mask"],
    )


CODEGEN = Architecture(
    entry_class=CodeGenForCausalLM,
    config=CodeGenConfig,
    weights=weights,
    model_type="codegen",
    reference="archzoo_gptj.references:codegen",
    examples=examples.CODEGEN,
)
