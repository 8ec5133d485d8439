// A block runs its threads in sweeps: each in turn, until it spins, meets a barrier or ends.
#include "blocks.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "fiber.h"
#include "runtime.h"

namespace stand_in {
namespace {

// After sweeps that only spun, a block yields its core this many times, then sleeps ever longer.
constexpr unsigned kYields = 8, kSleepStepUs = 20, kLongestSleepUs = 500;

class Block {
 public:
  // That of the calling thread, which keeps its stacks from one launch to the next.
  static Block& mine() {
    thread_local Block* block;
    return *(block ? block : block = new Block);
  }

  void run(const Launch& to_run, unsigned block_index) {
    launch = &to_run;
    index = block_index;
    if (fibers.size() < launch->threads) fibers.resize(launch->threads);
    for (unsigned i = 0; i < launch->threads; i++) fibers[i].context = fibers[i].stack.start(enter);
    idle_sweeps = 0;
    do {
      for (unsigned i = 0; i < launch->threads; i++) fibers[i].state = Ready;
      waiting = ended = 0;
      while (waiting + ended < launch->threads) sweep();
      if (waiting && ended) fail_barrier("have ended");
    } while (waiting);
  }

  void wait_at_barrier(const char* file, int line) {
    if (waiting && (line != barrier_line || (file != barrier_file && strcmp(file, barrier_file))))
      fail_barrier("are at another");
    barrier_file = file;
    barrier_line = line;
    waiting++;
    suspend(AtBarrier);
  }

  void spin() {
    has_spun = true;
    suspend(Ready);
  }

  const Launch* launch;
  unsigned index, thread;
  bool has_progressed;

 private:
  enum State { Ready, AtBarrier, Ended };

  struct Fiber {
    Stack stack;
    void* context;
    State state;
  };

  static void enter() {
    Block& block = mine();
    block.launch->kernel->run(block.launch->arguments);
    block.ended++;
    block.suspend(Ended);
  }

  void suspend(State why) {
    fibers[thread].state = why;
    stand_in_switch(&fibers[thread].context, scheduler);
  }

  void sweep() {
    has_spun = has_progressed = false;
    // Either direction, so that a kernel that lacks a barrier does not get away with it.
    bool is_backward = coin() % 2;
    for (unsigned i = 0; i < launch->threads; i++) {
      thread = is_backward ? launch->threads - 1 - i : i;
      if (fibers[thread].state == Ready) stand_in_switch(&scheduler, fibers[thread].context);
    }
    if (has_progressed)
      idle_sweeps = 0;
    else if (has_spun)
      rest();
  }

  void rest() {
    if (++idle_sweeps <= kYields)
      sched_yield();
    else
      usleep(std::min<uint64_t>((idle_sweeps - kYields) * kSleepStepUs, kLongestSleepUs));
  }

  [[noreturn]] void fail_barrier(const char* fate) {
    fatal("%s, block %u: %u of %u threads wait at the barrier at %s:%d, while others %s",
          launch->kernel->name, index, waiting, launch->threads, barrier_file, barrier_line, fate);
  }

  std::vector<Fiber> fibers;
  void* scheduler;
  unsigned waiting, ended;
  const char* barrier_file;
  int barrier_line;
  bool has_spun;
  uint64_t idle_sweeps;
  std::minstd_rand coin;
};

// A pooled thread that runs one block at a time.
class Worker {
 public:
  static Worker* hire(const Launch& launch, unsigned block) {
    Worker* worker = take_idle();
    std::lock_guard lock(worker->mutex);
    worker->launch = &launch;
    worker->block = block;
    worker->on_change.notify_one();
    return worker;
  }

  // Waits for its block to finish.
  void dismiss() {
    std::unique_lock lock(mutex);
    on_change.wait(lock, [&] { return !launch; });
    std::lock_guard pool_lock(pool_mutex);
    pool.push_back(this);
  }

 private:
  static Worker* take_idle() {
    std::lock_guard lock(pool_mutex);
    if (pool.empty()) {
      Worker* fresh = pool.emplace_back(new Worker);
      if (!start_thread([fresh] { fresh->work(); })) fatal("cannot start a thread for a kernel's block");
    }
    Worker* worker = pool.back();
    pool.pop_back();
    return worker;
  }

  void work() {
    for (std::unique_lock lock(mutex);;) {
      on_change.wait(lock, [&] { return launch; });
      lock.unlock();
      Block::mine().run(*launch, block);
      lock.lock();
      launch = nullptr;
      on_change.notify_one();
    }
  }

  static inline std::mutex pool_mutex;
  static inline std::vector<Worker*>& pool = *new std::vector<Worker*>;

  std::mutex mutex;
  std::condition_variable on_change;
  const Launch* launch = nullptr;
  unsigned block = 0;
};

}  // namespace

void run_grid(const Launch& launch) {
  std::vector<Worker*> workers;
  for (unsigned block = 1; block < launch.blocks; block++) workers.push_back(Worker::hire(launch, block));
  Block::mine().run(launch, 0);
  for (Worker* worker : workers) worker->dismiss();
}

const Launch& current_launch() { return *Block::mine().launch; }
void note_progress() { Block::mine().has_progressed = true; }

unsigned thread_index() { return Block::mine().thread; }
unsigned block_index() { return Block::mine().index; }
void block_barrier(const char* file, int line) { Block::mine().wait_at_barrier(file, line); }
void relax() { Block::mine().spin(); }

}  // namespace stand_in
