/* Answers the calls of emulation.py, under qemu-user and without a C library.
 * It goes after generated text that defines CAPABILITIES, `image`, `request` and `call`.
 */

#if defined __arm__
enum { READ = 3, WRITE = 4, EXIT = 1 };
#define SYSTEM_CALL "push {r7, lr}; mov r7, r3; svc 0; pop {r7, pc}"
#elif defined __riscv
enum { READ = 63, WRITE = 64, EXIT = 93 };
#define SYSTEM_CALL "mv a7, a3; ecall; ret"
#else
enum { READ = 63, WRITE = 64, EXIT = 93 };
#define SYSTEM_CALL "mov x8, x3; svc 0; ret"
#endif

__attribute__((naked)) static long system_call(long file, char *data, long length, long number) {
    __asm__(SYSTEM_CALL);
}

static void transfer(long how, void *data, long length) {
    for (long done = 0, step; done < length; done += step) {
        step = system_call(how == WRITE, (char *)data + done, length - done, how);
        if (step <= 0) system_call(0, 0, 0, EXIT);
    }
}

/* Stands for every function of threads, since a call on one thread must need none. */
void forbidden(void) { __builtin_trap(); }

/* The emulated CPU was chosen to have these. */
long getauxval(long kind) { return CAPABILITIES; }

extern void (*__init_array_start[])(void), (*__init_array_end[])(void);

void _start(void) {
    for (void (**constructor)(void) = __init_array_start; constructor < __init_array_end; constructor++)
        (*constructor)();
    for (;;) {
        transfer(READ, request, sizeof request);
        transfer(READ, image, request[1]);
        long long result = call();
        transfer(WRITE, &result, sizeof result);
        transfer(WRITE, image, request[1]);
    }
}
