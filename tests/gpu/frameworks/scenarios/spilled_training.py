"""GPT-2 with AdamW, under limits that are below its peak."""

import torch
import transformers

DEVICE = "cuda"
SETTINGS = {"attn_implementation": "eager", "use_cache": False}
BATCH = (2, 512)
STEPS = 4


def _losses(steps):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SETTINGS)).train()
        tokens = torch.randint(model.config.vocab_size, BATCH)
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(steps):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def prepare():
    torch.use_deterministic_algorithms(True, warn_only=True)
    _losses(1)


def train(excess):
    """The peak is this many times the limit."""
    import ebbtide

    torch.cuda.reset_peak_memory_stats()
    expected = _losses(STEPS)
    before_bytes = ebbtide.stats().moved_out_bytes
    with ebbtide.limit(int(torch.cuda.max_memory_allocated() / excess)):
        found = _losses(STEPS)
    moved_bytes = ebbtide.stats().moved_out_bytes - before_bytes
    return {"expected": expected, "found": found, "moved_bytes": moved_bytes}
