/* All that our DLLs need of MinGW's start-up code, which Zig would take a minute to compile. */

int DllMainCRTStartup(void *library, unsigned reason, void *reserved) {
    (void)library, (void)reason, (void)reserved;
    return 1;
}

/* Windows grows a stack only page by page, so a function with a frame of rax bytes first has this touch each. */
__asm__(".text\n"
        ".globl ___chkstk_ms\n"
        "___chkstk_ms: push %r10; push %r11; lea 24(%rsp), %r10; mov %r10, %r11; sub %rax, %r11\n"
        "1: test %al, (%r10); sub $4096, %r10; cmp %r11, %r10; ja 1b\n"
        "test %al, (%r11); pop %r11; pop %r10; ret");
