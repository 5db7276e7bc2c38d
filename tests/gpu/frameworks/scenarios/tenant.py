"""One of several processes on a card. It answers each line of its input with a number."""

import ctypes
import sys

from . import MIB, libraries

arrays = []


def warm_up(library):
    library.warm_up()
    return 0


def try_context(_):
    """The driver's status."""
    driver = ctypes.CDLL("libcuda.so.1")
    if status := driver.cuInit(0):
        print(f"cuInit itself failed with error {status}", file=sys.stderr)
    return status or driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


def take(library, mib, count=1):
    """Whether it got that many arrays of that size."""
    for _ in range(count):
        if (array := library.try_take(mib * MIB)) is None:
            return False
        arrays.append(array)
    return True


def fill(library, most_mib, least_mib):
    """How many MiB it got."""
    taken = library.take_all(most_mib, least_mib)
    arrays.extend(taken)
    return sum(array.nbytes for array in taken) // MIB


def intact(library):
    return all(library.intact(array, 1) for array in arrays[:1] + arrays[-1:])


def drop(_):
    arrays.clear()
    return 0


def main():
    library = None if sys.argv[1] == "none" else libraries.load(sys.argv[1])
    orders = {order.__name__: order for order in (warm_up, try_context, take, fill, intact, drop)}
    for line in sys.stdin:
        name, *numbers = line.split()
        print(int(orders[name](library, *map(int, numbers))), flush=True)


if __name__ == "__main__":
    main()
