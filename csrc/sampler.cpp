#include "sampler.h"

#include <string>

namespace fastpoi {
namespace {

#define FASTPOI_LANES 4
#include "cpu/vector.h"

constexpr int OWN_PATCHES = 512, TRIES = 96, WINDOW = 512;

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

// The one of begin:end in which `share` of their weight is reached, from the sums before each. It has weight if any
// has.
INLINE int32_t invert(const double* sums, int32_t begin, int32_t end, double share) {
    double point = sums[begin] + share * (sums[end] - sums[begin]);
    point = point < sums[end] ? point : sums[begin];
    const double* at = sums + begin;
    for (int32_t left = end - begin; left > 1; left -= left / 2) at += (at[left / 2] <= point) * (left / 2);
    return at - sums;
}

}  // namespace

// Up to WINDOW consecutive draws. They advance together, a stage at a time and without branches, so that their
// cache misses overlap and a rejection costs no misprediction.
class Sampler::Window {
public:
    const Poi* chosen[WINDOW];

    explicit Window(const Sampler& sampler) : s(sampler) {}

    // Draws first:first + count of the flattened [N, k] result.
    void open(const Longs& ids, const Longs& users, int64_t k, int64_t first, int count) {
        size = count, has_unvisited = false, anchors.clear();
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
                if (!s.leaf.empty()) __builtin_prefetch(&s.leaf[ids[n + 16]]);
            }
            if (!s.leaf.empty()) anchor.cover = {&s.leaf_covers[int64_t(s.leaf[ids[n]]) * LEAF_PATCHES], LEAF_PATCHES};
            for (int i = 0; i < anchor.cover.size; i += 4) __builtin_prefetch(anchor.cover.patches + i);
            if (!anchors.empty() && anchors.back().user == anchor.user) {
                anchor.seen = anchors.back().seen, anchor.seen_end = anchors.back().seen_end;
                anchor.unvisited = anchors.back().unvisited;
            } else if (users) {
                const int64_t *all = s.visited.data, *all_end = all + s.visited.shape[0];
                anchor.seen = std::lower_bound(all, all_end, anchor.user << 32);
                anchor.seen_end = std::lower_bound(anchor.seen, all_end, (anchor.user + 1) << 32);
                auto own = std::partition_point(s.unvisited.begin(), s.unvisited.end(),
                                                [&](const Unvisited& other) { return other.user < anchor.user; });
                if (own != s.unvisited.end() && own->user == anchor.user) anchor.unvisited = &*own;
            }
            if (anchor.unvisited) {
                anchor.skipped = anchor.cover.patches[0].upto * (1 - anchor.unvisited->total() / s.popularity_total);
                has_unvisited = true;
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
        std::vector<std::vector<Patch>> own(waiting && s.uses_distance ? anchors.size() : 0);
        for (int i = 0; i < waiting && s.uses_distance; i++) {
            Anchor& anchor = anchors[owner[pending[i]]];
            std::vector<Patch>& patches = own[owner[pending[i]]];
            if (!patches.empty()) continue;
            patches = s.cover(Box::around(*anchor.self), OWN_PATCHES, &anchor);
            anchor.cover = {patches.data(), int(patches.size())}, anchor.skipped = 0;
        }
        // Try on for about as long as the scans would take.
        int64_t budget = (s.nearest ? s.nearest : s.pois.size()) / 4 *
                         (waiting ? owner[pending[waiting - 1]] - owner[pending[0]] + 1 : 0);
        for (int tries = 0; waiting && (tries < TRIES || budget > 0); tries++) budget -= waiting, try_once();
        std::vector<std::pair<double, const Poi*>> sums;
        for (int i = 0; i < waiting; i++) {
            if (!i || owner[pending[i]] != owner[pending[i - 1]]) sums = scan(anchors[owner[pending[i]]]);
            const double total = sums.back().first;
            const double point = std::min(uniform(random_word(stream, counter++)) * total, std::nextafter(total, 0.));
            chosen[pending[i]] =
                std::partition_point(sums.begin(), sums.end(), [&](auto& own) { return own.first <= point; })->second;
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
    bool has_unvisited = false;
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
        counter += (has_unvisited ? 3 : 2) * count;
        for (int i = 0; i < count; i++) {
            const Anchor& anchor = anchors[owner[pending[i]]];
            Cover cover = anchor.cover;
            const Patch* patch = cover.patches;
            double point = uniform(random_word(stream, base + count + i));
            if (has_unvisited) point = anchor.skipped + point * (1 - anchor.skipped);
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
        for (int i = 0; (has_unvisited || s.nearest) && i < count; i++) {
            const Anchor& anchor = anchors[owner[pending[i]]];
            const double share = uniform(random_word(stream, base + i));
            if (s.nearest) {
                proposed[i] =
                    pois + invert(s.sums.data(), patches[i]->begin, patches[i]->begin + patches[i]->count, share);
                chance[i] = s.reaches[anchor.self - pois] < s.reach_to(*proposed[i], *anchor.self);
            } else if (anchor.unvisited && patches[i]->near_km == INFINITY) {
                proposed[i] = among_unvisited(anchor, share, uniform(random_word(stream, base + 2 * count + i)));
            }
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
            left += !((chance[i] > 0) & (patches[i]->count > 0) & s.allows(anchors[owner[slot]], *proposed[i]));
        }
        waiting = left;
    }

    const Poi* among_unvisited(const Anchor& anchor, double for_run, double within) const {
        const Unvisited& own = *anchor.unvisited;
        if (own.runs.empty()) return &s.pois[s.position[uint32_t(*anchor.seen)]];  // which is rejected
        auto [begin, end] = own.runs[invert(own.upto.data(), 0, own.runs.size(), for_run)];
        return &s.pois[s.by_weight[invert(s.sums_by_weight.data(), begin, end, within)]];
    }

    // The running sum of all allowed weights, from logarithms: all that is allowed may be too far away for a double.
    std::vector<std::pair<double, const Poi*>> scan(const Anchor& anchor) const {
        std::vector<std::pair<double, const Poi*>> sums;
        std::vector<Reach> neighbours;
        if (s.nearest) s.find_nearest(*anchor.self, neighbours), std::sort(neighbours.begin(), neighbours.end());
        double top = -INFINITY, sum = 0;
        for (size_t i = 0; i < (s.nearest ? neighbours.size() : s.pois.size()); i++) {
            const Poi& poi = s.pois[s.nearest ? neighbours[i].second : i];
            if (!s.allows(anchor, poi)) continue;
            sums.push_back({s.log_near(*anchor.self, poi), &poi});
            top = std::max({top, double(poi.log_popularity), sums.back().first});
        }
        if (top == -INFINITY)
            throw std::invalid_argument("nothing can be drawn for anchor " + std::to_string(anchor.self->id) +
                                        (anchor.user < 0 ? "" : " and user " + std::to_string(anchor.user)) +
                                        ": every POI is excluded or has no weight");
        for (auto& [own, poi] : sums) own = sum += std::exp(poi->log_popularity - top) + std::exp(own - top);
        return sums;
    }
};

Sampler::Sampler(Array<double> points, Array<double> counts, double popularity_weight, double power, double decay_km,
                 bool exclude_anchor, Longs visited, int32_t nearest, int threads)
    : pois(counts.shape[0]), position(pois.size()), log_nearness(std::log1p(-popularity_weight)), decay_km(decay_km),
      uses_distance(popularity_weight < 1), exclude_anchor(exclude_anchor), visited(visited), nearest(nearest) {
    const int32_t size = pois.size();
    if (!size || ((uses_distance || nearest) && (points.shape[0] != size || points.shape[1] != 3)))
        throw std::invalid_argument("the sampler needs a count and a point for each POI");
    if (nearest < 0 || (nearest && (uses_distance || !exclude_anchor)))
        throw std::invalid_argument("nearest neighbours are weighted by popularity alone, and leave out the anchor");
    const double most = *std::max_element(counts.data, counts.data + size);
    for (int32_t id = 0; id < size; id++) {
        double log_share = power == 0 ? 0 : counts[id] > 0 ? power * std::log(counts[id] / most) : -INFINITY;
        if (counts[id] < 0) never.resize(size), never[id] = true, log_share = -INFINITY;
        pois[id] = {{}, float(std::log(popularity_weight) + log_share), id};
        if (uses_distance || nearest) std::copy_n(points.at(id), 3, pois[id].at);
        popularity_total += std::exp(double(pois[id].log_popularity));
    }
    only_popular = {1, INFINITY, 0, popularity_total > 0 ? size : 0};
    if (uses_distance || nearest) build_tree(threads);
    for (int32_t at = 0; at < size; at++) position[pois[at].id] = at;
    popularity_total > 0 ? build_aliases() : aliases.push_back({1, 0});
    if (!nearest && popularity_total > 0) find_unvisited();
}

void Sampler::find_unvisited() {
    const int32_t size = pois.size();
    std::vector<int32_t> rank, seen;
    for (int64_t first = 0, stop = 0; first < visited.shape[0]; first = stop) {
        double weight = 0;
        for (; stop < visited.shape[0] && visited[stop] >> 32 == visited[first] >> 32; stop++) {
            if (uint32_t(visited[stop]) >= uint32_t(size)) throw std::invalid_argument("visited has an unknown POI id");
            weight += std::exp(pois[position[uint32_t(visited[stop])]].log_popularity);
        }
        if (weight < 0.75 * popularity_total) continue;
        if (by_weight.empty()) {
            by_weight.resize(size), rank.resize(size);
            std::iota(by_weight.begin(), by_weight.end(), 0);
            std::stable_sort(by_weight.begin(), by_weight.end(),
                             [&](int32_t a, int32_t b) { return pois[a].log_popularity < pois[b].log_popularity; });
            for (int32_t i = 0; i < size; i++) rank[pois[by_weight[i]].id] = i;
            sums_by_weight = running_weights([&](int32_t i) { return by_weight[i]; });
        }
        seen.assign({-1, size});
        for (int64_t at = first; at < stop; at++) seen.push_back(rank[uint32_t(visited[at])]);
        std::sort(seen.begin(), seen.end());
        Unvisited own{visited[first] >> 32, {}, {0}};
        for (size_t i = 1; i < seen.size(); i++)
            if (double run = sums_by_weight[seen[i]] - sums_by_weight[seen[i - 1] + 1]; run > 0)
                own.runs.push_back({seen[i - 1] + 1, seen[i]}), own.upto.push_back(own.total() + run);
        unvisited.push_back(std::move(own));
    }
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
