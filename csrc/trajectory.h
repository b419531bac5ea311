// The planes and spans of fastpoi.Trajectory, from times and degrees.
#pragma once

#include "kernels.h"

namespace fastpoi {

enum Fault { NO_FAULT, BAD_TIME, BAD_LATITUDE, BAD_LONGITUDE, BAD_ENDS, BAD_LENGTH };

// `times` and `mask` are [B, n], `coords` [B, n, 2], `planes` [6, B, n] and `spans` [sequences, 5].
template <class Time>
Fault prepare_trajectory(Array<Time> times, Array<double> coords, Array<bool> mask, Longs offsets,
                         int64_t max_length, Floats planes, Longs spans, int threads) {
    constexpr int RUN = 512;
    constexpr double RADIANS = 3.14159265358979323846 / 180;
    const int64_t rows = times.shape[0], n = times.shape[1];
    std::atomic<int> faults{0};
    parallel(threads, ceil_div(rows * n, RUN), [&](Tasks& tasks) {
        for (int64_t task; tasks.take(task);)
            for (int64_t at = task * RUN, b = at / n, i = at % n; at < std::min(rows * n, (task + 1) * RUN); at++) {
                float values[REAL + 1] = {};
                const bool real = !mask || mask.at(b)[i];
                const double time = real ? times.at(b)[i] : 0;
                const double latitude = real && coords ? coords.at(b, i)[0] : 0,
                             longitude = real && coords ? coords.at(b, i)[1] : 0;
                const int own = !(std::abs(time) <= 1e11) << BAD_TIME | !(std::abs(latitude) <= 90) << BAD_LATITUDE |
                                !(std::abs(longitude) <= 360) << BAD_LONGITUDE;
                if (own) faults |= own;
                const double seconds = std::nearbyint(time), day = std::floor(seconds / 86400),
                             ring = std::cos(latitude * RADIANS);
                values[DAY] = day, values[SECOND] = seconds - day * 86400, values[REAL] = real;
                if (coords) {
                    values[X] = ring * std::cos(longitude * RADIANS), values[Y] = ring * std::sin(longitude * RADIANS);
                    values[Z] = std::sin(latitude * RADIANS);
                }
                for (int plane = 0; plane <= REAL; plane++) planes.at(plane, b)[i] = values[plane];
                if (++i == n) b++, i = 0;
            }
    });
    if (faults) return Fault(__builtin_ctz(faults));
    if (offsets && (offsets[0] || offsets[spans.shape[0]] != n)) return BAD_ENDS;
    for (int64_t b = 0; b < spans.shape[0]; b++) {
        const int64_t length = offsets ? offsets[b + 1] - offsets[b] : n;
        if (offsets && (length < 0 || length > max_length)) return BAD_LENGTH;
        int64_t first = 0, stop = length, count = length;
        if (mask) {
            const bool* real = mask.at(b);
            while (stop && !real[stop - 1]) stop--;
            first = std::find(real, real + stop, true) - real, count = std::count(real, real + stop, true);
        }
        const int64_t span[] = {offsets ? offsets[b] : b * n, length, first, stop, count};
        std::copy_n(span, 5, spans.at(b));
    }
    return NO_FAULT;
}

}  // namespace fastpoi
