"""The MCP server of assistant.py: a shopping list, kept in shop.db in the working folder."""

import sqlite3

from mcp.server import MCPServer

server = MCPServer("shop")
db = sqlite3.connect("shop.db", isolation_level=None)
db.execute("CREATE TABLE IF NOT EXISTS items (name TEXT, ordered INTEGER DEFAULT 0)")


def names(query: str) -> str:
    return ", ".join(name for (name,) in db.execute(query)) or "nothing"


@server.tool(structured_output=False)
async def add_item(name: str) -> str:
    """Put an item on the shopping list."""
    db.execute("INSERT INTO items (name) VALUES (?)", [name])
    return f"Added {name}."


@server.tool(structured_output=False)
async def read_shopping_list() -> str:
    """Read the shopping list."""
    return "On the list: " + names("SELECT name FROM items WHERE NOT ordered")


@server.tool(structured_output=False)
async def place_order() -> str:
    """Order everything on the shopping list, which empties it."""
    return "Ordered: " + names("UPDATE items SET ordered = 1 WHERE NOT ordered RETURNING name")


server.run()
