"""Many clients, clients that leave, a full queue, and the command from start to end."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import psutil
import pytest

import archzoo
from archzoo_server.run import bind
from archzoo_server.settings import Settings
from engine_watch import steps_of
from serving import NAME, TALK, client_for, serving, until

LONG = {"model": NAME, "prompt": "a", "max_tokens": 250, "temperature": 0}


@contextmanager
def held(model):
    """No step ends until the body does."""
    entered, released = threading.Event(), threading.Event()
    with steps_of(model, lambda: entered.set() or released.wait(60)) as rows:
        try:
            yield entered, released, rows
        finally:
            released.set()


def test_requests_share_steps(server):
    def ask(prompt):
        return server.client.completions.create(**LONG | {"prompt": prompt, "max_tokens": 60})

    prompts = list("abcdefgh")
    with steps_of(server.model, lambda: time.sleep(0.003)) as rows, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, prompts))
    expected = server.model.generate(prompts, 60)
    assert [answer.choices[0].text for answer in answers] == [c.text for c in expected]
    assert len(rows) < 8 * 60 / 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_request(server, stream):
    with steps_of(server.model, lambda: time.sleep(0.01)) as rows:
        with server.connect() as connection:
            connection.request("POST", "/v1/completions", json.dumps(LONG | {"stream": stream}))
            until(lambda: len(rows) > 3)
        until(lambda: "archzoo_requests_under_way 0" in server.ask("/metrics")[1])
    assert len(rows) < 200 and server.model.stats().kv_cache_usage == 0


def test_a_full_queue_answers_429(model):
    with serving(model, max_requests=1) as server, ThreadPoolExecutor(1) as pool:
        create, asked = server.client.completions.create, LONG | {"max_tokens": 2}
        with held(model) as (entered, released, _):
            first = pool.submit(create, **asked)
            entered.wait(60)
            with pytest.raises(openai.RateLimitError) as refused:
                create(**asked)
            released.set()
        assert refused.value.response.headers["retry-after"] == "1"
        assert first.result().choices == create(**asked).choices


def test_the_server_ends_with_its_model(saved):
    model = archzoo.load(saved[0], "cpu", cache_tokens=64)
    with serving(model) as server:
        assert server.ask("/health")[0] == 200
        model.close()
        server.thread.join(60)
        assert not server.thread.is_alive()


def test_a_port_that_is_taken(server):
    with pytest.raises(archzoo.ArchzooError, match=f"cannot listen on .* {server.port}"):
        bind(Settings(NAME, port=server.port))


@contextmanager
def command(folder, *options):
    arguments = "-m", "archzoo", "serve", folder, "--port", "0", "--device", "cpu", *options
    environment = os.environ | {"ARCHZOO_API_KEY": "secret"}
    process = subprocess.Popen(
        [sys.executable, *arguments], stderr=subprocess.PIPE, text=True, env=environment
    )
    try:
        line = process.stderr.readline()
        found = re.search(r"at http://127\.0\.0\.1:(\d+)/v1", line)
        assert found, line
        with client_for(int(found[1]), "secret") as client:
            yield process, client
    finally:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_the_command_takes_a_draft_and_a_stop_string_cuts_a_round(saved):
    name, held = str(saved[0]), {"structured_outputs": {"regex": "(ab){5}c(ab){6}"}}
    with command(name, "--draft", "ngram") as (_, client):
        stream = client.completions.create(
            model=name, prompt="abab", temperature=0, stop="c", stream=True, extra_body=held
        )
        pieces = [chunk.choices[0].text for chunk in stream]
    assert "".join(pieces) == "ab" * 5 and "baba" in pieces


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["1", "2"])
def test_the_command_serves_and_sigterm_lets_running_requests_finish(saved, model, ranks):
    name = str(saved[0])
    with command(name, "--tensor-parallel", ranks) as (process, client):
        with pytest.raises(openai.BadRequestError, match="token id 999"):
            client.completions.create(model=name, prompt=[999])
        chat = client.chat.completions.create(model=name, messages=TALK, max_tokens=5, seed=0)
        assert chat.choices[0].message.content == model.chat(TALK, 5, temperature=1, seed=0)[0].text
        held = {"structured_outputs": {"choice": ["yes", "no"]}}
        [choice] = client.completions.create(model=name, prompt="a", extra_body=held).choices
        assert choice.text in ("yes", "no")
        assert len(client.embeddings.create(model=name, input="a").data[0].embedding) == 32
        stream = client.completions.create(**LONG | {"model": name}, stream=True)
        for rank in process, *psutil.Process(process.pid).children():
            rank.send_signal(signal.SIGTERM)
        assert "".join(c.choices[0].text for c in stream) == model.generate("a", 250)[0].text
        assert (process.wait(60), process.stderr.read()) == (0, "")


@pytest.mark.slow
def test_the_command_ends_when_a_rank_dies(saved):
    with command(str(saved[0]), "--tensor-parallel", "2") as (process, client):
        stream = client.completions.create(**LONG | {"model": str(saved[0])}, stream=True)
        psutil.Process(process.pid).children()[0].kill()
        with pytest.raises(openai.APIError, match="rank 1 has died"):
            list(stream)
        assert process.wait(60) == 2 and "rank 1 has died" in process.stderr.read()
