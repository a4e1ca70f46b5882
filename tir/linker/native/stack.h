/* The stacks that kernels run on. A kernel's frame may take hundreds of kilobytes, and a caller's
 * stack may be smaller or have no guard page, so each context has a stack for its caller. */
#pragma once

#include "system.h"

enum { STACK_BYTES = 8 << 20 }; /* address space: only the pages that are touched take memory */

/* Map STACK_BYTES above a guard page. `start` is the initial stack pointer, or NULL on failure. */
static memory map_stack(void) {
    size_t size = MAX_PAGE_BYTES + STACK_BYTES;
    char *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return (memory){0};
    memory stack = {mapped + size, mapped, size};
    madvise(mapped, size, MADV_NOHUGEPAGE);
    if (mprotect(mapped, MAX_PAGE_BYTES, PROT_NONE)) unmap_memory(&stack);
    return stack;
}

/* Return function(argument), called with the stack pointer at `stack_top`. The frame pointer
 * holds the previous one, so debuggers and profilers unwind into the caller's stack. */
__attribute__((naked)) static int call_on_stack(void *argument, int (*function)(void *),
                                                char *stack_top) {
#if defined(__x86_64__)
    __asm__("push %rbp\n"
            ".cfi_def_cfa_offset 16\n"
            ".cfi_offset %rbp, -16\n"
            "mov %rsp, %rbp\n"
            ".cfi_def_cfa_register %rbp\n"
            "mov %rdx, %rsp\n"
            "call *%rsi\n"
            "leave\n"
            ".cfi_def_cfa %rsp, 8\n"
            "ret");
#else
    __asm__("stp x29, x30, [sp, #-16]!\n"
            "mov x29, sp\n"
            ".cfi_def_cfa x29, 16\n"
            ".cfi_offset x29, -16\n"
            ".cfi_offset x30, -8\n"
            "mov sp, x2\n"
            "blr x1\n"
            "mov sp, x29\n"
            "ldp x29, x30, [sp], #16\n"
            ".cfi_def_cfa sp, 0\n"
            ".cfi_restore x29\n"
            ".cfi_restore x30\n"
            "ret");
#endif
}
