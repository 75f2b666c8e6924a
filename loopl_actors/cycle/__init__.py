"""The loop as a pure function: `table.step(conversation, message, now)`.

Nothing in this package does I/O, reads a clock, logs or runs user code. Read `table.py` first.
"""
