"""What /v1/responses answers: a list of items, whole or as events."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from archzoo import Completion, Delta, ToolCall
from archzoo_server.served import Served
from archzoo_server.wire import Events, Json, api_error, call_arguments, dumps, new_call_id, new_id


class ResponseWriter:
    """A whole response is a stream's last state, so both are built in the same way."""

    def __init__(self, served: Served, settings: Json, several_calls: bool) -> None:
        self._tokenizer, self._several_calls = served.model.tokenizer, several_calls
        self._items: list[Json] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._items,
            **dict.fromkeys(["completed_at", "incomplete_details", "error", "usage"]),
            **settings,
        }
        self._open: str | None = None
        """The type of the text that the last item is still gaining."""
        self._pieces: list[str] = []
        self._events: list[str] = []
        self._count = self._calls = 0

    async def whole(self, completion: Completion) -> Json:
        self._add(completion)
        await self._finish(completion)
        return self._response

    async def stream(self, deltas: AsyncGenerator[Delta, None]) -> Events:
        self._emit("created", {"response": self._response})
        self._emit("in_progress", {"response": self._response})
        begun = False
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    self._add(delta)
                    if delta.completion is not None:
                        await self._finish(delta.completion)
                    if self._events:
                        begun = True
                        yield self._take()
        except Exception as error:
            failure = api_error(error)
            if begun:
                stated = {"code": "server_error", "message": str(failure)}
                self._response |= {"status": "failed", "error": stated}
                self._emit("failed", {"response": self._response})
                yield self._take()
            raise failure from None

    def _add(self, gained: Completion | Delta) -> None:
        if gained.reasoning:
            self._add_text("reasoning_text", gained.reasoning)
        if gained.content:
            self._add_text("output_text", gained.content)
        for call in gained.tool_calls:
            if self._several_calls or not self._calls:
                self._add_call(call)

    def _add_text(self, kind: str, text: str) -> None:
        if self._open != kind:
            self._open_text(kind)
        self._pieces.append(text)
        self._emit_text(f"{kind}.delta", {"delta": text})

    def _open_text(self, kind: str) -> None:
        item: Json = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
        if kind == "output_text":
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._open_item(item | {"content": []})
        self._open, self._pieces = kind, []
        self._emit_text("content_part.added", {"part": _part(kind, "")})

    def _close_text(self, status: str) -> None:
        if (kind := self._open) is not None:
            part = _part(kind, "".join(self._pieces))
            self._emit_text(f"{kind}.done", {"text": part["text"]})
            self._emit_text("content_part.done", {"part": part})
            self._close_item({"content": [part], "status": status})

    def _add_call(self, call: ToolCall) -> None:
        self._calls += 1
        ids = {"id": new_id("fc_"), "call_id": new_call_id()}
        self._open_item(ids | {"type": "function_call", "name": call.name, "arguments": ""})
        arguments, place = call_arguments(call), self._place()
        self._emit("function_call_arguments.delta", place | {"delta": arguments})
        self._emit("function_call_arguments.done", place | {"arguments": arguments})
        self._close_item({"arguments": arguments, "status": "completed"})

    def _open_item(self, item: Json) -> None:
        self._close_text("completed")
        self._items.append(item := item | {"status": "in_progress"})
        self._emit("output_item.added", {"output_index": len(self._items) - 1, "item": item})

    def _close_item(self, fields: Json) -> None:
        self._open, item = None, self._items[-1]
        item |= fields
        self._emit("output_item.done", {"output_index": len(self._items) - 1, "item": item})

    async def _finish(self, completion: Completion) -> None:
        status = "completed" if completion.finish_reason == "stop" else "incomplete"
        if not self._items:
            self._open_text("output_text")
        self._close_text(status)
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response |= {"status": status, "usage": await self._usage(completion)}
        self._emit(status, {"response": self._response})

    async def _usage(self, completion: Completion) -> Json:
        prompt, new, thinking = len(completion.prompt_token_ids), len(completion.token_ids), []
        if text := completion.reasoning:
            encode = self._tokenizer.encode
            thinking = await asyncio.to_thread(
                encode, text, add_special_tokens=False, verbose=False
            )
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": min(len(thinking), new)},
            "total_tokens": prompt + new,
        }

    def _place(self) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    def _emit_text(self, kind: str, fields: Json) -> None:
        logprobs: Json = {"logprobs": []} if kind.startswith("output_text") else {}
        self._emit(kind, {**self._place(), "content_index": 0, **fields, **logprobs})

    def _emit(self, kind: str, fields: Json) -> None:
        event = {"type": f"response.{kind}", "sequence_number": self._count, **fields}
        self._events.append(f"event: response.{kind}\ndata: {dumps(event)}\n\n")
        self._count += 1

    def _take(self) -> str:
        events, self._events = self._events, []
        return "".join(events)


def _part(kind: str, text: str) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if kind == "output_text" else {}
    return {"type": kind, "text": text} | more
