"""The tables that Python fills in and the generated code reads. Offsets count int64 words."""

# A step: what to do; the kernel; its table of addresses; and its tasks, target or bytes.
STEP_KIND, STEP_FUNCTION, STEP_ARGUMENTS, STEP_COUNT = range(4)
STEP_WORDS = 4
END, KERNEL, JUMP, JUMP_UNLESS, RELEASE, FETCH = range(6)

DROP_PAGES = 4  # MADV_DONTNEED.
MAP_PAGES = 22  # MADV_POPULATE_READ. Before Linux 5.14 it fails, and pages fault in one by one.
ALIGNMENT = 64  # Of every buffer, in bytes.
CALL_COUNTER = "shohin.calls"  # The uint32 variable that seeds every random number of a call.
ENTROPY = "shohin.entropy"  # Another, drawn as a model loads, for operators that state no seed.

# Prefixes of variables. Gradients are variables only while they are paged.
WEIGHTS, FIRST_MOMENTS, SECOND_MOMENTS, GRADIENTS = "weights/", "first/", "second/", "gradients/"
INPUTS = "inputs/"  # And a number: an input that is paged, and so not at its port's offset.
STEPS = "steps"  # The int64 variable that counts the updates made.

# A paged variable's "address" is its file's descriptor, above this many bits of offset there.
OFFSET_BITS = 44
PAGER = "shohin.pager"  # A variable with the addresses of pread and pwrite, and a failure's flag.
PAGER_READ, PAGER_WRITE, PAGER_FAILED = range(3)
PAGER_WORDS = 3

# The pool. Words that different threads write lie 128 bytes apart, as lines are fetched in pairs.
LINE = 16
POOL_THREADS, POOL_SLEEP, POOL_WAKE, POOL_YIELD, POOL_ADVISE, POOL_STOP = range(6)
POOL_JOB, POOL_DONE, POOL_SLEEPERS, POOL_SEMAPHORE, POOL_THREAD_LINES = range(LINE, 6 * LINE, LINE)
THREAD_NUMBER = 1  # In a thread's line, after its range of tasks.
