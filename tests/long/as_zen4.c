/* Preloaded, this makes CPUID name an AMD Zen 4 to one process and its children, and leaves the feature bits alone.
   It needs a CPU that can trap CPUID (the flag cpuid_fault) and has AVX-512. Compilers then choose as they do there. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define FAMILY_25_MODEL_17 0x00a10f11

static int real_sigaction(int number, const struct sigaction *new, struct sigaction *old) {
    int (*real)(int, const struct sigaction *, struct sigaction *) = dlsym(RTLD_NEXT, "sigaction");
    return real(number, new, old);
}

/* LLVM and Python's fault handler would take the signal for themselves. */
int sigaction(int number, const struct sigaction *new, struct sigaction *old) {
    return real_sigaction(number, number == SIGSEGV ? NULL : new, old);
}

static void trap_cpuid(int on) {
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, !on)) abort();
}

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) {
        real_sigaction(SIGSEGV, &(struct sigaction){0}, NULL); /* a real fault, which now ends the process */
        return;
    }
    unsigned leaf = registers[REG_RAX], a, b, c, d;
    trap_cpuid(0);
    __cpuid_count(leaf, registers[REG_RCX], a, b, c, d);
    trap_cpuid(1);
    if (leaf == 0) b = signature_AMD_ebx, c = signature_AMD_ecx, d = signature_AMD_edx;
    if (leaf == 1) a = FAMILY_25_MODEL_17;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    real_sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO | SA_NODEFER}, NULL);
    trap_cpuid(1);
}
