"""The shell around the pure cycle: the supervisor, its conversations and its four children.

`messages` lists what goes between them. No actor runs user code or waits for another.
"""
