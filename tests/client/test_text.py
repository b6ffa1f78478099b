import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from elasticllm import SamplingParams
from elasticllm.client.prompts import Chat
from elasticllm.client.text import Detokenizer, StopScanner, prompt_text
from elasticllm.client.tokenizer import Tokenizer, load_pretrained
from elasticllm.core.errors import FailedPreconditionError, InvalidArgumentError
from tests.support.checkpoints import smol_folder
from tests.support.mock_worker import BOS, EOS, byte_tokenizer_files, until

TEXT = st.text("ab é中🙂\n", max_size=30)


def llama_2_style():
    """Spaces belong to the next word, a first token loses its space, and bytes are the fallback."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.fixture(scope="module", params=["byte-level", "llama-2"])
def tokenizer(request):
    real = request.param == "byte-level"
    return Tokenizer(AutoTokenizer.from_pretrained(smol_folder()) if real else llama_2_style())


@given(prompt=TEXT.filter(bool), text=TEXT, special_at=st.integers(0, 30))
def test_pieces_are_whole_characters_and_join_to_the_text(tokenizer, prompt, text, special_at):
    encode = tokenizer.pretrained.encode
    tokens = encode(text)
    tokens.insert(special_at, tokenizer.pretrained.eos_token_id)
    detokenizer = Detokenizer(tokenizer, encode(prompt), skip_special=True)
    assert "".join(map(detokenizer.add, tokens)) == text
    assert detokenizer.flush() == ""


def test_a_character_cut_off_at_the_end_shows_as_such(tokenizer):
    detokenizer = Detokenizer(tokenizer, tokenizer.pretrained.encode("a"), skip_special=True)
    assert detokenizer.add(tokenizer.pretrained.encode("𐍈")[0]) == ""
    assert detokenizer.flush() == "\ufffd"


@given(text=TEXT, lost=st.sets(st.integers(0, 60), max_size=3))
def test_a_cut_character_damages_only_itself(tokenizer, text, lost):
    encode = tokenizer.pretrained.encode
    tokens = [token for place, token in enumerate(encode(text)) if place not in lost]
    expected = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")
    detokenizer = Detokenizer(tokenizer, encode("a"), skip_special=True)
    assert "".join(map(detokenizer.add, tokens)) + detokenizer.flush() == expected
    assert tokenizer.decode(encode("a") + tokens) == f"a{expected}"


@given(text=TEXT, as_ids=st.booleans())
def test_an_offset_is_the_character_in_which_its_token_begins(tokenizer, text, as_ids):
    text = f"a{text}"
    tokens = tokenizer.pretrained.encode(text)
    spelled = [tokenizer.token_bytes(token) for token in tokens]
    starts = [len(b"".join(spelled[:n]).decode(errors="ignore")) for n in range(len(tokens))]
    assert prompt_text(tokenizer, None if as_ids else text, tokens) == (text, starts)


def test_a_tokenizer_whose_class_is_misnamed_keeps_its_spaces(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_bytes(byte_tokenizer_files()["tokenizer.json"])
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    # Some versions of transformers choose this class, which rebuilds the tokenizer in its own way.
    misbuilt = LlamaTokenizer.from_pretrained(tmp_path)
    assert misbuilt.decode(misbuilt.encode("to be"), skip_special_tokens=True) == "tobe"
    for chosen in (AutoTokenizer.from_pretrained, LlamaTokenizer.from_pretrained):
        monkeypatch.setattr(AutoTokenizer, "from_pretrained", chosen)
        pretrained = load_pretrained(str(tmp_path))
        assert pretrained.decode(pretrained.encode("to be")) == "<s>to be"


@given(
    pieces=st.lists(st.text("abc", max_size=3), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_the_scanner_shows_exactly_what_comes_before_the_first_stop(pieces, stops):
    scanner, shown, seen = StopScanner(stops, include_stop=False), "", ""
    for piece in pieces:
        shown += scanner.add(piece, may_stop=True)
        seen += piece
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert scanner.found
            assert shown == seen[: min(starts)]
            return
        assert not scanner.found
    assert shown + scanner.held == seen


async def complete(client, prompt, **params):
    job = await client.prepare(prompt, SamplingParams(temperature=0, **params), "id")
    with client.run([job], stream=False) as generation:
        await anext(generation)
    return job.output()


@pytest.mark.parametrize(
    ("params", "text", "tokens", "reasons"),
    [
        ({"stop": "two"}, "one ", 8, ("stop", "two")),
        ({"stop": "two", "include_stop_str_in_output": True}, "one two", 8, ("stop", "two")),
        ({"stop": "one", "min_tokens": 5}, "one two", 12, ("stop", "one")),
        ({"stop": "twofold", "max_tokens": 8}, "one two", 8, ("length", None)),
        ({"skip_special_tokens": False, "max_tokens": 2}, "<s>o", 2, ("length", None)),
        ({"detokenize": False}, "", 16, ("length", None)),
    ],
)
async def test_how_a_text_ends(fleet, params, text, tokens, reasons):
    await fleet.worker()
    (output,) = (await complete(await fleet.client(), "one two", **params)).outputs
    assert (output.text, len(output.token_ids)) == (text, tokens)
    assert (output.finish_reason, output.stop_reason) == reasons


@pytest.mark.parametrize(
    ("params", "text", "offsets"),
    [
        ({"max_tokens": 8}, "界x to", [0, 0, 0, 0, 1, 2, 3, 4]),
        ({"max_tokens": 3}, "\ufffd", [0, 0, 0]),
        ({"stop": "top"}, "界x ", [0, 0, 0, 0, 1, 2, 3, 3, 3]),
        ({"max_tokens": 2, "skip_special_tokens": False}, "<s>\ufffd", [0, 3]),
    ],
)
async def test_offsets_point_into_the_text_also_in_a_stream(fleet, params, text, offsets):
    await fleet.worker(step_s=0.01)
    client = await fleet.client()
    job = await client.prepare("界x top", SamplingParams(temperature=0, logprobs=0, **params), "id")
    with client.run([job], stream=True) as generation:
        deltas = [sample.output(delta=True) async for sample in generation]
    assert "".join(delta.text for delta in deltas) == text
    assert [offset for delta in deltas for offset in delta.text_offsets] == offsets
    assert job.output().outputs[0].text_offsets == offsets


async def test_a_stop_token_is_in_the_ids_and_not_in_the_text(fleet):
    await fleet.worker()
    client = await fleet.client()
    a, b = (await client.wait_for_model()).tokenizer.pretrained.encode("ab")[1:]
    for last, stop_reason in ((b, b), (EOS, None)):
        result = await complete(client, {"prompt_token_ids": [a, last]}, stop_token_ids=[b])
        (output,) = result.outputs
        assert (output.text, output.token_ids, output.stop_reason) == ("a", [a, last], stop_reason)


async def test_a_stop_string_frees_the_request_at_the_worker(fleet):
    worker = await fleet.worker()
    worker.pause_at = 20
    await complete(await fleet.client(), "one two", stop="two", max_tokens=100)
    await until(lambda: not worker.running)


async def test_text_and_chat_both_start_with_one_bos(fleet):
    await fleet.worker()
    client = await fleet.client()
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    for prompt in ("hi", Chat(messages=[{"role": "user", "content": parts}])):
        result = await complete(client, prompt)
        assert (result.prompt_token_ids[0], result.prompt_token_ids.count(BOS)) == (BOS, 1)
    assert result.prompt == "<s>user: a\nb\nassistant:"


async def test_a_template_cannot_leave_its_sandbox(fleet):
    await fleet.worker()
    chat = Chat(
        messages=[{"role": "user", "content": "hi"}],
        chat_template="{{ messages.__class__.__mro__ }}",
    )
    with pytest.raises(InvalidArgumentError, match="unsafe"):
        await complete(await fleet.client(), chat)


async def test_a_checkpoint_without_a_tokenizer_names_the_way_out(fleet):
    await fleet.worker(files={"config.json": b'{"model_type": "llama"}'})
    with pytest.raises(FailedPreconditionError, match="skip_tokenizer_init"):
        await complete(await fleet.client(), "hi")
    with pytest.raises(InvalidArgumentError, match="use token ids"):
        await complete(await fleet.client(skip_tokenizer_init=True), "hi")


def test_the_first_tokenizer_imports_little_that_was_not_imported_ahead():
    script = """
import sys
from elasticllm.client.tokenizer import import_auto_tokenizer, load_pretrained
import_auto_tokenizer()
ahead = len(sys.modules)
load_pretrained(sys.argv[1])
print(len(sys.modules) - ahead)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, smol_folder()])) < 50
