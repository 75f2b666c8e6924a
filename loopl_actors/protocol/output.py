"""Where a structured answer is in the text of a reply."""

import re

_FENCE = re.compile(r"```+|~~~+")
_LANGUAGE = re.compile(r"\A[ \t]*(?:json[5c]?|[a-z]+(?=[ \t]*\r?\n[ \t\r\n]*\S))", re.IGNORECASE)
_LEAD_IN = re.compile(r"[^{}\[\]]*:\s*(?=[{\[])")


def json_in(text: str) -> str:
    """The JSON of a reply: all of it, its one code block, or what follows a lead-in and a colon."""
    text = text.removeprefix("\ufeff").strip()
    if text.startswith(("{", "[", '"')):
        return text
    if opening := _FENCE.search(text):
        code = text[opening.end() :].rpartition(opening[0])[0]
        return _LANGUAGE.sub("", code)
    lead_in = _LEAD_IN.match(text)
    return text[lead_in.end() :] if lead_in else text.strip("`")
