import gguf
import pytest

from model_worker.llama import Vocabulary
from model_worker.prompt.split_long_runs import split_long_runs


@pytest.fixture(scope="module", params=["tekken", "gpt-4o"])
def vocabulary(request, tmp_path_factory):
    """One token to a byte, behind a pre-tokenizer that recurses for each character."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, shown), *(chr(256 + n) for n in range(256 - len(shown))), "xy", "<|end|>"]
    path = tmp_path_factory.mktemp("vocabulary") / "bytes.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(request.param)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["x y"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Vocabulary.from_file(path)


@pytest.mark.parametrize("unit", ["a", " ", "=", "/\n", "e\u0301", "日"])
def test_a_very_long_run_is_tokenised_whole(vocabulary, unit):
    text = unit * (39_999 // len(unit)) + "<|end|>"
    tokens = vocabulary.tokenize(text, special=True)
    assert b"".join(map(vocabulary.piece, tokens)).decode() == text
    assert tokens[-1] == vocabulary.markers["<|end|>"]


def test_ordinary_text_is_not_cut():
    text = 'Plain words, {"minified":[1,2,3]}' * 1000 + '{"a":1}' * 1000
    assert split_long_runs(text) == [text]
