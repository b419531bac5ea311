// Threads. The extension is imported after torch, so it shares torch's OpenMP pool.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace fastpoi {

// OpenMP hangs in a child whose parent has used it, so a forked process stays on one thread.
inline bool forked = false;
inline const int fork_watch = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Hands out the numbers below `count`, each once.
class Tasks {
public:
    explicit Tasks(std::int64_t count) : count(count) {}
    bool take(std::int64_t& task) { return (task = next.fetch_add(1, std::memory_order_relaxed)) < count; }

private:
    const std::int64_t count;
    std::atomic<std::int64_t> next{0};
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
template <class Work>
void parallel(int threads, std::int64_t count, const Work& work) {
    if (count <= 0) return;
    Tasks tasks(count);
    if (threads <= 1 || count == 1 || forked) return work(tasks);
    std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
    try {
        work(tasks);
    } catch (...) {
#pragma omp critical
        failure = std::current_exception();
    }
    if (failure) std::rethrow_exception(failure);
}

}  // namespace fastpoi
