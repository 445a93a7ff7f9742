"""Values as Python source."""

import json
import math
import re
from typing import Any


def literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, float):
        return (
            re.sub(r"e\+?(-?)0?", r"e\1", repr(value))
            if math.isfinite(value)
            else f'float("{value}")'
        )
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(key)}: {literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    return repr(value)
