"""What keeps a reply clean: control tokens, calls written as text, and repeated calls."""

import numpy as np
import pytest

from loopl_actors.protocol.content import Message, TextBlock, ToolResult, ToolUse
from model_worker.output.prose_calls import called_in, tools_to_run
from tests.worker.dialects.families import FAMILIES, Family, assemble, family, request, tool, use

TOOLS = (tool("pay", amount={"type": "integer"}), tool("ping"))
PAY = ("pay", {"amount": 5})
PROSE = 'I will use this:\n```json\n{"name": "pay", "arguments": {"amount": 5}}\n```'


class Writer:
    """Plays a model that writes given texts, and takes the forced tokens between them."""

    def __init__(self, name, *messages):
        self.model = family(name, reasoning=False)
        self.reply = self.model.chat.start(request(*messages, tools=TOOLS)).decoder
        self.events = []
        self.take_forced()

    def push(self, tokens):
        for token in tokens:
            if not self.reply.ended:
                assert self.reply.allows(token)
                self.events += self.reply.push(token)

    def take_forced(self):
        taken = []
        while forced := self.reply.forced():
            self.push(forced)
            taken += forced
        return self.model.spelled(taken)

    def turn(self, text):
        """Write a whole turn. Returns what is forced after it."""
        self.push([*self.model.tokens(text), self.model.vocabulary.eos])
        return self.take_forced()

    def call(self, *calls):
        self.turn(self.model.chat.dialect.write((*call, "a1b2c3d4e") for call in calls))

    def result(self, reason=None):
        return assemble([*self.events, *self.reply.close(reason or self.reply.ended)])


@pytest.mark.parametrize("name", FAMILIES)
def test_no_control_token_can_reach_the_text(name):
    model = family(name, reasoning=False)
    for token in sorted(model.vocabulary.controls)[:40]:
        writer = Writer(name)
        writer.push(model.tokens("Saved."))
        if writer.reply.allows(token):
            writer.push([token])
        blocks, _ = writer.result(writer.reply.ended or "max_tokens")
        assert model.spelled([token]) not in Message("assistant", blocks).text


def test_opening_another_turn_ends_an_answer_but_cannot_be_one():
    writer = Writer("qwen3")
    markers = writer.model.vocabulary.markers
    logits = np.zeros(writer.model.vocabulary.size, np.float32)
    writer.reply.mask(logits)
    assert logits[markers["<|im_start|>"]] == -np.inf
    writer.push([*writer.model.tokens("Saved."), markers["<|im_start|>"]])
    assert writer.result() == ([TextBlock("Saved.")], "end_turn")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_written_as_text_is_asked_for_and_made(name):
    writer = Writer(name, Message("user", "Pay 5."))
    assert "make that call now" in writer.turn(PROSE)
    writer.call(PAY)
    assert writer.result() == ([TextBlock(PROSE), use(*PAY)], "tool_use")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_that_declines_keeps_its_answer(name):
    writer = Writer(name, Message("user", "Pay 5."))
    writer.turn(PROSE)
    assert writer.turn(f"OK. {PROSE}") == ""
    assert writer.result() == ([TextBlock(PROSE)], "end_turn")


def test_an_answer_is_whole_when_the_reminder_has_no_room():
    writer = Writer("qwen3", Message("user", "Pay 5."))
    writer.push([*writer.model.tokens(PROSE), writer.model.vocabulary.eos])
    writer.push(writer.reply.forced()[:3])
    assert writer.result("max_tokens") == ([TextBlock(PROSE)], "end_turn")


@pytest.mark.parametrize(
    "answer", [PROSE, 'Like this:\n```\n<tool_call>\n{"name": "ping", "arguments": {}}\n```']
)
def test_an_explanation_runs_nothing(answer):
    writer = Writer("qwen3", Message("user", "How would I pay 5?"))
    assert writer.turn(answer) == ""
    assert writer.result() == ([TextBlock(answer)], "end_turn")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("call", "made"), [(PAY, True), (("ping", {}), False)])
def test_a_prompt_with_an_order_and_a_question_runs_only_what_it_orders(name, call, made):
    prompt = Message("user", "Pay 5. How does a ping work?")
    assert Writer(name, prompt).turn("It is ping().") == ""
    writer = Writer(name, prompt)
    assert writer.turn(PROSE)
    writer.call(call)
    assert writer.result()[0] == [TextBlock(PROSE), *[use(*call)] * made]


def paid(result="done", status="success"):
    call = ToolUse(*PAY)
    results = Message("user", [ToolResult(call.id, result, status)])
    return Message("user", "Pay 5."), Message("assistant", [call]), results


def test_a_report_of_a_call_does_not_run_it_again():
    writer = Writer("qwen3", *paid())
    assert writer.turn("I ran pay(amount=5).") == ""
    assert writer.result()[1] == "end_turn"


@pytest.mark.parametrize(("amount", "made"), [(5, False), (6, True)])
def test_the_reminder_never_repeats_a_call_of_an_earlier_turn(amount, made):
    writer = Writer("qwen3", *paid(), Message("assistant", "Paid."), Message("user", "And now?"))
    assert writer.turn(f"It is pay(amount={amount}).")
    writer.call(("pay", {"amount": amount}))
    blocks, reason = writer.result()
    assert (len(blocks), reason) == ((2, "tool_use") if made else (1, "end_turn"))


def test_the_reminder_never_runs_a_tool_that_has_just_run():
    writer = Writer("qwen3", *paid())
    assert writer.turn("I ran pay(amount=5). You can check it with ping().")
    writer.call(("pay", {"amount": 500}))
    blocks, reason = writer.result()
    assert (len(blocks), reason) == (1, "end_turn")


RETRY = "That was too much. I'll try pay(amount=4)."


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("amount", "made"), [(4, True), (5, False)])
def test_an_announced_retry_of_a_failed_call_is_made_if_it_differs(name, amount, made):
    writer = Writer(name, *paid("over the limit", "error"))
    assert writer.turn(RETRY)
    writer.call(("pay", {"amount": amount}))
    assert writer.result()[0] == [TextBlock(RETRY), *[use("pay", {"amount": amount})] * made]


@pytest.mark.parametrize(
    ("messages", "answer", "asked"),
    [
        (paid('{"error": "over the limit"}'), RETRY, True),
        (paid(), RETRY, False),
        (paid("no", "error") + paid("no", "error")[1:], RETRY, False),
        (paid("no", "error"), "pay(amount=5) failed. I'll try again tomorrow.", False),
        (paid("no", "error"), "Let me know if I should try pay(amount=4).", False),
    ],
    ids=range(5),
)
def test_a_retry_is_asked_for_only_once_and_only_if_it_is_announced(messages, answer, asked):
    assert bool(Writer("qwen3", *messages).turn(answer)) == asked


LOOPS = [PROSE + "\n\n", "pay(amount=5) ", "Step #: I call pay(amount=5).\n"]


def repeated(passage):
    return "".join(passage.replace("#", str(n)) for n in range(1, 61)).strip()


@pytest.mark.parametrize("name", ["qwen3", "llama3.1", "gpt-oss"])
@pytest.mark.parametrize("passage", LOOPS)
def test_a_loop_of_one_call_as_text_is_ended_and_asked_about(name, passage):
    writer = Writer(name, Message("user", "Pay 5."))
    for token in writer.model.tokens(repeated(passage)):
        if not writer.reply.forced():
            writer.push([token])
    forced = writer.take_forced()
    assert forced.startswith(("<|im_end|>", "<|eot_id|>", "<|end|>"))
    assert "make that call now" in forced
    writer.call(PAY)
    (text, call), reason = writer.result()
    assert (call, reason) == (use(*PAY), "tool_use")
    assert repeated(passage).startswith(text.text)
    assert len(text.text) < 900


def test_a_loop_that_reports_a_call_is_ended_and_runs_nothing():
    writer = Writer("qwen3", *paid())
    assert writer.turn(repeated("I ran pay(amount=5).\n")) == ""
    (text,), reason = writer.result()
    assert (len(text.text) < 900, reason) == (True, "end_turn")


@pytest.mark.parametrize(
    "passage", ["#. Use `pay` to pay.\n#. Use `ping` to check.\n", "Now I will use the tool.\n"]
)
def test_talk_of_the_tools_that_goes_round_is_ended(passage):
    writer = Writer("qwen3", *paid())
    assert writer.turn(repeated(passage)) == ""
    (text,), reason = writer.result()
    assert (len(text.text) < 900, reason) == (True, "end_turn")


ADVICE = " ".join(
    f"If you would like to hear more about the {topic}, you only have to ask me for it."
    for topic in ("fees", "limits", "dates", "rates", "terms")
)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("prompt", ["Pay 5.", "Which tools do you have?"])
def test_a_paragraph_that_repeats_its_sentences_is_ended(name, prompt):
    writer = Writer(name, Message("user", prompt))
    assert writer.turn(f"Done. {ADVICE} {ADVICE} {ADVICE}") == ""
    kept = f"Done. {ADVICE} {ADVICE[: ADVICE.index(' If', ADVICE.index('dates'))]}"
    assert writer.result() == ([TextBlock(kept)], "end_turn")


def test_a_result_that_repeats_its_sentences_can_be_quoted():
    writer = Writer("qwen3", *paid(f"{ADVICE} {ADVICE}"))
    writer.turn(f"{ADVICE} {ADVICE}")
    assert writer.result()[0] == [TextBlock(f"{ADVICE} {ADVICE}")]


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Explain how to pay 5 sixty times.", repeated("pay(amount=5)\n")),
        ("Plan the payments.", repeated("pay(amount=#)\n")),
        ("Write the tests.", repeated("def test_#():\n    assert pay(amount=5)\n\n")),
        ("Write the lines.", repeated("I will pay (one day).\n")),
        ("Pay 5 three times.", "\n".join([PROSE] * 3)),
        (f"Say this twice: {ADVICE}", f"{ADVICE} {ADVICE}"),
        ("Write to both.", f"Dear Ann,\n{ADVICE}\n\nDear Bo,\n{ADVICE}"),
        ("List the notes.", f'[{{"note": "A. {ADVICE}"}}, {{"note": "B. {ADVICE}"}}]'),
        ("Write it sixty times.", repeated("I must not be late for school. ")),
    ],
    ids=range(9),
)
def test_an_answer_that_is_no_such_loop_stays_whole(prompt, answer):
    writer = Writer("qwen3", Message("user", prompt))
    writer.turn(answer)
    assert writer.result("end_turn")[0] == [TextBlock(answer)]


@pytest.mark.parametrize("other_turns", ["", "{{ raise_exception('one turn only') }}"])
def test_a_template_with_no_second_turn_answers_without_the_reminder(other_turns):
    source = f"{{% if messages[1] %}}{other_turns}{{% endif %}}{{{{ messages[-1].content }}}}"
    model = Family("qwen3", template=source)
    reply = model.chat.start(request(tools=TOOLS)).decoder
    tokens = [*model.tokens(PROSE), model.vocabulary.eos]
    events = [event for token in tokens for event in reply.push(token)]
    assert reply.ended
    assert assemble([*events, *reply.close(reply.ended)]) == ([TextBlock(PROSE)], "end_turn")


@pytest.mark.parametrize("answer", ["No, it is not.", "Paris."])
def test_the_words_with_which_smollm2_chooses_not_to_call_are_finished_and_hidden(answer):
    writer = Writer("smollm2", Message("user", "Is it?"))
    assert writer.model.chat.dialect.no_call in writer.model.prompt(tools=TOOLS)
    writer.push(writer.model.tokens("No"))
    assert writer.take_forced() == " function is needed for that.\n"
    writer.turn(answer)
    assert writer.result() == ([TextBlock(answer)], "end_turn")


def test_smollm2_can_answer_no_after_a_result():
    writer = Writer("smollm2", *paid())
    writer.turn("No, it is paid.")
    assert writer.result() == ([TextBlock("No, it is paid.")], "end_turn")


def test_a_continued_answer_is_still_inside_its_fence():
    model = family("qwen3", reasoning=False)
    begun = Message("user", "How would I pay 5?"), Message("assistant", "Like this:\n```\n")
    shown = model.call(PAY) + "\n```"
    assert model.generate(shown, messages=begun, tools=TOOLS) == ([TextBlock(shown)], "end_turn")
    blocks, _ = model.generate(f"pay\n```\n{model.call(PAY)}", messages=begun, tools=TOOLS)
    assert blocks == [TextBlock("pay\n```"), use(*PAY)]


@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "mistral-nemo", "lfm2", "smollm2"])
def test_a_repeated_call_is_dropped_and_ends_the_reply(name):
    writer = Writer(name)
    writer.call(PAY, ("ping", {}), PAY, ("pay", {"amount": 6}))
    assert writer.result() == ([use(*PAY), use("ping", {})], "tool_use")


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "pay", "arguments": {}}',
        "<tools>\n{'function': 'pay'}\n</tools>",
        "Next: functions.pay(amount=5)",
        '{"pay": {"amount": 5}}',
        "<function=pay>",
        "Action: pay",
    ],
)
def test_a_call_is_found_in_any_shape(text):
    assert called_in(text, ["pay", "ping"]) == ["pay"]


@pytest.mark.parametrize("text", ["You can pay (later).", "repay(5)", "The `pay` tool failed."])
def test_naming_a_tool_is_no_call(text):
    assert not called_in(text, ["pay"])


def test_a_task_is_told_from_a_question_about_the_tools():
    for prompt in ("Which tools do you have?", "Write it down, but don't run it.", "EXPLAIN pay"):
        assert not tools_to_run(prompt, ["pay", "ping"])
    for prompt in (
        "What does pay do?",
        "What is the pay tool for?",
        "Tell me about this function.",
    ):
        assert not tools_to_run(prompt, ["pay", "ping"])
    for prompt in ("How much is left?", "Pay 5.", "Copy a.json to b.json.", "Call the bank."):
        assert tools_to_run(prompt, ["pay", "ping"]) == {"pay", "ping"}


@pytest.mark.parametrize(
    ("prompt", "wanted"),
    [
        ("Pay 5. How does that work?", {"pay"}),
        ("It is late. Please close the windows and explain why.", {"home.closeWindows"}),
        ("Could you pay 5? Then ping it, and describe the result.", {"pay", "ping"}),
        ("Close the deal. Explain the windows.", set()),
        ("Explain this order. Pay 5.", set()),
        ("I pay 5 a day. How does that work?", set()),
        ("Pay: how does it work?", set()),
        ("Pay 5. Explain it, but do not run it.", set()),
    ],
)
def test_an_order_holds_beside_a_request_for_an_explanation(prompt, wanted):
    assert tools_to_run(prompt, ["pay", "ping", "home.closeWindows", "7"]) == wanted
