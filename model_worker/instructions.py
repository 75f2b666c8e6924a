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
