"""OpenAI's, Anthropic's and Ollama's streaming endpoints, on a loopback port."""

import asyncio
import contextlib
import json
import threading
from dataclasses import dataclass, field

from loopl_actors.models.remote.anthropic import AnthropicModel
from loopl_actors.models.remote.ollama import OllamaModel
from loopl_actors.models.remote.openai import OpenAIModel

# In place of a chunk: wait for the client to hang up, or drop the connection.
STALL, DROP = object(), object()


@dataclass
class Refusal:
    status: int
    body: object = None
    headers: dict = field(default_factory=dict)


class MockAPI:
    """Answers with `replies` in turn, or with what the coroutine `answer` makes of a body.

    A reply is a `Refusal` or an iterable of chunks. `pages` holds, by path, the JSON or the
    `Refusal` for a question about a model, and `asked` has the path of each such question.
    """

    def __init__(self):
        self.replies, self.bodies, self.headers, self.paths = [], [], [], []
        self.connections, self.hung_up, self.pages = 0, threading.Event(), {}
        self.asked = []
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._server = self._runner.run(
            asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        )
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._server.close()
        closer = threading.Thread(target=self._runner.close)
        closer.start()
        closer.join()

    async def answer(self, body):
        return self.replies.pop(0)

    async def _serve(self, reader, writer):
        self.connections += 1
        ends = asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError
        with contextlib.closing(writer), contextlib.suppress(*ends):
            while await self._exchange(reader, writer):
                pass
        self.hung_up.set()

    async def _exchange(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, value in (ln.split(": ", 1) for ln in lines)}
        method, path, _ = first.split()
        body = json.loads(await reader.readexactly(int(headers.get("content-length", 0))) or "0")
        if method == "GET" or path == "/api/show":
            self.asked.append(path)
            page = self.pages.get(path, Refusal(404, {"error": "not found"}))
            reply = page if isinstance(page, Refusal) else Refusal(200, page)
        else:
            self.paths.append(path)
            self.headers.append(headers)
            self.bodies.append(body)
            reply = await self.answer(body)
        if isinstance(reply, Refusal):
            data = json.dumps(reply.body).encode()
            fields = {"content-type": "application/json", "content-length": len(data)}
            writer.write(_head(reply.status, fields | reply.headers) + data)
            return True
        fields = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        writer.write(_head(200, fields))
        encode = _line if path == "/api/chat" else _event
        for chunk in reply:
            if chunk is STALL:
                await reader.read()
            if chunk in (STALL, DROP):
                return False
            writer.write(b"%x\r\n%b\r\n" % (len(data := encode(chunk)), data))
            await writer.drain()
        writer.write(b"0\r\n\r\n")
        return True


def _head(status, fields):
    lines = [f"HTTP/1.1 {status} Status", *(f"{name}: {value}" for name, value in fields.items())]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def _line(chunk):
    return f"{json.dumps(chunk, ensure_ascii=False)}\n".encode(errors="backslashreplace")


def _event(chunk):
    if isinstance(chunk, str):
        return f"data: {chunk}\n\n".encode()
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    return f"{name}data: {json.dumps(chunk)}\n\n".encode()


class OpenAI:
    """Every reply reports 30 tokens in, 20 of them cached, and 5 out."""

    cut, filtered = "length", "content_filter"
    overflow = Refusal(400, {"error": {"code": "context_length_exceeded", "message": "Too big."}})

    @staticmethod
    def model(api, **options):
        return OpenAIModel("m", base_url=f"{api.url}/v1", **options)

    @staticmethod
    def chunks(*deltas, stop="stop"):
        usage = {"prompt_tokens": 30, "completion_tokens": 5}
        return [
            *({"choices": [{"index": 0, "delta": delta}]} for delta in deltas),
            {"choices": [{"index": 0, "delta": {}, "finish_reason": stop}]},
            {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 20}}},
            "[DONE]",
        ]

    @classmethod
    def say(cls, *pieces, stop="stop"):
        return cls.chunks({"role": "assistant"}, *({"content": p} for p in pieces), stop=stop)

    @classmethod
    def call(cls, name, arguments, thought=None):
        text = json.dumps(arguments)
        pieces = [
            {"id": "call_1", "type": "function", "function": {"name": name, "arguments": ""}},
            *({"function": {"arguments": part}} for part in (text[:3], text[3:])),
        ]
        deltas = [{"tool_calls": [{"index": 0, **piece}]} for piece in pieces]
        return cls.chunks({"reasoning_content": thought}, *deltas, stop="tool_calls")


class Anthropic:
    """Reports the same usage as `OpenAI`."""

    cut, filtered = "max_tokens", "refusal"
    overflow = Refusal(
        400,
        {"error": {"type": "invalid_request_error", "message": "prompt is too long: 9 tokens > 8"}},
    )

    @staticmethod
    def model(api, **options):
        return AnthropicModel("m", base_url=api.url, **options)

    @staticmethod
    def block(index, opening, *deltas):
        return [
            {"type": "content_block_start", "index": index, "content_block": opening},
            *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
            {"type": "content_block_stop", "index": index},
        ]

    @staticmethod
    def chunks(*events, stop="end_turn"):
        usage = {"input_tokens": 4, "cache_creation_input_tokens": 6, "cache_read_input_tokens": 20}
        return [
            {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}},
            *events,
            {
                "type": "message_delta",
                "delta": {"stop_reason": stop},
                "usage": {"output_tokens": 5},
            },
            {"type": "ping"},
            {"type": "message_stop"},
        ]

    @classmethod
    def say(cls, *pieces, stop="end_turn"):
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
        return cls.chunks(*cls.block(0, {"type": "text", "text": ""}, *deltas), stop=stop)

    @classmethod
    def call(cls, name, arguments, thought=None):
        text = json.dumps(arguments)
        thinking = cls.block(
            0,
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "thinking_delta", "thinking": thought},
            {"type": "signature_delta", "signature": "seal"},
        )
        use = cls.block(
            1,
            {"type": "tool_use", "id": "call_1", "name": name, "input": {}},
            *({"type": "input_json_delta", "partial_json": part} for part in (text[:3], text[3:])),
        )
        return cls.chunks(*(thinking if thought else ()), *use, stop="tool_use")


class Responses:
    """OpenAI's Responses API. Reports the same usage as `OpenAI`."""

    cut, filtered, overflow = "max_output_tokens", "content_filter", OpenAI.overflow

    @staticmethod
    def model(api, **options):
        return OpenAIModel("m", base_url=f"{api.url}/v1", api="responses", **options)

    @staticmethod
    def item(index, opening, kind, pieces, **closing):
        def event(name, **fields):
            return {"type": f"response.{name}", "output_index": index, **fields}

        return [
            event("output_item.added", item=opening | {"status": "in_progress"}),
            *(event(f"{kind}.delta", delta=piece) for piece in pieces),
            event("output_item.done", item=opening | {"status": "completed"} | closing),
        ]

    @staticmethod
    def chunks(*events, stop=None):
        status = "incomplete" if stop else "completed"
        usage = {"input_tokens": 30, "output_tokens": 5}
        usage["input_tokens_details"] = {"cached_tokens": 20}
        details = stop and {"reason": stop}
        response = {"status": status, "usage": usage, "incomplete_details": details}
        return [
            {"type": "response.created", "response": {"status": "in_progress"}},
            *events,
            {"type": f"response.{status}", "response": response},
        ]

    @classmethod
    def message(cls, index, *pieces, **closing):
        opening = {"type": "message", "id": "msg_1", "role": "assistant", "content": []}
        content = [{"type": "output_text", "text": "".join(pieces), "annotations": []}]
        return cls.item(index, opening, "output_text", pieces, content=content, **closing)

    @classmethod
    def reasoning(cls, index, thought):
        opening = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "se"}
        whole = {
            "summary": [{"type": "summary_text", "text": thought}],
            "encrypted_content": "seal",
        }
        return cls.item(index, opening, "reasoning_summary_text", [thought], **whole)

    @classmethod
    def function(cls, index, name, arguments):
        text = json.dumps(arguments)
        opening = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": name}
        pieces = text[:3], text[3:]
        return cls.item(index, opening, "function_call_arguments", pieces, arguments=text)

    @classmethod
    def say(cls, *pieces, stop=None):
        return cls.chunks(*cls.message(0, *pieces), stop=stop)

    @classmethod
    def call(cls, name, arguments, thought=None):
        thinking = cls.reasoning(0, thought) if thought else ()
        return cls.chunks(*thinking, *cls.function(1, name, arguments))


class Ollama:
    """Reports 30 tokens in and 5 out. Ollama does not say how many were cached."""

    cut = "length"
    overflow = Refusal(400, {"error": "the input length exceeds the context length"})

    @staticmethod
    def model(api, **options):
        return OllamaModel("m", base_url=api.url, **options)

    @staticmethod
    def chunks(*messages, stop="stop"):
        empty = {"role": "assistant", "content": ""}
        counts = {"prompt_eval_count": 30, "eval_count": 5}
        return [
            *({"message": empty | message, "done": False} for message in messages),
            {"message": empty, "done": True, "done_reason": stop, **counts},
        ]

    @classmethod
    def say(cls, *pieces, stop="stop"):
        return cls.chunks({}, *({"content": piece} for piece in pieces), stop=stop)

    @classmethod
    def call(cls, name, arguments, thought=None):
        call = {"id": "call_1", "function": {"index": 0, "name": name, "arguments": arguments}}
        return cls.chunks({"thinking": thought}, {"tool_calls": [call]})


WIRES = [OpenAI, Responses, Anthropic, Ollama]
