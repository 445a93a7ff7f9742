"""Getting configs and models out of transformers, quietly and strictly."""

import json
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights
from transformers.integrations import hub_kernels
from transformers.modeling_rope_utils import RopeParameters
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
from transformers.utils import logging

from archzoo_conformance.errors import Mismatch, Missing, Skip, one_line
from archzoo_conformance.oracles import text_only

VERSION: str = transformers.__version__
ROPE_TYPES: dict[str, Any] = RopeParameters.__annotations__
"""The keys of `rope_parameters` that all families share, with their types."""
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers, keep it from the Hub's kernels, and restore the random numbers."""
    with (
        no_logs(),
        warnings.catch_warnings(action="ignore"),
        patch.object(hub_kernels, "get_kernel", _no_kernel),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def _no_kernel(name: str, *_: object, **__: object) -> None:
    """On a machine with a GPU, RWKV would download and import one whatever `use_kernels` says."""
    raise FileNotFoundError(f"a reference runs without the kernel {name}")


@contextmanager
def no_logs() -> Iterator[None]:
    """A change of level visits every logger in the process, so only the outermost use makes one."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    if verbosity == logging.log_levels["critical"] and not bars:
        yield
        return
    logging.set_verbosity(logging.log_levels["critical"])
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def has_class(model_type: object) -> bool:
    mapping = transformers.CONFIG_MAPPING
    if not (isinstance(model_type, str) and model_type in mapping):
        return False
    listed = mapping[model_type] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return listed or text_only.causal_class(model_type) is not None


def label(model: Any) -> str:
    return f"{type(model).__name__} (transformers {VERSION})"


def wrappers(model_types: Collection[str], class_names: Collection[str]) -> dict[str, Any]:
    """The multimodal models among these names: each `model_type`, with its class."""
    known = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES | MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    known |= MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    found = {}
    for model_type, name in known.items():
        if model_type in model_types or name in class_names:
            kind, config = getattr(transformers, name), transformers.CONFIG_MAPPING[model_type]
            named = model_type in model_types or kind.config_class is config
            if named and "text_config" in config.sub_configs:
                found[model_type] = kind
    return found


def causal_class(parsed: Any) -> Any:
    """Or a multimodal model's own class, where it has no other."""
    if not has_class(parsed.model_type) and (found := wrappers([parsed.model_type], ())):
        return found[parsed.model_type]
    return class_of(parsed.model_type, getattr(parsed, "_unrecorded", type(parsed)))


def class_of(model_type: str, config_class: Any = None) -> Any:
    config_class = config_class or transformers.CONFIG_MAPPING[model_type]
    listed = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
    return listed or text_only.causal_class(model_type)


def parse(config: Mapping[str, Any]) -> Any:
    """Read a config.json as `from_pretrained` would, with no code of the checkpoint's."""
    model_type = config.get("model_type")
    if not (has_class(model_type) or wrappers([str(model_type)], ())):
        raise Skip(
            f"transformers {VERSION} has no class for the model_type {model_type!r}, "
            "and the plugin names no other reference"
        )
    return parse_any(config)


@quiet()
def parse_any(config: Mapping[str, Any]) -> Any:
    """The same for a model that may have no causal class."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise Skip(f"transformers {VERSION} refuses the config: {one_line(error)}") from error


@quiet()
def load(parsed: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype = torch.float32) -> Any:
    kind = causal_class(parsed)
    if (text := parsed.get_text_config()) is not parsed and type(text) is kind.config_class:
        # The class is a multimodal model's language model alone.
        text.tie_word_embeddings |= bool(getattr(parsed, "tie_word_embeddings", False))
        parsed = text
    model, found = kind.from_pretrained(
        None,
        config=parsed,
        state_dict=dict(tensors),
        dtype=dtype,
        output_loading_info=True,
        use_kernels=False,  # or transformers fetches kernels from the Hub
        ignore_mismatched_sizes=True,
        **_EAGER,
    )
    _require_complete(model, found)
    return model


@quiet()
def load_as_stored(parsed: Any, tensors: Mapping[str, Tensor]) -> Any:
    """With the weights left in the stored dtype, where most stay mapped from disk."""
    dtype = commonest_dtype(tensors)
    model = load(parsed, tensors, dtype)
    held = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.dtype != dtype:
            if name in held:
                held[name].data = tensor
            elif "inv_freq" not in name and not torch.equal(tensor.to(dtype).to(tensor), tensor):
                return load(parsed, tensors)  # it was rounded, and where it went is not known
    # Constants such as Gemma's embedding scale were made in that dtype: make them again in fp32.
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta), no_init_weights():
        fresh = type(model)(model.config)
    for name, buffer in fresh.named_buffers(remove_duplicate=False):
        if name not in held:
            model.get_buffer(name).data = buffer
    return model


def commonest_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        counts[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return counts.most_common(1)[0][0]


@quiet()
def load_own_code(source: str) -> Any:
    """The model that a checkpoint's own code builds."""
    kind: Any = AutoModelForCausalLM
    model, found = kind.from_pretrained(
        source,
        trust_remote_code=True,
        dtype=torch.float32,
        output_loading_info=True,
        use_kernels=False,  # or transformers fetches kernels from the Hub
        attn_implementation="eager",
    )
    _require_complete(model, found)
    return model


@quiet()
def uninitialised(kind: Any, parsed: Any, limit: int) -> Any:
    """The model on the CPU with no values in its weights, unless it has over `limit` of them."""
    count = 0

    def counted(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal count
        if (count := count + (0 if parameter is None else parameter.numel())) > limit:
            raise Skip(f"over {limit:,} parameters are not tiny")

    with nn.modules.module.register_module_parameter_registration_hook(counted), no_init_weights():
        model = kind._from_config(parsed, dtype=torch.float32, **_EAGER)
    model.tie_weights()
    return model.eval()


@quiet()
def skeleton(parsed: Any, kind: Any = None) -> Any:
    """The model on the meta device; by default of the config's causal class."""
    try:
        with torch.device("meta"), no_init_weights():
            if kind is None and type(parsed) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                kind = text_only.causal_class(parsed.model_type)
            if kind is None:
                model = AutoModelForCausalLM.from_config(parsed, trust_remote_code=False)
            else:
                model = kind._from_config(parsed, **_EAGER)
        model.tie_weights()
        return model
    except Exception as error:
        raise Skip(f"transformers {VERSION} cannot build the config: {one_line(error)}") from error


@quiet()
def saved(model: Any, original_format: bool = True) -> dict[str, Tensor]:
    """The tensors that `save_pretrained` writes."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model.save_pretrained(folder, save_original_format=original_format)
        return {k: v.clone() for k, v in load_file(Path(folder, "model.safetensors")).items()}


@quiet()
def as_saved(model: Any) -> dict[str, Tensor]:
    """As `saved`, for a model that is partly on the meta device. Of tied tensors, the first."""
    held = model.state_dict(keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(held.items())}
    tensors = {name: held[name].detach() for name in first.values()}
    return dict(revert_weight_conversion(model, tensors))


def _require_complete(model: Any, found: Mapping[str, Any]) -> None:
    problems = [f"finds no {name}" for name in sorted(found["missing_keys"])]
    problems += [
        f"wants {name} as {list(wanted)}, not {list(given)}"
        for name, given, wanted in sorted(found["mismatched_keys"])
    ]
    if problems:
        more = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
        kind = Mismatch if found["mismatched_keys"] else Missing
        raise kind(f"the reference {type(model).__name__} {'; '.join(problems[:3])}{more}")


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    return None if parameter is None else nn.Parameter(parameter.to("meta"), requires_grad=False)
