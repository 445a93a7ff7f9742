"""Bad requests, the caps, and who is let in."""

import json
import logging

import openai
import pytest

import archzoo
from archzoo_server.settings import MAX_BODY_BYTES, Settings
from archzoo_server.template_options import TemplateOptions
from archzoo_server.wire import ApiError
from engine_watch import steps_of
from serving import NAME, TALK, client_for, serving

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPOND = "/v1/responses"
TOOL = {"type": "function", "function": {"name": "f"}}
GOOD = {
    CHAT: {"messages": TALK},
    RESPOND: {"input": "a"},
    TEXT: {"prompt": "a"},
    EMBED: {"input": "a"},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
BAD = [
    (CHAT, {"model": None}, "model"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": TALK * 4097}, "4096"),
    (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "role"),
    (CHAT, {"messages": [{"role": "user"}]}, "content"),
    (CHAT, {"messages": [{"role": "assistant", "reasoning": ["a"]}]}, "reasoning must be"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "only text"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
    (CHAT, {"messages": [{"role": "user", "content": "a" * 300}]}, "context_length_exceeded"),
    (CHAT, {"messages": [{"role": "user", "content": "a" * 9000}]}, "9000 characters"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable"),
    (CHAT, {"chat_template_kwargs": {"add_generation_prompt": False}}, "no variable"),
    (CHAT, {"chat_template_kwargs": {"bos_token": "a"}}, "no variable"),
    (CHAT, {"chat_template_kwargs": {"unread": 1}}, "no variable"),
    (CHAT, {"reasoning_effort": "high"}, "reasoning effort"),
    (CHAT, {"n": 129}, "128"),
    (CHAT, {"n": True}, "integer"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"temperature": float("nan")}, "NaN"),
    (CHAT, {"stop": ["a"] * 33}, "32"),
    (CHAT, {"stop": "a" * 1025}, "1024"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "20"),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"logit_bias": {"a": 1}}, "token ids"),
    (CHAT, {"logit_bias": {"999": 1}}, "999"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
    (CHAT, {"store": True}, "store"),
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (CHAT, {"prediction": {}}, "unsupported_parameter"),
    (CHAT, {"tools": [TOOL]}, "ignores tools"),
    (CHAT, {"tools": [TOOL] * 129}, "128"),
    (CHAT, {"tools": [{"type": "web_search"}]}, "only functions"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format"),
    (CHAT, {"structured_outputs": {"json": {"type": "colour"}}}, "colour"),
    (CHAT, {"structured_outputs": {"json": {"$ref": "other.json"}}}, "other.json"),
    (CHAT, {"structured_outputs": {"regex": "a" * 300_000}}, "256 KiB"),
    (CHAT, {"structured_outputs": {"regex": "("}}, "regex"),
    (
        CHAT,
        {"structured_outputs": {"json": {}}, "response_format": {"type": "json_object"}},
        "both",
    ),
    (RESPOND, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPOND, {"input": [{"type": "item_reference", "id": "a"}]}, "input.0"),
    (
        RESPOND,
        {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
        "earlier",
    ),
    (RESPOND, {"input": [{"type": "reasoning", "content": [1]}]}, "plain text"),
    (RESPOND, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "only text"),
    (TEXT, {"prompt": []}, "empty"),
    (TEXT, {"prompt": [1, 10**30]}, "token id"),
    (TEXT, {"prompt": [[0.5] * 32]}, "list of token ids"),
    (TEXT, {"prompt": TALK}, "list of token ids"),
    (TEXT, {"prompt": ["a"] * 2049}, "2048"),
    (TEXT, {"prompt": ["a"] * 17, "n": 128}, "2048"),
    (TEXT, {"prompt": [5] * 257, "echo": True}, "context_length_exceeded"),
    (TEXT, {"suffix": "a"}, "suffix"),
    (TEXT, {"best_of": 2}, "best_of"),
    (EMBED, {"input": [[999]]}, "999"),
    (EMBED, {"dimensions": 8}, "32 dimensions"),
]


@pytest.mark.parametrize(("path", "change", "words"), BAD, ids=[words for *_, words in BAD])
def test_a_bad_request_is_a_400_that_says_why_even_for_a_stream(server, path, change, words):
    for stream in [{}] if path == EMBED else [{}, {"stream": True}]:
        status, answer = server.ask(path, GOOD[path] | change | stream)
        assert status == 400 and words in json.dumps(answer)
        assert answer["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object(server, body):
    status, answer = server.ask(CHAT, body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_an_editor_saves_it(server, encoding):
    body = {"model": NAME, "prompt": "é", "echo": True, "max_tokens": 0}
    _, answer = server.ask(TEXT, json.dumps(body, ensure_ascii=False).encode(encoding))
    assert answer["choices"][0]["text"] == "é"


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(server):
    assert server.ask(CHAT, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    assert server.ask(CHAT, iter([b" " * MAX_BODY_BYTES, b" "]))[0] == 413


def test_unknown_routes_methods_and_models(server):
    for path, body, expected in (
        ("/v1/files", None, 404),
        (CHAT, None, 405),
        (CHAT, GOOD[CHAT] | {"model": "/some/folder"}, 404),
    ):
        status, answer = server.ask(path, body)
        assert status == expected and answer["error"]["message"]


def test_web_pages_are_refused(server):
    assert server.ask(TEXT, GOOD[TEXT], {"Origin": "https://page.example"})[0] == 403
    hosts = {"page.example": 403, "[": 403, "localhost:1": 200, "[::1]:1": 200}
    assert {host: server.ask("/v1/models", None, {"Host": host})[0] for host in hosts} == hosts


def test_the_key_guards_every_route_but_health(model):
    with serving(model, api_key="secret") as server:
        for path in *GOOD, "/v1/models", "/metrics", "/unknown", "/health/":
            for given in "", "Bearer secre", "Bearer sécret", "Basic secret":
                assert server.ask(path, GOOD.get(path), {"Authorization": given})[0] == 401
        assert server.ask("/health") == (200, {"status": "ok"})
        assert server.client.models.retrieve(NAME).id == NAME
        with client_for(server.port, "wrong") as wrong, pytest.raises(openai.AuthenticationError):
            wrong.models.list()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "name.example"])
def test_an_address_beyond_loopback_needs_a_key(host):
    for key in None, "":
        with pytest.raises(archzoo.BadRequest, match="key"):
            Settings(NAME, host, api_key=key)
    assert "secret" not in repr(Settings(NAME, host, api_key="secret"))


def test_a_failure_is_a_500_or_a_streams_last_event_and_no_prompt_is_logged(server, caplog):
    def fail_at(step):
        def also():
            if len(rows) == step:
                raise RuntimeError(prompt)

        return steps_of(server.model, also)

    prompt = "something private"
    asked = {"model": NAME, "prompt": prompt, "temperature": 0, "max_tokens": 200}
    caplog.set_level(logging.DEBUG, "archzoo")
    with fail_at(1) as rows, pytest.raises(openai.InternalServerError):
        server.client.completions.create(**asked)
    with fail_at(100) as rows:
        stream = server.client.completions.create(**asked, stream=True)
        with pytest.raises(openai.APIError, match="RuntimeError"):
            list(stream)
    assert "RuntimeError" in caplog.text and prompt not in caplog.text
    assert server.client.completions.create(**asked | {"max_tokens": 1}).usage.completion_tokens


@pytest.mark.parametrize(
    ("variable", "effort", "expected"),
    [
        ("enable_thinking", "none", False),
        ("enable_thinking", "low", True),
        ("reasoning_effort", "high", "high"),
    ],
)
def test_reasoning_effort_sets_the_templates_own_variable(
    model, monkeypatch, variable, effort, expected
):
    monkeypatch.setattr(model.tokenizer, "chat_template", "{{ " + variable + " }} words")
    options = TemplateOptions(model.tokenizer)
    assert options.of({}, effort) == {variable: expected}
    with pytest.raises(ApiError):
        options.of({"words": 1}, None)
