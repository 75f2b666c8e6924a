"""A web service that streams a run's events as JSON lines, and cancels it if the client leaves."""

import argparse
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from loopl_actors import Agent, AgentConfig, LocalModel, calculator, current_time, events

AGENT = web.AppKey("agent", Agent)


async def ask(request: web.Request) -> web.StreamResponse:
    # A page on another site can post text or a form to this port, but not JSON.
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="Send application/json.\n")
    try:
        text = (await request.json())["text"]
        stream = request.app[AGENT].stream_async(text, conversation=request.match_info["name"])
    except (KeyError, TypeError, ValueError) as error:
        raise web.HTTPBadRequest(text=f'Send {{"text": "..."}}: {error}\n') from error

    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    # When the client leaves, aiohttp cancels this task, and closing the stream cancels the run.
    async with contextlib.aclosing(stream):
        await response.prepare(request)
        async for event in stream:
            await response.write(events.encode(event) + b"\n")
    return response


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a .gguf file or org/repo")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    async def agent(app: web.Application) -> AsyncIterator[None]:
        tools, config = [calculator, current_time], AgentConfig.guarded()
        async with Agent(LocalModel(args.model), tools=tools, config=config) as app[AGENT]:
            yield

    app = web.Application()
    app.cleanup_ctx.append(agent)
    app.router.add_post("/conversations/{name}", ask)
    web.run_app(
        app, host="127.0.0.1", port=args.port, handler_cancellation=True, shutdown_timeout=10
    )


if __name__ == "__main__":
    main()
