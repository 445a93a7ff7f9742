"""TRL's GRPO trainer with LoRA, over archzoo's rollouts. It needs `pip install trl peft`.

    python examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct

The reward is the share of an answer's characters that are digits. Each line of output also gives
the largest gap between the rollouts' log-probabilities and the trainer's.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import archzoo

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--samples", type=int, default=16)
parser.add_argument("--learning-rate", type=float, default=2e-3)
args = parser.parse_args()

sampler = archzoo.load(args.model, dtype="float32", cache_tokens=4096)


def rollouts(prompts, trainer):
    """TRL repeats each prompt once for each sample. It syncs only vLLM's weights, so we sync."""
    settings, step = trainer.args, trainer.state.global_step
    sampler.add_adapter("policy", policy := trainer.accelerator.unwrap_model(trainer.model))
    answers = sampler.generate(
        prompts,
        settings.max_completion_length,
        adapter="policy",
        temperature=settings.temperature,
        seed=step,
        logprobs=True,
        logprobs_mode="processed",
    )
    sampler.release_weights()  # the trainer has that memory until the next call
    reward = sum(digits([answer.text for answer in answers])) / len(answers)
    largest = max(gap(policy, answer, settings.temperature) for answer in answers)
    print(f"step {step}: reward {reward:.3f}, gap {largest:.1e}")
    return {
        "prompt_ids": [answer.prompt_token_ids for answer in answers],
        "completion_ids": [answer.token_ids for answer in answers],
        "logprobs": [answer.logprobs for answer in answers],
    }


def digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


@torch.no_grad()
def gap(policy, answer, temperature):
    ids = torch.tensor([answer.prompt_token_ids + answer.token_ids], device=policy.device)
    logits = policy(ids).logits[0, len(answer.prompt_token_ids) - 1 : -1].cpu() / temperature
    logprobs = logits.log_softmax(-1)[range(len(logits)), answer.token_ids]
    return (logprobs - torch.tensor(answer.logprobs)).abs().max()


with tempfile.TemporaryDirectory() as folder:
    GRPOTrainer(
        args.model,
        reward_funcs=digits,
        rollout_func=rollouts,
        train_dataset=Dataset.from_dict({"prompt": ["My favourite is", "The answer is"]}),
        peft_config=LoraConfig(r=8, target_modules="all-linear"),
        args=GRPOConfig(
            folder,
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            use_cpu=sampler.device.type == "cpu",
            max_steps=args.steps,
            num_generations=args.samples,
            per_device_train_batch_size=2 * args.samples,
            max_completion_length=8,
            temperature=0.9,
            learning_rate=args.learning_rate,
            logging_strategy="no",
            save_strategy="no",
            disable_tqdm=True,
        ),
    ).train()
