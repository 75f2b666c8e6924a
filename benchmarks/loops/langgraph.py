import contextlib
import sqlite3

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from benchmarks.loops import arguments, echo, names


def prepare(cycles, tools=1, store=None):
    numbers, checkpointer = arguments(cycles), None

    class Instant(BaseChatModel):
        _llm_type = property(lambda self: "instant")

        def _generate(self, messages, *arguments, **keywords):
            n = next(numbers)
            calls = [{"name": "echo", "args": {"n": n}, "id": f"call_{n}"}] if n else []
            message = AIMessage("" if n else "Done", tool_calls=calls)
            return ChatResult(generations=[ChatGeneration(message=message)])

    closing = contextlib.ExitStack()
    if store and store.startswith("postgresql:"):
        from langgraph.checkpoint.postgres import PostgresSaver

        checkpointer = closing.enter_context(PostgresSaver.from_conn_string(store))
        checkpointer.setup()
    elif store:
        from langgraph.checkpoint.sqlite import SqliteSaver

        checkpointer = SqliteSaver(sqlite3.connect(store, check_same_thread=False))
        checkpointer.setup()
    model, graph = Instant(), StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([tool(name)(echo) for name in names(tools)]))
    graph.add_edge(START, "model").add_edge("tools", "model")
    agent = graph.add_conditional_edges("model", tools_condition).compile(checkpointer)

    def run(conversation="main"):
        config = {"recursion_limit": 2 * cycles + 10, "configurable": {"thread_id": conversation}}
        messages = agent.invoke({"messages": [("user", "Go")]}, config)["messages"]
        return sum(message.type == "tool" and message.status == "success" for message in messages)

    run.close = closing.close
    return run
