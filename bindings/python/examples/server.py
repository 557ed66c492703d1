"""An engine inside a FastAPI server. Requests share each pass, and a client that leaves frees its slot.

MODEL=hf:HuggingFaceTB/SmolLM2-135M-Instruct uvicorn server:app    # without MODEL, the built-in toy
curl -N localhost:8000/stream --json '{"prompt": "Write the 7 times table up to 9."}'
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

import redraft


class Question(BaseModel):
    prompt: str | list[dict[str, Any]]
    max_tokens: int | None = 200
    ignore_eos: bool = False
    draft: int | str = "auto"


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Here and not at import, since an engine does not survive the fork that starts a worker.
    model = os.environ.get("MODEL")
    with redraft.Engine(model, slots=4) if model else redraft.Engine.demo(slots=4) as app.state.engine:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(redraft.Error)
async def refuse(_: Request, error: redraft.Error) -> JSONResponse:
    status = 400 if isinstance(error, ValueError) else 429 if isinstance(error, redraft.BusyError) else 503
    return JSONResponse({"kind": error.kind, "message": str(error)}, status)


@app.post("/generate")
async def generate(question: Question, request: Request) -> dict[str, str | float]:
    async with await asyncio.to_thread(app.state.engine.stream, **question.model_dump()) as running:
        # The body has been read, so the connection's next message is that the client has left.
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: running.cancel())
        reply = await running
        leaving.cancel()
    return {"text": reply.text, "tokens_per_round": reply.stats.tokens_per_round}


@app.post("/stream")
async def stream(question: Question) -> StreamingResponse:
    # Before the response starts, so that a refusal has its status; on a thread, since a long prompt takes a while.
    reply = await asyncio.to_thread(app.state.engine.stream, **question.model_dump())

    async def pieces() -> AsyncIterator[str]:
        async with reply:
            async for piece in reply:
                yield piece

    return StreamingResponse(pieces(), media_type="text/plain")


@app.get("/status")
async def status() -> redraft.Status:
    engine: redraft.Engine = app.state.engine
    engine.health()
    return engine.status()
