"""PyTorch programs, on randomly initialised models. Each imports only once it is set up."""

import random
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

from .program import Program

DEVICE = "cuda"
# Of one run of a program with varying shapes.
STEPS = 24


@cache
def _torch() -> Any:
    torch = import_module("torch")
    torch.manual_seed(0)
    # It builds a plan for each new shape, which would take longer than all the timed runs.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch


def _shapes(*ranges: range) -> list[tuple[int, ...]]:
    """A size from each range for each step, the same in every process."""
    chance = random.Random(0)
    return [tuple(map(chance.choice, ranges)) for _ in range(STEPS)]


def transformer(architecture: str, **settings: Any) -> Any:
    model = getattr(import_module("transformers"), architecture)
    with _torch().device(DEVICE):
        return model(model.config_class(**settings))


def _tokens(model: Any, *shape: int) -> Any:
    return _torch().randint(model.config.vocab_size, shape, device=DEVICE)


def _training(model: Any, loss_of: Callable[..., Any], shapes: Sequence[Sequence[int]]) -> Program:
    torch = _torch()
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-5)

    def step(shape: Sequence[int]) -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(*shape)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        loss.item()

    return Program([partial(step, shape) for shape in shapes], len(shapes))


def _gpt2_training(shapes: Sequence[Sequence[int]]) -> Program:
    model = transformer("GPT2LMHeadModel")

    def loss_of(*shape: int) -> Any:
        tokens = _tokens(model, *shape)
        return model(input_ids=tokens, labels=tokens).loss

    return _training(model, loss_of, shapes)


def gpt2_train() -> Program:
    return _gpt2_training([(8, length) for (length,) in _shapes(range(128, 1025))])


def image_model() -> Program:
    torch, batch = _torch(), 64
    model = import_module("torchvision.models").resnet50()
    model.to(DEVICE, memory_format=torch.channels_last)

    def loss_of(side: int) -> Any:
        images = torch.randn(batch, side, side, 3, device=DEVICE).permute(0, 3, 1, 2)
        labels = torch.randint(1000, (batch,), device=DEVICE)
        return torch.nn.functional.cross_entropy(model(images), labels)

    return _training(model, loss_of, _shapes(range(160, 353, 32)))


def graph_network() -> Program:
    torch, width, classes = _torch(), 256, 32
    network = import_module("torch_geometric.nn").GAT
    model = network(width, width, num_layers=3, out_channels=classes, heads=4).to(DEVICE)

    def loss_of(nodes: int, degree: int) -> Any:
        features = torch.randn(nodes, width, device=DEVICE)
        edges = torch.randint(nodes, (2, nodes * degree), device=DEVICE)
        labels = torch.randint(classes, (nodes,), device=DEVICE)
        return torch.nn.functional.cross_entropy(model(features, edges), labels)

    return _training(model, loss_of, _shapes(range(20_000, 100_000), range(6, 17)))


def encoder_decoder() -> Program:
    model, batch = transformer("T5ForConditionalGeneration", decoder_start_token_id=0), 24

    def loss_of(source: int, target: int) -> Any:
        inputs, labels = _tokens(model, batch, source), _tokens(model, batch, target)
        return model(input_ids=inputs, labels=labels).loss

    return _training(model, loss_of, _shapes(range(128, 513), range(32, 193)))


def four_streams() -> Program:
    """One thread serves BERT, each batch on the next stream, and reads each answer."""
    return _serving(reads_each=True)


def four_streams_at_once() -> Program:
    """It queues a batch on each stream, and then waits for all.

    The host runs ahead, so the GPU uses up to four batches' tensors while one batch's are live.
    """
    return _serving(reads_each=False)


def _serving(reads_each: bool) -> Program:
    torch = _torch()
    model = transformer("BertForMaskedLM").to(torch.bfloat16).eval()
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def serve(sizes: Sequence[int]) -> None:
        for stream, batch, length in zip(streams, sizes[::2], sizes[1::2], strict=True):
            with torch.no_grad(), torch.cuda.stream(stream):
                answer = model(input_ids=_tokens(model, batch, length)).logits.argmax(-1)
                if reads_each:
                    answer.cpu()
        torch.cuda.synchronize()

    shapes = _shapes(*[range(8, 65), range(64, 513)] * len(streams))
    return Program([partial(serve, sizes) for sizes in shapes], len(shapes))


# The variants in one process must differ in nothing but the allocator, so they share a model.
@cache
def short_steps() -> Program:
    return _gpt2_training([(2, 128)] * 8)


@cache
def _generator() -> Any:
    return transformer("GPT2LMHeadModel").to(_torch().bfloat16).eval()


def generate() -> Program:
    """Greedy decoding with a growing cache. A slice is one token, and the first is the prompt."""
    torch, model, tokens = _torch(), _generator(), 32
    prompts = _tokens(model, 16, 128)
    inputs, past = prompts, None

    def token(number: int) -> None:
        nonlocal inputs, past
        if number == 0:
            inputs, past = prompts, None
        with torch.no_grad():
            output = model(input_ids=inputs, past_key_values=past, use_cache=True)
        inputs, past = output.logits[:, -1:].argmax(-1), output.past_key_values
        inputs.tolist()

    return Program([partial(token, number) for number in range(tokens)], tokens)


def request() -> Program:
    """A short answer, so that taking memory again is a large part of it. Only the model stays."""

    def serve() -> None:
        for token in generate().slices[:4]:
            token()

    _generator()
    return Program([serve], 1)


def slow_steps() -> Program:
    """The host queues a step at once, then allocates nothing until it is done: 3 s on an H100."""
    torch, width = _torch(), 8192
    nn = torch.nn
    layers = [m for _ in range(4) for m in (nn.Linear(width, width, device=DEVICE), nn.GELU())]
    model = nn.Sequential(*layers)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch = torch.randn(width, width, device=DEVICE)

    def step(micro_batches: int = 1) -> None:
        for _ in range(micro_batches):
            loss = (model(batch) - batch).square().mean()
            loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        loss.item()

    def run() -> None:
        step(12)
        # Memory that went back during a long step is paid for at the start of the next.
        step()

    return Program([run], 1, warm_up=step)


def memory_figures() -> dict[str, int]:
    statistics = _torch().cuda.memory_stats()
    return {
        "peak_live_bytes": statistics["requested_bytes.all.peak"],
        "reserved_bytes": statistics["reserved_bytes.all.current"],
    }


def tensors_are_pooled() -> bool:
    def pooled_bytes() -> int:
        statistics = import_module("ebbtide").stats()
        return int(statistics.live_bytes - statistics.forwarded_bytes)

    before_bytes = pooled_bytes()
    probe = _torch().empty(1 << 20, device=DEVICE)
    return bool(pooled_bytes() - before_bytes >= probe.nbytes)
