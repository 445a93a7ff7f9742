"""DeepSeek's multi-token prediction (MTP) layer: one more block with experts, after the last."""

from collections.abc import Callable
from typing import Any

from archzoo import Module, Mtp, MtpLM, WeightMap
from archzoo.layers import RMSNorm
from archzoo_deepseek.decoder import DeepseekMoeBlock, MoeDecoderConfig


def sparse_block(c: MoeDecoderConfig, **changes: Any) -> DeepseekMoeBlock:
    """The first block of a model that has experts there, and these other changes."""
    changes = {"first_k_dense_replace": 0, "mlp_layer_types": None} | changes
    return DeepseekMoeBlock(c.model_copy(update=changes), 0)


def mtp(
    weights: Callable[[Any], WeightMap],
    *,
    block: Callable[[Any], Module] = sparse_block,
    norm: str = "shared_head.norm",
    stored: str | None = None,
    reference: str | None = None,
) -> Mtp:
    """For a family with these `weights`.

    `norm` names the layer's last norm, and `stored` its layers if they do not follow the model's.
    """

    class DeepseekMtp(MtpLM):
        def __init__(self, c: MoeDecoderConfig) -> None:
            super().__init__(
                vocab=c.vocab_size,
                hidden=c.hidden_size,
                blocks=[block(c)],
                norm=lambda: RMSNorm(c.hidden_size, c.rms_norm_eps),
            )

    def own(c: MoeDecoderConfig) -> WeightMap:
        layers, first = (stored, 0) if stored else ("model.layers", c.num_hidden_layers)
        names = {"embed_norm": "enorm", "state_norm": "hnorm", "proj": "eh_proj", "norm": norm}
        return WeightMap(
            {ours: f"{layers}.{first}.{name}" for ours, name in names.items()},
            blocks=layers + ".{i}",
            first_block=first,
            block=weights(c).block,
            ignore=["*.embed_tokens.*", "*.shared_head.head.*", "*.shared_head.weight"],  # copies
        )

    return Mtp(entry_class=DeepseekMtp, weights=own, reference=reference)
