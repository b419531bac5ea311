// The crowd's counts, made once from the training check-ins.
#include <tuple>

#include "crowd.h"

namespace fastpoi {
namespace {

constexpr int MOST_MOVES = 128, POPULAR = 64, MOST_KINDS = 1024, CITY_STRIDE = 16;

// A counting sort. each(add) calls add(list, value) for every value, and is called twice.
template <class Lists, class Each>
void gather(Lists& lists, int64_t count, Each each) {
    lists.starts.assign(count + 2, 0);
    each([&](int64_t list, int32_t) { lists.starts[list + 2]++; });
    std::partial_sum(lists.starts.begin(), lists.starts.end(), lists.starts.begin());
    lists.values.resize(lists.starts.back());
    each([&](int64_t list, int32_t value) { lists.values[lists.starts[list + 1]++] = value; });
}

}  // namespace

Crowd::Crowd(Longs user_offsets, Array<int32_t> pois, Longs times, Floats points, Array<int32_t> categories,
             int threads)
    : user_offsets(user_offsets),
      times(times),
      pois(pois),
      categories(categories),
      points(points),
      users(user_offsets.shape[0] - 1),
      catalogue(points.shape[0]),
      visitor_counts(catalogue) {
    const int64_t total = pois.shape[0];
    if (users < 0 || user_offsets[0] || user_offsets[users] != total || times.shape[0] != total || total > INT32_MAX ||
        categories.shape[0] != catalogue || !std::is_sorted(user_offsets.data, user_offsets.data + users + 1) ||
        std::any_of(pois.data, pois.data + total, [&](int32_t poi) { return poi < 0 || poi >= catalogue; }))
        throw std::invalid_argument("the crowd's check-ins do not fit its users and POIs");
    std::vector<int32_t> owners(total);
    for (int64_t user = 0; user < users; user++)
        std::fill(owners.begin() + user_offsets[user], owners.begin() + user_offsets[user + 1], user);
    first_time = total ? *std::min_element(times.data, times.data + total) : 0;
    auto minute = [&](int64_t row) { return int32_t(std::min<int64_t>((times[row] - first_time) / 60, INT32_MAX)); };
    gather(rows, catalogue, [&](auto add) {
        for (int64_t row = 0; row < total; row++) add(pois[row], row);
    });
    minutes = rows;
    for (int64_t row = 0; row < total; row += CITY_STRIDE) city_minutes.push_back(minute(row));
    std::sort(city_minutes.begin(), city_minutes.end());

    std::vector<int32_t> own;
    visitors.starts.assign(1, 0);
    for (int64_t poi = 0; poi < catalogue; poi++) {
        own.clear();
        for (int64_t at = rows.starts[poi]; at < rows.starts[poi + 1]; at++) {
            const int32_t ahead = rows.values[std::min(at + 16, total - 1)], user = owners[rows.values[at]];
            __builtin_prefetch(&owners[ahead]), __builtin_prefetch(&times[ahead]);
            minutes.values[at] = minute(rows.values[at]);
            if (own.empty() || own.back() != user) own.push_back(user);
        }
        std::sort(minutes.values.begin() + rows.starts[poi], minutes.values.begin() + rows.starts[poi + 1]);
        visitor_counts[poi] = own.size();
        // The sample starts elsewhere for each POI, so that no user is in all of them.
        for (int64_t kept = std::min<int64_t>(own.size(), MOST_VISITORS), i = 0; i < kept; i++)
            visitors.values.push_back(own[(i * own.size() / kept + poi) % own.size()]);
        visitors.starts.push_back(visitors.values.size());
    }
    gather(visited, users, [&](auto add) {
        for (int64_t poi = 0; poi < catalogue; poi++)
            for (const int32_t* user = visitors.begin(poi); user < visitors.end(poi); user++) add(*user, poi);
    });
    for (int64_t user = 0; user < users; user++) user_scales.push_back(1 / std::sqrt(visited.size(user) + 1.f));

    own = visitor_counts, own.resize(std::max<int64_t>(catalogue, POPULAR + 1));
    std::nth_element(own.begin(), own.begin() + POPULAR, own.end(), std::greater<>());
    popular_visitors = own[POPULAR] + 1;
    for (int64_t poi = 0; poi < catalogue; poi++)
        if (visitor_counts[poi] >= popular_visitors) popular.push_back(poi);
    count_moves(owners, threads);
    count_categories(owners);
}

void Crowd::count_moves(const std::vector<int32_t>& owners, int threads) {
    constexpr int STRETCH = 1024;
    std::vector<std::vector<Move>> found(ceil_div(catalogue, STRETCH));
    moves.starts.assign(catalogue + 1, 0);
    parallel(threads, found.size(), [&](Tasks& tasks) {
        std::vector<uint64_t> keys;  // the other POI, the direction and the user
        std::vector<Move> own;
        for (int64_t task; tasks.take(task);) {
            for (int64_t poi = task * STRETCH; poi < std::min(catalogue, (task + 1) * STRETCH); poi++) {
                keys.clear(), own.clear();
                for (const int32_t* row = rows.begin(poi); row < rows.end(poi); row++) {
                    const int32_t ahead = row[std::min<int64_t>(16, &rows.values.back() - row)];
                    __builtin_prefetch(&owners[ahead]), __builtin_prefetch(&pois[ahead]);
                    for (int step : {1, -1, 2, -2})
                        if (int64_t at = *row + step;
                            at >= 0 && at < pois.shape[0] && owners[at] == owners[*row] && pois[at] != poi)
                            keys.push_back(uint64_t(pois[at]) << 33 |
                                           uint64_t(step == 1    ? OUT
                                                    : step == -1 ? BACK
                                                                 : APART)
                                               << 31 |
                                           owners[at]);
                }
                std::sort(keys.begin(), keys.end());
                keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
                for (uint64_t key : keys) {
                    if (own.empty() || own.back().poi != int32_t(key >> 33)) own.push_back({int32_t(key >> 33), {}});
                    uint8_t& count = own.back().users[key >> 31 & 3];
                    count += count < 255;
                }
                if (own.size() > MOST_MOVES) {
                    auto order = [&](Move m) {
                        return std::tuple(-3 * m.users[OUT] - 2 * m.users[BACK] - m.users[APART],
                                          -visitor_counts[m.poi], m.poi);
                    };
                    std::nth_element(own.begin(), own.begin() + MOST_MOVES, own.end(),
                                     [&](Move a, Move b) { return order(a) < order(b); });
                    own.resize(MOST_MOVES);
                    std::sort(own.begin(), own.end(), [](Move a, Move b) { return a.poi < b.poi; });
                }
                moves.starts[poi + 1] = own.size();
                found[task].insert(found[task].end(), own.begin(), own.end());
            }
            found[task].shrink_to_fit();
        }
    });
    std::partial_sum(moves.starts.begin(), moves.starts.end(), moves.starts.begin());
    moves.values.reserve(moves.starts.back());
    for (std::vector<Move>& own : found)
        moves.values.insert(moves.values.end(), own.begin(), own.end()), own = std::vector<Move>();
}

// Kind 0 is no category, or one past the limit.
void Crowd::count_categories(const std::vector<int32_t>& owners) {
    for (int64_t poi = 0; poi < catalogue; poi++)
        kinds = std::max<int64_t>(kinds, std::min(categories[poi] + 1, MOST_KINDS - 1));
    kinds++;
    auto kind = [&](int64_t row) {
        return categories[pois[row]] + 1 < kinds ? std::max(categories[pois[row]] + 1, 0) : 0;
    };
    std::vector<double> follows(kinds * kinds), from(kinds), to(kinds, 1);
    for (int64_t row = 1; row < pois.shape[0]; row++)
        if (owners[row] == owners[row - 1] && pois[row] != pois[row - 1])
            follows[kind(row - 1) * kinds + kind(row)]++, from[kind(row - 1)]++, to[kind(row)]++;
    const double total = std::accumulate(to.begin(), to.end(), 0.);
    for (double count : to) category_shares.push_back(count / total);
    // Smoothed so heavily that one user's move says little.
    for (int64_t at = 0; at < kinds * kinds; at++)
        category_lifts.push_back((follows[at] + 30) / (from[at / kinds] * category_shares[at % kinds] + 30));
}

}  // namespace fastpoi
