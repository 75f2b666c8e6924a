"""Masks credentials in error messages, since libraries quote URLs and headers in them."""

import os
import re

MASK = "[secret]"
MIN_SECRET_CHARS = 8
SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD)$", re.I)
# What leads up to a credential, followed by the credential.
QUOTED = re.compile(
    r"""(://[^\s:/@]*:) [^\s/@]+ (?=@)
      | (\b(?:Bearer|Basic)\ ) (?=[a-z]*[^a-z\s]) [\w.~+/=-]{16,}
      | ([?&](?:key|sig|[\w-]{0,20}signature)=) [^\s&'"]+
      | ((?:api[_-]?key|token|secret|password|passwd)=) [^\s&;'"]+""",
    re.IGNORECASE | re.VERBOSE,
)


def masked(text: str) -> str:
    """Masks what has the form of a credential, and the values of secret environment variables."""
    for name, value in os.environ.copy().items():
        if len(value) >= MIN_SECRET_CHARS and SECRET_NAME.search(name):
            text = text.replace(value, MASK)
    return QUOTED.sub(lambda found: found[found.lastindex or 0] + MASK, text)
