// A stand-in for a GPU runtime. Like a real one it registers its teardown during its first call. Unlike
// a real one it aborts whenever a call and the teardown meet, where a real one crashes now and then.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static atomic_int inside, torn_down;
static pid_t owner;

static void teardown(void) {
    if (getpid() != owner) return;
    torn_down = 1;
    if (inside) abort();
    usleep(2000);
    puts("torn down");
}

void runtime_call(unsigned microseconds) {
    inside++;
    if (torn_down) abort();
    usleep(microseconds);
    inside--;
}

// Counts this thread's calls twice: in a variable with an initial value, and in one that starts at zero.
unsigned runtime_count(void) {
    static _Thread_local unsigned tens = 6, ones;
    return ++tens * 10 + ++ones;
}

void runtime_init(void) {
    owner = getpid();
    atexit(teardown);
}
