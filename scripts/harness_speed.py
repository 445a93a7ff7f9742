"""Run a five-shot multiple-choice task in lm-evaluation-harness, through `hf` and through us.

    python scripts/harness_speed.py HuggingFaceTB/SmolLM2-135M-Instruct

Both run in float32 on the CPU. Times are this process's processor time for the requests alone.
Answers are single letters, for which `hf` needs only one forward pass a question.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import archzoo.harness  # noqa: F401


def write_task(folder: Path, questions: int) -> None:
    draw, files = random.Random(0), {}
    for split, count in ("train", 5), ("test", questions):
        rows = []
        for _ in range(count):
            a, b, label = draw.randint(10, 99), draw.randint(10, 99), draw.randrange(4)
            options = "".join(f"{c}. {a + b + i - label}\n" for i, c in enumerate("ABCD"))
            text = f"A shop sold {a} apples and then {b} more. How many in all?\n{options}Answer:"
            rows.append(json.dumps({"text": text, "label": label}))
        files[split] = str(folder / f"{split}.jsonl")
        Path(files[split]).write_text("\n".join(rows))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": 5,
        "doc_to_text": "text",
        "doc_to_choice": list("ABCD"),
        "doc_to_target": "label",
    }
    (folder / "sums.yaml").write_text(json.dumps(task))


def measure(name: str, source: str, folder: str, batch_size: int) -> tuple[float, list[float]]:
    lm = get_model(name)(pretrained=source, device="cpu", dtype="float32", batch_size=batch_size)
    answer, seconds, logprobs = lm.loglikelihood, list[float](), list[float]()

    def timed(requests: Any) -> Any:
        start = time.process_time()
        answers = answer(requests)
        seconds.append(time.process_time() - start)
        logprobs.extend(logprob for logprob, _ in answers)
        return answers

    lm.loglikelihood = timed
    tasks = TaskManager(include_path=folder, include_defaults=False)
    lm_eval.simple_evaluate(lm, tasks=["sums"], task_manager=tasks, bootstrap_iters=0)
    return sum(seconds), logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--questions", type=int, default=24)
    parser.add_argument("--batch-size", type=int, default=8, help="for hf")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_task(Path(folder), args.questions)
        (ours, our_values), (theirs, their_values) = (
            measure(name, args.model, folder, args.batch_size) for name in ("archzoo", "hf")
        )
    gap = max(abs(a - b) for a, b in zip(our_values, their_values, strict=True))
    print(f"{len(our_values)} log-likelihoods, at most {gap:.1e} apart")
    print(f"hf {theirs:.1f} s, archzoo {ours:.1f} s: {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
