// Threads. The extension is imported after torch, so it shares torch's OpenMP pool.
#pragma once

#include <pthread.h>
#ifdef _OPENMP
#include <omp.h>
#else
inline int omp_get_thread_num() { return 0; }
inline int omp_get_num_threads() { return 1; }
#endif

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace fastpoi {

// OpenMP hangs in a child whose parent has used it, so a forked process stays on one thread.
inline bool forked = false;
inline const int fork_watch = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// One thread's source of the numbers below `count`. Each goes to one thread, in runs of consecutive ones.
// Thread i starts with run i, so that a small job finds its rows in the cache where the last kernel left them.
class Tasks {
public:
    Tasks(std::atomic<std::int64_t>& taken, std::int64_t count, std::int64_t run, int thread, int threads)
        : taken(taken),
          count(count),
          run(run),
          given(threads * run),
          next(thread * run),
          end(std::min(next + run, count)) {}

    bool take(std::int64_t& task) {
        if (!has_next())
            next = given + taken.fetch_add(run, std::memory_order_relaxed), end = std::min(next + run, count);
        return (task = next++) < count;
    }
    // Whether the task after the last one taken is this thread's too.
    bool has_next() const { return next < end; }

private:
    std::atomic<std::int64_t>& taken;
    const std::int64_t count, run, given;
    std::int64_t next, end;
};

// Lets the parts of each group add to a shared result in a fixed order. Tasks are handed out in that order, so the
// part that another waits for is always running.
class Turns {
public:
    explicit Turns(std::int64_t groups) : done(groups) {}

    template <class Act>
    void take(std::int64_t group, std::int64_t part, const Act& act) {
        while (done[group].load(std::memory_order_acquire) != part) std::this_thread::yield();
        act();
        done[group].store(part + 1, std::memory_order_release);
    }

private:
    std::vector<std::atomic<std::int64_t>> done;
};

// Calls work(tasks) on each thread, which sets up its scratch memory once and then takes tasks until none is left.
// They come in runs of `run`, if that is given.
template <class Work>
void parallel(int threads, std::int64_t count, const Work& work, std::int64_t run = 0) {
    if (count <= 0) return;
    if (!run) run = std::clamp<std::int64_t>(count / (8 * std::max(threads, 1)), 1, 16);
    std::atomic<std::int64_t> taken{0};
    auto serve = [&](int thread, int team) {
        Tasks tasks(taken, count, run, thread, team);
        if (tasks.has_next()) work(tasks);
    };
    if (threads <= 1 || count <= run || forked) return serve(0, 1);
    std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
    try {
        serve(omp_get_thread_num(), omp_get_num_threads());
    } catch (...) {
#pragma omp critical
        failure = std::current_exception();
    }
    if (failure) std::rethrow_exception(failure);
}

}  // namespace fastpoi
