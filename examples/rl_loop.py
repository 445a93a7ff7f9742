"""A minimal RL loop: roll out in archzoo, train in transformers, and sync the weights.

    python examples/rl_loop.py HuggingFaceTB/SmolLM2-135M-Instruct

The reward is the share of an answer's characters that are digits. Each line of output also gives
the largest gap between the sampler's log-probabilities and the trainer's.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

import archzoo

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--samples", type=int, default=16)
parser.add_argument("--learning-rate", type=float, default=2e-5)
args = parser.parse_args()

sampler = archzoo.load(args.model, dtype="float32", cache_tokens=4096)
trainer = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(sampler.device)
optimizer = torch.optim.Adam(trainer.parameters(), args.learning_rate)

for step in range(args.steps):
    answers = sampler.generate(
        "My favourite is",
        8,
        n=args.samples,
        temperature=1.0,
        seed=step,
        ignore_eos=True,
        logprobs=True,
    )
    sampler.release_cache()  # the trainer may use that memory until the next call

    shares = [sum(map(str.isdigit, answer.text)) / max(len(answer.text), 1) for answer in answers]
    rewards = torch.tensor(shares, device=sampler.device)
    ids = torch.tensor([a.prompt_token_ids + a.token_ids for a in answers], device=sampler.device)
    start = len(answers[0].prompt_token_ids)
    every = trainer(ids).logits[:, start - 1 : -1].log_softmax(-1)
    logprobs = every.gather(-1, ids[:, start:, None])[..., 0]
    gap = (logprobs.cpu() - torch.tensor([answer.logprobs for answer in answers])).abs().max()
    print(f"step {step}: reward {rewards.mean():.3f}, gap {gap:.1e}")

    optimizer.zero_grad()
    (-(rewards - rewards.mean()) * logprobs.sum(-1)).mean().backward()
    optimizer.step()
    sampler.update_weights(trainer.state_dict())
