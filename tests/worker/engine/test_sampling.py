from collections import Counter

import numpy as np
import pytest

from loopl_actors.protocol.wire import Settings
from model_worker.engine.sampling import Sampler, Sampling
from tests.worker.rig import Rig, cold, request, words
from tests.worker.toys import write_toy

ODDS = np.array([0.05, 0.5, 0.3, 0.15])
OPEN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def frequencies(**sampling):
    sampler = Sampler(Sampling(**OPEN | sampling), seed=0)
    picks = Counter(sampler.pick(np.log(ODDS, dtype=np.float32)) for _ in range(3000))
    return [picks[token] / 3000 for token in range(len(ODDS))]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, ODDS),
        ({"temperature": 0.5}, ODDS**2),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0.3, 0]),
        ({"top_p": 0.9}, [0, 0.5, 0.3, 0.15]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.5}, [0, 0.5, 0.3, 0]),
    ],
)
def test_tokens_come_as_often_as_the_settings_say(sampling, weights):
    assert frequencies(**sampling) == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


def test_a_masked_token_is_never_picked():
    sampler, logits = Sampler(Sampling(**OPEN), 0), np.float32([-np.inf, -50, -np.inf])
    assert {sampler.pick(logits) for _ in range(50)} == {1}


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_logits_that_mean_nothing_are_an_error(value):
    with pytest.raises(ArithmeticError):
        Sampler(Sampling(), None).pick(np.float32([value, value]))


def test_repeats_lose_whatever_their_sign():
    logits = np.float32([2, -2, 2])
    Sampler(Sampling(repeat_penalty=2), None).penalise(logits, [0, 1, 1])
    assert logits.tolist() == [1, -4, 2]


def test_the_user_outranks_the_gguf_and_bad_advice_is_ignored():
    advice = {"temp": "0.700000", "top_k": "20", "top_p": "0.8", "min_p": "7", "penalty_repeat": ""}
    metadata = {f"general.sampling.{key}": value for key, value in advice.items()}
    chosen = Sampling.choose(Settings(top_p=0.5), metadata)
    assert chosen == Sampling(temperature=0.7, top_k=20, top_p=0.5)
    assert Sampling.choose(Settings(temperature=0), metadata).temperature == 0


def test_the_advice_is_read_from_a_real_gguf(tmp_path):
    path = write_toy(tmp_path / "warm.gguf", advice={"temp": 1.5})
    assert cold(path, request("hi")) != cold(path, request("hi"))


def test_a_stop_sequence_ends_the_reply_and_is_left_out(toy):
    whole = Rig(toy).ask(request("hi")).text
    answer = Rig(toy, stop=(whole[8:11],)).ask(request("hi"))
    assert answer.text == whole[: whole.index(whole[8:11])]
    assert answer.stop_reason == "stop_sequence"


def test_a_seed_repeats_a_conversation_whatever_else_is_cached(tiny_gguf):
    """On quantised weights, where a different batch width is enough to change a reply."""

    def converse(rig, name):
        fields = {"conversation": name, "system_prompt": "Tell short stories. " * 16}
        first = rig.ask(request("A story about a fox, please.", **fields))
        second = rig.ask(request("A story about a fox, please.", first.text, "More.", **fields))
        assert second.usage.cached_tokens >= first.usage.input_tokens
        return first.text, second.text

    settings = {"temperature": 1.0, "max_tokens": 30}
    rig = Rig(tiny_gguf, seed=1, **settings)
    expected = converse(rig, "a")
    assert converse(rig, "a") == converse(rig, "b") == expected
    used = Rig(tiny_gguf, seed=1, **settings)
    used.ask(request(words(9), conversation="other"))
    used.prepare(request(conversation="", system_prompt="Tell short stories. " * 16))
    assert converse(used, "a") == expected
    assert converse(Rig(tiny_gguf, seed=2, **settings), "a") != expected
