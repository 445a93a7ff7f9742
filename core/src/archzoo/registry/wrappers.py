"""Which language model a multimodal config holds. One wrapper may hold several families."""

from collections.abc import Mapping
from typing import Any

from archzoo.registry.architecture import Architecture


def held(raw: Mapping[str, Any], section: str | None = "text_config") -> str | None:
    """The section's `model_type`, or if it states none, the one that transformers assumes."""
    if not isinstance(text := raw.get(section or ""), Mapping):
        return None
    stated = text.get("model_type")
    return stated if isinstance(stated, str) else usually_held(raw.get("model_type"))


def usually_held(wrapper: Any) -> str | None:
    from transformers import CONFIG_MAPPING

    try:
        return str(CONFIG_MAPPING[wrapper]().get_text_config().model_type)
    except Exception:  # an unknown name, or a config class with no defaults
        return None


def holds_another(raw: Mapping[str, Any], item: Architecture) -> bool:
    """Whether a wrapper that the architecture claims has another family's language model.

    Only a family of transformers' is sure to be named in the section as it names itself.
    """
    if raw.get("model_type") == item.model_type:
        return False
    if held(raw, item.config.section) in (None, item.model_type, *item.model_types):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return item.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
