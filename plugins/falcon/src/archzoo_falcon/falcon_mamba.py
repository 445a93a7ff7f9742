"""FalconMamba: Mamba with norms without weights on the time step, b and c."""

from collections.abc import Callable
from functools import partial

from archzoo import Architecture, Module
from archzoo_falcon import examples
from archzoo_llama.gainless import GainlessRMSNorm
from archzoo_mamba.mamba import WEIGHTS, MambaConfig, MambaForCausalLM


class FalconMambaConfig(MambaConfig):
    mixer_rms_eps: float = 1e-6

    def mixer(self, norm: Callable[[int], Module] | None = None) -> Module:
        return MambaConfig.mixer(self, partial(GainlessRMSNorm, eps=self.mixer_rms_eps))


class FalconMambaForCausalLM(MambaForCausalLM):
    pass


FALCON_MAMBA = Architecture(
    entry_class=FalconMambaForCausalLM,
    config=FalconMambaConfig,
    weights=WEIGHTS,
    model_type="falcon_mamba",
    examples=examples.FALCON_MAMBA,
)
