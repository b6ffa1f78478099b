"""The tokens that logprobs name must join to the text."""

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from elasticllm.client.tokenizer import Tokenizer
from tests.support.checkpoints import smol_folder

TEXT = "a b\n寿\u00ad🌎\ufffd a"


def like_llama_2():
    pieces = ["▁", "a", "b", "▁a", "▁b", "\ufffd", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


def byte_level():
    return Backend.from_file(str(smol_folder() / "tokenizer.json"))


@pytest.mark.parametrize("make", [like_llama_2, byte_level])
def test_tokens_keep_their_spaces_and_their_bytes(make):
    backend = make()
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    tokens = backend.encode(TEXT).ids
    assert [tokenizer.token_text(token) for token in tokens[:2]] == ["a", " b"]
    assert b"".join(map(tokenizer.token_bytes, tokens)) == TEXT.encode()
