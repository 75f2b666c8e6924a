"""Defaults that were measured on a model's real weights. `docs/accuracy.md` has the figures."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from model_worker.prompt import instructions

ERROR = re.compile(r"\W*error", re.IGNORECASE)
"""The start of a result that is an error. Many tools return one instead of raising it."""


class Profile(NamedTuple):
    reasoning: bool | int = True
    """On, off, or a budget of tokens. The user's setting replaces it."""
    temperature: float | None = None
    """With reasoning off, this comes before the GGUF's advice."""
    one_call: bool = False
    """End a reply after one call, since the model would guess a second one's arguments."""
    first_call_bias: float = 0.0
    """Added to the logit of the token that opens a call, at the start of a reply to a user."""
    structured_bias: float = 0.0
    """Added to that when the answer is to be JSON, which the model would start at once."""
    later_call_bias: float = 0.0
    """Replaces both once the window holds a call, which itself makes the next one likelier."""
    next_call_bias: float = 0.0
    """The bias after a prompt's first result, unless that is an error.

    Kept up for longer, it made the model repeat calls and take steps that nobody had asked for.
    """
    reminder_bias: float = 0.0
    """The same after the reminder, for a model that would only write its call as text again."""
    guide: Callable[[str], str] = str
    """Rewrites a prompt that has tools. Like the biases, it is used only with reasoning off."""
    move_date: Callable[[str], str] = str
    """Puts the date after the system prompt and tools, so that their saved prefix lasts."""


def _move_date_smollm3(prompt: str) -> str:
    """Straight after the tools, it sways the choice to call one less than at the block's end."""
    place = r"(?<=</tools>\n\n)For each function|<\|im_(?:end|start)\|>"
    block = rf"(Today Date: [^\n]*\n)(Reasoning Mode: .*?)(?={place})"
    return re.sub(rf"\A((?:[^\n]*\n){{4}}){block}", r"\1\3\2\n", prompt, flags=re.DOTALL)


def _guide_smollm3(prompt: str) -> str:
    """Add to the system block, and give the model a thought where its think block is empty.

    It heeds its own thought far more than an instruction. An earlier reply to a result loses its
    thought again: seeing that followed by a call, the model would never stop calling.
    """
    prompt = prompt.replace("<|im_end|>", instructions.PLAIN_ANSWERS + "<|im_end|>", 1)
    *parts, rest = prompt.split("<think>\n\n</think>")
    for index, part in enumerate(parts):
        thought = instructions.FIRST_STEP
        if "</tool_response>" in part:
            failed = ERROR.match(part.rpartition("<tool_response>")[2])
            latest = instructions.AFTER_ERROR if failed else instructions.NEXT_STEP
            thought = latest if index == len(parts) - 1 else ""
        parts[index] = f"{part}<think>\n{thought}\n</think>"
    return "".join((*parts, rest))


_PROFILES = (
    (
        {"general.architecture": "smollm3"},
        Profile(
            reasoning=False,
            temperature=0.0,
            one_call=True,
            first_call_bias=3.0,
            later_call_bias=3.0,
            next_call_bias=3.5,
            reminder_bias=8.0,
            guide=_guide_smollm3,
            move_date=_move_date_smollm3,
        ),
    ),
    (  # SmolLM2-1.7B, whose example of a reply with no call makes it too slow to call.
        {"tokenizer.ggml.pre": "smollm", "llama.embedding_length": "2048"},
        Profile(reasoning=False, first_call_bias=2.2, structured_bias=2.8),
    ),
)


def profile_for(metadata: Mapping[str, str], reasoning: bool | int | None) -> Profile:
    """The profile that a GGUF's metadata matches, with the user's `reasoning` setting applied."""
    matches = (profile for signs, profile in _PROFILES if signs.items() <= metadata.items())
    profile = next(matches, Profile())
    if reasoning is not None:
        profile = profile._replace(reasoning=reasoning)
    return profile._replace(temperature=None) if profile.reasoning else profile
