"""Phi-4-multimodal. Text alone passes by its towers, and takes Phi-3's path."""

from archzoo import Architecture, WeightMap
from archzoo_llama import phi3
from archzoo_phi import examples


class Phi4MultimodalConfig(phi3.Phi3Config):
    vocab_size: int = 200064
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072


class Phi4MultimodalForCausalLM(phi3.Phi3ForCausalLM):
    pass


WEIGHTS = WeightMap(
    phi3.WEIGHTS.model,
    blocks=phi3.WEIGHTS.blocks,
    block=phi3.WEIGHTS.block,
    ignore=["model.embed_tokens_extend.*"],
)

PHI4_MULTIMODAL = Architecture(
    entry_class=Phi4MultimodalForCausalLM,
    config=Phi4MultimodalConfig,
    weights=WEIGHTS,
    model_type="phi4_multimodal",
    examples=examples.PHI4_MULTIMODAL,
    reference="archzoo_phi.references:phi3",
)
