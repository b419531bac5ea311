// The features of a sequence's candidates, from the counts of crowd_index.cpp.
#include "crowd.h"

namespace fastpoi {
namespace {

constexpr int RECENT = 32, WEEK = 7 * 1440, MONTH = 30 * 1440;
constexpr float LEAST_SHARE = 0.05f;

typedef float Similarity __attribute__((vector_size(8)));
constexpr int OVERLAP = 0, WEIGHT = 1;

// Right to 2e-4, for x > 0. A row of features takes it in vectors.
inline float quick_log(float x) {
    int32_t word;
    std::memcpy(&word, &x, 4);
    const float exponent = (word >> 23) - 127, f = (word & 0x7fffff) * 0x1p-23f;
    return 0.69314718f * exponent + f * (0.99711529f + f * (-0.47000161f + f * (0.22449855f + f * -0.05846505f)));
}

template <class T, class Before>
inline const T* first_not(const T* at, int64_t count, Before before) {
    if (!count) return at;
    for (; count > 1; count -= count / 2) at += before(at[count / 2]) * (count / 2);
    return at + before(*at);
}

}  // namespace

// One sequence, read a check-in at a time. Its large arrays are kept between calls, and are left zero.
class Crowd::Walk {
public:
    Walk(const Crowd& crowd, const Asking& a, int64_t sequence)
        : c(crowd), a(a), first(a.offsets[sequence]), user(identify(sequence)), last(first - 1),
          scratch(own_scratch()), kind_counts(c.kinds) {
        if (int64_t(scratch.similarities.size()) < c.users) scratch.similarities.resize(c.users);
        if (int64_t(scratch.shares.size()) < c.catalogue)
            scratch.shares.resize(c.catalogue), scratch.seen.resize(c.catalogue);
    }
    ~Walk() {
        for (int32_t other : similar) scratch.similarities[other] = Similarity{};
        for (int64_t at = first; at <= last; at++)
            if (is_known(at)) scratch.seen[a.pois[at]] = false;
    }

    void advance(int64_t query) {
        for (anchor = a.anchors.at(query); last < a.asking[query];) read(++last);
        least = std::max(LEAST_SHARE * total, sizes / 2000) + FLT_MIN;  // so at most 2,000 POIs reach it
        now = std::clamp<int64_t>((a.times[last] - c.first_time) / 60, 0,
                                  c.city_minutes.empty() ? 0 : c.city_minutes.back());
        const int64_t count = c.city_minutes.size();
        month_share = (before(c.city_minutes.data(), count, now) - before(c.city_minutes.data(), count, now - MONTH)) /
                      (count + 1.f);
        for (int64_t i = 0; i < RECENT; i++)
            for (int axis = 0; axis < 3; axis++) recent[axis][i] = a.points.at(std::max(last - i, first))[axis];
    }

    // Writes a POI's features, or zeros, and says whether it is listed.
    bool describe(int32_t poi, float* out) const {
        std::fill_n(out, CROWD_FEATURES, 0.f);
        if (scratch.seen[poi]) return false;
        Similarity sums[4] = {};  // four, so that their additions overlap
        const int32_t *other = c.visitors.begin(poi), *end = c.visitors.end(poi);
        const Similarity* similarities = scratch.similarities.data();
        for (; other + 4 <= end; other += 4)
            for (int i = 0; i < 4; i++) sums[i] += similarities[other[i]];
        for (; other < end; other++) sums[0] += similarities[*other];
        sums[0] += sums[1] + (sums[2] + sums[3]);
        const float overlap = sums[0][OVERLAP], share = sums[0][WEIGHT];
        const Move *here = find_move(last, poi), *earlier = find_move(last - 1, poi);
        if (!here && !earlier && share < least && c.visitor_counts[poi] < c.popular_visitors) return false;

        const auto [mine, mine_end] = own_rows(poi);
        const Move moves = without_own(here, last, mine, mine_end),
                   earlier_moves = without_own(earlier, last - 1, mine, mine_end);
        const int others = c.visitor_counts[poi] - (mine < mine_end), visits = c.rows.size(poi) - (mine_end - mine);
        const int earlier_users = earlier_moves.users[OUT] + earlier_moves.users[BACK] + earlier_moves.users[APART];
        if (!(moves.users[OUT] | moves.users[BACK] | moves.users[APART] | earlier_users) && share < least &&
            others < c.popular_visitors)
            return false;

        const float* place = c.points.at(poi);
        float squares[RECENT], from_anchor = 0;
        for (int i = 0; i < RECENT; i++) {
            const float x = recent[0][i] - place[0], y = recent[1][i] - place[1], z = recent[2][i] - place[2];
            squares[i] = float(EARTH_KM * EARTH_KM) * (x * x + y * y + z * z) + 0.0025f;
        }
        float lanes[2][4] = {{1e9f, 1e9f, 1e9f, 1e9f}, {}};
        for (int i = 0; i < RECENT; i++)
            lanes[0][i % 4] = std::min(lanes[0][i % 4], squares[i]), lanes[1][i % 4] += 1 / (1 + squares[i]);
        const float nearest = *std::min_element(lanes[0], lanes[0] + 4),
                    around = std::accumulate(lanes[1], lanes[1] + 4, 0.f) / RECENT;
        for (int axis = 0; axis < 3; axis++) from_anchor += (anchor[axis] - place[axis]) * (anchor[axis] - place[axis]);
        const int32_t *minutes = c.minutes.begin(poi), count = c.minutes.size(poi),
                      so_far = before(minutes, count, now);
        const int kind = kind_of(c.categories[poi]), length = last - first + 1;
        const float values[CROWD_FEATURES] = {
            1.f + moves.users[OUT],
            1.f + moves.users[BACK],
            1.f + moves.users[APART],
            1.f + earlier_users,
            0.1f + 10 * share / float(total + FLT_MIN),
            0.1f + 10 * overlap / (std::min(others, MOST_VISITORS) + 2) / float(std::cbrt(total) + FLT_MIN),
            0.1f * (others + 0.5f),
            (visits + 0.5f) / (others + 0.5f),
            1.f + so_far - before(minutes, so_far, now - WEEK),
            (1.f + so_far - before(minutes, so_far, now - MONTH)) / (1 + visits * month_share),
            std::sqrt(float(EARTH_KM * EARTH_KM) * from_anchor + 0.0025f),
            std::sqrt(squares[1]),
            std::sqrt(nearest),
            0.05f + 5 * around,
            (kind_counts[kind] + 0.5f) / (length * c.category_shares[kind] + 0.5f),
            c.category_lifts[kind_of(a.categories[last]) * c.kinds + kind],
            0.1f * (is_known(last) ? std::max(c.visitor_counts[a.pois[last]] - (user >= 0), 0) + 0.5f : 0.5f),
            std::sqrt(last > first ? 0.01f + std::abs(a.times[last] - a.times[last - 1]) / 86400.f : 1.f),
            std::sqrt(0.1f * length),
            1,
        };
        for (int f = 0; f < CROWD_FEATURES; f++) out[f] = quick_log(values[f]);
        out[CROWD_FEATURES - 1] = 1;
        return true;
    }

    // In order, the POIs that may be listed.
    void propose(std::vector<int32_t>& found) {
        found = c.popular;
        for (int64_t at : {last, last - 1})
            for (const Move* move = is_known(at) ? c.moves.begin(a.pois[at]) : nullptr;
                 move && move < c.moves.end(a.pois[at]); move++)
                found.push_back(move->poi);
        // The least similar users hold too little to matter, so a little less than the least share is enough to be
        // proposed.
        const float faint = least / (2 * MOST_VISITORS), enough = 0.8f * least;
        auto each_visit = [&](auto visit) {
            for (int32_t other : similar)
                if (const float weight = scratch.similarities[other][WEIGHT]; weight >= faint)
                    for (const int32_t* poi = c.visited.begin(other); poi < c.visited.end(other); poi++)
                        visit(*poi, weight);
        };
        float* shares = scratch.shares.data();
        each_visit([&](int32_t poi, float weight) {
            if (shares[poi] < enough && shares[poi] + weight >= enough) found.push_back(poi);
            shares[poi] += weight;
        });
        each_visit([&](int32_t poi, float) { shares[poi] = 0; });
        std::sort(found.begin(), found.end());
        found.erase(std::unique(found.begin(), found.end()), found.end());
    }

private:
    struct Scratch {
        std::vector<Similarity> similarities;  // by user
        std::vector<float> shares;             // by POI, as is `seen`
        std::vector<uint8_t> seen;
    };
    const Crowd& c;
    const Asking& a;
    const int64_t first, user;
    int64_t last, now = 0;
    Scratch& scratch;
    std::vector<int32_t> similar, kind_counts;
    double total = 0, sizes = 0;  // of the similar users' weights, and of those times their POIs
    float least = 0, month_share = 0, recent[3][RECENT];
    const float* anchor = nullptr;

    static Scratch& own_scratch() {
        static thread_local Scratch scratch;
        return scratch;
    }
    static int32_t before(const int32_t* ordered, int64_t count, int64_t value) {
        return first_not(ordered, count, [=](int32_t x) { return x < value; }) - ordered;
    }
    // The given user, or else the one whose check-ins match the sequence's for longest from its start.
    int64_t identify(int64_t sequence) const {
        if (a.users[sequence] >= 0) return a.users[sequence] < c.users ? a.users[sequence] : -1;
        const int64_t length = a.offsets[sequence + 1] - first;
        if (!length || !is_known(first)) return -1;
        int64_t best = -1, longest = 0;
        for (const int32_t* row = c.rows.begin(a.pois[first]); row < c.rows.end(a.pois[first]); row++) {
            int64_t n = 0;
            while (n < length && *row + n < c.pois.shape[0] && c.times[*row + n] == a.times[first + n] &&
                   c.pois[*row + n] == a.pois[first + n])
                n++;
            if (n > longest) best = *row, longest = n;
        }
        return std::upper_bound(c.user_offsets.data, c.user_offsets.data + c.users, best) - c.user_offsets.data - 1;
    }
    bool is_known(int64_t at) const { return at >= first && a.pois[at] < c.catalogue; }
    int kind_of(int64_t category) const { return category >= 0 && category + 1 < c.kinds ? category + 1 : 0; }

    // A user's similarity is the POIs in common, rare ones counting more, over the root of their number of POIs.
    // Their weight is its cube.
    void read(int64_t at) {
        kind_counts[kind_of(a.categories[at])]++;
        const int64_t poi = a.pois[at];
        if (!is_known(at) || scratch.seen[poi]) return;
        scratch.seen[poi] = true;
        const float rarity = 1 / std::sqrt(c.visitor_counts[poi] + 1.f);
        for (const int32_t* other = c.visitors.begin(poi); other < c.visitors.end(poi); other++) {
            if (*other == user) continue;
            Similarity& own = scratch.similarities[*other];
            if (!own[OVERLAP]) similar.push_back(*other);
            const float overlap = own[OVERLAP] + rarity * c.user_scales[*other], weight = overlap * overlap * overlap;
            const double added = double(weight) - own[WEIGHT];
            own = Similarity{overlap, weight}, total += added, sizes += added * c.visited.size(*other);
        }
    }

    const Move* find_move(int64_t at, int32_t poi) const {
        if (!is_known(at)) return nullptr;
        const Move* move =
            first_not(c.moves.begin(a.pois[at]), c.moves.size(a.pois[at]), [=](Move m) { return m.poi < poi; });
        return move < c.moves.end(a.pois[at]) && move->poi == poi ? move : nullptr;
    }

    std::pair<const int32_t*, const int32_t*> own_rows(int32_t poi) const {
        const int32_t *all = c.rows.begin(poi), count = c.rows.size(poi);
        if (user < 0) return {all, all};
        const int32_t *begin = all + before(all, count, c.user_offsets[user]), *end = begin;
        while (end < all + count && *end < c.user_offsets[user + 1]) end++;
        return {begin, end};
    }

    // The moves between check-in `at` and a POI, less the user's, whose rows at that POI are given.
    Move without_own(const Move* found, int64_t at, const int32_t* row, const int32_t* end) const {
        Move move = found ? *found : Move{};
        bool own[DIRECTIONS] = {};
        for (; found && row < end; row++)
            for (int step : {1, -1, 2, -2})
                if (int64_t other = *row - step; other >= c.user_offsets[user] && other < c.user_offsets[user + 1])
                    own[step == 1 ? OUT : step == -1 ? BACK : APART] |= c.pois[other] == a.pois[at];
        for (int d = 0; d < DIRECTIONS; d++) move.users[d] -= own[d] && move.users[d] < 255;
        return move;
    }
};

void Crowd::check(const Asking& a) const {
    const int64_t total = a.pois.shape[0], sequences = a.users.shape[0], queries = a.asking.shape[0];
    if (a.offsets.shape[0] != sequences + 1 || a.offsets[0] || a.offsets[sequences] != total ||
        !std::is_sorted(a.offsets.data, a.offsets.data + sequences + 1) ||
        !std::is_sorted(a.asking.data, a.asking.data + queries))
        throw std::invalid_argument("the offsets and the asking check-ins must be in order");
    check_ids(a.asking, total, "asking", "check-ins");
    check_ids(a.pois, INT32_MAX, "pois", "POI ids");
}

template <class Visit>
void Crowd::each_query(const Asking& a, int threads, Visit visit) const {
    check(a);
    const int64_t *begin = a.asking.data, *end = begin + a.asking.shape[0];
    parallel(threads, a.users.shape[0], [&](Tasks& tasks) {
        for (int64_t sequence; tasks.take(sequence);) {
            Walk walk(*this, a, sequence);
            for (auto at = std::lower_bound(begin, end, a.offsets[sequence]); at < end && *at < a.offsets[sequence + 1];
                 at++)
                walk.advance(at - begin), visit(walk, at - begin);
        }
    });
}

void Crowd::describe(const Asking& a, Longs candidates, Floats out, int threads) const {
    for (int64_t query = 0; query < candidates.shape[0]; query++)
        check_ids({candidates.at(query), {candidates.shape[1]}}, catalogue, "candidates", "POI ids");
    each_query(a, threads, [&](Walk& walk, int64_t query) {
        const int64_t* own = candidates.at(query);
        for (int64_t i = 0; i < candidates.shape[1]; i++)
            __builtin_prefetch(visitors.begin(own[i])), __builtin_prefetch(&visitor_counts[own[i]]);
        for (int64_t i = 0; i < candidates.shape[1]; i++) walk.describe(own[i], out.at(query, i));
    });
}

std::pair<std::vector<int64_t>, std::vector<float>> Crowd::list(const Asking& a, int threads) const {
    std::vector<std::vector<int32_t>> listed(a.asking.shape[0]);
    std::vector<std::vector<float>> features(listed.size());
    each_query(a, threads, [&](Walk& walk, int64_t query) {
        std::vector<int32_t>& own = listed[query];
        walk.propose(own);
        float row[CROWD_FEATURES];
        size_t kept = 0;
        for (int32_t poi : own)
            if (walk.describe(poi, row))
                own[kept++] = poi, features[query].insert(features[query].end(), row, row + CROWD_FEATURES);
        own.resize(kept);
    });
    std::pair<std::vector<int64_t>, std::vector<float>> all;
    for (size_t query = 0; query < listed.size(); query++)
        for (int32_t poi : listed[query]) all.first.push_back(int64_t(query) << 32 | poi);
    all.second.reserve(all.first.size() * CROWD_FEATURES);
    for (const std::vector<float>& own : features) all.second.insert(all.second.end(), own.begin(), own.end());
    return all;
}

}  // namespace fastpoi
