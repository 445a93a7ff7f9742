"""The ways in which a case ends before anything is measured."""


class Skip(Exception):
    """It cannot be checked, for this reason."""


class Mismatch(Exception):
    """The reference and the plugin disagree on the checkpoint's tensors."""


class Missing(Mismatch, KeyError):
    """The reference wants a tensor that is not there."""

    __str__ = Mismatch.__str__


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())[:400]
    ours = type(error).__module__.partition(".")[0] in ("archzoo", "archzoo_conformance")
    return text if ours else f"{type(error).__name__}: {text}"
