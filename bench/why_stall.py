"""How much later a busy server answers while `ebbtide why PID` searches it.

    ebbtide run python bench/why_stall.py

It needs PyTorch and transformers. A client in another process sends one request after another.
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

ASKS = 5
QUIET_S = 2.0
OPERATIONS = 200


def send_requests(server: Connection, pid: int) -> None:
    def request_ms() -> float:
        began = time.perf_counter()
        server.send(True)
        server.recv()
        return 1e3 * (time.perf_counter() - began)

    server.recv()
    usual, during = [], []
    command = [str(Path(sys.executable).with_name("ebbtide")), "why", str(pid), "--json"]
    for _ in range(ASKS):
        ends = time.monotonic() + QUIET_S
        while time.monotonic() < ends:
            usual.append(request_ms())
        with tempfile.TemporaryFile() as output:
            began, asking = time.monotonic(), subprocess.Popen(command, stdout=output)
            while asking.poll() is None:
                during.append(request_ms())
            output.seek(0)
            account = json.load(output)
        (card,) = account["cards"]
        kept_bytes = sum(it["kept_bytes"] for line in card["sites"] for it in line["kept_by"])
        share = kept_bytes / card["live_bytes"]
        print(f"{time.monotonic() - began:.1f} s, {share:.1%} has a holder", *account["notes"])
    for title, times in (("usually", usual), ("during why", during)):
        print(f"{title}: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms")
    server.send(False)


def serve() -> None:
    torch, transformers = import_module("torch"), import_module("transformers")
    client, own = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=send_requests, args=(client, os.getpid())).start()
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1408, num_hidden_layers=32, num_attention_heads=8
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    # Memory that no name of the program's leads to makes the search go through the libraries.
    vars(transformers.utils)["kept"] = torch.empty(1 << 24, device="cuda")
    own.send(None)
    while own.recv():
        values = model.lm_head.weight[:64]
        for _ in range(OPERATIONS):
            values = values.sin()
        own.send(values.sum().item())


if __name__ == "__main__":
    serve()
