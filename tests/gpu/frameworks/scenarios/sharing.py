"""Memory that crosses from one library or process to another."""

import contextlib
import time

from . import IDLE_S, MIB
from .libraries import load

NBYTES = 16 * MIB
WORKERS_S = 50


@contextlib.contextmanager
def one_rank_group():
    group = load("torch").torch.distributed
    group.init_process_group("nccl", store=group.HashStore(), rank=0, world_size=1)
    try:
        yield group
    finally:
        group.destroy_process_group()


def nccl():
    library = load("torch")
    with one_rank_group() as group:
        right = []
        for byte, pause_s in ((1, IDLE_S), (2, 0)):
            source, gathered = library.take(NBYTES, byte), library.take(NBYTES, 0)
            group.all_reduce(source)
            group.all_gather_into_tensor(gathered, source)
            right.append(library.intact(gathered, byte))
            del source, gathered
            time.sleep(pause_s)
    return {"right": all(right)}


def dlpack(producer, consumer):
    import ebbtide

    # From here on, only the consumer keeps the memory alive.
    view = load(consumer).from_dlpack(load(producer).take(NBYTES, 1))
    ebbtide.trim()
    later = load(producer).take(NBYTES, 2)
    return {"right": load(consumer).intact(view, 1) and load(producer).intact(later, 2)}


def loader(start_method):
    library = load("torch")
    torch, data = library.torch, library.torch.utils.data
    live = library.take(NBYTES, 1)
    batches = data.DataLoader(
        data.TensorDataset(torch.arange(1024)),
        batch_size=64,
        num_workers=2,
        pin_memory=True,
        timeout=WORKERS_S,
        multiprocessing_context=start_method,
    )
    total = sum(int(batch.cuda(non_blocking=True).sum()) for (batch,) in batches)
    return {"right": total == sum(range(1024)) and library.intact(live, 1)}
