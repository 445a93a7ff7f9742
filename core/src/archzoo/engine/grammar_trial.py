"""Compiling a large grammar first in a process of its own.

llguidance follows references by recursion, so a chain of some thousands overflows the stack, which
ends the process. And some grammars take it quadratic time, during which nothing can interrupt it.
This file is also the child's script, so it imports nothing of archzoo.
"""

import os
import re
import subprocess
import sys
import threading
from contextlib import suppress

TRIAL_SECONDS = 5.0
SAFE_LENGTH = 4096
"""A character of source takes at most about 1 KB of stack, so a shorter one needs no trial."""
_STACK_BYTES = 4 << 20
"""Half of what a thread has."""


def fault_of(source: str) -> str | None:
    """Why it must not be compiled in this process. An ordinary error shows when it is."""
    if len(source) <= SAFE_LENGTH:
        return None
    try:
        child = subprocess.run(
            [sys.executable, "-S", "-P", __file__],
            input=source.encode(),
            capture_output=True,
            timeout=TRIAL_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
    except subprocess.TimeoutExpired:
        return f"compiling it takes more than {TRIAL_SECONDS:g} seconds"
    if child.returncode == 1:
        raise RuntimeError(f"cannot try the grammar: {child.stderr.decode(errors='replace')}")
    return "its references nest too deep" if child.returncode else None


def _main() -> None:
    from llguidance import LLMatcher, LLTokenizer

    def compile_it() -> None:
        # The model's own tokens are unknown here. Validating with no tokenizer gets past them.
        matcher = LLMatcher(LLTokenizer("byte"), re.sub(r"<\[\d+\]>", "<[0]>", source), log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            LLMatcher.validate_grammar(source)

    with suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    source = sys.stdin.buffer.read().decode()
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_it).start()


if __name__ == "__main__":
    _main()
