"""How a sample's output reads in each of the two APIs, whole or as a chunk of a stream."""

from elasticllm.client.generation import Job
from elasticllm.client.outputs import CompletionOutput, Logprob, TokenLogprobs
from elasticllm.client.sample import Sample
from elasticllm.gateway.schema import ChatBody, CompletionBody
from elasticllm.gateway.tool_calls import CallFormat, Json

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class CompletionChoice:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, job: Job, sample: Sample) -> None:
        self._sample = sample
        self._job = job
        self._owes_prompt = body.echo
        self._offset = 0

    def content(self, output: CompletionOutput) -> Json:
        text, tokens = output.text, output.token_ids
        places: list[TokenLogprobs | None] = [*(output.logprobs or ())]
        if self._owes_prompt:
            self._owes_prompt = False
            text = self._prompt_text() + text
            tokens = self._job.prompt_token_ids + tokens
            places = (self._sample.prompt_logprobs() or []) + places
        logprobs = None if output.logprobs is None else self._logprobs(tokens, places)
        return {"text": text, "logprobs": logprobs}

    def _prompt_text(self) -> str:
        tokenizer = self._sample.model.tokenizer
        if self._job.prompt is None and tokenizer:
            return tokenizer.decode(self._job.prompt_token_ids)
        return self._job.prompt or ""

    def _logprobs(self, tokens: list[int], places: list[TokenLogprobs | None]) -> Json:
        tokenizer = self._sample.model.tokenizer
        names = [_name(t, tokenizer.token_text(t) if tokenizer else None) for t in tokens]
        offsets = []
        for name in names:
            offsets.append(self._offset)
            self._offset += len(name)
        return {
            "tokens": names,
            "text_offset": offsets,
            "token_logprobs": [
                place and _value(place[token]) for token, place in zip(tokens, places, strict=True)
            ],
            # Parts of characters share a name, so the likeliest is written last.
            "top_logprobs": [
                place and {_name(t, p.decoded_token): _value(p) for t, p in _ranked(place)[::-1]}
                for place in places
            ],
        }


class ChatChoice:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, sample: Sample, call_format: CallFormat | None) -> None:
        self._key = "delta" if body.stream else "message"
        self._tokenizer = sample.model.require_tokenizer("messages")
        self._top = body.top_logprobs
        self._role = {"role": "assistant"}
        self._calls = body.call_reader(call_format)

    def content(self, output: CompletionOutput) -> Json:
        choice: Json = {self._key: self._message(output), "logprobs": None}
        if self._calls and output.finish_reason == "stop":
            choice["finish_reason"] = self._calls.finish_reason
        if output.logprobs is None:
            return choice
        entries = [
            self._entry(token, place[token])
            | {"top_logprobs": [self._entry(*other) for other in _ranked(place)[: self._top]]}
            for token, place in zip(output.token_ids, output.logprobs, strict=True)
        ]
        return choice | {"logprobs": {"content": entries}}

    def _message(self, output: CompletionOutput) -> Json:
        role, self._role = self._role, {}
        if not self._calls:
            return {**role, "content": output.text}
        text, calls = self._calls.read(output.text, last=bool(output.finish_reason))
        if not calls:
            return {**role, "content": text}
        if self._key == "delta":
            first = self._calls.count - len(calls)
            calls = [{"index": index, **call} for index, call in enumerate(calls, first)]
        return {**role, "content": text or None, "tool_calls": calls}

    def _entry(self, token: int, logprob: Logprob) -> Json:
        spelled = list(self._tokenizer.token_bytes(token))
        return {"token": logprob.decoded_token, "logprob": _value(logprob), "bytes": spelled}


def _ranked(place: TokenLogprobs) -> list[tuple[int, Logprob]]:
    return sorted(place.items(), key=lambda item: item[1].rank)


def _name(token: int, text: str | None) -> str:
    return f"token_id:{token}" if text is None else text


def _value(logprob: Logprob) -> float:
    return max(_IMPOSSIBLE, logprob.logprob)
