"""VaultGemma: Gemma 2 without the norms after the branches."""

from archzoo import Architecture, Module, Stream
from archzoo.layers import GatedMLP, RMSNorm
from archzoo_gemma import examples
from archzoo_gemma.gemma2 import WEIGHTS, Gemma2Config, Gemma2ForCausalLM


class VaultGemmaBlock(Module):
    def __init__(self, c: Gemma2Config, i: int) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)
        self.attn = c.attention(i)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=c.hidden_activation)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class VaultGemmaForCausalLM(Gemma2ForCausalLM):
    def __init__(self, c: Gemma2Config) -> None:
        super().__init__(c, VaultGemmaBlock)


VAULTGEMMA = Architecture(
    entry_class=VaultGemmaForCausalLM,
    config=Gemma2Config,
    weights=WEIGHTS,
    model_type="vaultgemma",
    examples=examples.VAULTGEMMA,
)
