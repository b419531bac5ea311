// STAN's candidate matching. For a query i and a candidate c, three sums over the check-ins j <= i of its sequence:
//
//     sum of (vector[c] . values[j]) * (km(c, j), |time[i] - time[j]|, 1)
//
// Candidates lie along the lanes and check-ins down the rows, so no sum crosses lanes.

constexpr int MATCHING_LANES = 4 * L, MATCHING_ROWS = 48;

class MatchingTiles {
public:
    const int64_t size, pitch;
    Buffer<float> tile;
    int count = 0, width = 0;

    explicit MatchingTiles(const Matching& m)
        : size(m.values.shape[1]), pitch(padded(size)), tile(MATCHING_ROWS * MATCHING_LANES), m(m),
          columns(pitch * MATCHING_LANES), arc(1, m.far ? 16 : 2) {}

    // Lane i is the POI `poi(i)`, asked for by the check-in `query(i)`.
    template <class Poi, class Query>
    INLINE void start(int lanes, Poi poi, Query query) {
        count = lanes, width = padded(lanes);
        for (int i = 0; i < width; i++) {
            const int64_t own = poi(std::min(i, count - 1)), asking = query(std::min(i, count - 1));
            for (int axis = 0; axis < 3; axis++) places[axis][i] = m.points.at(axis)[own];
            for (Plane p : {DAY, SECOND}) times[p][i] = m.relation.query_planes.at(p)[asking];
            last[i] = i < count ? asking : -1;
        }
    }
    template <class Row>
    INLINE void take_vectors(Row row) { rows_to_columns(columns, row, count, size, 1); }

    INLINE void fill(int64_t first, int rows) {
        product(rows, width, size, {m.values.at(first), m.values.stride[0], 1}, columns, width, tile, width, false);
    }

    // Calls visit(place in the tile, km, seconds, which lanes see it) for the check-ins from `first` on.
    template <class Visit>
    INLINE void each_pair(int lane, int64_t first, int rows, Visit visit) const {
        const Floats& planes = m.relation.key_planes;
        const float *day = planes.at(DAY), *second = planes.at(SECOND), *x = planes.at(X), *y = planes.at(Y),
                    *z = planes.at(Z);
        const vf own_x = load(places[0] + lane), own_y = load(places[1] + lane), own_z = load(places[2] + lane);
        const vf own_day = load(times[DAY] + lane), own_second = load(times[SECOND] + lane);
        const vi own_last = load(last + lane);
        const Arc own_arc = arc;
        for (int64_t j = first, at = lane, stride = width; j < first + rows; j++, at += stride) {
            vf dx = own_x - x[j], dy = own_y - y[j], dz = own_z - z[j];
            vf km = own_arc.far ? own_arc.position<true>(dx, dy, dz) : own_arc.position<false>(dx, dy, dz);
            visit(at, km - 1.f, vabs((own_day - day[j]) * 86400.f + (own_second - second[j])), own_last >= int32_t(j));
        }
    }

private:
    const Matching& m;
    Buffer<float> columns;
    const Arc arc;
    float places[3][MATCHING_LANES], times[2][MATCHING_LANES];
    int32_t last[MATCHING_LANES];
};

// Calls visit(first candidate, first check-in, one past the last that any lane sees) for each block of a sequence's
// candidates, whose flat number is query * candidates + c.
template <class Visit>
INLINE void each_candidate_block(const Matching& m, MatchingTiles& t, int64_t sequence, Visit visit) {
    const int64_t* span = m.relation.key_spans.at(sequence);
    const int64_t each = m.ids.shape[0] / std::max<int64_t>(m.values.shape[0], 1),
                  end = (span[START] + span[LENGTH]) * each;
    for (int64_t first = span[START] * each; first < end; first += MATCHING_LANES) {
        const int lanes = std::min<int64_t>(MATCHING_LANES, end - first);
        for (int64_t at = first + lanes; at < std::min(first + 2 * lanes, end); at++)
            prefetch_row(m.table.at(m.rows[at]), t.size);
        t.start(lanes, [&](int i) { return m.ids[first + i]; }, [&](int i) { return (first + i) / each; });
        visit(first, span[START], (first + lanes - 1) / each + 1);
    }
}

// `out` is [3, queries * candidates].
void matching_forward(const Matching& m, Floats out, int threads) {
    parallel(threads, m.relation.key_spans.shape[0], [&](Tasks& tasks) {
        MatchingTiles t(m);
        for (int64_t sequence; tasks.take(sequence);)
            each_candidate_block(m, t, sequence, [&](int64_t first, int64_t begin, int64_t stop) {
                t.take_vectors([&](int64_t i) { return m.table.at(m.rows[first + i]); });
                vf sums[MATCHING_LANES / L][3] = {};
                for (int rows; begin < stop; begin += rows) {
                    t.fill(begin, rows = std::min<int64_t>(MATCHING_ROWS, stop - begin));
                    for (int lane = 0; lane < t.width; lane += L) {
                        vf by_km{}, by_time{}, plain{};
                        t.each_pair(lane, begin, rows, [&, tile = &t.tile[0]](int64_t at, vf km, vf seconds, vi seen) {
                            vf score = seen ? load(tile + at) : vf{};
                            by_km += score * km, by_time += score * seconds, plain += score;
                        });
                        sums[lane / L][0] += by_km, sums[lane / L][1] += by_time, sums[lane / L][2] += plain;
                    }
                }
                for (int lane = 0; lane < t.count; lane += L)
                    for (int term = 0; term < 3; term++)
                        store_first(out.at(term) + first + lane, sums[lane / L][term], t.count - lane);
            });
    });
}

// `dvectors` has a row for each candidate.
void matching_backward(const Matching& m, Floats grad, Floats dvalues, Floats dvectors, int threads) {
    parallel(threads, m.relation.key_spans.shape[0], [&](Tasks& tasks) {
        MatchingTiles t(m);
        const int64_t size = t.size, pitch = t.pitch, longest = m.relation.key_length;
        Buffer<float> values(longest * pitch), sums(longest * pitch);
        Buffer<float> vectors(MATCHING_LANES * pitch), own_sums(MATCHING_LANES * pitch);
        for (int64_t sequence; tasks.take(sequence);) {
            const int64_t* span = m.relation.key_spans.at(sequence);
            for (int64_t j = 0; j < span[LENGTH]; j++) pad_row(values + j * pitch, m.values.at(span[START] + j), size);
            clear(sums, span[LENGTH] * pitch);
            each_candidate_block(m, t, sequence, [&](int64_t first, int64_t begin, int64_t stop) {
                for (int i = 0; i < t.count; i++) pad_row(vectors + i * pitch, m.table.at(m.rows[first + i]), size);
                for (int64_t j = begin, rows; j < stop; j += rows) {
                    rows = std::min<int64_t>(MATCHING_ROWS, stop - j);
                    for (int lane = 0; lane < t.width; lane += L) {
                        auto own = [&](int term) { return load_first(grad.at(term) + first + lane, t.count - lane); };
                        t.each_pair(lane, j, rows,
                                    [by_km = own(0), by_time = own(1), plain = own(2), tile = &t.tile[0]](
                                        int64_t at, vf km, vf seconds, vi seen) {
                                        store(tile + at, seen ? by_km * km + (by_time * seconds + plain) : vf{});
                                    });
                    }
                    const int64_t offset = (j - begin) * pitch;
                    product(t.count, pitch, rows, {t.tile, 1, t.width}, values + offset, pitch, own_sums, pitch,
                            j > begin);
                    product(rows, pitch, t.count, {t.tile, t.width, 1}, vectors, pitch, sums + offset, pitch, true);
                }
                for (int i = 0; i < t.count; i++) trim_row(dvectors.at(first + i), own_sums + i * pitch, size);
            });
            for (int64_t j = 0; j < span[LENGTH]; j++) trim_row(dvalues.at(span[START] + j), sums + j * pitch, size);
        }
    });
}

// The first sum alone [Q, P], for every row of the table and the check-ins `asking`, which are in order. The queries of
// a sequence share one running sum. The other two sums are inner products with one vector for each query.
void match_catalogue(const Matching& m, Longs asking, Floats out, int threads) {
    const int64_t pois = m.table.shape[0];
    parallel(threads, ceil_div(pois, MATCHING_LANES), [&](Tasks& tasks) {
        MatchingTiles t(m);
        for (int64_t task; tasks.take(task);) {
            const int64_t first = task * MATCHING_LANES;
            t.start(
                std::min<int64_t>(MATCHING_LANES, pois - first), [&](int i) { return first + i; },
                [](int) { return 0; });
            t.take_vectors([&](int64_t i) { return m.table.at(first + i); });
            vf sums[MATCHING_LANES / L] = {};
            for (int64_t query = 0, sequence = 0, j = 0; query < asking.shape[0]; query++) {
                for (const int64_t* span;
                     span = m.relation.key_spans.at(sequence), asking[query] >= span[START] + span[LENGTH];)
                    sequence++, j = span[START] + span[LENGTH], std::fill_n(sums, MATCHING_LANES / L, vf{});
                for (int rows; j <= asking[query]; j += rows) {
                    t.fill(j, rows = std::min<int64_t>(MATCHING_ROWS, asking[query] + 1 - j));
                    for (int lane = 0; lane < t.width; lane += L) {
                        vf sum{};
                        t.each_pair(lane, j, rows,
                                    [&, tile = &t.tile[0]](int64_t at, vf km, vf, vi) { sum += load(tile + at) * km; });
                        sums[lane / L] += sum;
                    }
                }
                for (int lane = 0; lane < t.count; lane += L)
                    store_first(out.at(query) + first + lane, sums[lane / L], t.count - lane);
            }
        }
    });
}
