"""A server with the gateway's routes and no model. A test scripts how it answers."""

import asyncio
import json
import socket
import threading
import time
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

CONTEXT = 100
VOCAB_SIZE = 5000
QUEUE_TIME_S = 0.0005


def group(width, used=0, total=100):
    return {
        "tensor_parallel_size": width,
        "kv_blocks_used": used,
        "kv_blocks_total": total,
        "running": 2,
        "waiting": 1,
    }


def event(chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n"


def error(status, message):
    return JSONResponse({"error": {"message": message}}, status)


def stream(*events):
    return StreamingResponse(iter(events), media_type="text/event-stream")


def answer(body, *, missing=0):
    usage = {
        "prompt_tokens": len(body["prompt"]),
        "completion_tokens": body["max_tokens"] - missing,
    }
    # Python takes U+2028 and U+0085 for line ends, and an event stream does not.
    token = event({"choices": [{"text": "a\u2028b\x85"}]})
    closing = event({"choices": [], "usage": usage, "metrics": {"queue_time_s": QUEUE_TIME_S}})
    return stream(token, token, closing, "data: [DONE]\n\n")


class StandIn:
    def __init__(self):
        self.url = None
        self.api_key = None
        self.models = [{"id": "m", "max_model_len": CONTEXT, "vocab_size": VOCAB_SIZE}]
        self.bodies = []
        self.status = {"groups": [group(1)], "spares": [], "reshapes": []}
        self.statuses_first = []
        self.status_calls = 0
        self.hold_while = lambda body: False
        self.respond = answer

    def app(self):
        app = FastAPI()

        @app.get("/v1/models")
        async def models(request: Request):
            if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
                return error(401, "wrong key")
            return {"data": self.models}

        @app.get("/status")
        async def status():
            self.status_calls += 1
            return self.statuses_first.pop() if self.statuses_first else self.status

        @app.post("/v1/completions")
        async def completions(request: Request):
            body = await request.json()
            self.bodies.append(body)
            while self.hold_while(body):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            return self.respond(body)

        return app

    @contextmanager
    def running(self):
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            server = uvicorn.Server(uvicorn.Config(self.app(), log_config=None))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield self
            finally:
                self.hold_while = lambda body: False
                server.should_exit = True
                thread.join()


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
