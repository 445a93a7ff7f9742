"""CodeGen: GPT-J, with q, v and k stored as one, in four groups."""

from archzoo import Architecture, Stored, WeightMap
from archzoo_gptj import examples, gptj


class CodeGenForCausalLM(gptj.GPTJForCausalLM):
    pass


WEIGHTS = WeightMap(
    gptj.WEIGHTS.model,
    blocks="transformer.h.{i}",
    block={
        "norm": "ln_1",
        "attn.{q,v,k}": Stored("attn.qkv_proj", groups=4),
        "attn.o": "attn.out_proj",
        "mlp.{up,down}": "mlp.fc_{in,out}",
    },
    ignore=["*.attn.causal_mask"],
)

CODEGEN = Architecture(
    entry_class=CodeGenForCausalLM,
    config=gptj.GPTJConfig,
    weights=WEIGHTS,
    model_type="codegen",
    examples=examples.CODEGEN,
)
