"""Activation steering: shift the residual stream by the mean difference of two sets of texts.

python examples/steering.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

import torch

import archzoo

TOWARDS = ["The waves and the tide of the sea", "Whales and fish swim in the deep ocean"]
AWAY = ["The desks and the files of the office", "Clerks and lawyers sit in the long meeting"]
PROMPT = "Yesterday I spent the whole day thinking about"

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model")
parser.add_argument("--strength", type=float, default=1.0)
args = parser.parse_args()

with archzoo.load(args.model) as model:
    # Each is [layers, tokens, hidden]. The first token is an outlier, so it is left out.
    towards, away = (
        torch.cat([h[:, 1:] for h in model.hidden_states(texts)], 1).mean(1)
        for texts in (TOWARDS, AWAY)
    )
    block = len(towards) // 2
    direction = args.strength * (towards - away)[block]

    def steer(h, span):
        h[1 if span.start == 0 else 0 :] += direction

    def show(label):
        print(f"{label}: {model.generate(PROMPT, 24)[0].text!r}")

    show("before")
    with model.intercept(block, steer):
        show("steered")
    show("after")
