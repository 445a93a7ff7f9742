"""Other tools' checkpoint formats that cannot be loaded, and how to convert each."""

import re
from collections.abc import Collection

from archzoo.errors import Unsupported, some

_VERL = "python -m verl.model_merger merge --backend {} --local_dir {{folder}} --target_dir NEW"
_NATIVE = (
    "Mistral's or Meta's native format; use the model's Hugging Face files (config.json and "
    "model*.safetensors), or make them with convert_mistral_weights_to_hf.py or "
    "convert_llama_weights_to_hf.py from transformers' repository"
)
_BY_FILE_NAME = {
    r"world_size_\d+_rank_\d": f"verl's per-rank FSDP files; merge with `{_VERL.format('fsdp')}`",
    r"^dist_ckpt$": f"verl's Megatron shards; merge with `{_VERL.format('megatron')}`",
    r"zero_pp_rank_|mp_rank_\d": "DeepSpeed or Megatron shards; merge them (see zero_to_fp32.py)",
    r"\.distcp$|_fsdp_\d": "FSDP shards; merge them with `accelerate merge-weights`",
    r"-rank-\d+-part-\d": "a serving engine's saved state; use the checkpoint that it came from",
    r"^params\.json$": f"a model in {_NATIVE}",
}
_ONE_VERL_RANK = re.compile(r"world_size_(?!1_)\d+_rank_\d")

MLX_LAYOUT = (
    "was saved by MLX, which stores experts, convolutions and some projections in layouts of its "
    "own; load the checkpoint that it was converted from"
)
NATIVE_LAYOUT = f"is in {_NATIVE}"


def is_foreign(name: str) -> bool:
    return any(re.search(pattern, name) for pattern in _BY_FILE_NAME)


def is_verl_shard(name: str) -> bool:
    """Whether the file holds only one rank's slice of every tensor."""
    return _ONE_VERL_RANK.search(name) is not None


def refuse_foreign(names: Collection[str], folder: str) -> None:
    """Raises if the folder's file names show one of these formats."""
    for pattern, verdict in _BY_FILE_NAME.items():
        if found := sorted(name for name in names if re.search(pattern, name)):
            verdict = verdict.format(folder=folder)
            raise Unsupported(f"{folder} ({some(found, 2)}) holds {verdict}")
