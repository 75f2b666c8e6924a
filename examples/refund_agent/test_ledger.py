"""A test can replay a scenario itself, and then look at what the tools did."""

from pathlib import Path

from loopl_actors.testing import replay


def test_a_crash_does_not_pay_twice(shop, loopl_tools, loopl_hooks):
    replay(Path(__file__).with_name("crash.yaml"), tools=loopl_tools, hooks=loopl_hooks).check()
    assert shop.refunds == [("B2", 500)]
