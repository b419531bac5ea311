// Exact draws in proportion to  a * (count / most)^power + (1 - a) * exp(-km / decay),  in linear memory.
//
// Popularity comes from an alias table. For distance, a few dozen k-d tree nodes cover the catalogue, each with an
// upper bound on its POIs' weights, and a proposal is accepted with its weight over that bound. A rejection restarts
// the whole draw, so the mixture stays exact. An anchor starts with the cover that its leaf shares. If that rejects
// too often it gets a finer one of its own, and after that a scan of all POIs, so no draw loops for ever.
//
// A user whose own POIs hold most of the popularity gets the rest by inverting its running sum, in place of the alias
// table. With `nearest`, a leaf's cover is proposed by popularity, and a POI is accepted within the anchor's reach.
#pragma once

#include <vector>

#include "kernels.h"

namespace fastpoi {

inline double arc_km(double squared_chord) {
    double chord = std::sqrt(squared_chord);
    if (squared_chord < 1e-3)
        return chord * (EARTH_KM + squared_chord * (EARTH_KM / 24 + squared_chord * (EARTH_KM * 3 / 640)));
    return 2 * EARTH_KM * std::asin(std::min(chord / 2, 1.));
}

class Sampler {
public:
    // `points` is [P, 3] unit vectors; `visited` is sorted user * 2^32 + poi, and must outlive the sampler. A POI with
    // a negative count is never drawn. `nearest`, unless 0, needs a popularity weight of 1.
    Sampler(Array<double> points, Array<double> counts, double popularity_weight, double power, double decay_km,
            bool exclude_anchor, Longs visited, int32_t nearest, int threads);

    // `ids` and `log_weights` are [N, k], flattened. No thread count changes a draw.
    void draw(Longs anchors, Longs users, uint64_t seed, Longs ids, Floats log_weights, int threads) const;
    void log_weight(Longs anchors, Longs ids, Floats log_weights, int threads) const;

private:
    static constexpr int LEAF_POIS = 32, LEAF_PATCHES = 32;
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
    using Reach = std::pair<double, int32_t>;  // a squared chord, and a place in `pois` that breaks ties
    // The runs of `by_weight` that a user has not visited, and the weight before each and in all.
    struct Unvisited {
        int64_t user;
        std::vector<std::pair<int32_t, int32_t>> runs;
        std::vector<double> upto;
        double total() const { return upto.back(); }
    };
    // What one anchor's draws share.
    struct Anchor {
        const Poi* self;
        int64_t user;
        const int64_t *seen, *seen_end;  // the user's part of `visited`
        int32_t excluded;                // its own id, or -1
        Cover cover;
        const Unvisited* unvisited = nullptr;
        double skipped = 0;  // the share of the cover's popularity patch that `unvisited` leaves out
    };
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
    std::vector<uint8_t> never;  // by id; empty if all are drawable
    const int32_t nearest;
    std::vector<Reach> reaches;          // of each of `pois`, to its farthest neighbour
    std::vector<double> sums;            // of the weights of `pois`, before each; with `nearest`
    std::vector<int32_t> by_weight;      // places in `pois`, lightest first, so that their sums keep their precision
    std::vector<double> sums_by_weight;
    std::vector<Unvisited> unvisited;    // by user

    bool is_drawable(const Poi& poi) const { return never.empty() || !never[poi.id]; }
    __attribute__((always_inline)) bool allows(const Anchor& anchor, const Poi& poi) const {
        const bool allowed = (poi.id != anchor.excluded) & is_drawable(poi);
        if (anchor.seen == anchor.seen_end) return allowed;
        const int64_t *at = anchor.seen, key = anchor.user << 32 | poi.id;
        for (int64_t left = anchor.seen_end - at; left > 1; left -= left / 2) at += (at[left / 2] <= key) * (left / 2);
        return (*at != key) & allowed;
    }
    template <class Place>
    std::vector<double> running_weights(Place place) const {
        std::vector<double> before(pois.size() + 1);
        for (size_t i = 0; i < pois.size(); i++)
            before[i + 1] = before[i] + std::exp(double(pois[place(i)].log_popularity));
        return before;
    }
    // Never inlined, so that a pair has the same bits wherever it is measured.
    __attribute__((noinline)) Reach reach_to(const Poi& poi, const Poi& from) const {
        const double x = poi.at[0] - from.at[0], y = poi.at[1] - from.at[1], z = poi.at[2] - from.at[2];
        return {x * x + y * y + z * z, int32_t(&poi - pois.data())};
    }
    static Reach reach_to(const Node& node, const Poi& from);
    void find_nearest(const Poi& from, std::vector<Reach>& found) const;
    std::vector<Patch> cover_nearest(const Node& own);
    void find_unvisited();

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
