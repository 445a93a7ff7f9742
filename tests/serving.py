"""A real server on loopback, in a thread of the test's own process."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

import openai

import archzoo
from archzoo_server.run import Server, bind
from archzoo_server.settings import Settings

NAME = "org/tiny"
TALK = [{"role": "user", "content": "hello"}]


class Running(NamedTuple):
    model: archzoo.Model
    port: int
    client: openai.OpenAI
    thread: threading.Thread

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def ask(self, path, body=None, headers=None):
        """Without the client: the status and the answer. A dict is sent with the model's name."""
        if isinstance(body, dict):
            body = json.dumps({"model": NAME} | body)
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(text) if is_json else text


def client_for(port, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)


@contextmanager
def serving(model, **settings):
    settings = Settings(NAME, port=0, **settings)
    with bind(settings) as listener:
        listener.listen()
        server, port = Server(model, settings), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with client_for(port, settings.api_key or "none") as client:
                yield Running(model, port, client, thread)
        finally:
            server.should_exit = True
            thread.join(60)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
