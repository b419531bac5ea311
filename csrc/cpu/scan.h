// The catalogue's scores, reduced over all POIs to the top k, the log-sum-exp, or the count at or above a threshold.
// A task owns a block of rows and a stretch of POIs. Many rows lie along the lanes; for a few, the POIs do.

constexpr int FEW_ROWS = L / 2 - 1, RUN_POIS = 256;

// One row's scores for a run of POIs, from the table or from its compact copy.
class RowRuns {
public:
    alignas(64) float scores[RUN_POIS];

    explicit RowRuns(const Catalogue& c) : c(c), size(c.query.shape[1]), query(FEW_ROWS * padded(size)) {
        for (int64_t row = 0; row < c.query.shape[0]; row++) {
            pad_row(query + row * padded(size), c.query.at(row), size);
            for (int64_t i = 0; c.compact && i < size; i++) query[row * padded(size) + i] *= c.steps[i];
        }
        if (!c.curve) return;
        curve.shape(c.curve.shape[1], false);
        curve.set(c.curve.data, 1);
        arc = Arc(c.unit, curve.knots);
    }

    // Lanes past the last POI get -inf. Not inlined, so that a target's own score and the scan round alike.
    __attribute__((noinline)) void fill(int64_t row, int64_t first, int pois) {
        const float* own = query + row * padded(size);
        for (int at = 0; at < pois; at += L) {
            const int64_t poi = first + at, left = pois - at;
            vf score = c.compact ? dots(own, c.compact, poi, left) : dots(own, c.table, poi, left);
            if (c.bias) score += load_first(&c.bias[poi], left);
            if (c.curve) {
                auto gap = [&](int axis) {
                    return c.anchors.at(axis)[row] - load_first(c.points.at(axis) + poi, left);
                };
                vf position =
                    arc.far ? arc.position<true>(gap(0), gap(1), gap(2)) : arc.position<false>(gap(0), gap(1), gap(2));
                score += curve.at<false>(curve.limit(vabs(position)));
            }
            store(scores + at, lane_numbers() < int32_t(left) ? score : splat(-INFINITY));
        }
    }

private:
    const Catalogue& c;
    const int64_t size;
    Buffer<float> query;
    Curve curve;
    Arc arc;

    // The compact copy's rows are padded to whole vectors.
    template <class T>
    INLINE vf dots(const float* own, const Array<T>& table, int64_t first, int64_t left) const {
        vf sums[L];
        const int64_t whole = sizeof(T) == 2 ? padded(size) : size / L * L;
        UNROLL for (int j = 0; j < L; j++) {  // in the order of memory, which the processor then reads ahead
            const T* row = table.at(first + std::min<int64_t>(j, left - 1));
            vf sum{};
            for (int64_t i = 0; i < whole; i += L) {
                __builtin_prefetch(row + i + 2048 / sizeof(T));
                sum += load(own + i) * load(row + i);
            }
            if constexpr (sizeof(T) == 4)
                if (whole < size) sum += load(own + whole) * load_first(row + whole, size - whole);
            sums[j] = sum;
        }
        UNROLL for (int half = L / 2; half; half /= 2)
            UNROLL for (int j = 0; j < half; j++)
                sums[j] = zip<0>(sums[j], sums[j + half]) + zip<1>(sums[j], sums[j + half]);
        return sums[0];
    }
};

// The excluded POIs of a stretch, as poi * CATALOGUE_LANES + the row's number in its block.
class Hidden {
public:
    Hidden(const Catalogue& c, int64_t row, int count, int64_t begin, int64_t end) {
        for (int i = 0; i < count; i++)
            for (int64_t e = 0; e < c.exclude.shape[1]; e++)
                if (int64_t poi = c.exclude.at(row + i)[e]; poi >= begin && poi < end)
                    keys.push_back(poi * CATALOGUE_LANES + i);
        std::sort(keys.begin(), keys.end());
    }
    // Calls hide(poi, row) for those not yet visited that lie before `stop`.
    template <class Hide>
    INLINE void upto(int64_t stop, Hide hide) {
        for (; next < keys.size() && keys[next] < stop * CATALOGUE_LANES; next++)
            hide(keys[next] / CATALOGUE_LANES, keys[next] % CATALOGUE_LANES);
    }

private:
    std::vector<int64_t> keys;
    size_t next = 0;
};

INLINE const bool* offered_to(const Catalogue& c, int64_t row) {
    return c.offered.at(c.offered.shape[0] > 1 ? row : 0);
}

inline void scan_few_rows(const Catalogue& c, int64_t begin, int64_t end, Finding* found) {
    const int rows = c.query.shape[0];
    RowRuns t(c);
    RunningSoftmax softmax[FEW_ROWS];
    float thresholds[FEW_ROWS];
    std::vector<Hidden> hidden;
    for (int row = 0; row < rows; row++) {
        softmax[row].reset(), hidden.emplace_back(c, row, 1, begin, end);
        if (c.counts && c.targets) t.fill(row, c.targets[row], 1);
        if (c.counts) thresholds[row] = c.targets ? t.scores[0] : c.thresholds[row];
    }
    for (int64_t first = begin; first < end; first += RUN_POIS)
        for (int row = 0, n = std::min<int64_t>(RUN_POIS, end - first); row < rows; row++) {
            t.fill(row, first, n);
            hidden[row].upto(first + n, [&](int64_t poi, int) { t.scores[poi - first] = -INFINITY; });
            Best& best = found[row].best;
            const bool* offered = c.offered ? offered_to(c, row) + first : nullptr;
            const bool any = c.top_ids && (!offered || std::memchr(offered, true, n));
            for (int at = 0; any && at < n; at += L)
                for (uint32_t lanes = lanes_above(load(t.scores + at), splat(best.worst)); lanes; lanes &= lanes - 1)
                    if (int j = at + __builtin_ctz(lanes); (!offered || offered[j]) && t.scores[j] > best.worst)
                        best.add({t.scores[j], int32_t(first + j)});
            for (int j = 0; c.counts && j < n; j++) found[row].count += !(t.scores[j] < thresholds[row]);
            for (int at = 0; c.lse && at < n; at += L) store(t.scores + at, load(t.scores + at) * LOG2E);
            if (c.lse) softmax[row].add(t.scores, L, ceil_div(n, L), [](int, vf) {});
        }
    for (int row = 0; row < rows; row++) {
        for (int round = 1; round < L; round *= 2) {
            const RunningSoftmax own = softmax[row];
            softmax[row] = {zip<0>(own.top, own.top), zip<0>(own.sum, own.sum)};
            softmax[row].join({zip<1>(own.top, own.top), zip<1>(own.sum, own.sum)});
        }
        found[row].log2_sum = softmax[row].log2_sum(0);
    }
}

inline void scan_block(const Catalogue& c, int64_t row, int count, int64_t begin, int64_t end, Finding* found) {
    constexpr int VECTORS = CATALOGUE_LANES / L;
    const bool in_base_2 = !c.top_ids && !c.counts;  // with nothing else to find, scores are made in base 2 at once
    CatalogueTiles t(c, in_base_2 ? LOG2E : 1);
    t.start(row, true, count);
    const int width = t.width;
    const bool* shared = c.offered.shape[0] == 1 ? c.offered.data : nullptr;
    vf worst[VECTORS] = {}, threshold[VECTORS] = {};
    vi above[VECTORS] = {};
    RunningSoftmax softmax[VECTORS];
    for (RunningSoftmax& running : softmax) running.reset();
    for (int i = 0; i < width; i++) worst[i / L][i % L] = i < t.count ? -INFINITY : INFINITY;
    for (int i = 0; c.counts && i < t.count; i++) {
        if (c.targets) t.fill(c.targets[row + i], 1);
        threshold[i / L][i % L] = c.targets ? t.tile[i] : c.thresholds[row + i];
    }
    Hidden hidden(c, row, t.count, begin, end);

    for (int64_t first = begin; first < end; first += CATALOGUE_POIS) {
        const int n = std::min<int64_t>(CATALOGUE_POIS, end - first);
        t.fill(first, n);
        hidden.upto(first + n, [&](int64_t poi, int i) { t.tile[(poi - first) * width + i] = -INFINITY; });
        for (int lane = 0, v = 0; lane < width; lane += L, v++) {
            float* scores = t.tile + lane;
            for (int j = 0; c.top_ids && j < n; j++) {
                uint32_t lanes = lanes_above(load(scores + j * width), worst[v]);
                if (!lanes || (shared && !shared[first + j])) continue;
                for (; lanes; lanes &= lanes - 1) {
                    const int i = __builtin_ctz(lanes);
                    if (c.offered && !offered_to(c, row + lane + i)[first + j]) continue;
                    Best& best = found[lane + i].best;
                    best.add({scores[j * width + i], int32_t(first + j)});
                    if (best.worst != worst[v][i]) worst[v][i] = best.worst;
                }
            }
            if (c.counts) {
                // "Not below", so that a NaN on either side counts against the target.
                vi total{};
                for (int j = 0; j < n; j++) total -= ~(load(scores + j * width) < threshold[v]);
                above[v] += total;
            }
            for (int j = 0; c.lse && !in_base_2 && j < n; j++)
                store(scores + j * width, load(scores + j * width) * LOG2E);
            if (c.lse) softmax[v].add(scores, width, n, [](int, vf) {});
        }
    }
    for (int i = 0; i < t.count; i++)
        found[i].count = above[i / L][i % L], found[i].log2_sum = softmax[i / L].log2_sum(i % L);
}

void scan_catalogue(const Catalogue& c, int threads) {
    const int64_t rows = c.query.shape[0], pois = c.table.shape[0];
    // With long lists, choosing takes longer than scoring, and a narrow block's lists stay in the cache.
    const bool long_lists = 64 * c.top_ids.shape[1] > pois;
    const int64_t lanes = long_lists ? L : CATALOGUE_LANES, blocks = ceil_div(rows, lanes);
    const int64_t work = pois * c.table.shape[1] * std::min<int64_t>(rows + 3, CATALOGUE_LANES);
    const int64_t stretches =
        blocks >= (long_lists ? 1 : 4) * threads ? 1 : std::clamp<int64_t>(std::min(work >> 19, pois), 1, threads);
    std::vector<Finding> shared(stretches > 1 ? stretches * rows : 0);
    parallel(threads, blocks * stretches, [&](Tasks& tasks) {
        std::vector<Finding> own(stretches > 1 ? 0 : std::min(rows, lanes));
        for (int64_t task; tasks.take(task);) {
            const int64_t row = task / stretches * lanes, stretch = task % stretches;
            const int64_t begin = pois * stretch / stretches, end = pois * (stretch + 1) / stretches;
            const int count = std::min(lanes, rows - row);
            Finding* found = stretches > 1 ? &shared[stretch * rows + row] : own.data();
            for (int i = 0; i < count; i++) found[i].best.reset(c.top_ids.shape[1]), found[i].count = 0;
            rows <= FEW_ROWS ? scan_few_rows(c, begin, end, found) : scan_block(c, row, count, begin, end, found);
            for (int i = 0; i < count; i++) {
                found[i].best.trim();
                if (stretches == 1) write_findings(c, row + i, found + i, 1, 0);
            }
        }
    });
    parallel(threads, stretches > 1 ? rows : 0, [&](Tasks& tasks) {
        for (int64_t row; tasks.take(row);) write_findings(c, row, &shared[row], stretches, rows);
    });
}
