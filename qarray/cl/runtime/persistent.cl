// Runs the work-groups of many launches in one, on an NVIDIA GPU. `ptx.py` puts in their kernels, the members.
//
// Each work-group of a launch is a task. A group of this kernel takes the next ticket, waits until the `after` tasks
// that come before its phase are done, and runs its task. A ticket is only ever held by a group that is running, and
// waits only for lower ones. So the lowest can always go on, however few groups the device runs at once.
//
// A task's arguments are `words` records: each is a constant, or names an entry of the table of numbers and pointers.

typedef struct { long x[NUMBERS], tasks; } Numbers;
typedef struct __attribute__((aligned(16))) { uint records, words, member, group, after; } Task;
// They start at zero, and the last group to leave sets them back.
typedef struct { uint tickets, apart[63], done, further[63], left; } Counters;

#define PARAMETER(i) , global char *pointer##i
#define ENTER(i) table[NUMBERS + i] = (long)pointer##i;
#define RUN(i)                                                                                     \
    case i:                                                                                        \
        asm volatile("/*member " #i " %0 %1 %2*/"                                                  \
                     :: "r"(task.group), "r"((uint)(size_t)words), "r"((uint)(size_t)pool) : "memory"); \
        break;

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void persistent(
    SLICE, const Numbers numbers, global const Task *restrict tasks, global const long2 *restrict records,
    global Counters *counters EACH_POINTER(PARAMETER)) {
    local long table[NUMBERS + POINTERS];
    local long2 words[WORDS / 2], pool[LOCAL_BYTES / 16];
    local uint next;
    const int me = get_local_id(0);
    const bool leads = me == GROUP - 1;
    if (leads) next = atomic_inc(&counters->tickets);
    if (me == 0) UNROLL for (int i = 0; i < NUMBERS; i++) table[i] = numbers.x[i];
    if (me == 32) { EACH_POINTER(ENTER) }
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (uint later = 0; next < (uint)numbers.tasks;) {
        const Task task = tasks[next];
        ROLLED for (uint i = me; i < task.words; i += GROUP) {
            const long2 record = records[task.records + i];
            ((local long *)words)[i] = record.y < 0 ? record.x : table[record.y];
        }
        // Acquiring empties the first cache, which the group beside this one is using. So that is done just once.
        if (leads && task.after) {
            uint done;
#define READ(how) asm volatile(how " %0, [%1];" : "=r"(done) : "l"((ulong)&counters->done) : "memory")
            do READ("ld.relaxed.gpu.global.u32");
            while (done < task.after);
            READ("ld.acquire.gpu.global.u32");
        }
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (leads) later = atomic_inc(&counters->tickets);
        switch (task.member) { EACH_MEMBER(RUN) }
        if (leads) next = later;
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (leads) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"((ulong)&counters->done) : "memory");
    }
    if (leads) {
        const uint last = get_num_groups(0) - 1;
        uint left;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(left) : "l"((ulong)&counters->left), "r"(last) : "memory");
        if (left == last) counters->tickets = counters->done = 0;
    }
}
