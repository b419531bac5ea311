// Exact draws in proportion to  a * (count / most)^power + (1 - a) * exp(-km / decay),  in linear memory.
//
// Popularity comes from an alias table. For distance, a few dozen k-d tree nodes cover the catalogue, each with an
// upper bound on its POIs' weights, and a proposal is accepted with its weight over that bound. A rejection restarts
// the whole draw, so the mixture stays exact. An anchor starts with the cover that its leaf shares. If that rejects
// too often it gets a finer one of its own, and after that a scan of all POIs, so no draw loops for ever.
#pragma once

#include <vector>

#include "array.h"

namespace fastpoi {

class Sampler {
public:
    // `points` is [P, 3] unit vectors; `visited` is sorted user * 2^32 + poi, and must outlive the sampler.
    Sampler(Array<double> points, Array<double> counts, double popularity_weight, double power, double decay_km,
            bool exclude_anchor, Longs visited, int threads);

    // `ids` and `log_weights` are [N, k], flattened. No thread count changes a draw.
    void draw(Longs anchors, Longs users, uint64_t seed, Longs ids, Floats log_weights, int threads) const;
    void log_weight(Longs anchors, Longs ids, Floats log_weights, int threads) const;

private:
    struct Poi {
        double at[3];
        float log_popularity;  // of the whole first term
        int32_t id;
    };
    struct Box {
        double low[3], high[3];
        static Box around(const Poi& p) { return {{p.at[0], p.at[1], p.at[2]}, {p.at[0], p.at[1], p.at[2]}}; }
    };
    struct Node {
        Box box;
        int32_t begin, end, left;  // the children are left and left + 1; a leaf has -1
    };
    struct Alias {
        float keep;
        int32_t other;
    };
    // A run of POIs that are at least `near_km` away. `upto` is the chance of proposing it or anything before it.
    struct Patch {
        float upto, near_km;
        int32_t begin, count;
    };
    struct Cover {
        const Patch* patches;
        int size;
    };
    struct Anchor;
    class Window;

    std::vector<Poi> pois;          // in the tree's order
    std::vector<int32_t> position;  // of each id in `pois`
    std::vector<Alias> aliases;
    std::vector<Node> nodes;
    std::vector<int32_t> leaf;  // the number of each POI's leaf, by id
    std::vector<Patch> leaf_covers;
    Patch only_popular;  // all POIs, by the alias table; as it is infinitely far, nothing is rejected
    double popularity_total = 0, log_nearness, decay_km;
    bool uses_distance, exclude_anchor;
    Longs visited;

    void build_tree(int threads);
    void build_aliases();
    std::vector<Patch> cover(const Box& from, int most_patches, const Anchor* anchor) const;
    double km(const Poi& a, const Poi& b) const;
    double log_near(const Poi& a, const Poi& b) const;  // of the whole second term
    template <class Choose>
    void each_window(const Longs& anchors, const Longs& users, const Floats& log_weights, int threads,
                     Choose choose) const;
};

}  // namespace fastpoi
