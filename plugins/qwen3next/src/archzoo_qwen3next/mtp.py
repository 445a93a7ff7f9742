"""The multi-token prediction (MTP) layer: one block with attention."""

from archzoo import Mtp, MtpLM, WeightMap
from archzoo.layers import RMSNorm
from archzoo_qwen3next import moe
from archzoo_qwen3next.hybrid import HybridBlock, HybridConfig, weight_map


class HybridMtp(MtpLM):
    def __init__(self, c: HybridConfig) -> None:
        super().__init__(
            vocab=c.vocab_size,
            hidden=c.hidden_size,
            blocks=[HybridBlock(c.model_copy(update={"layer_types": ["full_attention"]}), 0)],
            norm=lambda: RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1),
        )


def weights(c: HybridConfig) -> WeightMap:
    return WeightMap(
        {
            "{embed,state}_norm": "mtp.pre_fc_norm_{embedding,hidden}",
            "{proj,norm}": "mtp.{fc,norm}",
        },
        blocks="mtp.layers.{i}",
        block=weight_map(c, moe.WEIGHTS).block,
        ignore=["mtp.layers.[1-9]*"],
    )


MTP = Mtp(entry_class=HybridMtp, weights=weights, reference="archzoo_qwen3next.references:mtp")
