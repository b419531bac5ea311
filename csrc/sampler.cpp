#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <stdexcept>
#include <string>

#include "parallel.h"

namespace fastpoi {
namespace {

constexpr int LEAF_POIS = 32, LEAF_PATCHES = 32, OWN_PATCHES = 512, TRIES = 96, ANCHORS_A_TASK = 128;
constexpr double EARTH_KM = 6371.0088;

double arc_km(double squared_chord) {
    double chord = std::sqrt(squared_chord);
    if (squared_chord < 1e-3) return EARTH_KM * chord * (1 + squared_chord * (1. / 24 + squared_chord * 3 / 640));
    return 2 * EARTH_KM * std::asin(std::min(chord / 2, 1.));
}

template <class Real>
Real log_add(Real a, Real b) {
    Real high = std::max(a, b), low = std::min(a, b);
    return low == -INFINITY ? high : high + std::log(1 + std::exp(low - high));
}

}  // namespace

// SplitMix64 (Steele, Lea and Flood, 2014).
class Sampler::Random {
public:
    Random(uint64_t seed, uint64_t stream) : state(seed + stream * STEP) { state = next(); }
    double uniform() { return (next() >> 11) * 0x1p-53; }

    // A number below `count`, and an independent uniform from the bits that are left.
    std::pair<int32_t, float> pick(int64_t count) {
        unsigned __int128 wide = (unsigned __int128)next() * uint64_t(count);
        return {int32_t(wide >> 64), int32_t(uint64_t(wide) >> 40) * 0x1p-24f};
    }

private:
    static constexpr uint64_t STEP = 0x9E3779B97F4A7C15;
    uint64_t state;

    uint64_t next() {
        uint64_t x = state += STEP;
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
        x = (x ^ x >> 27) * 0x94D049BB133111EB;
        return x ^ x >> 31;
    }
};

// The draws of one anchor.
class Sampler::Anchor {
public:
    Anchor(const Sampler& sampler, int64_t id, int64_t user)
        : s(sampler), self(s.pois[s.find(id, "anchors")]), user(user) {
        if (s.uses_distance) current = {&s.leaf_covers[int64_t(s.leaf[id]) * LEAF_PATCHES], LEAF_PATCHES};
    }

    const Sampler& s;
    const Poi& self;
    const int64_t user;
    const int64_t *seen = nullptr, *seen_end = nullptr;

    bool allows(const Poi& poi) const {
        if (s.exclude_anchor && poi.id == self.id) return false;
        if (seen == seen_end) return true;
        const int64_t *at = seen, key = user << 32 | poi.id;
        for (int64_t left = seen_end - seen; left > 1; left -= left / 2) at += at[left / 2] <= key ? left / 2 : 0;
        return *at != key;
    }

    const Poi& draw(Random& random) {
        while (cumulative.empty()) {
            for (int tries = 0; tries < TRIES; tries++)
                if (const Poi* poi = propose(random); poi && allows(*poi)) return *poi;
            s.uses_distance && own.empty() ? refine() : scan();
        }
        double point = std::min(random.uniform() * cumulative.back(), std::nextafter(cumulative.back(), 0.));
        return s.pois[std::upper_bound(cumulative.begin(), cumulative.end(), point) - cumulative.begin()];
    }

private:
    Cover current{nullptr, 0};
    std::vector<Patch> own;
    std::vector<double> cumulative;

    const Poi* propose(Random& random) const {
        const Patch* patch = current.patches;
        if (patch) {
            double point = random.uniform();
            for (int left = current.size; left > 1; left -= left / 2) patch += patch[left / 2 - 1].upto <= point ? left / 2 : 0;
        }
        if (patch == current.patches) {
            if (s.aliases.empty()) return nullptr;
            auto [slot, chance] = random.pick(s.aliases.size());
            return &s.pois[chance < s.aliases[slot].keep ? slot : s.aliases[slot].other];
        }
        auto [offset, chance] = random.pick(patch->count);
        const Poi& poi = s.pois[patch->begin + offset];
        return chance < std::exp(float((patch->near_km - s.km(self, poi)) / s.decay_km)) ? &poi : nullptr;
    }

    void refine() {
        const double* at = self.at;
        own = s.cover({{at[0], at[1], at[2]}, {at[0], at[1], at[2]}}, OWN_PATCHES, this);
        current = {own.data(), int(own.size())};
    }

    // In logarithms, as all that is allowed may be so far away that its weight underflows.
    void scan() {
        cumulative.reserve(s.pois.size());
        for (const Poi& poi : s.pois) {
            double near = s.log_nearness - s.km(self, poi) / s.decay_km;
            cumulative.push_back(allows(poi) ? log_add<double>(poi.log_popularity, near) : -INFINITY);
        }
        double top = *std::max_element(cumulative.begin(), cumulative.end()), sum = 0;
        if (top == -INFINITY)
            throw std::invalid_argument("nothing can be drawn for anchor " + std::to_string(self.id) +
                                        (user < 0 ? "" : " and user " + std::to_string(user)) +
                                        ": every POI is excluded or has no weight");
        for (double& entry : cumulative) entry = sum += std::exp(entry - top);
    }
};

Sampler::Sampler(Array<double> points, Array<double> counts, double popularity_weight, double power, double decay_km,
                 bool exclude_anchor, Longs visited, int threads)
    : pois(counts.shape[0]), position(pois.size()), log_nearness(std::log1p(-popularity_weight)), decay_km(decay_km),
      uses_distance(popularity_weight < 1), exclude_anchor(exclude_anchor), visited(visited) {
    const int32_t size = pois.size();
    if (!size || (uses_distance && (points.shape[0] != size || points.shape[1] != 3)))
        throw std::invalid_argument("the sampler needs a count and a point for each POI");
    const double most = *std::max_element(counts.data, counts.data + size);
    for (int32_t id = 0; id < size; id++) {
        double log_share = power == 0 ? 0 : counts[id] > 0 ? power * std::log(counts[id] / most) : -INFINITY;
        pois[id] = {{}, float(std::log(popularity_weight) + log_share), id};
        if (uses_distance) std::copy_n(points.at(id), 3, pois[id].at);
        popularity_total += std::exp(double(pois[id].log_popularity));
    }
    if (uses_distance) build_tree(threads);
    for (int32_t at = 0; at < size; at++) position[pois[at].id] = at;
    if (popularity_total > 0) build_aliases();
}

void Sampler::build_tree(int threads) {
    // Each split halves its node, so the tree stays shallow even when thousands of POIs share one spot.
    std::vector<int32_t> leaves;
    nodes.push_back({{}, 0, int32_t(pois.size()), -1});
    for (int32_t at = 0; at < int32_t(nodes.size()); at++) {
        auto [box, begin, end, left] = nodes[at];
        if (end - begin <= LEAF_POIS) {
            leaves.push_back(at);
            continue;
        }
        nodes[at].left = nodes.size();
        nodes.push_back({{}, begin, begin + (end - begin) / 2, -1});
        nodes.push_back({{}, begin + (end - begin) / 2, end, -1});
    }
    for (int64_t level = 0; level < int64_t(nodes.size()); level = 2 * level + 1)
        parallel(threads, std::min<int64_t>(level + 1, nodes.size() - level), [&](Tasks& tasks) {
            for (int64_t task; tasks.take(task);) {
                Node& node = nodes[level + task];
                Box box{{2, 2, 2}, {-2, -2, -2}};
                for (int32_t at = node.begin; at < node.end; at++)
                    for (int axis = 0; axis < 3; axis++) {
                        box.low[axis] = std::min(box.low[axis], pois[at].at[axis]);
                        box.high[axis] = std::max(box.high[axis], pois[at].at[axis]);
                    }
                node.box = box;
                if (node.left < 0) continue;
                int widest = 0;
                for (int axis : {1, 2})
                    if (box.high[axis] - box.low[axis] > box.high[widest] - box.low[widest]) widest = axis;
                // Ids break ties, so that which side a POI falls on does not depend on the standard library.
                std::nth_element(&pois[node.begin], &pois[nodes[node.left].end], pois.data() + node.end,
                                 [widest](const Poi& a, const Poi& b) {
                                     return a.at[widest] < b.at[widest] || (a.at[widest] == b.at[widest] && a.id < b.id);
                                 });
            }
        });

    leaf.resize(pois.size());
    leaf_covers.resize(leaves.size() * LEAF_PATCHES);
    parallel(threads, leaves.size(), [&](Tasks& tasks) {
        for (int64_t number; tasks.take(number);) {
            const Node& node = nodes[leaves[number]];
            for (int32_t at = node.begin; at < node.end; at++) leaf[pois[at].id] = number;
            std::vector<Patch> patches = cover(node.box, LEAF_PATCHES, nullptr);
            patches.resize(LEAF_PATCHES, patches.back());
            std::copy(patches.begin(), patches.end(), &leaf_covers[number * LEAF_PATCHES]);
        }
    });
}

// Vose's method.
void Sampler::build_aliases() {
    const int32_t size = pois.size();
    std::vector<double> share(size);
    std::vector<int32_t> light, heavy;
    aliases.resize(size);
    for (int32_t at = 0; at < size; at++) {
        share[at] = std::exp(double(pois[at].log_popularity)) / popularity_total * size;
        (share[at] < 1 ? light : heavy).push_back(at);
        aliases[at] = {1, at};
    }
    while (!light.empty() && !heavy.empty()) {
        int32_t small = light.back(), large = heavy.back();
        light.pop_back();
        aliases[small] = {float(share[small]), large};
        if ((share[large] -= 1 - share[small]) < 1) heavy.pop_back(), light.push_back(large);
    }
}

// Covers the catalogue for anchors inside `from`, always splitting the node whose bound wastes the most.
// With `anchor`, leaves split into single POIs, and those that it excludes are dropped.
std::vector<Sampler::Patch> Sampler::cover(const Box& from, int most_patches, const Anchor* anchor) const {
    struct Piece {
        double log_waste, log_bound;
        float near_km;
        int32_t begin, count, node;
        bool operator<(const Piece& other) const { return log_waste < other.log_waste; }
    };
    std::priority_queue<Piece> open;
    std::vector<Piece> done;
    auto add = [&](const Box& box, int32_t begin, int32_t count, int32_t node) {
        double near = 0, far = 0;
        for (int axis = 0; axis < 3; axis++) {
            double gap = std::max({box.low[axis] - from.high[axis], from.low[axis] - box.high[axis], 0.});
            double reach = std::max(box.high[axis] - from.low[axis], from.high[axis] - box.low[axis]);
            near += gap * gap, far += reach * reach;
        }
        float near_km = std::nextafter(float(arc_km(near)), 0.f);  // rounded down: it must stay a bound
        double log_bound = log_nearness + std::log(count) - near_km / decay_km;
        double waste = -std::expm1((near_km - arc_km(far)) / decay_km);
        Piece piece{log_bound + std::log(std::max(waste, 1e-9)), log_bound, near_km, begin, count, node};
        node >= 0 && (anchor || nodes[node].left >= 0) ? open.push(piece) : done.push_back(piece);
    };
    auto add_node = [&](int32_t node) { add(nodes[node].box, nodes[node].begin, nodes[node].end - nodes[node].begin, node); };
    add_node(0);
    while (!open.empty() && int(open.size() + done.size()) + 1 < most_patches) {
        const Node& node = nodes[open.top().node];
        open.pop();
        if (node.left >= 0) {
            add_node(node.left), add_node(node.left + 1);
            continue;
        }
        for (int32_t i = node.begin; i < node.end; i++)
            if (const double* at = pois[i].at; anchor->allows(pois[i]))
                add({{at[0], at[1], at[2]}, {at[0], at[1], at[2]}}, i, 1, -1);
    }
    for (; !open.empty(); open.pop()) done.push_back(open.top());

    double log_popular = std::log(popularity_total), top = log_popular;
    for (const Piece& piece : done) top = std::max(top, piece.log_bound);
    if (top == -INFINITY) return {{1, 0, 0, 0}};
    std::vector<double> upto{std::exp(log_popular - top)};
    for (const Piece& piece : done) upto.push_back(upto.back() + std::exp(piece.log_bound - top));
    std::vector<Patch> patches{{float(upto[0] / upto.back()), 0, 0, 0}};
    for (size_t i = 0; i < done.size(); i++)
        patches.push_back({float(upto[i + 1] / upto.back()), done[i].near_km, done[i].begin, done[i].count});
    return patches;
}

double Sampler::km(const Poi& a, const Poi& b) const {
    double x = a.at[0] - b.at[0], y = a.at[1] - b.at[1], z = a.at[2] - b.at[2];
    return arc_km(x * x + y * y + z * z);
}

float Sampler::log_weight(const Poi& anchor, const Poi& poi) const {
    if (!uses_distance) return poi.log_popularity;
    return log_add<float>(poi.log_popularity, log_nearness - km(anchor, poi) / decay_km);
}

int32_t Sampler::find(int64_t id, const char* name) const {
    if (id >= 0 && id < int64_t(pois.size())) return position[id];
    throw std::invalid_argument(std::string(name) + " has the id " + std::to_string(id) + "; POI ids run from 0 to " +
                                std::to_string(pois.size() - 1));
}

void Sampler::draw(Longs anchors, Longs users, uint64_t seed, Longs ids, Floats log_weights, int threads) const {
    const int64_t rows = anchors.shape[0], k = ids.shape[1];
    parallel(rows * k < 4096 ? 1 : threads, ceil_div(rows, ANCHORS_A_TASK), [&](Tasks& tasks) {
        const int64_t *all = visited.data, *all_end = all + visited.shape[0], *seen = nullptr, *seen_end = nullptr;
        int64_t last_user = -1;
        for (int64_t task; tasks.take(task);)
            for (int64_t n = task * ANCHORS_A_TASK; n < std::min(rows, (task + 1) * ANCHORS_A_TASK); n++) {
                int64_t user = users ? users[n] : -1;
                if (users && (user < 0 || user >= INT32_MAX))
                    throw std::invalid_argument("users has the id " + std::to_string(user) + "; user ids run from 0 to 2**31 - 2");
                if (user != last_user) {
                    seen = std::lower_bound(all, all_end, user << 32);
                    seen_end = std::lower_bound(seen, all_end, (user + 1) << 32);
                    last_user = user;
                }
                Anchor anchor(*this, anchors[n], user);
                anchor.seen = seen, anchor.seen_end = seen_end;
                Random random(seed, n);
                for (int64_t j = 0; j < k; j++) {
                    const Poi& poi = anchor.draw(random);
                    ids.at(n)[j] = poi.id, log_weights.at(n)[j] = log_weight(anchor.self, poi);
                }
            }
    });
}

void Sampler::log_weight(Longs anchors, Longs ids, Floats log_weights, int threads) const {
    const int64_t rows = anchors.shape[0], k = ids.shape[1];
    parallel(rows * k < 4096 ? 1 : threads, ceil_div(rows, ANCHORS_A_TASK), [&](Tasks& tasks) {
        for (int64_t task; tasks.take(task);)
            for (int64_t n = task * ANCHORS_A_TASK; n < std::min(rows, (task + 1) * ANCHORS_A_TASK); n++) {
                const Poi& anchor = pois[find(anchors[n], "anchors")];
                for (int64_t j = 0; j < k; j++) log_weights.at(n)[j] = log_weight(anchor, pois[find(ids.at(n)[j], "ids")]);
            }
    });
}

}  // namespace fastpoi
