"""The API as the `openai` client sees it. The mock's answer repeats the prompt, BOS first."""

import openai
import pytest

from tests.support.mock_worker import BOS, MODEL

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired completions

GREEDY = {"model": "mock", "temperature": 0}
HELLO = [{"role": "user", "content": "héllo"}]


async def test_a_completion_has_its_text_usage_and_queue_time(api):
    result = await api.completions.create(prompt="abc", max_tokens=6, **GREEDY)
    (choice,) = result.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == ("abca", "length", None)
    assert (result.object, result.model, result._request_id) == (
        "text_completion",
        "mock",
        result.id,
    )
    usage = result.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (4, 6, 10)
    assert 0.25 <= result.metrics["queue_time_s"] < 30


async def test_prompts_come_as_strings_or_ids_and_choices_count_through_them(api, http):
    ids = [
        (await http.post("/tokenize", json={"prompt": p})).json()["tokens"] for p in ("ab", "cd")
    ]
    for prompt in (["ab", "cd"], ids):
        result = await api.completions.create(prompt=prompt, n=2, max_tokens=3, **GREEDY)
        assert [(c.index, c.text) for c in result.choices] == [*enumerate(["ab", "ab", "cd", "cd"])]
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (6, 12)
    result = await api.completions.create(prompt=ids[0], max_tokens=3, echo=True, **GREEDY)
    assert result.choices[0].text == "<s>abab"


async def test_a_stream_splits_no_character_and_leaks_no_stop_string(api):
    request = {"prompt": "中🙂é EN END", "stop": ["END"], "max_tokens": 99, "n": 2} | GREEDY
    stream = await api.completions.create(
        stream=True, stream_options={"include_usage": True}, **request
    )
    *chunks, last = [chunk async for chunk in stream]
    whole = await api.completions.create(**request)
    for index in range(2):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.text for choice in own) == whole.choices[index].text == "中🙂é EN "
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["stop"]
    assert {chunk.usage for chunk in chunks} == {None}
    assert (last.choices, last.usage) == ([], whole.usage)
    assert last.metrics["queue_time_s"] >= 0.25


async def test_chat_streams_its_role_once_and_joins_to_the_whole(api):
    request = {"messages": HELLO, "max_completion_tokens": 13} | GREEDY
    whole = (await api.chat.completions.create(**request)).choices[0].message
    assert (whole.role, whole.content) == ("assistant", "user: héllo")
    deltas = [
        c.choices[0].delta async for c in await api.chat.completions.create(stream=True, **request)
    ]
    assert "".join(delta.content for delta in deltas) == whole.content
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)


async def test_chat_has_no_token_limit_of_its_own_and_takes_back_its_own_message(api, worker):
    first = await api.chat.completions.create(messages=HELLO, stop="\n", **GREEDY)
    assert not worker.added[0].params.HasField("max_tokens")
    parts = {"role": "developer", "content": [{"type": "text", "text": "x"}]}
    messages = [parts, first.choices[0].message.model_dump()]
    second = await api.chat.completions.create(messages=messages, stop="é", **GREEDY)
    assert second.choices[0].message.content == "system: x\nassistant: user: h"


@pytest.mark.parametrize("stream", [False, True])
async def test_echo_scores_the_prompt_and_the_output(api, stream):
    result = await api.completions.create(
        prompt="ab", echo=True, logprobs=2, max_tokens=2, stream=stream, **GREEDY
    )
    choices = [chunk.choices[0] async for chunk in result] if stream else result.choices

    def joined(name):
        return [item for choice in choices for item in getattr(choice.logprobs, name)]

    assert "".join(choice.text for choice in choices) == "aba"
    assert joined("tokens") == ["<s>", "a", "b", "<s>", "a"]
    assert joined("token_logprobs") == [None, -1, -2, -3, -4]
    assert joined("top_logprobs")[:2] == [None, {"a": -1, "b": -2}]


async def test_a_prompt_can_be_scored_with_no_output(api):
    result = await api.completions.create(
        prompt="ab", echo=True, logprobs=0, max_tokens=0, **GREEDY
    )
    assert result.choices[0].logprobs.token_logprobs == [None, -1, -2]
    assert (result.choices[0].text, result.usage.completion_tokens) == ("ab", 0)


async def test_chat_logprobs(api):
    result = await api.chat.completions.create(
        messages=HELLO, logprobs=True, top_logprobs=2, max_tokens=2, **GREEDY
    )
    entry, index = result.choices[0].logprobs.content[1], result.usage.prompt_tokens + 1
    assert (entry.token, entry.bytes, entry.logprob) == ("u", [ord("u")], -index)
    assert [(top.token, top.logprob) for top in entry.top_logprobs] == [
        ("u", -index),
        ("v", -index - 1),
    ]


async def test_every_sampling_parameter_reaches_the_worker(http, worker):
    sent = {"temperature": 0.5, "top_p": 0.25, "top_k": 3, "min_p": 0.125, "seed": 9}
    sent |= {"max_tokens": 4, "min_tokens": 2, "stop_token_ids": [7], "ignore_eos": True}
    sent |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 2}
    body = {"prompt": [1, 2], "logit_bias": {"5": -100}, "return_token_ids": True} | sent
    response = await http.post("/v1/completions", json=body)
    assert response.json()["choices"][0]["token_ids"] == [2, 1, 2, 1]
    params = worker.added[0].params
    assert {name: getattr(params, name) for name in sent} == sent
    assert params.logit_bias == {5: -100}


async def test_null_and_values_that_ask_for_nothing_are_accepted(http):
    nulls = dict.fromkeys(["n", "stop", "seed", "stream", "max_tokens", "logprobs", "audio"])
    for route, body in (
        ("/v1/completions", {"prompt": "a", "best_of": 1, "echo": None}),
        ("/v1/chat/completions", {"messages": HELLO, "tools": [], "max_completion_tokens": 1}),
    ):
        body |= nulls | {"response_format": {"type": "text"}}
        assert (await http.post(route, json=body)).status_code == 200


async def test_models_and_their_names(api, start_gateway):
    (model,) = (await api.models.list()).data
    assert (model.id, model.max_model_len, model.vocab_size) == ("mock", MODEL.max_model_len, 258)
    assert await api.models.retrieve("mock") == model
    with pytest.raises(openai.NotFoundError, match="this server has 'mock'"):
        await api.completions.create(model="other", prompt="a")
    renamed = await start_gateway(served_model_name="chat")
    for name, status in (("chat", 200), ("mock", 404)):
        response = await renamed.post("/v1/completions", json={"model": name, "prompt": "a"})
        assert response.status_code == status


async def test_tokenize_and_detokenize_with_a_template_from_a_file(worker, start_gateway, tmp_path):
    (tmp_path / "template").write_text("{{ bos_token }}{{ mark }}{{ messages[0].content }}")
    http = await start_gateway(chat_template=str(tmp_path / "template"))
    body = {"messages": HELLO, "chat_template_kwargs": {"mark": ">"}}
    tokens = (await http.post("/tokenize", json=body)).json()["tokens"]
    assert tokens[0] == BOS
    assert (await http.post("/detokenize", json={"tokens": tokens})).json() == {
        "prompt": "<s>>héllo"
    }
