// Views of the caller's buffers, and owned scratch memory.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

namespace fastpoi {

using std::int32_t;
using std::int64_t;
using std::uint32_t;
using std::uint64_t;

// Up to four dimensions. Strides count elements, and the last is 1. An absent array has no data.
template <class T>
struct Array {
    T* data = nullptr;
    int64_t shape[4] = {0, 0, 0, 0};
    int64_t stride[4] = {0, 0, 0, 0};

    explicit operator bool() const { return data != nullptr; }
    T& operator[](int64_t i) const { return data[i]; }
    T* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
        return data + i * stride[0] + j * stride[1] + k * stride[2];
    }
};

using Floats = Array<float>;
using Longs = Array<int64_t>;

// Throws unless each of the flat `ids` numbers one of `count` `things`.
inline void check_ids(const Longs& ids, int64_t count, const char* name, const char* things) {
    int64_t signs = 0;
    for (int64_t i = 0; i < ids.shape[0]; i++) signs |= ids[i] | (count - 1 - ids[i]);
    for (int64_t i = 0; signs < 0; i++)
        if (ids[i] < 0 || ids[i] >= count)
            throw std::invalid_argument(std::string(name) + " has the id " + std::to_string(ids[i]) + "; " + things +
                                        " run from 0 to " + std::to_string(count - 1));
}

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
public:
    explicit Buffer(int64_t size) : memory(static_cast<T*>(::operator new(sizeof(T) * size, std::align_val_t(64)))) {}
    operator T*() const { return memory.get(); }

private:
    struct Free {
        void operator()(T* memory) const { ::operator delete(memory, std::align_val_t(64)); }
    };
    std::unique_ptr<T, Free> memory;
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace fastpoi
