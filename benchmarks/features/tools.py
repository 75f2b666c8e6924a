"""The tools of the timed features. `loopl run --tools` loads them too, so this imports little."""

from loopl_actors import Tool, ToolContext, ask_user, hook, memory, recall, tool
from loopl_actors.hooks import BeforeModelCallEvent


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
def restock(items: int, ctx: ToolContext) -> str:
    """Fill the shelf, or else move its first item to the end."""
    shelf = ctx.state.setdefault("shelf", [{"item": n, "name": "x" * 66} for n in range(items)])
    shelf.append(shelf.pop(0))
    return "done"


def lights(count):
    schema = {"type": "object", "properties": {"level": {"type": "integer"}}}
    return [
        Tool(f"light_{n}", f"Set the light of room {n} to a level.", schema, lambda level: "set")
        for n in range(count)
    ]


@hook(BeforeModelCallEvent)
def hide(event):
    event.tools = [spec for spec in event.tools if not spec.name.endswith("0")]


KITS = {
    "plain": lambda size: [add],
    "question": lambda size: [ask_user],
    "state": lambda size: [restock],
    "lights": lights,
    "recall": lambda size: [recall],
    "memory": lambda size: memory("ana"),
}
