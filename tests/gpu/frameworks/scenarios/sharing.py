"""Memory that crosses from one library or process to another."""

import contextlib
import faulthandler
import json
import multiprocessing
import subprocess
import sys
import time

from . import IDLE_S, MIB, PROMISED_S, quiet
from .libraries import load

NBYTES = 16 * MIB
CHILD_S = 50


def _child(function, arguments, answer):
    faulthandler.dump_traceback_later(CHILD_S, exit=True)
    answer.send(function(*arguments))


def _spawn(function, *arguments):
    context = multiprocessing.get_context("spawn")
    answers, answer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(function, arguments, answer), daemon=True)
    child.start()
    answer.close()
    result = answers.recv()
    child.join()
    assert child.exitcode == 0, f"the child ended with status {child.exitcode}"
    return result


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
        timeout=CHILD_S,
        multiprocessing_context=start_method,
    )
    total = sum(int(batch.cuda(non_blocking=True).sum()) for (batch,) in batches)
    return {"right": total == sum(range(1024)) and library.intact(live, 1)}


def drop_in_each(names):
    """Never imports ebbtide. How soon memory returns is for the tests that get a calm card."""
    for name in names:
        load(name).take(MIB)
    figures = {}
    for name in names:
        # What is still going back must not count in the next one's baseline.
        time.sleep(PROMISED_S)
        figures[name] = quiet.drop(name, within_s=10)
    return figures


def child_process(how, *names):
    if how == "spawn":
        return _spawn(drop_in_each, names)
    program = (
        f"import faulthandler, json; faulthandler.dump_traceback_later({CHILD_S}, exit=True)\n"
        f"from {__name__} import drop_in_each; print(json.dumps(drop_in_each({names})))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    return json.loads(output.splitlines()[-1])
