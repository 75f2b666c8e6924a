"""A small vocabulary for any template: single bytes, and the template's markers as tokens."""

import re
import tempfile
from pathlib import Path

import gguf
from gguf.vocab import bytes_to_unicode

from model_worker.llama import Vocabulary
from model_worker.prompt.template import Template
from model_worker.prompt.template_caps import call_entry, result_entry, turn

# Tags with bars, capitals in brackets, and the plain tags that real vocabularies have tokens for.
_MARKERS = re.compile(
    r"""</?(?!.DSML)[\w:]*[|\uff5c][^<>\s'"]*>|<\|"\|>|\[/?[A-Z_]+\]|\uff5cDSML\uff5c|\]<\]minimax\[>\["""
    r"|</?[\w:]*(?:think|tool_call|TOOLCALL|arg_key|arg_value|_of_turn)[\w:]*>"
)
# The tokens that end a generation, where llama.cpp does not know them by their spelling.
_ENDS = re.compile(
    r"""<\|(?:END_OF_TURN_TOKEN|observation|ifm\|im_end|end_of_msg|role_end|eot|message_sep
    |assistant_end|content_model_end_sampling)\|>|<.(?:end.of.sentence|hy_eos:\w+).>|\[e~\[
    |<(?:seed:eos|end_of_sentence|SPECIAL_12|sep|/assistant|turn\|)>""",
    re.VERBOSE,
)


def stand_in(source):
    """Some templates put their markers together, so they are also taken from a prompt."""
    call = call_entry("f", {"a": "b"}, "a1b2c3d4e")
    turns = [turn("user", "u"), turn("assistant", "", tool_calls=[call]), result_entry(call, "r")]
    text = source + Template(source, {}).attempt(turns)
    # Solar's template never writes the token that ends its answers.
    ends = ["<|flush|>"] if "<|calls|>" in text else _ENDS.findall(text)[:1] or ["</s>"]
    markers = dict.fromkeys(["<s>", *ends, *_MARKERS.findall(text)])
    plain = [*bytes_to_unicode().values(), "ĠĠ"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vocabulary.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list([*plain, *markers])
        kinds = gguf.TokenType
        writer.add_token_types([kinds.NORMAL] * len(plain) + [kinds.CONTROL] * len(markers))
        writer.add_token_merges(["Ġ Ġ"])
        writer.add_bos_token_id(len(plain))
        writer.add_eos_token_id(len(plain) + 1)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return Vocabulary.from_file(path)
