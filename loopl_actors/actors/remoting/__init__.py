"""Commands for the supervisor of another process, and their replies, over the store's channel."""
