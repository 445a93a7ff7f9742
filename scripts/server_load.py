"""Measure the server under load, on loopback. The clients run in a process of their own.

    python scripts/server_load.py speed benchmarks/shapes/llama-8b --random-weights
    python scripts/server_load.py soak HuggingFaceTB/SmolLM2-135M-Instruct

`speed` sets the tokens a second of streaming clients against those of `chat` in Python, and then
gives every request a schema. Each figure is the best of its rounds, which all have new prompts.

`soak` sends mixed requests, of which a tenth are malformed and a tenth lose their client. The model
is deterministic, so every other answer must equal the one that Python gives.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import string
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil

import archzoo

NAME, CHAT, TEXT, RESPONSES = "model", "/v1/chat/completions", "/v1/completions", "/v1/responses"
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "reader"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
ENDLESS_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 1000}
MALFORMED: list[dict[str, Any]] = [
    {"temperature": "hot"},
    {"colour": 1},
    {"logit_bias": {"999999999": 1}},
    {"stop": [""]},
    {"structured_outputs": {"regex": "("}},
]


class Case(NamedTuple):
    path: str
    body: dict[str, Any]
    expected: Any = None
    """The text or the embedding; 400 if it is malformed, and "drop" if its client leaves."""


Send = Callable[[list[Case]], tuple[float, list[Any]]]


async def ask(session: aiohttp.ClientSession, case: Case) -> Any:
    """The answer's bytes, or its status if that is not 200."""
    try:
        async with (
            asyncio.timeout(random.uniform(0.005, 0.5) if case.expected == "drop" else None),
            session.post(case.path, json={"model": NAME} | case.body) as response,
        ):
            return await response.read() if response.status == 200 else response.status
    except TimeoutError:
        return "drop"


def run_clients(port: int, clients: int, cases: list[Case]) -> tuple[float, list[Any]]:
    """Each client sends its next request when it has the last one's answer."""
    answers: list[Any] = [None] * len(cases)
    waiting = iter(enumerate(cases))

    async def client() -> None:
        url, patient = f"http://127.0.0.1:{port}", aiohttp.ClientTimeout(None)
        async with aiohttp.ClientSession(url, timeout=patient) as session:
            for index, case in waiting:
                answers[index] = await ask(session, case)

    async def together() -> float:
        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return time.perf_counter() - started

    return asyncio.run(together()), answers


def chunks_of(answer: bytes) -> list[Any]:
    lines = answer.splitlines()
    found = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return found or [json.loads(answer)]


def content_of(case: Case, answer: Any) -> Any:
    if not isinstance(answer, bytes):
        return answer
    chunks = chunks_of(answer)
    if case.path == RESPONSES:
        return chunks[-1].get("response", chunks[-1])["output"][-1]["content"][0]["text"]
    if case.path not in (CHAT, TEXT):
        return chunks[0]["data"][0]["embedding"]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    if case.path == TEXT:
        return "".join(choice["text"] for choice in choices)
    return "".join(c.get("message", c.get("delta")).get("content") or "" for c in choices)


@contextmanager
def served(model: "archzoo.Model", clients: int) -> Iterator[Send]:
    from archzoo_server.run import SWITCH_INTERVAL, Server, bind
    from archzoo_server.settings import Settings

    settings, before = Settings(NAME, port=0), sys.getswitchinterval()
    spawn = multiprocessing.get_context("spawn")
    with bind(settings) as listener, ProcessPoolExecutor(1, spawn) as pool:
        listener.listen()
        server, port = Server(model, settings), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            sys.setswitchinterval(SWITCH_INTERVAL)
            yield lambda cases: pool.submit(run_clients, port, clients, cases).result()
        finally:
            sys.setswitchinterval(before)
            server.should_exit = True
            thread.join()


def speed(model: "archzoo.Model", send: Send, options: argparse.Namespace) -> bool:
    draw, count = random.Random(0), options.requests or options.clients
    new: int = options.new_tokens

    def talk() -> list[dict[str, str]]:
        letters = draw.choices(string.ascii_lowercase + " " * 6, k=8 * options.prompt_tokens)
        ids = model.tokenizer.encode("".join(letters), add_special_tokens=False)
        return [{"role": "user", "content": model.tokenizer.decode(ids[: options.prompt_tokens])}]

    def talks() -> list[list[dict[str, str]]]:
        return [talk() for _ in range(count)]

    def in_process() -> float:
        given, started = talks(), time.perf_counter()
        model.chat(given, new, ignore_eos=True, progress=False)
        return len(given) * new / (time.perf_counter() - started)

    def over_http(more: dict[str, Any]) -> float:
        body: dict[str, Any] = {"max_tokens": new, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}} | more
        seconds, answers = send([Case(CHAT, body | {"messages": one}) for one in talks()])
        tokens: int = sum(chunks_of(answer)[-1]["usage"]["completion_tokens"] for answer in answers)
        return tokens / seconds

    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": ENDLESS_SCHEMA}}}
    rounds = [
        (in_process(), over_http({"ignore_eos": True}), over_http(schema))
        for _ in range(options.rounds + 1)
    ]
    plain, streamed, held = map(max, zip(*rounds[1:], strict=True))  # the first compiles
    print(f"{model!r}: {count} requests from {options.clients} clients, {new} new tokens each")
    print(f"in process: {plain:,.0f} tok/s")
    print(f"streamed: {streamed:,.0f} tok/s, {streamed / plain:.1%} of in process")
    print(f"streamed with a schema: {held:,.0f} tok/s, {held / streamed:.1%} of streamed")
    return True


def good_cases(model: "archzoo.Model", draw: random.Random) -> Iterator[Case]:
    for topic in "otters", "the sea", "prime numbers", "tea", "Oslo", "bicycles":
        text, new = f"Tell me about {topic}.", draw.randint(2, 12)
        talk, seed = [{"role": "user", "content": text}], draw.randrange(1000)
        same: dict[str, Any] = {"temperature": draw.choice([0, 1]), "seed": seed}
        sampling = model.sampling_defaults | same
        [said], [continued] = (
            model.chat(talk, new, **sampling),
            model.generate(text, new, **sampling),
        )
        [held] = model.chat(talk, new, json_schema=_PERSON, **sampling)
        for stream in False, True:
            body = same | {"stream": stream}
            chat = body | {"messages": talk, "max_tokens": new}
            yield Case(CHAT, chat, said.content)
            yield Case(CHAT, chat | {"structured_outputs": {"json": _PERSON}}, held.content)
            yield Case(TEXT, body | {"prompt": text, "max_tokens": new}, continued.text)
            yield Case(RESPONSES, body | {"input": text, "max_output_tokens": new}, said.content)
        yield Case("/v1/embeddings", {"input": text}, model.embed(text)[0].tolist())


def soak(model: "archzoo.Model", send: Send, options: argparse.Namespace) -> bool:
    draw, count = random.Random(0), options.requests or 2000
    good, cases = list(good_cases(model, draw)), []
    for index in range(count):
        case = draw.choice(good)
        if index % 10 == 3:
            case = Case(case.path, case.body | draw.choice(MALFORMED), 400)
        elif index % 10 == 7:
            endless = {"prompt": str(index), "max_tokens": model.max_length, "ignore_eos": True}
            case = Case(TEXT, endless | {"stream": draw.random() < 0.5}, "drop")
        cases.append(case)
    found, readings, size = Counter[str](), [], -(-count // 5)
    for part in (cases[start : start + size] for start in range(0, count, size)):
        for case, answer in zip(part, send(part)[1], strict=True):
            if case.expected == "drop":
                found["dropped" if answer == "drop" else "ended before the drop"] += 1
            elif content_of(case, answer) == case.expected:
                found["refused" if case.expected == 400 else "right"] += 1
            else:
                found["wrong"] += 1
                print(f"{case} gave {answer!r}"[:2000])
        readings.append(round(psutil.Process().memory_info().rss / 1e6))
    deadline = time.monotonic() + 10
    while (stats := model.stats()).kv_cache_usage and time.monotonic() < deadline:
        time.sleep(0.05)
    print(f"{count} requests from {options.clients} clients: {dict(sorted(found.items()))}")
    print(
        f"left: {stats.running + stats.waiting} sequences, {stats.kv_cache_usage:.1%} of the pages"
    )
    print(f"MB after each fifth: {readings}")
    return not (found["wrong"] or stats.running or stats.waiting or stats.kv_cache_usage)


def with_tokenizer(source: str, folder: Path) -> str:
    """A folder that has only a config gets a made-up tokenizer of the right size."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    if [path.name for path in Path(source).glob("*")] != ["config.json"]:
        return source
    config = json.loads((Path(source) / "config.json").read_text())
    lengths = (
        product("Ġ" + string.ascii_lowercase, *[string.ascii_lowercase] * n) for n in (1, 2, 3)
    )
    words = list(islice(map("".join, chain(*lengths)), config["vocab_size"] - 257))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    merges = [(word[:-1], word[-1]) for word in words]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    settings = {"eos_token": "<end>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": len(pieces)}))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("test", choices=["speed", "soak"])
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--cache-tokens", type=int)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, help="by default one a client, or 2,000 in a soak")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        archzoo.load(
            with_tokenizer(options.model, Path(folder)),
            options.device,
            random_weights=options.random_weights,
            cache_tokens=options.cache_tokens,
            max_sequences=min(options.clients, 256),
            deterministic=options.test == "soak",
        ) as model,
        served(model, options.clients) as send,
    ):
        passed = (speed if options.test == "speed" else soak)(model, send, options)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
