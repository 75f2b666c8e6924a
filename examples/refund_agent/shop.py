"""The agent under test: a shop's help desk, with two tools and a hook."""

from loopl_actors import Agent, AgentConfig, LocalModel, hook, tool
from loopl_actors.hooks import BeforeToolCallEvent


class Shop:
    def __init__(self, orders: dict[str, int]) -> None:
        self.orders = orders
        self.refunds: list[tuple[str, int]] = []

    @tool
    def look_up(self, order: str) -> int:
        """The euros of an order that have not been refunded."""
        if order not in self.orders:
            raise LookupError(f"There is no order {order}.")
        return self.orders[order]

    @tool(needs_approval=lambda arguments, context: arguments["euros"] > 100, exclusive=True)
    def refund(self, order: str, euros: int) -> str:
        """Pay back all or part of an order."""
        if not 0 < euros <= (left := self.look_up(order)):
            raise ValueError(f"Only {left} euros of that order can be refunded.")
        self.orders[order] -= euros
        self.refunds.append((order, euros))
        return f"Refunded {euros} euros."


@hook(BeforeToolCallEvent)
def staff_only(event: BeforeToolCallEvent) -> None:
    if event.tool_use.name == "refund" and event.context != {"role": "staff"}:
        event.cancel_tool = "Only staff may refund."


if __name__ == "__main__":
    shop = Shop({"A1": 40, "B2": 500})
    tools, config = [shop.look_up, shop.refund], AgentConfig.guarded()
    with Agent(LocalModel(), tools=tools, hooks=[staff_only], config=config) as agent:
        print(agent("How many euros are left of order A1?"))
