// What other users' training check-ins say of a POI that is new to a sequence. Every count leaves the sequence's own
// user out, so a training target never sees its own label.
//
// A POI is *listed* for a check-in if others moved between it and the last two POIs, if enough of the similar users
// visited it, or if it is among the most visited. Only listed POIs have features, so a list is all that a query needs.
#pragma once

#include "kernels.h"

namespace fastpoi {

constexpr int CROWD_FEATURES = 20;  // the last is 1 for a listed POI

// Packed sequences, and the check-ins that ask.
struct Asking {
    Longs offsets, users, pois, times, categories;  // a user may be -1, and an unknown POI is P or more
    Floats points;                                  // [T, 3] unit vectors
    Longs asking;                                   // [Q] in order
    Floats anchors;                                 // [Q, 3]
};

class Crowd {
public:
    // Check-ins by user and time, and the POIs' unit vectors [P, 3] and categories. All must outlive the object.
    Crowd(Longs user_offsets, Array<int32_t> pois, Longs times, Floats points, Array<int32_t> categories, int threads);

    // `out` is [Q, C, CROWD_FEATURES] for `candidates` [Q, C].
    void describe(const Asking& asking, Longs candidates, Floats out, int threads) const;
    // Each query's listed POIs, as sorted keys query * 2^32 + poi, and their features.
    std::pair<std::vector<int64_t>, std::vector<float>> list(const Asking& asking, int threads) const;

private:
    static constexpr int MOST_VISITORS = 128;  // of a POI, that similarity reads
    template <class T>
    struct Lists {
        std::vector<int64_t> starts;
        std::vector<T> values;
        const T* begin(int64_t i) const { return values.data() + starts[i]; }
        const T* end(int64_t i) const { return values.data() + starts[i + 1]; }
        int64_t size(int64_t i) const { return starts[i + 1] - starts[i]; }
    };
    enum Direction { OUT, BACK, APART, DIRECTIONS };  // to the other POI, from it, or with one check-in between
    struct Move {
        int32_t poi;
        uint8_t users[DIRECTIONS];
    };
    class Walk;

    const Longs user_offsets, times;
    const Array<int32_t> pois, categories;
    const Floats points;
    const int64_t users, catalogue;
    Lists<int32_t> rows, minutes;     // of each POI's check-ins, each in order
    Lists<int32_t> visitors, visited;  // a sample of each POI's visitors, and the same pairs by user
    Lists<Move> moves;                 // each POI's commonest, by the other POI
    std::vector<int32_t> visitor_counts, popular, city_minutes;
    int32_t popular_visitors = 0;      // what a POI needs to be one of `popular`
    int64_t first_time = 0, kinds = 0;
    std::vector<float> category_shares, category_lifts, user_scales;

    void count_moves(const std::vector<int32_t>& owners, int threads);
    void count_categories(const std::vector<int32_t>& owners);
    void check(const Asking& asking) const;
    template <class Visit>
    void each_query(const Asking& asking, int threads, Visit visit) const;
};

}  // namespace fastpoi
