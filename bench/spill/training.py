"""Training with room to spare, and then again under limits that are below its peak."""

import gc
import math
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from typing import Any

from frameworks.torch_workloads import DEVICE, transformer

from .timing import GIB, Step, Stopwatch, median_ms, print_row

STEPS = 6
# The first step makes the optimiser's state, and the second the host pages.
FIRST_JUDGED = 3
# Attention's backward pass adds in no fixed order.
LOSS_TOLERANCE = 1e-3

# Trains from the same start each time, with a lap for each step, and gives the losses.
Train = Callable[[Stopwatch], list[float]]


def _run(train: Train, limit_bytes: int | None) -> tuple[list[Step], list[float]]:
    gc.collect()
    with import_module("ebbtide").limit(limit_bytes):
        watch = Stopwatch()
        return watch.steps, train(watch)


def _compare(title: str, train: Train, limits: Callable[[int], dict[int, float | None]]) -> None:
    """Given the peak, `limits` gives each limit with the most that a step may slow down."""
    steps, expected = _run(train, None)
    peak_bytes = import_module("ebbtide").stats().peak_live_bytes
    baseline_ms = median_ms(steps[FIRST_JUDGED - 1 :])
    for limit_bytes, target in limits(peak_bytes).items():
        steps, losses = _run(train, limit_bytes)
        where = f"peak {peak_bytes / GIB:.1f} GiB, {peak_bytes / limit_bytes:.2f} × the limit"
        print_row(f"{title}: {where}", baseline_ms, steps, FIRST_JUDGED, target)
        pairs = zip(losses, expected, strict=True)
        if not all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in pairs):
            sys.exit(f"the losses are {losses}, and were {expected} with no limit")


def gpt2_medium(batch: tuple[int, int] = (12, 1024)) -> None:
    torch = import_module("torch")
    sizes = {"n_layer": 24, "n_embd": 1024, "n_head": 16, "vocab_size": 50304}
    # As a tuned trainer has it: one kernel for GELU, and no dropout.
    lean = {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    lean |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)

    def train(watch: Stopwatch) -> list[float]:
        torch.manual_seed(0)
        model, losses = transformer("GPT2LMHeadModel", **sizes, **lean).train(), []
        tokens = torch.randint(model.config.vocab_size, batch, device=DEVICE)
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5)
        watch.start()
        for _ in range(STEPS):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.item())
            watch.lap()
        return losses

    _compare("GPT-2 medium", train, lambda peak: {int(peak / 1.15): 3.1, int(peak / 1.4): 4.9})


def fine_tune(width: int, layers: int, batch: tuple[int, int]) -> None:
    """Hugging Face's Trainer, with a Llama model."""
    torch, transformers = import_module("torch"), import_module("transformers")
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": width // 64}

    def train(watch: Stopwatch) -> list[float]:
        def end_step(*_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            watch.lap()

        torch.manual_seed(0)
        model = transformer("LlamaForCausalLM", use_cache=False, **sizes)
        samples = torch.randint(model.config.vocab_size, (STEPS * batch[0], batch[1]))
        clock = transformers.TrainerCallback()
        clock.on_step_begin, clock.on_step_end = lambda *_, **__: watch.start(), end_step
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=batch[0],
                max_steps=STEPS,
                bf16=True,
                report_to=[],
                save_strategy="no",
                disable_tqdm=True,
            )
            data = [{"input_ids": tokens, "labels": tokens} for tokens in samples]
            trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[clock])
            trainer.remove_callback(transformers.PrinterCallback)
            return [trainer.train().training_loss]

    title = f"Trainer, Llama of width {width}, batch {batch[0]}×{batch[1]}"
    _compare(title, train, lambda _: {12 * GIB: None})


def jax_network(width: int = 8192) -> None:
    jax, optax = import_module("jax"), import_module("optax")
    optimiser = optax.adam(1e-6)

    def loss_of(weights: Any, inputs: Any) -> Any:
        hidden = inputs
        for layer in weights:
            hidden += jax.nn.gelu(hidden @ layer)
        return (hidden**2).mean()

    def step(weights: Any, state: Any, inputs: Any) -> tuple[Any, Any, Any]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, inputs)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    jitted = jax.jit(step, donate_argnums=(0, 1))

    def train(watch: Stopwatch) -> list[float]:
        keys, losses = jax.random.split(jax.random.key(0), 9), []
        inputs, *weights = (jax.random.normal(key, (width, width)) / width**0.5 for key in keys)
        state = jax.block_until_ready(optimiser.init(weights))
        watch.start()
        for _ in range(STEPS):
            weights, state, loss = jax.block_until_ready(jitted(weights, state, inputs))
            losses.append(float(loss))
            watch.lap()
        return losses

    _compare("JAX, dense layers with Adam", train, lambda peak: {int(peak / 1.15): None})
