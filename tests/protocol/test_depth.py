"""How deep JSON nests is told from its text, whatever its strings hold."""

import json

from hypothesis import given, strategies as st

from loopl_actors.protocol.content import nests_deeper

texts = st.text('[]{}"\\é')
values = st.recursive(
    texts | st.none(), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner)
)


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@given(values)
def test_the_limit_is_exact(value):
    data, levels = json.dumps([value]).encode(), depth([value])
    assert nests_deeper(data, levels - 1) and not nests_deeper(data, levels)
