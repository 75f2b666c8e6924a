"""The agent loop as a pure function: `step.step(conversation, message, now)`.

Nothing here does I/O, reads a clock, logs or runs user code. Read `run_table.py` and
`call_table.py` first: the other modules hold the functions that their rows name.
"""
