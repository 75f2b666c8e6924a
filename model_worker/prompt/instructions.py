"""What we tell a model, beside the user's own words. `docs/accuracy.md` has what each is worth."""

TOOL_PROMPT = """You can call these tools:
<tools>
{tools}
</tools>

To call a tool, reply in this form and wait for its result:
{example}
If no tool is needed, answer in plain text."""
"""For a template that has no place for tools."""

OUTPUT_PROMPT = "Give your final answer as JSON that follows this schema:\n{schema}"

REMINDER = "If I asked only about the tools themselves, say OK. Otherwise, make that call now{how}."
"""After an answer that shows a call and makes none. The user never sees it."""

PLAIN_ANSWERS = (
    "You can also chat and answer general questions from your own knowledge, in plain words and "
    "without any function."
)
"""After the tools, for a model that would refuse whatever none of them does."""

FIRST_STEP = (
    "Small talk and general knowledge need no function. For a task I call a function now, and if "
    "an argument is unknown, I first call the one that finds it."
)
"""Given to a model that does not reason as its own thought, before it answers a user."""

NEXT_STEP = (
    "If part of the request is not done yet, I call its function now, without asking. If all is "
    "done, I answer."
)
"""The same, before it answers a result."""

AFTER_ERROR = (
    "That call failed, and would fail again. If another function or other arguments can fix it, I "
    "call that now. If not, I say in plain words what went wrong."
)
"""The same, before it answers an error."""
