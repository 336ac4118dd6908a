// Runs the work-groups of a compiled kernel on a team of threads, without the driver's queue. For x86-64 Linux.
//
// Each core has a member of the team. The calling thread, the leader, takes the place of its own core's member.
// Every member gets an even, contiguous share of the groups, so that repeated launches find their data in the same
// caches. One that has finished takes from the others' shares, so nothing waits for a thread that is slow to wake.
// A chain of launches is one call, and launches that join share one round of the team.
// Between launches the members spin for a moment, and then sleep.

#define MOST_MEMBERS 1024
#define MOST_ARGUMENTS 128
#define MOST_JOINED 8
#define STACK_BYTES (1L << 22)
#define SPIN_CYCLES (1L << 20)

typedef struct __attribute__((aligned(128))) {
    int left, end;  // the groups from end - left to end are still to be taken
    int asleep;
} Member;

// The host fills in the fields up to `core`, which is -1 for a member that may run anywhere.
typedef struct {
    long members, stacks, sched_getcpu, core[MOST_MEMBERS];
    long leader, taking, context[32];
    struct { long function, first, end, arguments[MOST_ARGUMENTS]; } joined[MOST_JOINED];
    int unfinished __attribute__((aligned(128)));
    Member member[MOST_MEMBERS];
} Team;

// Each argument lies that many bytes after the job's start, and the next job of a chain `bytes` after.
typedef struct { long function, groups, joins, bytes, count, offset[MOST_ARGUMENTS]; } Job;
// Its `function` is 0. Each change is a pair: a word of the jobs, and the entry of the table that it gets.
typedef struct { long function, count, jobs, changes, change, table[1]; } Chain;

#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define SUBTRACT(x, value) __atomic_fetch_sub(&(x), value, __ATOMIC_SEQ_CST)

enum { SCHED_YIELD = 24, FUTEX = 202, FUTEX_WAIT = 128, FUTEX_WAKE = 129 };

INLINE void system_call(long number, long a, long b, long c) {
    __asm__ volatile("xor %%r10d, %%r10d; syscall"
                     : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r10", "r11", "cc", "memory");
}

// function(a, b, c, 0, 0) on the member's own stack: kernels have large private arrays, and a caller may have little.
INLINE long call(global Team *team, int me, long function, long a, long b, long c) {
    long stack = team->stacks + (me + 1) * STACK_BYTES;
    __asm__ volatile("mov %%rsp, %%r12; mov %%rcx, %%rsp; xor %%ecx, %%ecx; xor %%r8d, %%r8d;"
                     "call *%%rax; mov %%r12, %%rsp"
                     : "+a"(function), "+D"(a), "+S"(b), "+d"(c), "+c"(stack)
                     :
                     : "r8", "r9", "r10", "r11", "r12", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",
                       "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
    return function;
}

// Another library may have set the thread to flush subnormals, or to round otherwise.
INLINE int set_float_mode(int mode) {
    int before;
    __asm__ volatile("stmxcsr %0" : "=m"(before));
    __asm__ volatile("ldmxcsr %0" :: "m"(mode) : "memory");
    return before;
}
#define IEEE_MODE 0x1f80

INLINE void spin(long turn) {
    __builtin_ia32_pause();
    if (turn % 256 == 255) system_call(SCHED_YIELD, 0, 0, 0);
}

// Counted from the leader, member r wakes 2r + 1 and 2r + 2.
INLINE void wake_next(global Team *team, int me) {
    const int members = team->members, leader = LOAD(team->leader), rank = (me - leader + members) % members;
    ROLLED for (int next = 2 * rank + 1; next <= 2 * rank + 2 && next < LOAD(team->taking); next++) {
        global Member *other = team->member + (leader + next) % members;
        if (LOAD(other->asleep)) {
            STORE(other->asleep, 0);
            system_call(FUTEX, (long)&other->asleep, FUTEX_WAKE, 1);
        }
    }
}

INLINE void run_group(global Team *team, int stack, int group) {
    int i = 0;
    while (group >= team->joined[i].end) i++;
    const long arguments = (long)team->joined[i].arguments;
    call(team, stack, team->joined[i].function, arguments, (long)team->context, group - team->joined[i].first);
}

// A launch cannot end while a group that was taken is uncounted, so its fields are read only after taking one.
// The leader runs on the stack after the members', since the one that it replaces may still be at work.
INLINE void work(global Team *team, int me, int stack) {
    int done = 0;
    wake_next(team, me);
    ROLLED for (int i = 0; i < team->members; i++) {
        global Member *owner = team->member + (me + i) % (int)team->members;
        for (int left; LOAD(owner->left) > 0 && (left = SUBTRACT(owner->left, 1)) > 0; done++)
            run_group(team, stack, owner->end - left);
    }
    if (done) SUBTRACT(team->unfinished, done);
}

INLINE void run_round(global Team *team, int groups) {
    const int members = team->members, taking = min(groups, members);
    if (taking == 1) {
        ROLLED for (int group = 0; group < groups; group++) run_group(team, members, group);
        return;
    }
    const int core = call(team, members, team->sched_getcpu, 0, 0, 0);
    int me = 0;
    ROLLED for (int i = 0; i < members; i++) me = team->core[i] == core ? i : me;
    team->unfinished = groups;
    STORE(team->leader, me), STORE(team->taking, taking);
    ROLLED for (int rank = 0; rank < taking; rank++) {
        global Member *member = team->member + (me + rank) % members;
        member->end = groups * (rank + 1) / taking;
        STORE(member->left, member->end - groups * rank / taking);
    }
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    work(team, me, members);
    for (long turn = 0; LOAD(team->unfinished); turn++) spin(turn);
}

INLINE void lead(global Team *team, global const Job *job) {
    long count = 1;
    if (!job->function) {
        global const Chain *chain = (global const Chain *)job;
        global const int *change = (global const int *)chain->change;
        global const long *table = chain->table;
        ROLLED for (long i = 0; i < chain->changes; i++)
            ((global long *)chain->jobs)[change[2 * i]] = table[change[2 * i + 1]];
        count = chain->count, job = (global const Job *)chain->jobs;
    }
    ROLLED for (int n = 0, groups = 0; count--;) {
        ROLLED for (int i = 0; i < job->count; i++) team->joined[n].arguments[i] = (long)job + job->offset[i];
        team->joined[n].function = job->function, team->joined[n].first = groups;
        team->joined[n++].end = groups += job->groups;
        job = (global const Job *)((long)job + job->bytes);
        if (!count || !job->joins || n == MOST_JOINED) run_round(team, groups), n = groups = 0;
    }
}

INLINE void serve(global Team *team, int me) {
    global Member *self = team->member + me;
    for (long turn = 0, since = __builtin_ia32_rdtsc(); LOAD(team->members); turn++) {
        const bool has_share = LOAD(self->left) > 0;
        if (has_share && LOAD(team->leader) != me) {
            work(team, me, me);
        } else if (has_share || __builtin_ia32_rdtsc() - since > SPIN_CYCLES) {
            __atomic_store_n(&self->asleep, 1, __ATOMIC_SEQ_CST);
            if (LOAD(self->left) <= 0 || LOAD(team->leader) == me)
                system_call(FUTEX, (long)&self->asleep, FUTEX_WAIT, 1);
            STORE(self->asleep, 0);
        } else {
            spin(turn);
            continue;
        }
        since = __builtin_ia32_rdtsc();
    }
}

// With a job, it returns once that is done. With none, it serves as member GROUP_ID for good.
kernel void join(SLICE, global Team *team, global const Job *job) {
    RETURN_IF_IDLE;
    const int mode = set_float_mode(IEEE_MODE);
    if (job) lead(team, job);
    else serve(team, GROUP_ID);
    set_float_mode(mode);
}
