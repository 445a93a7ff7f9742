"""An embedding model's pooling, as the files of a sentence-transformers folder."""

import json

from gguf import PoolingType

from archzoo_gguf.container import Contents
from archzoo_gguf.families import Keys

_FLAGS = {
    PoolingType.MEAN: "pooling_mode_mean_tokens",
    PoolingType.CLS: "pooling_mode_cls_token",
    PoolingType.LAST: "pooling_mode_lasttoken",
}
_MODULES = [
    {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
    for i, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
]


def files(model: Contents) -> dict[str, str]:
    keys = Keys(model)
    if (stated := keys("pooling_type", None)) not in _FLAGS:
        return {}
    config = {"word_embedding_dimension": keys("embedding_length")}
    config |= {flag: kind == stated for kind, flag in _FLAGS.items()}
    return {"modules.json": json.dumps(_MODULES), "1_Pooling/config.json": json.dumps(config)}
