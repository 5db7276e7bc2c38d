"""CUDA graphs, with idle seconds during their capture and between their replays."""

import time

from . import GIB, IDLE_S, MIB
from .libraries import load, word
from .order import install_statement

NBYTES = 32 * MIB


def capture(name, pause_s, midway=""):
    """Returns `replay(byte)`, which doubles an input of such bytes and adds 1 to each.

    The statement `midway` runs during the capture, before its pause.
    """

    def pause():
        exec(midway, {})
        time.sleep(pause_s)

    return {"cupy": _cupy_graph, "torch": _torch_graph}[name](load(name), pause)


def replay_with_a_pause(name, replay):
    library = load(name)
    right = [library.intact(replay(1), 3)]
    time.sleep(IDLE_S)
    bystanders = [library.take(NBYTES, 9) for _ in range(4)]
    right.append(library.intact(replay(2), 5))
    return {"right": right, "bystanders_intact": all(library.intact(b, 9) for b in bystanders)}


def capture_and_replay(name):
    return replay_with_a_pause(name, capture(name, IDLE_S))


def install_during_a_capture(name):
    return replay_with_a_pause(name, capture(name, IDLE_S, install_statement()))


def replay_after_dropping_the_input(name):
    """The input is large, so that no other block shares its pages."""
    library = load(name)
    source, result = library.take(GIB // 4, 1), library.take(NBYTES, 0)
    start = len(source) // 2

    def add():
        module = getattr(library, name)
        module.add(source[start : start + len(result)], word(1), out=result)

    add()
    replay = {"cupy": _cupy_replayer, "torch": _torch_replayer}[name](library, add)
    result[:] = 0
    source = None
    time.sleep(IDLE_S)
    replay()
    return {"right": library.intact(result, 2)}


def replay_after_dropping_what_a_table_points_to(name):
    """The graph is given only the table. CuPy compiles the kernel, whoever owns the arrays."""
    library, cupy = load(name), load("cupy").cupy
    source, result = library.take(GIB // 4, 1), library.take(NBYTES, 0)
    fetch = cupy.RawKernel(
        """extern "C" __global__ void fetch(const unsigned char **table, unsigned char *result) {
            size_t at = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
            result[at] = table[0][at];
        }""",
        "fetch",
    )
    pointers = [cupy.asarray(it).data.ptr for it in (source[len(source) // 2 :], result)]
    table = cupy.array(pointers[:1], dtype="u8")
    arguments = table, cupy.uint64(pointers[1])
    fetch.compile()
    cupy.cuda.Device().synchronize()
    replay = _cupy_replayer(load("cupy"), lambda: fetch((NBYTES // 256,), (256,), arguments))
    source = None
    time.sleep(IDLE_S)
    replay()
    return {"right": library.intact(result, 1)}


def _cupy_replayer(library, work):
    stream = library.cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        work()
        captured = stream.end_capture()
    return lambda: (captured.launch(stream), stream.synchronize())


def _torch_replayer(library, work):
    cuda = library.torch.cuda
    with cuda.graph(captured := cuda.CUDAGraph()):
        work()
    return lambda: (captured.replay(), cuda.synchronize())


def _cupy_graph(library, pause):
    cupy = library.cupy
    stream = cupy.cuda.Stream(non_blocking=True)
    source, result = library.take(NBYTES), library.take(NBYTES)
    cupy.add(source * 2, word(1), out=result)
    # This gives a give-back something to do during the capture.
    library.take(GIB // 4)
    with stream:
        stream.begin_capture()
        doubled = source * 2
        pause()
        cupy.add(doubled, word(1), out=result)
        del doubled
        captured = stream.end_capture()

    def replay(byte):
        with stream:
            source.fill(word(byte))
            captured.launch(stream)
        stream.synchronize()
        return result

    return replay


def _torch_graph(library, pause):
    torch = library.torch
    source, captured = library.take(NBYTES), torch.cuda.CUDAGraph()
    assert library.intact(source * 2 + word(1), 3)
    # `torch.cuda.graph` would empty the cache first, and leave a give-back nothing to do.
    library.take(GIB // 4)
    with torch.cuda.stream(torch.cuda.Stream()):
        captured.capture_begin()
        doubled = source * 2
        pause()
        result = doubled + word(1)
        del doubled
        captured.capture_end()
    torch.cuda.synchronize()

    def replay(byte):
        source.fill_(word(byte))
        captured.replay()
        return result

    return replay
