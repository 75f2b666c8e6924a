"""A model that makes the call that its prompt spells out, to test `recall` and `memory`."""

import json

from loopl_actors import ToolUse
from loopl_actors.testing import ScriptedModel


def obedient(context_length=8192):
    def reply(request):
        last = next(message for message in reversed(request.messages) if not message.is_offer)
        if last.tool_results:
            return last.tool_results[0].content
        return ToolUse(*json.loads(last.text)) if last.text.startswith('["') else "ok"

    return ScriptedModel(reply, context_length)


def call(agent, name, conversation="default", context=None, **arguments):
    """What the tool returns. Its prompt and the model's echo join the history, as any would."""
    prompt = json.dumps([name, arguments])
    return agent(prompt, conversation=conversation, context=context).text


def offers(messages):
    return [message for message in messages if message.is_offer]


def on_disk(store):
    """The bytes of every file in a store's folder."""
    return b"".join(path.read_bytes() for path in store.parent.iterdir() if path.is_file())
