"""StepFun's Step 3.5 and Step 3.7 architecture."""

from archzoo import Architecture, hookimpl
from archzoo_step.step3p5 import STEP3P5


@hookimpl
def archzoo_architectures() -> list[Architecture]:
    return [STEP3P5]
