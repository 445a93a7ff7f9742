"""CodeGen: GPT-J, with q, v and k stored as one, in four groups."""

from typing import Self

from pydantic import model_validator

from archzoo import Architecture, Stored, Unsupported, WeightMap
from archzoo_gptj import examples, gptj


class CodeGenConfig(gptj.GPTJConfig):
    head_dim: int | None = None
    """It sets no size, but is all that tells the checkpoints with eight groups apart."""

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.head_dim in (128, 256):
            raise Unsupported(
                f"config.json: head_dim={self.head_dim} marks CodeGen2-1B and CodeGen2-3.7B, "
                "which store q, v and k in eight groups; only CodeGen's four are supported"
            )
        return self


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
    config=CodeGenConfig,
    weights=WEIGHTS,
    model_type="codegen",
    examples=examples.CODEGEN,
)
