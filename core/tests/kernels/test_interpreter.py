import os
import subprocess
import sys
from pathlib import Path

import pytest

FILES = sorted(Path(__file__).parent.glob("test_triton_*.py"))
OPTIONS = "-x", "-m", "not gpu", "-p", "no:cacheprovider"
RUNS = [pytest.param(["--skip-slow", *FILES], id="a sample of every file")]
RUNS += [pytest.param([file], id=file.stem, marks=pytest.mark.slow) for file in FILES]


@pytest.mark.parametrize("arguments", RUNS)
def test_kernels_match_torch_in_the_interpreter(arguments):
    pytest.importorskip("triton", reason="Triton does not exist on this platform")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *OPTIONS, *arguments],
        env=environment | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    summary = result.stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary
