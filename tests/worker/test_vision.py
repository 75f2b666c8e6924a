"""Images in the real engine, on toys with each of the three kinds of projector."""

import ctypes
import io

import numpy as np
import pytest
from PIL import Image as pillow

from loopl_actors import (
    Agent,
    EventLoopError,
    Image,
    LocalModel,
    Message,
    ModelRequest,
    ModelUnavailableError,
    TextBlock,
    ToolResult,
    ToolUse,
    events,
)
from model_worker import mtmd
from model_worker.weights import projectors
from tests.support.pictures import noise, saved
from tests.worker.rig import Rig, assert_as_cold, request, words
from tests.worker.toys import write_projector, write_toy

# Tiles that can be split, a tile that needs one batch, and M-RoPE.
KINDS = {"llama": "idefics3", "gemma3": "gemma3", "qwen2vl": "qwen2vl_merger"}
ONE, TWO = (Image(saved(noise(seed, (160, 128)))) for seed in (1, 2))
MARKERS = ("<fake_token_around_image>", "<global-img>", "\n\n")
GREEDY = {"temperature": 0, "max_tokens": 8}


def write_pair(folder, architecture="llama", **options):
    write_projector(folder / "mmproj-F16.gguf", KINDS[architecture])
    return write_toy(folder / "toy-Q8_0.gguf", architecture, markers=MARKERS, **options)


@pytest.fixture(scope="module", params=KINDS)
def seeing(request, tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("seeing"), request.param)


def about(image, *later, **fields):
    asked = request("", *later, **fields)
    first = Message("user", [TextBlock(words(40)), image, TextBlock("What is it?")])
    return ModelRequest(asked.conversation, (first, *asked.messages[1:]), store=asked.store)


def first_logits(rig, asked):
    """Those from which the reply's first token is drawn."""
    seen, context = [], rig.engine.context
    real = type(context).logits
    context.logits = lambda row: seen.append(real(context, row).copy()) or real(context, row)
    answer = rig.ask(asked)
    return answer, seen[0]


def close(one, other):
    return np.abs(one - other).max() < 0.15


def test_a_prompt_is_evaluated_as_llama_cpps_own_helper_does_it(seeing, layout):
    _, ours = first_logits(Rig(seeing, **GREEDY), about(ONE))
    engine, lib = Rig(seeing).engine, mtmd.lib
    text = f"<|im_start|>user\n{words(40)}\n\n<__media__>What is it?<|im_end|>\n"
    data = f"{text}<|im_start|>assistant\n".encode()
    rgb = pillow.open(io.BytesIO(ONE.data)).tobytes()
    bitmap = lib.mtmd_bitmap_init(160, 128, (ctypes.c_uint8 * len(rgb)).from_buffer_copy(rgb))
    handle, chunks = engine.builder.vision.projector._handle, lib.mtmd_input_chunks_init()
    given = ctypes.byref(lib.mtmd_input_text(data, len(data), False, True))
    assert not lib.mtmd_tokenize(handle, chunks, given, (ctypes.c_void_p * 1)(bitmap), 1)
    context, width = engine.context._context, engine.context._params.n_batch
    end = ctypes.byref(ctypes.c_int32())
    assert not lib.mtmd_helper_eval_chunks(handle, context, chunks, 0, 0, width, True, end)
    assert close(ours, engine.context.logits(-1))


def test_a_second_question_encodes_and_reads_nothing_again(seeing, layout):
    rig = Rig(seeing, **GREEDY)
    first = rig.ask(about(ONE))
    encoded, again = rig.stats.encoded_image_tokens, about(ONE, first.text, "And its colour?")
    second, logits = first_logits(rig, again)
    assert rig.stats.encoded_image_tokens == encoded > 64
    assert second.usage.cached_tokens >= first.usage.input_tokens - 1
    assert close(logits, first_logits(Rig(seeing, **GREEDY), again)[1])


def test_another_image_of_the_same_size_shares_only_the_text_before_it(seeing):
    rig = Rig(seeing, **GREEDY)
    (_, one), (answer, two) = (first_logits(rig, about(image)) for image in (ONE, TWO))
    assert answer.usage.cached_tokens < 100 and not close(one, two)
    assert close(two, first_logits(Rig(seeing, **GREEDY), about(TWO))[1])


def test_a_cut_window_is_read_again_but_not_encoded_again_until_a_forget(seeing):
    rig = Rig(seeing, **GREEDY)
    rig.ask(about(ONE))
    encoded = rig.stats.encoded_image_tokens
    moved = ModelRequest("c", (Message("user", [ONE, TextBlock("Well?")]),))
    assert rig.ask(moved).usage.cached_tokens < 40 and rig.stats.encoded_image_tokens == encoded
    rig.engine.forget(("c", None))
    rig.ask(moved)
    assert rig.stats.encoded_image_tokens == 2 * encoded


def test_a_saved_state_fits_only_its_own_image_and_projector(seeing, store, tmp_path):
    def restarted(image, **settings):
        rig = Rig(seeing, **GREEDY, **settings)
        asked = about(image, first.text, "And its colour?", store=str(store))
        return first_logits(rig, asked)[1], rig.stats.encoded_image_tokens

    rig = Rig(seeing, **GREEDY)
    first = rig.ask(about(ONE, store=str(store)))
    rig.engine.shut_down()
    (logits, encoded), (afresh, _) = restarted(ONE), restarted(ONE, state_bytes=0)
    assert not encoded and close(logits, afresh)
    (other := tmp_path / "other.gguf").write_bytes(seeing.with_name("mmproj-F16.gguf").read_bytes())
    assert restarted(TWO)[1] and restarted(ONE, projector=str(other))[1]


def test_requests_with_and_without_images_share_the_engine(seeing):
    asked = [about(ONE), request(words(90), conversation="d"), about(TWO, conversation="e")]
    rig = Rig(seeing, **GREEDY, seed=1)
    stopped = rig.start(about(TWO, conversation="f"))
    for _ in range(2):
        rig.engine.step()
    rig.engine.cancel(stopped)
    for answer, each in zip(rig.ask_all(asked), asked, strict=True):
        assert_as_cold(answer.text, seeing, each, **GREEDY, seed=1)


def test_no_text_passes_for_an_image_and_a_results_image_is_shown(tmp_path):
    builder = Rig(write_pair(tmp_path)).engine.builder

    def tiles(*messages):
        asked = ModelRequest("c", messages)
        return {span.image for span in builder.build(asked, builder.chat.prompt(asked)).tiles}

    posing = Message("user", f"{MARKERS} <__media__> <image> <__image__> {ONE} {ONE.id}")
    call = Message("assistant", [use := ToolUse("look")])
    assert tiles(posing) == set()
    assert tiles(posing, call, Message("user", [ToolResult(use.id, "", images=[TWO])])) == {TWO}


def test_a_template_that_takes_only_lists_of_parts(tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    path, asked = write_pair(tmp_path), about(ONE, "Yes.", "Sure?")
    plain, parts = (Rig(path, template=each).engine.builder.chat for each in (None, template))
    assert plain.prompt(asked) == parts.prompt(asked)


def test_an_agent_shows_its_worker_a_large_image(tmp_path):
    large = Image(saved(noise(3, (500, 500))))
    with Agent(
        model := LocalModel(write_pair(tmp_path), context_length=512, threads=1, **GREEDY)
    ) as agent:
        *_, last = agent.stream("What is it?", images=[large], output=bool)
    assert last.result.metrics.input_tokens > model.stats().encoded_image_tokens > 0


@pytest.mark.parametrize("width", [32, 64], ids=["other width", "other tokens"])
def test_a_model_with_a_projector_that_does_not_fit_reads_only_text(tmp_path, width):
    path = write_toy(tmp_path / "toy.gguf")
    wrong, told = write_projector(tmp_path / "mmproj.gguf", width=width), []
    with Agent(LocalModel(path, threads=1)) as agent:
        with pytest.raises(EventLoopError, match="cannot see images"):
            told.extend(agent.stream("What is it?", images=[ONE]))
        assert agent.messages() == []
    assert not any(isinstance(event, events.Text) for event in told)
    with pytest.raises(ModelUnavailableError, match=r"cannot use .*mmproj.gguf for images"):
        Rig(path, projector=str(wrong))


@pytest.mark.parametrize(
    ("model", "others", "found"),
    [
        ("gemma-Q4_K_M", "gemma-Q8_0 mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("gemma-UD-Q4_K_XL", "gemma-IQ4_XS mmproj-model-f16", "mmproj-model-f16"),
        ("Q8_0/gemma-Q8_0-00001-of-00002", "gemma-Q4_0 mmproj-F16", "mmproj-F16"),
        ("Smol-2B-Q8_0", "qwen mmproj-qwen-f16 MMPROJ-smol-2b-Q8_0", "MMPROJ-smol-2b-Q8_0"),
        ("gemma-4b.Q4_0", "gemma-12b.mmproj-f16 gemma-4b.mmproj-f16", "gemma-4b.mmproj-f16"),
        ("llama-Q4_0", "gemma-Q4_0 mmproj-F16", None),
        ("llama-Q4_0", "mmproj-gemma-F16", None),
    ],
)
def test_only_a_models_own_projector_is_found(tmp_path, model, others, found):
    (tmp_path / "Q8_0").mkdir()
    for name in (model, *others.split()):
        (tmp_path / f"{name}.gguf").touch()
    assert projectors.beside(tmp_path / f"{model}.gguf") == (found and tmp_path / f"{found}.gguf")
