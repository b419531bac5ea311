#include "sampler.h"

#include <queue>
#include <string>

#include "kernels.h"

namespace fastpoi {
namespace {

#define FASTPOI_LANES 4
#include "cpu/vector.h"

constexpr int LEAF_POIS = 32, LEAF_PATCHES = 32, OWN_PATCHES = 512, TRIES = 96, WINDOW = 512;

INLINE double arc_km(double squared_chord) {
    double chord = std::sqrt(squared_chord);
    if (squared_chord < 1e-3)
        return chord * (EARTH_KM + squared_chord * (EARTH_KM / 24 + squared_chord * (EARTH_KM * 3 / 640)));
    return 2 * EARTH_KM * std::asin(std::min(chord / 2, 1.));
}

// log(exp(a) + exp(b)), where b is finite. log(1 + x) is 2 atanh(x / (2 + x)), whose series is short for x <= 1.
INLINE vf log_add(vf a, vf b) {
    vf x = vexp2(-vabs(a - b) * LOG2E), z = x / (2.f + x), series = splat(2.f / 13);
    for (float term : {2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = term + z * z * series;
    return vmax(a, b) + z * series;
}

// SplitMix64 (Steele, Lea and Flood, 2014). A stream is started from a hash, and read by its counter.
INLINE uint64_t random_word(uint64_t stream, uint64_t counter) {
    uint64_t x = stream + (counter + 1) * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

INLINE double uniform(uint64_t word) { return int64_t(word >> 11) * 0x1p-53; }

}  // namespace

// What one anchor's draws share.
struct Sampler::Anchor {
    const Poi* self;
    int64_t user;
    const int64_t *seen, *seen_end;  // the user's part of `visited`
    int32_t excluded;                // its own id, or -1
    Cover cover;

    INLINE bool allows(const Poi& poi) const {
        if (seen == seen_end) return poi.id != excluded;
        const int64_t *at = seen, key = user << 32 | poi.id;
        for (int64_t left = seen_end - seen; left > 1; left -= left / 2) at += (at[left / 2] <= key) * (left / 2);
        return (*at != key) & (poi.id != excluded);
    }
};

// Up to WINDOW consecutive draws. They advance together, a stage at a time and without branches, so that their
// cache misses overlap and a rejection costs no misprediction.
class Sampler::Window {
public:
    const Poi* chosen[WINDOW];

    explicit Window(const Sampler& sampler) : s(sampler) {}

    // Draws first:first + count of the flattened [N, k] result.
    void open(const Longs& ids, const Longs& users, int64_t k, int64_t first, int count) {
        size = count, anchors.clear();
        for (int64_t n = first / k, at = 0; at < count; n++) {
            Anchor anchor{&s.pois[s.position[ids[n]]],
                          users ? users[n] : -1,
                          nullptr,
                          nullptr,
                          s.exclude_anchor ? int32_t(ids[n]) : -1,
                          {&s.only_popular, 1}};
            __builtin_prefetch(anchor.self);
            if (n + 16 < ids.shape[0]) {
                __builtin_prefetch(&s.position[ids[n + 16]]);
                if (s.uses_distance) __builtin_prefetch(&s.leaf[ids[n + 16]]);
            }
            if (s.uses_distance) anchor.cover = {&s.leaf_covers[int64_t(s.leaf[ids[n]]) * LEAF_PATCHES], LEAF_PATCHES};
            for (int i = 0; i < anchor.cover.size; i += 4) __builtin_prefetch(anchor.cover.patches + i);
            if (!anchors.empty() && anchors.back().user == anchor.user) {
                anchor.seen = anchors.back().seen, anchor.seen_end = anchors.back().seen_end;
            } else if (users) {
                const int64_t *all = s.visited.data, *all_end = all + s.visited.shape[0];
                anchor.seen = std::lower_bound(all, all_end, anchor.user << 32);
                anchor.seen_end = std::lower_bound(anchor.seen, all_end, (anchor.user + 1) << 32);
            }
            for (int64_t end = std::min<int64_t>(count, (n + 1) * k - first); at < end; at++)
                owner[at] = anchors.size();
            anchors.push_back(anchor);
        }
    }

    void draw(uint64_t seed) {
        stream = seed, counter = 0, waiting = size;
        std::iota(pending, pending + size, 0);
        for (int tries = 0; waiting && tries < TRIES; tries++) try_once();
        if (waiting && s.uses_distance) {
            std::vector<std::vector<Patch>> own(anchors.size());
            for (int i = 0; i < waiting; i++) {
                int number = owner[pending[i]];
                if (!own[number].empty()) continue;
                own[number] = s.cover(Box::around(*anchors[number].self), OWN_PATCHES, &anchors[number]);
                anchors[number].cover = {own[number].data(), int(own[number].size())};
            }
            for (int tries = 0; waiting && tries < TRIES; tries++) try_once();
        }
        std::vector<double> sums;
        for (int i = 0; i < waiting; i++) {
            if (!i || owner[pending[i]] != owner[pending[i - 1]]) sums = scan(anchors[owner[pending[i]]]);
            double point =
                std::min(uniform(random_word(stream, counter++)) * sums.back(), std::nextafter(sums.back(), 0.));
            chosen[pending[i]] = &s.pois[std::upper_bound(sums.begin(), sums.end(), point) - sums.begin()];
        }
    }

    void write_log_weights(float* to) {
        if (!s.uses_distance) {
            for (int i = 0; i < size; i++) to[i] = chosen[i]->log_popularity;
            return;
        }
        for (int i = 0; i < size; i++)
            chance[i] = chosen[i]->log_popularity, exponent[i] = s.log_near(*anchors[owner[i]].self, *chosen[i]);
        for (int i = 0; i < size; i += L) store_first(to + i, log_add(load(chance + i), load(exponent + i)), size - i);
    }

private:
    const Sampler& s;
    std::vector<Anchor> anchors;
    int size = 0, waiting = 0;
    uint64_t stream = 0, counter = 0;
    int32_t owner[WINDOW], pending[WINDOW];
    // By place in `pending`.
    const Patch* patches[WINDOW];
    int32_t picked[WINDOW];
    const Poi* proposed[WINDOW];
    float chance[WINDOW] = {}, exponent[WINDOW] = {};

    void try_once() {
        const int count = waiting;
        const uint64_t stream = this->stream, base = counter;
        const Poi* pois = s.pois.data();
        const Alias* aliases = s.aliases.data();
        counter += 2 * count;
        for (int i = 0; i < count; i++) {
            Cover cover = anchors[owner[pending[i]]].cover;
            const Patch* patch = cover.patches;
            double point = uniform(random_word(stream, base + count + i));
            auto halve = [&](int left) { patch += (patch[left / 2 - 1].upto <= point) * (left / 2); };
            if (cover.size == LEAF_PATCHES) {
                UNROLL for (int left = LEAF_PATCHES; left > 1; left /= 2) halve(left);
            } else {
                for (int left = cover.size; left > 1; left -= left / 2) halve(left);
            }
            patches[i] = patch;
        }
        for (int i = 0; i < count; i++) {
            // The high word picks a POI of the patch, and the low word is an independent uniform.
            unsigned __int128 wide = (unsigned __int128)random_word(stream, base + i) * uint32_t(patches[i]->count);
            picked[i] = patches[i]->begin + int32_t(wide >> 64);
            chance[i] = int32_t(uint64_t(wide) >> 40) * 0x1p-24f;
            __builtin_prefetch(aliases + picked[i] * (patches[i]->near_km == INFINITY));
        }
        for (int i = 0; i < count; i++) {
            int32_t at = picked[i], popular = patches[i]->near_km == INFINITY;
            Alias alias = aliases[at * popular];
            proposed[i] = pois + at + (popular & (chance[i] >= alias.keep)) * (alias.other - at);
            __builtin_prefetch(proposed[i]);
        }
        if (s.uses_distance) {
            const double per_km = LOG2E / s.decay_km;
            for (int i = 0; i < count; i++)
                exponent[i] = (patches[i]->near_km - s.km(*anchors[owner[pending[i]]].self, *proposed[i])) * per_km;
        }
        for (int i = 0; i < count; i += L) {
            vf limit = s.uses_distance ? vexp2(-vmax(-load(exponent + i), vf{})) : splat(1.f);
            store(chance + i, limit - load(chance + i));
        }
        int left = 0;
        for (int i = 0; i < count; i++) {
            int slot = pending[i];
            chosen[slot] = proposed[i], pending[left] = slot;
            left += !((chance[i] > 0) & (patches[i]->count > 0) & anchors[owner[slot]].allows(*proposed[i]));
        }
        waiting = left;
    }

    // The running sum of all allowed weights, from logarithms: all that is allowed may be too far away for a double.
    std::vector<double> scan(const Anchor& anchor) const {
        double top = -INFINITY, sum = 0;
        for (const Poi& poi : s.pois)
            if (anchor.allows(poi)) top = std::max({top, double(poi.log_popularity), s.log_near(*anchor.self, poi)});
        if (top == -INFINITY)
            throw std::invalid_argument("nothing can be drawn for anchor " + std::to_string(anchor.self->id) +
                                        (anchor.user < 0 ? "" : " and user " + std::to_string(anchor.user)) +
                                        ": every POI is excluded or has no weight");
        std::vector<double> sums;
        sums.reserve(s.pois.size());
        for (const Poi& poi : s.pois) {
            if (anchor.allows(poi))
                sum += std::exp(poi.log_popularity - top) + std::exp(s.log_near(*anchor.self, poi) - top);
            sums.push_back(sum);
        }
        return sums;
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
    only_popular = {1, INFINITY, 0, popularity_total > 0 ? size : 0};
    if (uses_distance) build_tree(threads);
    for (int32_t at = 0; at < size; at++) position[pois[at].id] = at;
    popularity_total > 0 ? build_aliases() : aliases.push_back({1, 0});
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
                                     return a.at[widest] < b.at[widest] ||
                                            (a.at[widest] == b.at[widest] && a.id < b.id);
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
    auto add_node = [&](int32_t node) {
        add(nodes[node].box, nodes[node].begin, nodes[node].end - nodes[node].begin, node);
    };
    add_node(0);
    while (!open.empty() && int(open.size() + done.size()) + 1 < most_patches) {
        const Node& node = nodes[open.top().node];
        open.pop();
        if (node.left >= 0) {
            add_node(node.left), add_node(node.left + 1);
            continue;
        }
        for (int32_t i = node.begin; i < node.end; i++)
            if (anchor->allows(pois[i])) add(Box::around(pois[i]), i, 1, -1);
    }
    for (; !open.empty(); open.pop()) done.push_back(open.top());

    double log_popular = std::log(popularity_total), top = log_popular;
    for (const Piece& piece : done) top = std::max(top, piece.log_bound);
    if (top == -INFINITY) return {only_popular};
    std::vector<double> upto{std::exp(log_popular - top)};
    for (const Piece& piece : done) upto.push_back(upto.back() + std::exp(piece.log_bound - top));
    std::vector<Patch> patches{only_popular};
    patches[0].upto = upto[0] / upto.back();
    for (size_t i = 0; i < done.size(); i++)
        patches.push_back({float(upto[i + 1] / upto.back()), done[i].near_km, done[i].begin, done[i].count});
    return patches;
}

inline double Sampler::km(const Poi& a, const Poi& b) const {
    double x = a.at[0] - b.at[0], y = a.at[1] - b.at[1], z = a.at[2] - b.at[2];
    return arc_km(x * x + y * y + z * z);
}

inline double Sampler::log_near(const Poi& a, const Poi& b) const { return log_nearness - km(a, b) / decay_km; }

template <class Choose>
void Sampler::each_window(const Longs& anchors, const Longs& users, const Floats& log_weights, int threads,
                          Choose choose) const {
    check_ids(anchors, pois.size(), "anchors", "POI ids");
    const int64_t total = log_weights.shape[0];
    parallel(total < 4096 ? 1 : threads, ceil_div(total, WINDOW), [&](Tasks& tasks) {
        Window window(*this);
        for (int64_t task; tasks.take(task);) {
            int64_t first = task * WINDOW, count = std::min<int64_t>(WINDOW, total - first);
            window.open(anchors, users, total / anchors.shape[0], first, count);
            choose(window, first, count);
            window.write_log_weights(&log_weights[first]);
        }
    });
}

void Sampler::draw(Longs anchors, Longs users, uint64_t seed, Longs ids, Floats log_weights, int threads) const {
    for (int64_t n = 0; n < users.shape[0]; n++)
        if (users[n] < 0 || users[n] >= INT32_MAX)
            throw std::invalid_argument("users has the id " + std::to_string(users[n]) +
                                        "; user ids run from 0 to 2**31 - 2");
    each_window(anchors, users, log_weights, threads, [&](Window& window, int64_t first, int count) {
        window.draw(random_word(seed, first));
        for (int i = 0; i < count; i++) ids[first + i] = window.chosen[i]->id;
    });
}

void Sampler::log_weight(Longs anchors, Longs ids, Floats log_weights, int threads) const {
    check_ids(ids, pois.size(), "ids", "POI ids");
    each_window(anchors, {}, log_weights, threads, [&](Window& window, int64_t first, int count) {
        for (int i = 0; i < count; i++) window.chosen[i] = &pois[position[ids[first + i]]];
    });
}

}  // namespace fastpoi
