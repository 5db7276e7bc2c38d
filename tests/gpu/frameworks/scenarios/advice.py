"""Programs that run out of memory. Each is run again with its report's first advice."""

import contextlib
import gc
import io
import sys
import tempfile
import threading

import numpy as np
import torch
import transformers

import ebbtide

from . import MIB, share
from .libraries import load

WORDS = 32_000


def prepare():
    _fine_tune({}, layers=1, batch=1, length=16)


def _llama(layers):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=WORDS, **sizes)
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config)


def _fine_tune(steps, layers, batch, length):
    if "smaller_batch" in steps:
        batch = max(batch // 8, 1)
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=batch,
        max_steps=2,
        bf16=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **({"optim": "adafactor"} if "lighter_optimizer" in steps else {}),
    )
    samples = [{"input_ids": it, "labels": it} for it in torch.randint(WORDS, (2 * batch, length))]
    model = _llama(layers)
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train()


def optimizer_state(steps):
    """The weights take 1.8 GiB."""
    _fine_tune(steps, layers=32, batch=1, length=128)


def activations(steps):
    _fine_tune(steps, layers=8, batch=32, length=512)


def generation(steps):
    """Each token adds 32 MiB to the cache."""
    tokens = 80 if "fewer_tokens" in steps else 400
    prompts = torch.ones(512, 1, dtype=torch.long, device="cuda")
    _llama(8).generate(prompts, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)


def second_upload(steps):
    cuda = load("numba").cuda
    device_arr = cuda.to_device(np.zeros(share(0.45), "u1"))
    if steps.get("delete") == "device_arr":
        del device_arr
    device_arr = cuda.to_device(np.zeros(share(0.6), "u1"))
    return device_arr.size


def _empty(fraction):
    return torch.empty(share(fraction), dtype=torch.uint8, device="cuda")


def retry(steps):
    def step(fraction):
        inputs = _empty(fraction)
        return inputs, _empty(fraction)

    try:
        step(0.6)
    except torch.OutOfMemoryError:
        if "leave_except" not in steps:
            step(0.3)
    step(0.3)


def kept_slice(steps):
    head = _empty(0.6)[:256]
    if steps.get("copy") == "head":
        head = head.clone()
    return _empty(0.6), head


def kept_losses(steps):
    weight, losses = torch.ones(16 * MIB, device="cuda", requires_grad=True), []
    for _ in range(200):
        loss = (weight * 2).sin().sum()
        losses.append(loss.detach() if steps.get("detach") == "losses" else loss)


def follow(name):
    """It fails on a thread, whose end gets the report that the program's would."""
    program = globals()[name]
    thread = threading.Thread(target=program, args=({},))
    with contextlib.redirect_stderr(io.StringIO()) as report:
        thread.start()
        thread.join()
    print(report.getvalue(), file=sys.stderr)
    assert "ebbtide: out of memory" in report.getvalue()
    gc.collect()
    steps = {step["action"]: step["name"] for step in ebbtide.why()["remedies"][0]["steps"]}
    program(steps)
    return {"actions": sorted(steps)}


def roles():
    model = _llama(4)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(WORDS, (4, 256), device="cuda")
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    before_bytes = torch.cuda.memory_allocated()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    states = [each for state in optimizer.state.values() for each in state.values() if each.is_cuda]
    own = {
        "parameters_bytes": sum(each.nbytes for each in model.parameters()),
        "gradients_bytes": sum(each.grad.nbytes for each in model.parameters()),
        "optimizer_state_bytes": sum(each.nbytes for each in states),
        "saved_activations_bytes": torch.cuda.memory_allocated() - before_bytes,
    }
    found = ebbtide.why()["cards"][0]["roles"]
    del loss
    return {"own": own, "roles": found}


def drop_a_model():
    gc.disable()
    try:
        model = _llama(4)
        model.itself = [model]
        size_bytes = sum(each.nbytes for each in model.parameters())
        del model
        kept = [each for line in ebbtide.why()["cards"][0]["sites"] for each in line["kept_by"]]
    finally:
        gc.enable()
    return {"share": sum(it["kept_bytes"] for it in kept if it["kind"] == "cycle") / size_bytes}
