"""Has every scenario in this folder replay against the real tools and hook."""

import pytest
from shop import Shop, staff_only


@pytest.fixture
def shop():
    return Shop({"A1": 40, "B2": 500})


@pytest.fixture
def loopl_tools(shop):
    return [shop.look_up, shop.refund]


@pytest.fixture
def loopl_hooks():
    return [staff_only]
