"""The Python side of benches/bindings.py, which says what a reader does."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import redraft

model, options, request = sys.argv[1], json.loads(sys.argv[2]), json.loads(sys.argv[3])
engine, chat = redraft.Engine(model, **options), request.pop("chat")
for line in sys.stdin:
    count, began = int(line), time.perf_counter()
    with ThreadPoolExecutor(count) as threads:
        text = "".join(threads.map(lambda _: "".join(engine.stream(chat, **request)), range(count)))
    print(time.perf_counter() - began, len(text.encode()), flush=True)
