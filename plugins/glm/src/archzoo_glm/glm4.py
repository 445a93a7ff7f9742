"""GLM-4-0414 (`glm4`): GLM with sandwich norms."""

from archzoo import Architecture, Stream, WeightMap
from archzoo.layers import RMSNorm
from archzoo_glm import examples, glm


class Glm4Block(glm.GlmBlock):
    def __init__(self, c: glm.GlmConfig) -> None:
        super().__init__(c)
        self.attn_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_out_norm(self.attn(self.attn_norm(h)))
        return h + self.mlp_out_norm(self.mlp(self.mlp_norm(h)))


class Glm4ForCausalLM(glm.GlmForCausalLM):
    def __init__(self, c: glm.GlmConfig) -> None:
        super().__init__(c, Glm4Block)


WEIGHTS = WeightMap(
    glm.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={**glm.WEIGHTS.block, "{attn,mlp}_out_norm": "post_{self_attn,mlp}_layernorm"},
)

GLM4 = Architecture(
    entry_class=Glm4ForCausalLM,
    config=glm.GlmConfig,
    weights=WEIGHTS,
    model_type="glm4",
    examples=examples.GLM,
)
