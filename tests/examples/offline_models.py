"""Imported before each block of the manual, so that it needs no weights and reaches no host.

The models keep their real constructors, so a wrong setting still fails.
"""

import os
import sys
from urllib.parse import urlsplit

import loopl_actors
from loopl_actors import Model, ToolUse
from loopl_actors.testing import ScriptedModel

MOCK = os.environ["MOCK_API"]


def reply(request):
    offered = {tool.name for tool in request.tools}
    if "disk_free" in offered and not request.messages[-1].tool_results:
        return ToolUse("disk_free", {"path": "/"})
    return "Done."


class LocalModel(loopl_actors.LocalModel):
    open, close, prepare, forget = Model.open, Model.close, Model.prepare, Model.forget
    vision = True

    def __init__(self, source=None, **settings):
        super().__init__(os.environ["TINY_GGUF"], **settings)

    def stream(self, request):
        yield from ScriptedModel(reply).stream(request)


def mocked(name):
    real = getattr(loopl_actors, name)
    return lambda *args, **settings: real(*args, **settings | {"base_url": MOCK})


def is_ours(address):
    """The mock server, or the socket of the block's own daemon."""
    if isinstance(address, str):
        return os.path.realpath(address) == os.path.realpath("agent.db-socket")
    return address == ("127.0.0.1", urlsplit(MOCK).port)


def stay_at_home(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname") and args[0] != "127.0.0.1":
        raise SystemExit(f"The block looks up {args[0]}; give it a stand-in.")
    if event == "socket.connect" and not is_ours(args[1]):
        raise SystemExit(f"The block connects to {args[1]}; give it a stand-in.")


sys.addaudithook(stay_at_home)
loopl_actors.LocalModel = LocalModel
loopl_actors.OllamaModel = mocked("OllamaModel")
loopl_actors.OpenAIModel = mocked("OpenAIModel")
loopl_actors.AnthropicModel = mocked("AnthropicModel")
