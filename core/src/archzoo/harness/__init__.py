"""A model for lm-evaluation-harness, registered as "archzoo" when this package is imported."""

try:
    import lm_eval.models  # noqa: F401  The harness lists its own only while it knows none.
    from lm_eval.api.registry import register_model
except ModuleNotFoundError as error:
    raise ImportError(f"archzoo.harness needs `pip install lm-eval`: {error}") from error

from archzoo.harness.model import ArchzooLM

__all__ = ["ArchzooLM"]

register_model("archzoo")(ArchzooLM)
