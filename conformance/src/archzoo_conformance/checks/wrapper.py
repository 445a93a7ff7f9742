"""A plugin that claims a multimodal model must load its checkpoints, and match it on text."""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import archzoo
from archzoo import ArchzooError, testing
from archzoo_conformance.checks import depth, variants
from archzoo_conformance.comparison import PLAIN, compare
from archzoo_conformance.errors import Mismatch, Skip, one_line
from archzoo_conformance.keys.edits import Config
from archzoo_conformance.keys.search import Search
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.oracles.transformers_model import TransformersOracle
from archzoo_conformance.results import Result
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_TOWER_WIDTHS = "text_hidden_size", "out_hidden_size", "adapter_out_dim"


def cases(search: Search) -> variants.Cases:
    """A wrapper may treat an option otherwise than the model alone does, as with a soft cap."""
    architecture = search.base.architecture
    for model_type, kind in library.wrappers(architecture.model_types, architecture.names).items():
        for label, tiny in search.examples:
            yield f"{label} in {model_type}", partial(_loads, tiny, model_type, kind)
        for label, context in depth.combined(search, 0) if search.roots else ():
            case = partial(_loads_variant, search.base, context.config, model_type, kind)
            yield f"{context.example} with {label} in {model_type}", case
        yield f"the default config of {model_type}", partial(_builds, tiny, model_type, kind)


def _builds(tiny: TinyCheckpoint, model_type: str, kind: Any) -> Result:
    parsed = library.parse_any({"model_type": model_type, "architectures": [kind.__name__]})
    try:
        testing.blueprint(tiny.architecture, json.loads(parsed.to_json_string()))
    except ArchzooError as error:
        library.skeleton(parsed, kind)
        raise Mismatch(f"the plugin refuses the default config of {model_type}: {error}") from error
    return Result(status="passed")


def _loads_variant(base: TinyCheckpoint, config: Config, model_type: str, kind: Any) -> Result:
    with base.variant(config) as tiny:
        return _loads(tiny, model_type, kind, is_example=False)


def _loads(tiny: TinyCheckpoint, model_type: str, kind: Any, is_example: bool = True) -> Result:
    """`tiny` is the language model, and the other towers stay on the meta device. Either side may
    decline any config but an example."""
    if not (tiny.is_native and isinstance(tiny.oracle, TransformersOracle)):
        raise Skip("only transformers' own class can be put in a wrapper")
    text = tiny.oracle.model
    tied = {"tie_word_embeddings": getattr(text.config, "tie_word_embeddings", False)}
    section = json.loads(text.config.get_text_config().to_json_string())
    section |= {"architectures": None, "pad_token_id": 0}
    names = {"model_type": model_type, "architectures": [kind.__name__]}
    towers = _towers(model_type, section.get("hidden_size"))
    parsed = library.parse_any(names | tied | towers | {"text_config": section})
    config = json.loads(parsed.to_json_string())
    wrapper = _around(text, library.skeleton(parsed, kind))
    if not testing.claims(tiny.architecture, config):
        raise Mismatch(
            f"the plugin needs {model_type} in model_types and {kind.__name__} in class_names"
        )
    if not is_example:
        try:
            testing.blueprint(tiny.architecture, config)
        except ArchzooError as error:
            raise Skip(f"the plugin refuses the config: {error}") from error
    scenario = variants.one_prefill(tiny)
    oracle: Oracle = TransformersOracle(wrapper, library.label(wrapper), list(tiny.oracle.notes))
    notes = []
    try:
        oracle.logits(scenario.sequences[0])
    except Exception as error:
        notes.append(f"{kind.__name__} does not run without its other towers: {one_line(error)}")
        if not is_example:
            raise Skip(notes[0]) from error
        oracle = tiny.oracle
    with TemporaryDirectory(prefix="archzoo-", ignore_cleanup_errors=True) as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(_stored(wrapper), Path(folder, "model.safetensors"))
        options: dict[str, Any] = tiny.options(PLAIN, scenario) | {"source": folder}
        with archzoo.load(**options) as model:
            result = compare(model, oracle, scenario)
    result.notes += notes
    result.config = config
    return result


def _towers(model_type: str, width: int | None) -> dict[str, Any]:
    """Some wrappers refuse a tower whose output is not as wide as the text."""
    default = library.parse_any({"model_type": model_type})
    towers: dict[str, Any] = {name: getattr(default, name, None) for name in default.sub_configs}
    return {
        name: {"model_type": tower.model_type, key: width}
        for name, tower in towers.items()
        for key in _TOWER_WIDTHS
        if hasattr(tower, key)
    }


def _around(text: Any, wrapper: Any) -> Any:
    """The wrapper, with the loaded language model's decoder and head in place of its own."""
    decoder, head = text.get_decoder(), wrapper.get_output_embeddings()
    places = dict(wrapper.named_modules())
    if head is None:  # a wrapper may hold a whole causal LM, and not pass on its head
        head = next(
            (m.get_output_embeddings() for m in places.values() if type(m) is type(text)), None
        )
    decoders = [name for name, module in places.items() if type(module) is type(decoder)]
    if len(decoders) != 1 or head is None:
        raise Skip(f"cannot find the language model of {type(wrapper).__name__}")
    wrapper.set_submodule(decoders[0], decoder)
    (place,) = (name for name, module in places.items() if module is head)
    wrapper.set_submodule(place, text.get_output_embeddings())
    return wrapper


def _stored(wrapper: nn.Module) -> dict[str, Tensor]:
    """Under the names that transformers saves, with one zero for each tensor of another tower."""
    return {
        name: torch.zeros([1] * t.ndim)
        if t.is_meta
        else t.clone(memory_format=torch.contiguous_format)
        for name, t in library.as_saved(wrapper).items()
    }
