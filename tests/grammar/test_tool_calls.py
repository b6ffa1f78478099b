import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticllm.gateway.tool_calls import FORMATS, JSON_LIST, CallReader

HERMES, LLAMA = FORMATS["hermes"], FORMATS["llama3_json"]
ARGUMENTS = '{"q": "}</tool_call>; \\"é", "n": 1e999, "arguments": {}}'
F = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
G = '{"parameters":{},"name":"g"}'
BOTH = [("f", ARGUMENTS), ("g", "{}")]


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def read(form, pieces, parallel=True):
    reader = CallReader(form, {"f", "g"}, parallel=parallel)
    parts = [reader.read(piece, last=n == len(pieces)) for n, piece in enumerate(pieces, 1)]
    calls = [tuple(call["function"].values()) for _, calls in parts for call in calls]
    return "".join(text for text, _ in parts), calls


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"{tagged(F)}\n{tagged(G)}\n", "", BOTH),
        (HERMES, f"Is 1 < 2? {tagged(G)} Wait.", "Is 1 < 2?\n Wait.", BOTH[1:]),
        (HERMES, f"<tool_call>{G}", "", BOTH[1:]),
        (LLAMA, f"<|python_tag|>{F}; {G}", "", BOTH),
        (HERMES, tagged('{"name": "g"}'), "", BOTH[1:]),
        (HERMES, tagged(G) + tagged("{bad}"), "\n" + tagged("{bad}"), BOTH[1:]),
        (LLAMA, f" {G}", "", BOTH[1:]),
        (JSON_LIST, f"[{F} ,\n{G}]", "", BOTH),
    ],
)
def test_calls_are_found(form, text, content, calls):
    assert read(form, [text]) == read(form, text) == (content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, G),
        (HERMES, "Use the <tool_call> tag, or <tool_"),
        (HERMES, tagged(F)[:40]),
        (HERMES, tagged('{"name": "unknown", "arguments": {}}')),
        (HERMES, tagged('{"name": [], "arguments": {}}')),
        (HERMES, tagged('{"name": ' + "[" * 2000)),
        (HERMES, tagged('{"name": "f", "arguments": 5}')),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, f"Like this; {G} \n"),
    ],
)
def test_what_is_no_call_stays_text(form, text):
    assert read(form, [text]) == read(form, text) == (text, [])


def test_only_the_first_call_counts_unless_they_may_be_parallel():
    assert read(HERMES, [tagged(F) + tagged(G)], parallel=False) == ("", BOTH[:1])


def test_plain_text_is_not_held_back():
    for form in (HERMES, LLAMA):
        assert CallReader(form, {"f"}, parallel=True).read("a {b", last=False) == ("a {b", [])


@given(st.sampled_from([HERMES, LLAMA, JSON_LIST]), st.data())
def test_the_cuts_between_pieces_do_not_matter(form, data):
    bits = st.sampled_from([*form.marks, F, G, "{", "}", '"', "<", "tool_call>", " ", "\n", "a"])
    text = "".join(data.draw(st.lists(bits, max_size=10)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read(form, pieces) == read(form, [text])
