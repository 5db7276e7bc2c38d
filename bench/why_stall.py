"""How much later a server answers while `ebbtide why PID` searches it.

    ebbtide run python bench/why_stall.py

It needs PyTorch and transformers. A client in another process sends one request after another, and
then only a few each second. It fails if a request is over 50 ms late, or an answer is not whole.
"""

import gc
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib import import_module
from multiprocessing.connection import Connection

ASKS = 3
QUIET_S = 1.0
OPERATIONS = 200
# The longest pause between two requests.
PAUSES_S = {"busy": 0.0, "mostly idle": 0.5}
MOST_LATE_MS = 50


def request_ms(server: Connection, pause_s: float) -> float:
    time.sleep(random.uniform(0, pause_s))
    began = time.perf_counter()
    server.send(None)
    server.recv()
    return 1e3 * (time.perf_counter() - began)


def measure(server: Connection, pid: int, title: str, pause_s: float) -> bool:
    usual, during, is_whole = [], [], True
    for _ in range(ASKS):
        ends = time.monotonic() + QUIET_S
        while time.monotonic() < ends:
            usual.append(request_ms(server, pause_s))
        with tempfile.TemporaryFile() as output:
            began = time.monotonic()
            asking = subprocess.Popen(["ebbtide", "why", str(pid), "--json"], stdout=output)
            while asking.poll() is None:
                during.append(request_ms(server, pause_s))
            output.seek(0)
            account = json.load(output)
        kept = Counter[str]()
        for holder in (it for line in account["cards"][0]["sites"] for it in line["kept_by"]):
            kept[holder["kind"]] += holder["kept_bytes"]
        is_whole &= kept.keys() >= {"local", "library", "cycle"}
        found = ", ".join(f"{size >> 20} MiB {kind}" for kind, size in kept.items())
        print(f"{title}: why took {time.monotonic() - began:.1f} s for {found}.", *account["notes"])
    for when, times in (("usually", usual), ("during why", during)):
        median = statistics.median(times)
        print(f"{title}, {when}: median {median:.1f} ms, slowest {max(times):.1f} ms")
    return is_whole and max(during) <= statistics.median(usual) + MOST_LATE_MS


def send_requests(server: Connection, pid: int) -> None:
    server.recv()
    request_ms(server, 0)
    passed = [measure(server, pid, *each) for each in PAUSES_S.items()]
    sys.exit(not all(passed))


def serve() -> int | None:
    torch, transformers = import_module("torch"), import_module("transformers")
    theirs, own = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    client = context.Process(target=send_requests, args=(theirs, os.getpid()), daemon=True)
    client.start()
    theirs.close()
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1408, num_hidden_layers=32, num_attention_heads=8
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    # Memory that no name of the program's leads to makes the search go through the whole heap.
    vars(transformers.utils)["kept"] = torch.empty(1 << 24, device="cuda")
    cycle = [torch.empty(1 << 24, device="cuda")]
    cycle.append(cycle)
    # It is now too old for the collections that a server's requests cause.
    gc.collect()
    del cycle
    own.send(None)
    try:
        while own.recv() is None:
            values = model.lm_head.weight[:64]
            for _ in range(OPERATIONS):
                values = values.sin()
            own.send(values.sum().item())
    except EOFError:
        client.join()
    return client.exitcode


if __name__ == "__main__":
    sys.exit(serve())
