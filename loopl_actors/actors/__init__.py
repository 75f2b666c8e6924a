"""The shell around the pure cycle: the supervisor and its four children.

No actor runs user code or waits for another. Work under way lives in `Job`s and `Runner`s, which
outlast a child, so a child that is restarted repeats nothing and loses nothing.
"""
