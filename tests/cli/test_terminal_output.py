import io
import json
import re
import unicodedata

import pytest
from hypothesis import given, strategies as st
from rich.console import Console

from loopl_actors.cli.markdown import OPEN_CHARS, MarkdownStream
from loopl_actors.protocol.content import printable

DOCUMENT = """\
## Title

A List<String> and a [link](http://a/b).
Its second line.

1. one

2. two
   - inside

```python
def f():

    return 1
```
| a | b |
|---|---|
| 1 | 2 |

[1]: http://a/c

> Quoted.
"""


def plain(lines):
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def stream(text, size, width=60):
    """The final lines, and the size of the largest draft on the way."""
    markdown, lines, largest = MarkdownStream(Console(file=io.StringIO(), width=width)), [], 0
    for number, start in enumerate(range(0, len(text), size)):
        for finished in markdown.add(text[start : start + size]):
            lines += finished
        if number % 20 == 0:
            largest = max(largest, len("".join("".join(plain(markdown.unfinished())).split())))
    return plain(lines + markdown.finish()), largest


@given(st.text(st.characters(max_codepoint=0x2100) | st.characters(categories=["Cs"])))
def test_printable_leaves_no_control(text):
    shown = printable(text)
    assert not any(unicodedata.category(c) in ("Cc", "Cs") for c in re.sub("[\t\n]", "", shown))
    assert printable(shown) == shown


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_printable_keeps_the_meaning_of_json(text):
    assert json.loads(printable(json.dumps(text, ensure_ascii=False))) == text


def test_printable_keeps_ordinary_text():
    text = "naïve\t日本語 👩‍💻 עברית\n"
    assert printable(text.replace("\n", "\r\n")) == text


@pytest.mark.parametrize("size", [1, 2, 3, 7, 50])
def test_where_the_pieces_break_changes_nothing(size):
    whole = stream(DOCUMENT, len(DOCUMENT))[0]
    assert stream(DOCUMENT.replace("\n", "\r\n"), size)[0] == whole
    for kept in ("A List<String> and a link (http://a/b).", " 2 two", "[1]: http://a/c"):
        assert kept in whole


LONG = {
    "paragraphs": ("", "w{} and more\n\n"),
    "one line": ("", "w{} and more "),
    "no spaces": ("", "w{}andmore"),
    "code": ("```python\n", "    w{} = 1\n"),
    "one line of code": ("```\n", "w{} and more "),
    "list": ("", "- w{} item\n"),
    "code in a list": ("- item\n  ```\n", "  w{} = 1\n"),
    "table": ("| a | b |\n|---|---|\n", "| w{} | x |\n"),
    "quote": ("", "> w{} and more\n"),
}


@pytest.mark.parametrize("kind", LONG)
def test_a_long_block_loses_nothing_and_its_draft_stays_small(kind):
    head, row = LONG[kind]
    lines, largest = stream(head + "".join(map(row.format, range(900))), 37)
    assert re.findall(r"w(\d+)", "".join(lines)) == [str(number) for number in range(900)]
    assert largest < 2.5 * OPEN_CHARS


def test_a_cut_does_not_show_in_code_or_in_a_numbered_list():
    code = [f"    x{number} = '*a*'" if number % 3 else "" for number in range(1, 500)]
    lines = stream("```python\n" + "\n".join(code) + "\n```\n\n*after*", 11)[0]
    assert lines == [*code, "", "after"]
    lines = stream("".join(f"{number}. item\n" for number in range(1, 500)), 11)[0]
    assert [line.split() for line in lines] == [[str(n), "item"] for n in range(1, 500)]


def test_a_narrow_table_drops_nothing():
    lines = stream(f"| a | b |\n|---|---|\n| {'x' * 40} | y |\n", 5, width=20)[0]
    assert "".join(lines).count("x") == 40


@pytest.mark.parametrize("text", ["2*3*4 = 24, and 2**3 + (1+1)**4", "Edit __init__.py"])
def test_operators_and_names_are_not_taken_for_emphasis(text):
    assert stream(f"**So:** {text}", 3)[0] == [f"So: {text}"]


def test_an_image_keeps_its_address():
    assert "http://a/b.png" in stream("![chart](http://a/b.png)", 99)[0][0]
