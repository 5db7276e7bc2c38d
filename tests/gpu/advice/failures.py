"""usage: failures.py follow PROGRAM | roles

Programs that run out of 6 GiB. Each is run again with its report's first advice.
"""

import contextlib
import gc
import io
import json
import sys
import tempfile
import threading

import numpy as np
import torch

import ebbtide

MIB = 1 << 20
WORDS = 32_000


def _share(fraction):
    return int(fraction * 6144) * MIB


def _llama(layers):
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=WORDS, **sizes)
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config)


def _fine_tune(steps, layers, batch, length):
    import transformers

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
    _fine_tune(steps, layers=32, batch=2, length=128)


def activations(steps):
    _fine_tune(steps, layers=8, batch=32, length=512)


def _fit(steps, layers, batch, length):
    """Lightning runs its passes inside the optimiser's step, and leaves the card at an error."""
    import pytorch_lightning

    class Language(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = _llama(layers)

        def training_step(self, tokens, index):
            return self.model(tokens, labels=tokens).loss

        def configure_optimizers(self):
            kind = torch.optim.Adafactor if "lighter_optimizer" in steps else torch.optim.AdamW
            return kind(self.parameters())

    batch = 2 if "smaller_batch" in steps else batch
    loader = torch.utils.data.DataLoader(torch.randint(WORDS, (2 * batch, length)), batch)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pytorch_lightning.Trainer(accelerator="gpu", devices=1, max_epochs=1, **quiet)
    trainer.fit(Language(), loader)


def lightning_optimizer_state(steps):
    _fit(steps, layers=32, batch=2, length=64)


def lightning_activations(steps):
    _fit(steps, layers=8, batch=32, length=512)


def generation(steps):
    """Each token adds 32 MiB to the cache."""
    tokens = 80 if "fewer_tokens" in steps else 400
    prompts = torch.ones(512, 1, dtype=torch.long, device="cuda")
    _llama(8).generate(prompts, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)


def second_upload(steps):
    from numba import cuda

    device_arr = cuda.to_device(np.zeros(_share(0.45), "u1"))
    if steps.get("delete") == "device_arr":
        del device_arr
    device_arr = cuda.to_device(np.zeros(_share(0.6), "u1"))
    return device_arr.size


def _empty(fraction):
    return torch.empty(_share(fraction), dtype=torch.uint8, device="cuda")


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
    return sorted(steps)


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
    return {"own": own, "roles": found, "cycle_bytes": _dropped_as_a_cycle()}


def _dropped_as_a_cycle():
    gc.disable()
    model = _llama(4)
    model.itself = [model]
    del model
    kept = [each for line in ebbtide.why()["cards"][0]["sites"] for each in line["kept_by"]]
    return sum(each["kept_bytes"] for each in kept if each["kind"] == "cycle")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
