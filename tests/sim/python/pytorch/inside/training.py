"""Models that need no matrix product, which the simulated card lacks, and a way to get advice."""

import contextlib
import io

from kit import MIB, gc, on_a_thread, torch

import ebbtide


class Layer(torch.nn.Module):
    """It saves two tensors of its input's size."""

    def __init__(self, nbytes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(nbytes // 4, device="cuda"))

    def forward(self, values):
        return (values * self.weight[0]).sin()


class Model(torch.nn.Module):
    def __init__(self, mib, layers=20):
        super().__init__()
        self.layers = torch.nn.Sequential(*(Layer(mib * MIB // layers) for _ in range(layers)))
        self.checkpointed = False

    def forward(self, values):
        if self.checkpointed:
            from torch.utils.checkpoint import checkpoint_sequential

            return checkpoint_sequential(self.layers, 5, values, use_reentrant=False)
        return self.layers(values)


def batch(mib):
    return torch.empty(mib * MIB // 4, device="cuda")


def advice_for(work):
    """The report of a thread that runs out of memory, and each remedy's steps as tuples."""
    text = io.StringIO()
    with contextlib.redirect_stderr(text), contextlib.suppress(IndexError):
        on_a_thread(work)
    gc.collect()
    _, found, report = text.getvalue().partition("ebbtide: out of memory")
    assert found and "failed with" not in report, text.getvalue()
    return report, [
        [tuple(filter(None, (it["action"], it["name"], it["size_bytes"]))) for it in way["steps"]]
        for way in ebbtide.why()["remedies"]
    ]
