import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from elasticllm import SamplingParams
from elasticllm.client.prompts import Chat
from elasticllm.client.text import Detokenizer, StopScanner
from elasticllm.client.tokenizer import Tokenizer
from elasticllm.core.errors import FailedPreconditionError, InvalidArgumentError
from tests.support.checkpoints import smol_folder
from tests.support.mock_worker import BOS, EOS, until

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
