/* Runs the keyword spotter on a bare Cortex-M4, and reports through semihosting: the results, then the stack's depth. */
#include <stdint.h>

#include "kws.h"

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, SUCCESS = 0x20026, READ_BYTES = 1, WRITE_BYTES = 5 };
enum { PAINT = 0x5a5a5a5a };

extern uint32_t bss_start[], stack_bottom[], stack_top[];
extern float kws_in_x[49 * 10], kws_out_result[12];
int kws_example(void);

static uintptr_t host(int operation, const volatile void *argument) {
    register uintptr_t r0 __asm__("r0") = operation;
    register const volatile void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static uintptr_t call(int operation, uintptr_t a, uintptr_t b, uintptr_t c) {
    uintptr_t block[] = {a, b, c};
    return host(operation, block);
}

static void fault(void) { host(EXIT, 0); }

void reset(void) {
    *(volatile uint32_t *)0xe000ed88 |= 0xf << 20; /* switches the floating-point unit on */
    uint32_t *here, mode;
    __asm__ volatile("dsb; isb; mov %0, sp" : "=r"(here));
    for (volatile uint32_t *word = bss_start; word < here; word++) *word = word < stack_bottom ? 0 : PAINT;
    call(READ, call(OPEN, (uintptr_t) "in", READ_BYTES, 2), (uintptr_t)kws_in_x, sizeof kws_in_x);
    if (kws_example() != kws_OK) fault();
    __asm__ volatile("vmrs %0, fpscr" : "=r"(mode));
    if (mode & 1 << 24) fault(); /* it left flush-to-zero on */

    uint32_t *deepest = stack_bottom;
    while (*deepest == PAINT) deepest++;
    uint32_t depth = 4 * (here - deepest), file = call(OPEN, (uintptr_t) "out", WRITE_BYTES, 3);
    call(WRITE, file, (uintptr_t)kws_out_result, sizeof kws_out_result);
    call(WRITE, file, (uintptr_t)&depth, sizeof depth);
    host(EXIT, (void *)SUCCESS);
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, reset, fault, fault};
