"""The native thread pool, on the system's threads.

    int32 pool_run(word* ticket, int32 (*kernel)(void*, word, word), void* arguments, word tasks, threads, chunks)

A job's tasks are cut into one share for each thread, and each share into chunks. A thread takes the chunks of its own
share first, which keeps the same data in the same cache from call to call, and then helps with the others. So a job
never waits for a worker that is asleep, or that could not be started. Taking a chunk is what entitles a thread to
read the job: the job cannot end, and so cannot be replaced, while a chunk is out.

One call owns the pool at a time, from its first job to its end; any other runs on its own thread. The ticket starts
as 0, and becomes a refusal or the address of the lock, which the call then clears. The lock holds the owner's process
id, so after a fork it reads as free, and the workers, which are gone, are started again.
"""

from monotensor.codegen.cpu.llvm.float_mode import float_mode
from monotensor.codegen.cpu.llvm.system import ask, start_thread
from monotensor.codegen.cpu.llvm.writer import NULL, Function, Module, Operand
from monotensor.runtime.abi import POOL_RUN
from monotensor.runtime.threads import MOST_THREADS

_DENIED = 1
_CHUNKS = 8  # in a share, at most: more evens out the threads' finishing times, and costs an atomic operation each
_PATIENCE = 500  # pauses, about 10 µs, after which a waiting thread offers its core to any other that shares it
_SPINS = 20 * _PATIENCE  # pauses before a worker sleeps: longer than most gaps between jobs
_LINE = 16  # words between values that different threads write: two cache lines, since neighbours are fetched too

_LOCK, _PROCESS, _STARTED = range(3)
_DONE, _STATUS = range(_LINE, _LINE + 2)  # chunks that workers have finished, in all jobs so far
_MUTEX, _WAKE_UP = 2 * _LINE, 3 * _LINE
# Of share 0; the others follow, a line apart. Each has the job beside its count, so that one fetch brings both.
_REMAINING, _KERNEL, _ARGUMENTS, _TASKS, _SHARES, _PER_SHARE = range(4 * _LINE, 4 * _LINE + 6)
_ASLEEP = 4 * _LINE + _LINE // 2  # which seldom changes, so the caller keeps it in its cache


class _Memory:
    """The pool's words, as one function sees them. Every access is sequentially consistent unless it says otherwise."""

    def __init__(self, f: Function, base: Operand) -> None:
        self.f, self.base, self.word = f, base, f.module.word
        self.align = f"align {f.module.target.index_bits // 8}"

    def at(self, field: int, share: Operand | None = None) -> Operand:
        return self.f.at(self.base, field if share is None else share * _LINE + field)

    def get(self, field: int, share: Operand | None = None) -> Operand:
        return self.f.let(self.word, f"load atomic {self.word}, {self.at(field, share)} seq_cst, {self.align}")

    def pointer(self, field: int, share: Operand) -> Operand:
        return self.f.cast("inttoptr", self.get(field, share), "ptr")

    def set(self, field: int, value: Operand | int, share: Operand | None = None, order: str = "release") -> None:
        word = self.f.number(value) if isinstance(value, int) else self.f.cast("ptrtoint", value, self.word)
        self.f.do(f"store atomic {word}, {self.at(field, share)} {order}, {self.align}")

    def update(self, how: str, field: int, value: Operand) -> None:
        self.f.let(self.word, f"atomicrmw {how} {self.at(field)}, {value} seq_cst")

    def swap(self, field: int, old: Operand, new: Operand, share: Operand | None = None) -> Operand:
        pair = self.f.let(f"{{{self.word}, i1}}", f"cmpxchg {self.at(field, share)}, {old}, {new} seq_cst seq_cst")
        return self.f.let("i1", f"extractvalue {pair}, 1")

    def ask(self, service: str, *fields: int) -> None:
        ask(self.f, service, *map(self.at, fields))


def _pause(f: Function) -> None:
    if f.module.target.is_x86:
        f.call("void", "llvm.x86.sse2.pause")
    elif f.module.target.triple.startswith(("aarch64", "arm64")):  # `yield` takes no time there, and a barrier does
        f.call("void", "llvm.aarch64.isb", f.number(15, "i32"))


def render_pool(module: Module, prefix: str = "") -> None:
    base = module.data("pool", f"internal global [{(4 + MOST_THREADS) * _LINE} x {module.word}] zeroinitializer")
    _drain(_Memory(module.function("pool.drain", module.word, [module.word]), base))
    _worker(_Memory(module.function("pool.worker", "ptr", ["ptr"]), base))
    _claim(_Memory(module.function("pool.claim", module.word, []), base))
    parameters = ["ptr", "ptr", "ptr", *[module.word] * 3]
    _run(_Memory(module.function(prefix + POOL_RUN, "i32", parameters, exported=True), base))


def release_pool(f: Function, ticket: Operand) -> None:
    """End a call: clear the lock, if the call came to own the pool."""
    held = f.load(f.module.word, ticket)
    with f.when(held.differs(0) & held.differs(_DENIED)):
        _Memory(f, f.cast("inttoptr", held, "ptr")).set(0, 0)


def _drain(pool: _Memory) -> None:
    """Take chunks, starting with this thread's own share, until there are none. The caller is given its count."""
    f, (me,) = pool.f, pool.f.arguments
    shares, finished = pool.get(_SHARES, me), f.array([f.number(0)])
    for line in (0, 64):  # while the first chunk is being taken
        arguments = f.at(pool.pointer(_ARGUMENTS, me), line, "i8")
        f.call("void", "llvm.prefetch.p0", arguments, *[f.number(flag, "i32") for flag in (0, 3, 1)])
    with f.loop(f.number(0), shares) as turn:
        share = (me + turn) % shares
        with f.forever() as empty:
            left = pool.get(_REMAINING, share)
            f.leave_unless(left > 0, empty)
            with f.when(pool.swap(_REMAINING, left, left - 1, share)):
                per_share, tasks = pool.get(_PER_SHARE, share), pool.get(_TASKS, share)
                chunk, chunks = (share + 1) * per_share - left, pool.get(_SHARES, share) * per_share
                # tasks * n / chunks, without a product that would overflow 32 bits. It is rounded up, so that an odd
                # task goes to the caller, which starts first.
                first, stop = (
                    tasks // chunks * n + (tasks % chunks * n + chunks - 1) // chunks for n in (chunk, chunk + 1)
                )
                status = f.call("i32", pool.pointer(_KERNEL, share), pool.pointer(_ARGUMENTS, share), first, stop)
                with f.when(status.differs(0)):
                    pool.update("or", _STATUS, f.cast("zext", status, pool.word))
                f.store(f.load(pool.word, finished) + 1, finished)
        count = f.load(pool.word, finished)
        with f.when(me.differs(0) & (count > 0)):
            pool.update("add", _DONE, count)
            f.store(f.number(0), finished)
    f.ret(f.load(pool.word, finished))


def _worker(pool: _Memory) -> None:
    f = pool.f
    me = f.cast("ptrtoint", f.arguments[0], pool.word)
    with float_mode(f), f.forever():
        again = f.label()
        with f.loop(f.number(0), f.number(_SPINS)) as spin:
            with f.when(pool.get(_REMAINING, me) > 0):
                f.call(pool.word, "pool.drain", me)
                f.jump(again)
            # A worker that was woken on the caller's core stays runnable this way, until the scheduler moves it.
            with f.when((spin % _PATIENCE).equals(_PATIENCE - 1)):
                ask(f, "yield")
            _pause(f)
        # The worker raises its flag and then looks for work; the caller posts work and then looks at the flag.
        pool.ask("lock", _MUTEX)
        pool.set(_ASLEEP, 1, me, "seq_cst")
        with f.forever() as awake:
            f.leave_unless(pool.get(_ASLEEP, me).differs(0) & pool.get(_REMAINING, me).equals(0), awake)
            pool.ask("wait", _WAKE_UP, _MUTEX)
        pool.set(_ASLEEP, 0, me)
        pool.ask("unlock", _MUTEX)
        f.begin(again)
    f.ret(NULL)


def _claim(pool: _Memory) -> None:
    """The ticket of a call that asks for the pool."""
    f = pool.f
    process, owner = f.cast("zext", ask(f, "process"), pool.word), pool.get(_LOCK)
    with f.when(owner.equals(process)):
        f.ret(f.number(_DENIED))
    with f.when(pool.swap(_LOCK, owner, process).equals(0)):
        f.ret(f.number(_DENIED))
    with f.when(pool.get(_PROCESS).differs(process)):
        with f.loop(f.number(0), f.number(MOST_THREADS)) as share:
            pool.set(_REMAINING, 0, share)
            pool.set(_ASLEEP, 0, share)
        pool.ask("make_lock", _MUTEX)
        pool.ask("make_condition", _WAKE_UP)
        pool.set(_STARTED, 1)
        pool.set(_PROCESS, process)
    f.ret(f.cast("ptrtoint", pool.at(_LOCK), pool.word))


def _run(pool: _Memory) -> None:
    f, (ticket, kernel, arguments, tasks, threads, chunks) = pool.f, pool.f.arguments
    with f.when(f.load(pool.word, ticket).equals(0)):
        f.store(f.call(pool.word, "pool.claim"), ticket)
    with f.when(f.load(pool.word, ticket).equals(_DENIED)):
        f.ret(f.call("i32", kernel, arguments, f.number(0), tasks))

    with f.loop(pool.get(_STARTED), threads) as share:
        start_thread(f, Operand("ptr", "@pool.worker"), f.cast("inttoptr", share, "ptr"))
        pool.set(_STARTED, share + 1)

    per_share = f.least((tasks + threads - 1) // threads, f.least(chunks, f.number(_CHUNKS)))
    job = {_KERNEL: kernel, _ARGUMENTS: arguments, _TASKS: tasks, _SHARES: threads, _PER_SHARE: per_share}
    before = pool.get(_DONE)
    with f.when(pool.get(_STATUS).differs(0)):
        pool.set(_STATUS, 0)
    with f.loop(f.number(0), threads) as share:
        for field, value in (job | {_REMAINING: per_share}).items():
            pool.set(field, value, share)
    f.do("fence seq_cst")
    sleepers = f.array([f.number(0)])
    with f.loop(f.number(1), threads) as share:
        f.store(f.load(pool.word, sleepers) | pool.get(_ASLEEP, share), sleepers)
    with f.when(f.load(pool.word, sleepers).differs(0)):
        pool.ask("lock", _MUTEX)
        with f.loop(f.number(1), threads) as share:
            pool.set(_ASLEEP, 0, share)
        pool.ask("wake_all", _WAKE_UP)
        pool.ask("unlock", _MUTEX)

    goal = before + threads * per_share - f.call(pool.word, "pool.drain", f.number(0))
    with f.forever():
        with f.loop(f.number(0), f.number(_PATIENCE)):
            with f.when(pool.get(_DONE).equals(goal)):
                f.ret(f.cast("trunc", pool.get(_STATUS), "i32"))
            _pause(f)
        ask(f, "yield")
