"""A real gRPC server that speaks worker.proto and has no model: its output repeats its prompt.

At temperature 0 the repetition starts at the prompt's first token, and otherwise at one that the
seed picks. Run as a module it prints its address and serves until it is killed.
"""

import asyncio
import functools
import json
import os
import sys
import time
import uuid
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

import grpc
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from elasticllm.client.client import Client
from elasticllm.core.layout import Layout, Member
from elasticllm.core.stats import GroupStats, ModelInfo, WorkerStats
from elasticllm.rpc.channel import SHARED_OPTIONS, bearer
from elasticllm.rpc.codec import encode
from elasticllm_proto.v1 import worker_pb2 as pb
from elasticllm_proto.v1 import worker_pb2_grpc

TOKEN = "mock-token"
BOS, EOS = 256, 257
MODEL = ModelInfo(
    model_id="first",
    name="mock",
    dtype="float32",
    device="cpu",
    num_shards=2,
    max_model_len=4096,
    vocab_size=258,
    block_size=16,
    eos_token_ids=(EOS,),
    kv_blocks_by_width=(64, 192),
)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@functools.cache
def byte_tokenizer_files(*, reverse=False):
    """One token a byte, so that most characters beyond ASCII span tokens. It adds a BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": CHAT_TEMPLATE,
    }
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


def repeated(prompt, count, start=0):
    return [prompt[(start + position) % len(prompt)] for position in range(count)]


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@dataclass
class Running:
    request: pb.Request
    position: int
    started: bool = False


class MockWorker(worker_pb2_grpc.WorkerServicer):
    """Tests steer it through its attributes."""

    def __init__(self, *, group="group", model=MODEL, files=None, step_s=0.001):
        self.group = group  # None for a spare
        self.model = model
        self.files = files or byte_tokenizer_files()
        self.step_s = step_s
        self.epoch = 1
        self.group_stats = GroupStats(kv_blocks_total=64, max_width=2)
        self.followers = []
        self.leaving = False
        self.pause_at = None  # no request goes beyond this many tokens
        self.resend = 0  # tokens to send again when a request is added with output
        self.poison = None  # a step that has a prompt with this token ends the stream
        self.added = []
        self.messages = 0
        self._worker_id = uuid.uuid4().hex
        self._streams = []
        self._moved_to = None

    @property
    def running(self):
        return sum(map(len, self._streams))

    async def start(self):
        self._server = grpc.aio.server(
            options=[*SHARED_OPTIONS, ("grpc.http2.max_ping_strikes", 0)]
        )
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        await self._server.start()
        return self

    async def stop(self):
        await self._server.stop(None)

    def hand_over(self, successor):
        successor.group, successor.epoch = self.group, self.epoch + 1
        self.group, self._moved_to = None, successor.address

    async def _check_token(self, context):
        if bearer(TOKEN)[0] not in context.invocation_metadata():
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is wrong")

    async def GetStats(self, request, context):
        await self._check_token(context)
        stats = WorkerStats(
            worker_id=self._worker_id, pid=os.getpid(), model=self.model, leaving=self.leaving
        )
        if self.group:
            members = tuple(
                Member(address=worker.address, worker_id=worker._worker_id, shards=(shard,))
                for shard, worker in enumerate([self, *self.followers])
            )
            layout = Layout(group=self.group, epoch=self.epoch, members=members)
            stats = replace(
                stats, layout=layout, group=replace(self.group_stats, running=self.running)
            )
        return encode(stats, pb.WorkerStats)

    async def GetTokenizer(self, request, context):
        await self._check_token(context)
        for name, data in self.files.items():
            for offset in range(0, len(data), 4096):
                yield pb.FileChunk(name=name, data=data[offset : offset + 4096])

    async def Generate(self, requests, context):
        await self._check_token(context)
        live = {}
        self._streams.append(live)
        reader = asyncio.create_task(self._read(requests, live))
        try:
            while self.group and not any(
                self.poison in running.request.prompt_token_ids for running in live.values()
            ):
                step_ends = time.monotonic() + self.step_s
                if (message := self._step(live)).ByteSize():
                    yield message
                await asyncio.sleep(step_ends - time.monotonic())
            if not self.group and self._moved_to:
                yield pb.GenerateResponse(moved_to=self._moved_to)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this worker leads no group")
        finally:
            reader.cancel()
            live.clear()

    async def _read(self, requests, live):
        async for message in requests:
            self.messages += 1
            for request in message.add:
                self.added.append(request)
                position = max(0, len(request.output_token_ids) - self.resend)
                live[request.request_id] = Running(request, position)
            for request_id in message.abort:
                live.pop(request_id, None)

    def _step(self, live):
        message = pb.GenerateResponse()
        for request_id, running in list(live.items()):
            if running.position == self.pause_at:
                continue
            if reason := self._advance(running, message):
                message.finished.add(request_id=request_id, reason=reason)
                del live[request_id]
        return message

    def _advance(self, running, message):
        """Add a request's next token to the message, and return why it ends, if it does."""
        request, params = running.request, running.request.params
        prompt = request.prompt_token_ids
        if not running.started:
            running.started = True
            message.started.add(request_id=request.request_id, queue_s=0.25)
            for index in range(1, len(prompt) if params.HasField("prompt_logprobs") else 0):
                self._score(message, request, index, prompt[index], params.prompt_logprobs)
        limit = self.model.max_model_len - len(prompt)
        limit = params.max_tokens if params.HasField("max_tokens") else limit
        if limit == 0:
            return "length"
        start = params.seed if params.temperature else 0
        token = prompt[(start + running.position) % len(prompt)]
        if params.HasField("logprobs"):
            self._score(message, request, len(prompt) + running.position, token, params.logprobs)
        message.request_ids.append(request.request_id)
        message.positions.append(running.position)
        message.token_ids.append(token)
        running.position += 1
        if token in params.stop_token_ids or (token == EOS and not params.ignore_eos):
            return "stop"
        return "length" if running.position == limit else None

    def _score(self, message, request, index, token, top):
        """A token's logprob is minus its index, and the next ids follow it in steps of -1."""
        message.logprobs.add(
            request_id=request.request_id,
            index=index,
            logprob=-index,
            rank=1,
            top_token_ids=[(token + k) % self.model.vocab_size for k in range(top)],
            top_logprobs=[-index - k for k in range(top)],
        )


class MockFleet:
    """Mock workers and clients of them, which all end with the `async with` block."""

    def __init__(self):
        self.listed = []
        self._ending = AsyncExitStack()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._ending.aclose()

    async def worker(self, *, listed=True, **options):
        worker = await MockWorker(**options).start()
        self._ending.push_async_callback(worker.stop)
        if listed:
            self.listed.append(worker.address)
        return worker

    async def addresses(self):
        return self.listed

    async def client(self, token=TOKEN, **options):
        client = Client(self.addresses, token, **options)
        self._ending.push_async_callback(client.close)
        await client.start()
        return client


async def _serve(step_s):
    from tests.support.checkpoints import smol_folder

    files = {path.name: path.read_bytes() for path in smol_folder().glob("*.json")}
    model = replace(MODEL, vocab_size=49152, eos_token_ids=(2,))
    worker = await MockWorker(model=model, files=files, step_s=step_s).start()
    print(worker.address, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(float(sys.argv[1])))
