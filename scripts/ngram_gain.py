"""Measure what `draft="ngram"` gains for a trained model that edits a text.

    python scripts/ngram_gain.py [MODEL] [--device cpu] [--draft-tokens 3,8]

The last task edits nothing, and shows the cost where there is little to look up.
"""

import argparse
import time
from typing import Any

import archzoo

LETTER = """Dear Ms. Alvarez,

Thank you for your letter of 12 March. We have recieved the two crates of glassware, but one of them
was damaged in transit, and eleven of the bottles inside were broken. Our warehouse manager took
photographs, which I enclose. We would be greatful if you could send replacements before the end of
April, since our spring catalogue already lists these items. The invoice for the undamaged crate
will be paid on Friday, as agreed.

Yours sincerely,
Tom Becker"""
CODE = '''def summarize(rows):
    """Return the count, the mean and the largest of the amounts."""
    total = 0
    count = 0
    largest = None
    for row in rows:
        if row["amount"] is None:
            continue
        total += row["amount"]
        count += 1
        if largest is None or row["amount"] > largest:
            largest = row["amount"]
    if count == 0:
        return {"count": 0, "mean": None, "largest": None}
    return {"count": count, "mean": total / count, "largest": largest}'''
TASKS = {
    "spelling": f"Correct the spelling in this letter, and write out the whole letter.\n\n{LETTER}",
    "renaming": f"Rewrite this function with the variable `total` renamed to `acc`.\n\n{CODE}",
    "question": "Explain in a paragraph why the seasons change.",
}


def run(source: str, **options: Any) -> dict[str, tuple[archzoo.Completion, int, float]]:
    """Each task's answer, steps and decoding time. On a CPU that is processor time."""
    found = {}
    with archzoo.load(source, cache_tokens=4096, **options) as model:
        on_gpu = model.device.type == "cuda"
        clock = time.perf_counter if on_gpu else time.process_time
        for name, task in TASKS.items():
            chat = [{"role": "user", "content": task}]
            model.chat(chat, 200 if on_gpu else 1, temperature=0)  # the prefix cache, and graphs
            steps, start = model.stats().steps, clock()
            [answer] = model.chat(chat, 200, temperature=0)
            found[name] = answer, model.stats().steps - steps, clock() - start
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--draft-tokens", default="3,8")
    given = parser.parse_args()
    plain = run(given.model, device=given.device)
    for depth in map(int, given.draft_tokens.split(",")):
        drafted = run(given.model, device=given.device, draft="ngram", draft_tokens=depth)
        for name, (answer, steps, seconds) in drafted.items():
            expected, _, before = plain[name]
            print(
                f"{name}, {depth} draft tokens: {len(answer.token_ids)} tokens in {steps} steps, "
                f"{answer.accepted_tokens} of {answer.drafted_tokens} accepted, "
                f"{before:.1f} s -> {seconds:.1f} s ({before / seconds:.2f}x), "
                f"{'the same' if answer.token_ids == expected.token_ids else 'another'} output",
                flush=True,
            )


if __name__ == "__main__":
    main()
