// Hopper's warpgroup tensor cores. The OpenCL compiler refuses their instructions, and more than 48 KB of local
// memory. Both are written as PTX comments, which `hopper.py` turns into the real thing.

#define SM_90A(text) "/*sm_90a " text " */"

// Declares `memory`, of that many bytes, for a kernel with RESIDENT groups on each multiprocessor.
#define DECLARED_BYTES 32771
#define LARGE_LOCAL(memory, bytes)     \
    local char memory[DECLARED_BYTES]; \
    asm volatile("/*local_bytes %0 replaces %1, resident %2*/" :: "n"(bytes), "n"(DECLARED_BYTES), "n"(RESIDENT))

// A thread's sums as the operands of an instruction, with the constraint c, and their names in its text.
#define SUMS_4(c, sums, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define SUMS_16(c, sums, i) SUMS_4(c, sums, i), SUMS_4(c, sums, i + 4), SUMS_4(c, sums, i + 8), SUMS_4(c, sums, i + 12)
#define SUMS_32(c, sums, i) SUMS_16(c, sums, i), SUMS_16(c, sums, i + 16)
#define SUMS_48(c, sums, i) SUMS_32(c, sums, i), SUMS_16(c, sums, i + 32)
#define SUMS_64(c, sums, i) SUMS_32(c, sums, i), SUMS_32(c, sums, i + 32)
#define SUMS_96(c, sums, i) SUMS_64(c, sums, i), SUMS_32(c, sums, i + 64)
#define SUMS_128(c, sums, i) SUMS_64(c, sums, i), SUMS_64(c, sums, i + 64)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96 NAMES_64                                                                          \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_128 NAMES_96                                                                         \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// A factor in local memory: lines of 128 bytes, 1024 bytes from one group of eight to the next. Piece i of line n
// lies at 16 * (i ^ n % 8).
INLINE ulong describe(uint address) {
    return (address % (1 << 18)) / 16 | (ulong)1 << 16 | (ulong)(1024 / 16) << 32 | (ulong)1 << 62;
}

// Barriers in local memory. A round ends when `count` threads have arrived. A wait names its round by parity, and the
// one before the first counts as ended.
INLINE void start_barrier(uint at, uint count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(at), "r"(count) : "memory");
}

INLINE void arrive_if(uint at, int wanted) {
    asm volatile("{.reg .pred wanted; setp.ne.s32 wanted, %1, 0; @wanted mbarrier.arrive.shared.b64 _, [%0];}"
                 :: "r"(at), "r"(wanted) : "memory");
}

INLINE void wait_for(uint at, uint parity) {
    asm volatile(SM_90A("{.reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; "
                        "@!ended bra again;}") :: "r"(at), "r"(parity) : "memory");
}

// A place in a ring of STAGES, and the parity of the times that it has gone round.
typedef struct { uint stage, parity; } Turn;

INLINE Turn next_turn(const Turn now) {
    return now.stage + 1 == STAGES ? (Turn){0, now.parity ^ 1} : (Turn){now.stage + 1, now.parity};
}
