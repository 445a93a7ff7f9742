"""Thinking, tool calls and structured output, in chat and in the Responses API."""

import json
import re
import shutil
from functools import partial
from typing import Literal

import openai
import pydantic
import pytest

import archzoo
from chat_formats import FAMILIES, save_tokenizer
from engine_watch import steps_of
from serving import NAME, TALK, serving
from tiny_models import edit_json, saying

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": FUNCTION}]
FLAT_TOOLS = [{"type": "function", **FUNCTION}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
SAID = f"<think>\nHm.\n</think>\n\nWait.\n{CALL % 'Oslo'}\n{CALL % 'Köln'}<|im_end|>"
ARGUMENTS = [{"city": "Oslo"}, {"city": "Köln"}]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "otter"]
    wild: bool


@pytest.fixture(scope="module")
def qwen(saved, tmp_path_factory):
    folder = shutil.copytree(saved[0], tmp_path_factory.mktemp("qwen") / "model")
    save_tokenizer(folder, FAMILIES["qwen"])
    edit_json(folder / "config.json", max_position_embeddings=1024)
    with archzoo.load(folder, "cpu", cache_tokens=2048) as model, serving(model) as running:
        yield running


@pytest.fixture
def scripted(qwen, monkeypatch):
    """A client of a model that says SAID, and the prompts that the model has been given."""

    def speak(ids, logits):
        if not prompts or ids[0].tolist()[-len(spoken) :] != spoken or spoken == script:
            prompts.append(tokenizer.decode(ids[0]))
            spoken.clear()
        spoken.append(script[len(spoken)])
        return saying(spoken[-1:])(ids, logits)

    model, tokenizer, prompts, spoken = qwen.model, qwen.model.tokenizer, [], []
    script = tokenizer.encode(SAID, add_special_tokens=False)
    for name in "achat", "astream":
        monkeypatch.setattr(model, name, partial(getattr(model, name), logits_processor=speak))
    return qwen.client, prompts


def chat(client, stream, **asked):
    """The one choice. A stream's is put together by the client."""
    asked = {"model": NAME, "messages": TALK} | asked
    if not stream:
        return client.chat.completions.create(**asked).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def respond(client, stream, **asked):
    """The response. A stream's events must be well formed, and add up to it."""
    asked = {"model": NAME, "input": "hello"} | asked
    if not stream:
        response = client.responses.create(**asked)
        return type(response).model_validate(response.to_dict())
    with client.responses.stream(**asked) as helper:
        events = list(helper)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(getattr(event, "delta", "") for event in own) == whole
        assert (own[0].type, own[-1].item.id) == ("response.output_item.added", item.id)
    return response


STREAMS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@STREAMS
def test_chat_gives_thinking_and_calls_and_takes_them_back(scripted, stream):
    client, prompts = scripted
    choice = chat(client, stream, tools=TOOLS)
    message, calls = choice.message, choice.message.tool_calls
    assert (message.reasoning, message.reasoning_content) == ("Hm.", "Hm.")
    assert (message.content, choice.finish_reason) == ("Wait.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in calls] == ARGUMENTS
    assert len({call.id for call in calls}) == 2

    earlier = {k: v for k, v in message.to_dict().items() if k != "reasoning"}
    result = {"role": "tool", "tool_call_id": calls[0].id, "content": "rain"}
    asked = {"messages": [*TALK, earlier, result], "tools": TOOLS, "parallel_tool_calls": False}
    [only] = chat(client, stream, **asked).message.tool_calls
    assert json.loads(only.function.arguments) == ARGUMENTS[0]
    assert prompts[1].startswith(prompts[0] + SAID) and "rain" in prompts[1]


@STREAMS
def test_responses_give_thinking_and_calls_and_take_them_back(scripted, stream):
    client, prompts = scripted
    items = [{"role": "developer", "content": "two"}, *TALK]
    asked = {"tools": FLAT_TOOLS, "instructions": "one"}
    response = respond(client, stream, input=items, **asked)
    thinking, _, *calls = response.output
    assert (thinking.content[0].text, response.output_text) == ("Hm.", "Wait.")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert response.status == "completed"
    assert response.usage.output_tokens_details.reasoning_tokens == len("Hm.")

    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "rain"}
    items += [*(item.to_dict() for item in response.output), result]
    assert len(respond(client, stream, input=items, parallel_tool_calls=False, **asked).output) == 3
    assert "system\none\ntwo<|im_end|>" in prompts[0]
    assert prompts[1].startswith(prompts[0] + SAID) and "rain" in prompts[1]


@STREAMS
def test_a_response_that_is_cut_short(client, model, stream):
    response = respond(client, stream, max_output_tokens=6, temperature=0)
    [expected] = model.chat(TALK, 6)
    assert (response.status, response.output_text) == ("incomplete", expected.text)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.total_tokens == len(expected.prompt_token_ids) + 6


def test_a_response_that_fails_midway_says_so(server):
    with steps_of(server.model, lambda: len(rows) == 100 and 1 / 0) as rows:
        asked = {"input": "a", "temperature": 0, "ignore_eos": True, "max_output_tokens": 200}
        status, text = server.ask("/v1/responses", asked | {"stream": True})
    assert status == 200 and re.findall("event: (.*)", text)[-1] == "response.failed"


def test_a_named_call_is_held_to_its_schema(qwen):
    [think] = qwen.model.tokenizer.encode("<think>", add_special_tokens=False)
    more = {"seed": 0, "logit_bias": {str(think): -100}}
    named = {"type": "function", "function": {"name": "weather"}}
    choice = chat(qwen.client, False, tools=TOOLS, tool_choice=named, **more)
    assert json.loads(choice.message.tool_calls[0].function.arguments) in ARGUMENTS
    assert choice.message.content is None
    named = {"type": "function", "name": "weather"}
    response = respond(qwen.client, False, tools=FLAT_TOOLS, tool_choice=named, extra_body=more)
    assert json.loads(response.output[-1].arguments) in ARGUMENTS


def test_the_clients_own_parsing_of_structured_output(client):
    answer = client.chat.completions.parse(model=NAME, messages=TALK, response_format=Pet, n=3)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Pet] * 3
    assert isinstance(
        client.responses.parse(model=NAME, input="a", text_format=Pet).output_parsed, Pet
    )


def test_json_mode(client, model):
    [close] = model.tokenizer.encode("}", add_special_tokens=False)
    asked = {"response_format": {"type": "json_object"}, "logit_bias": {str(close): 100}}
    assert json.loads(chat(client, True, **asked).message.content) == {}


@pytest.mark.parametrize(
    "held", [{"regex": "yes|no"}, {"choice": ["yes", "no"]}, {"grammar": 'start: "yes" | "no"'}]
)
def test_other_structures(client, held):
    asked = {"model": NAME, "prompt": "a", "seed": 0, "extra_body": {"structured_outputs": held}}
    assert client.completions.create(**asked).choices[0].text in ("yes", "no")
