"""An open model in native code: its mapped weights, its thread pool and its idle arenas."""

from __future__ import annotations

from relax.runtime.memory import ALIGNMENT
from relax_target_llvm.cores import MOST_THREADS
from relax_target_llvm.export.values import ARENA, MESSAGE_BYTES, MODEL, Context, Status
from relax_target_llvm.export.words import Function, Like, Module, Word
from relax_target_llvm.native import POOL_HEAD, POOL_RANGE

WEIGHTS, THREADS, _POOL, _WORKERS, _PROCESS, _IDLE = range(6)
_IDLE_ARENAS = 64
_CAPACITY = 7
"""The word of an arena that holds its size. It lies in the part for reports, which uses the first four."""
STAMP_BYTES = ALIGNMENT
"""The weights' file starts with a stamp that the code knows, so that another model's file is refused."""

_READ_ONLY, _FROM_END, _PROTECT_READ, _MAP_PRIVATE = 0, 2, 1, 2
_DARWIN_CPUS_ONLINE = 58


def pool(model: Word) -> Word:
    """The model's pool. A forked child has none of its threads, and works alone."""
    return model[_PROCESS].equals(model.f.c("getpid")).choose(model[_POOL], 0)


def _handles(model: Word) -> Word:
    return model[_POOL] + model[THREADS] * POOL_RANGE + POOL_HEAD


def _arena(f: Function) -> None:
    """The call's arena, with at least `size` bytes."""
    call, size = f.params
    with f.each(_IDLE_ARENAS) as index, f.when(call[ARENA].equals(0)):
        call[ARENA] = call[MODEL].exchange(index + _IDLE, 0)
    with f.when(call[ARENA]):
        with f.when(call[ARENA][_CAPACITY] >= size):
            f.give(call[ARENA])
        f.c("free", call.exchange(ARENA, 0))
    call[ARENA] = Context(f).allocate(size)
    call[ARENA][_CAPACITY] = size
    f.give(call[ARENA])


def put_arena_back(call: Word) -> None:
    f = call.f
    with f.each(_IDLE_ARENAS) as index, f.when(call[ARENA]):
        call[ARENA] = call[MODEL].exchange(index + _IDLE, call[ARENA])
    f.c("free", call[ARENA])


def _default_threads(f: Function, triple: str) -> Word:
    count = f.stack(1, 0)
    with f.when(setting := f.c("getenv", "RELAX_NUM_THREADS")):
        count[0] = f.c("atoi", setting)
    with f.when(count[0] <= 0):
        count[0] = f.c("sysconf", _DARWIN_CPUS_ONLINE) if "darwin" in triple else 0
        if "linux" in triple:
            mask = f.stack(MOST_THREADS // 64)
            found = f.c("sched_getaffinity", 0, MOST_THREADS // 8, mask).equals(0)
            with f.when(found), f.each(MOST_THREADS // 64) as index:
                count[0] += f.c("llvm.ctpop.i64", mask[index])
    return count[0]


def _open(f: Function, stamp: bytes, size: int, triple: str) -> None:
    path, asked, result, error = f.params

    def refuse(status: Status, message: str, *args: Like) -> None:
        with f.when(error):
            f.c("snprintf", error, MESSAGE_BYTES, message, *args)
        f.give(status)

    with f.when(path.equals(0) | result.equals(0) | (asked < 0) | (asked > MOST_THREADS)):
        refuse(Status.BAD_INPUT, f"a path, 0 to {MOST_THREADS} threads and a place for the model are needed")
    result[0] = 0
    with f.when((file := f.c("open", path, _READ_ONLY)) < 0):
        refuse(Status.BAD_WEIGHTS, "%s cannot be opened", path)
    with f.when((length := f.c("lseek", file, 0, _FROM_END)).differs(size)):
        f.c("close", file)
        refuse(
            Status.BAD_WEIGHTS, "%s has %lld bytes, but this model's weights have %lld", path, length, size
        )
    mapping = f.c("mmap", 0, size, _PROTECT_READ, _MAP_PRIVATE, file, 0)
    f.c("close", file)
    with f.when(mapping.equals(-1)):
        refuse(Status.NO_MEMORY, "%s cannot be mapped", path)
    with f.when(f.c("memcmp", mapping, stamp, len(stamp))):
        f.c("munmap", mapping, size)
        refuse(Status.BAD_WEIGHTS, "%s holds other weights than those that this code was exported with", path)

    wanted = asked.choose(asked, _default_threads(f, triple))
    threads = (wanted < 1).choose(1, (wanted > MOST_THREADS).choose(MOST_THREADS, wanted))
    head = 8 * (_IDLE + _IDLE_ARENAS) + POOL_RANGE  # with room to start the pool on a cache line
    model = f.c("calloc", 1, threads * (POOL_RANGE + 8) + (head + POOL_HEAD))
    with f.when(model.equals(0)):
        f.c("munmap", mapping, size)
        refuse(Status.NO_MEMORY, "the model does not fit in memory")
    model[WEIGHTS], model[THREADS], model[_PROCESS] = mapping + STAMP_BYTES, threads, f.c("getpid")
    with f.when(threads > 1):
        model[_POOL] = (model + head) & -POOL_RANGE
        model[_WORKERS] = f.c("relax_pool_start", model[_POOL], threads, _handles(model))
    result[0] = model


def _close(f: Function, size: int) -> None:
    (model,) = f.params
    with f.when(model):
        with f.when(pool(model)):
            f.c("relax_pool_stop", model[_POOL], model[_WORKERS], _handles(model))
        with f.each(_IDLE_ARENAS) as index:
            f.c("free", model[index + _IDLE])
        f.c("munmap", model[WEIGHTS] - STAMP_BYTES, size)
        f.c("free", model)


def define(module: Module, name: str, stamp: bytes, size: int, triple: str) -> list[str]:
    """Define the functions for a weights' file of `size` bytes, and give the names of the public ones."""
    _arena(module.function("arena", 2))
    _open(module.c_function(f"{name}_open", "i32 ptr i32 ptr ptr"), stamp, size, triple)
    _close(module.c_function(f"{name}_close", "void ptr"), size)
    return [f"{name}_open", f"{name}_close"]
