"""Text search in a conversation's history or a scope's notes, by the database's own index."""

# Importing it registers the answers to the queries of `protocol.search`.
from loopl_actors.storage.search import ranking

__all__ = ["ranking"]
