"""DeepSeek's multi-token prediction (MTP) layer: one more block with experts, after the last."""

from collections.abc import Callable
from typing import Any

from archzoo import Mtp, MtpLM, WeightMap
from archzoo.layers import RMSNorm
from archzoo_deepseek.decoder import DeepseekMoeBlock, MoeDecoderConfig


class DeepseekMtp(MtpLM):
    def __init__(self, c: MoeDecoderConfig) -> None:
        sparse = c.model_copy(update={"first_k_dense_replace": 0, "mlp_layer_types": None})
        super().__init__(
            vocab=c.vocab_size,
            hidden=c.hidden_size,
            blocks=[DeepseekMoeBlock(sparse, 0)],
            norm=lambda: RMSNorm(c.hidden_size, c.rms_norm_eps),
        )


def mtp(
    weights: Callable[[Any], WeightMap],
    norm: str = "shared_head.norm",
    reference: str | None = None,
) -> Mtp:
    """For a family with these `weights`. `norm` is the stored name of the layer's last norm."""

    def own(c: MoeDecoderConfig) -> WeightMap:
        names = {"embed_norm": "enorm", "state_norm": "hnorm", "proj": "eh_proj", "norm": norm}
        return WeightMap(
            {ours: f"model.layers.{c.num_hidden_layers}.{name}" for ours, name in names.items()},
            blocks="model.layers.{i}",
            first_block=c.num_hidden_layers,
            block=weights(c).block,
            ignore=["*.embed_tokens.*", "*.shared_head.head.*", "*.shared_head.weight"],  # copies
        )

    return Mtp(entry_class=DeepseekMtp, weights=own, reference=reference)
