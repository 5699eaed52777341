"""What the thread pool asks of the operating system: POSIX threads, or their likes on Windows."""

from monotensor.codegen.cpu.llvm.writer import NULL, Function, Operand

_STACK_BYTES = 2 << 20  # of a worker. Kernels keep their scratch there, and musl's default is 128 KB
_ATTRIBUTE_WORDS = 16  # more than any system's pthread_attr_t
_PIN_BY_ADDRESS = 5  # GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS
_RESERVE_ONLY = 0x10000  # STACK_SIZE_PARAM_IS_A_RESERVATION

# Each service's function under POSIX and under Windows. All give an int or nothing.
_SERVICES = {
    "process": ("getpid", "GetCurrentProcessId"),
    "yield": ("sched_yield", "SwitchToThread"),
    "make_lock": ("pthread_mutex_init", "InitializeSRWLock"),
    "lock": ("pthread_mutex_lock", "AcquireSRWLockExclusive"),
    "unlock": ("pthread_mutex_unlock", "ReleaseSRWLockExclusive"),
    "make_condition": ("pthread_cond_init", "InitializeConditionVariable"),
    "wait": ("pthread_cond_wait", "SleepConditionVariableSRW"),
    "wake_all": ("pthread_cond_broadcast", "WakeAllConditionVariable"),
}
_POSIX_THREADS = ("create", "detach", "attr_init", "attr_setstacksize", "attr_destroy")
POSIX = (*[name for name, _ in _SERVICES.values()], *[f"pthread_{name}" for name in _POSIX_THREADS])
KERNEL32 = (*[name for _, name in _SERVICES.values()], "CreateThread", "CloseHandle", "GetModuleHandleExW")


def ask(f: Function, service: str, *arguments: Operand) -> Operand:
    windows = f.module.target.system == "windows"
    if windows and service == "wait":
        arguments += (f.number(-1, "i32"), f.number(0, "i32"))  # for ever, and with the lock held exclusively
    if not windows and service.startswith("make"):
        arguments += (NULL,)  # no attributes
    return f.call("i32", _SERVICES[service][windows], *arguments)


def start_thread(f: Function, function: Operand, argument: Operand) -> None:
    """Run `function(argument)` on a thread that nobody joins. If none can be started, nothing happens."""
    word, size = f.module.word, f.number(_STACK_BYTES)
    if f.module.target.system == "windows":
        # The thread never ends, so FreeLibrary must leave its code in place.
        f.call("i32", "GetModuleHandleExW", f.number(_PIN_BY_ADDRESS, "i32"), function, f.stack("ptr"))
        handle = f.call("ptr", "CreateThread", NULL, size, function, argument, f.number(_RESERVE_ONLY, "i32"), NULL)
        with f.when(handle.differs(NULL)):
            f.call("i32", "CloseHandle", handle)
        return
    thread, attributes = f.stack(word), f.stack(word, _ATTRIBUTE_WORDS)
    f.call("i32", "pthread_attr_init", attributes)
    f.call("i32", "pthread_attr_setstacksize", attributes, size)
    with f.when(f.call("i32", "pthread_create", thread, attributes, function, argument).equals(0)):
        f.call("i32", "pthread_detach", f.load(word, thread))
    f.call("i32", "pthread_attr_destroy", attributes)
