// score[r, p] = query[r] . table[p] + bias[p] + curve(km(anchor[r], point[p])), reduced over all POIs to the top k,
// the log-sum-exp, or the count at or above a threshold. A task owns a block of rows, one a lane, and a stretch of POIs,
// whose table rows it reads in place.

constexpr int CATALOGUE_LANES = L == 16 ? 64 : 3 * L, CATALOGUE_POIS = 48;

// Replaces the worst of a heap of k, which is its root.
inline void replace_worst(Candidate* heap, int64_t k, Candidate added) {
    int64_t at = 0;
    for (int64_t child = 1; child < k; at = child, child = 2 * at + 1) {
        child += child + 1 < k && heap[child] < heap[child + 1];
        if (!(added < heap[child])) break;
        heap[at] = heap[child];
    }
    heap[at] = added;
}

class CatalogueTiles {
public:
    int count = 0, width = 0;
    Buffer<float> tile;

    // Scores come out times `gain`. With `keeps`, each pair's position on the curve is kept for its gradient.
    CatalogueTiles(const Catalogue& c, float gain, bool keeps = false)
        : tile(CATALOGUE_POIS * CATALOGUE_LANES), c(c), size(c.query.shape[1]), gain(gain), keeps(keeps),
          columns(padded(size) * CATALOGUE_LANES), positions(keeps * CATALOGUE_POIS * CATALOGUE_LANES) {
        if (!c.curve) return;
        curve.shape(c.curve.shape[1], false);
        curve.set(c.curve.data, gain);
        arc = Arc(c.unit, curve.knots);
    }

    // Without `scoring`, `fill` is not called.
    void start(int64_t row, bool scoring = true) {
        first_row = row, count = std::min<int64_t>(CATALOGUE_LANES, c.query.shape[0] - row), width = padded(count);
        if (scoring) rows_to_columns(columns, [&](int64_t i) { return c.query.at(row + i); }, count, size, gain);
    }

    void fill(int64_t first, int pois, Upcoming* upcoming = nullptr) {
        float* scores = tile;
        for (int j = 0, stride = width; c.bias && j < pois; j++) {
            const vf bias = splat(gain * c.bias[first + j]);
            for (int lane = 0; lane < stride; lane += L) store(scores + j * stride + lane, bias);
        }
        product(pois, width, size, {c.table.at(first), c.table.stride[0], 1}, columns, width, scores, width,
                bool(c.bias), upcoming);
        if (c.curve) add_distance<true>(first, pois);
    }

protected:
    const Catalogue& c;
    const int64_t size;
    const float gain;
    const bool keeps;
    Buffer<float> columns, positions;
    Curve curve;
    Arc arc;
    int64_t first_row = 0;

    template <bool Add>
    INLINE void add_distance(int64_t first, int pois) {
        arc.far ? add_distance<Add, true>(first, pois) : add_distance<Add, false>(first, pois);
    }

    // Not inlined: a target's own score and the scan must round alike, or the target could miss its own threshold.
    template <bool Add, bool Far>
    __attribute__((noinline)) void add_distance(int64_t first, int pois) {
        const Curve own_curve = curve;
        const Arc own_arc = arc;
        const float *x = c.points.at(0) + first, *y = c.points.at(1) + first, *z = c.points.at(2) + first;
        for (int lane = 0, stride = width; lane < stride; lane += L) {
            auto own = [&](int axis) { return load_first(c.anchors.at(axis) + first_row + lane, count - lane); };
            vf own_x = own(0), own_y = own(1), own_z = own(2);
            float *scores = tile, *kept = keeps ? &positions[0] : nullptr;
            for (int j = 0, at = lane; j < pois; j++, at += stride) {
                vf position = own_curve.limit(vabs(own_arc.position<Far>(own_x - x[j], own_y - y[j], own_z - z[j])));
                if (Add) store(scores + at, load(scores + at) + own_curve.at<false>(position));
                if (kept) store(kept + at, position);
            }
        }
    }
};

// What each stretch of POIs found for each row.
struct CatalogueFindings {
    const int64_t stretches, k;
    std::vector<Candidate> best;
    std::vector<float> log2_sums;
    std::vector<int64_t> counts;

    CatalogueFindings(int64_t rows, int64_t stretches, int64_t k)
        : stretches(stretches), k(k), best(rows * stretches * k, {-INFINITY, -1}), log2_sums(rows * stretches),
          counts(rows * stretches) {}

    void write(const Catalogue& c, int64_t row) {
        int64_t from = row * stretches, to = from + stretches;
        if (k) {
            Candidate* found = &best[from * k];
            std::sort(found, found + stretches * k);
            for (int64_t i = 0; i < k; i++)
                c.top_scores.at(row)[i] = found[i].score, c.top_ids.at(row)[i] = found[i].id;
        }
        if (c.counts) c.counts[row] = std::accumulate(&counts[from], counts.data() + to, int64_t(0));
        if (!c.lse) return;
        double top = std::max(*std::max_element(&log2_sums[from], log2_sums.data() + to), -FLT_MAX), sum = 0;
        for (int64_t i = from; i < to; i++) sum += std::exp2(log2_sums[i] - top);
        c.lse[row] = (top + std::log2(sum)) * LN2;
    }
};

void scan_catalogue(const Catalogue& c, int threads) {
    constexpr int VECTORS = CATALOGUE_LANES / L;
    const int64_t rows = c.query.shape[0], pois = c.table.shape[0], k = c.top_ids.shape[1];
    const int64_t blocks = ceil_div(rows, CATALOGUE_LANES);
    const int64_t stretches = blocks >= 4 * threads ? 1 : std::clamp<int64_t>(pois / 4096, 1, threads);
    CatalogueFindings found(rows, stretches, k);
    parallel(threads, blocks * stretches, [&](Tasks& tasks) {
        // With nothing else to find, scores are made in base 2 at once.
        const bool in_base_2 = !k && !c.counts;
        CatalogueTiles t(c, in_base_2 ? LOG2E : 1);
        std::vector<int64_t> hidden;  // poi * CATALOGUE_LANES + lane
        for (int64_t task; tasks.take(task);) {
            const int64_t row = task / stretches * CATALOGUE_LANES, stretch = task % stretches;
            const int64_t begin = pois * stretch / stretches, end = pois * (stretch + 1) / stretches;
            t.start(row);
            const int width = t.width;
            vf worst[VECTORS] = {}, threshold[VECTORS] = {};
            vi above[VECTORS] = {};
            RunningSoftmax softmax[VECTORS];
            for (RunningSoftmax& running : softmax) running.reset();
            hidden.clear();
            for (int i = 0; i < width; i++) worst[i / L][i % L] = i < t.count ? -INFINITY : INFINITY;
            for (int i = 0; i < t.count; i++) {
                if (c.counts && c.targets) t.fill(c.targets[row + i], 1);
                if (c.counts) threshold[i / L][i % L] = c.targets ? t.tile[i] : c.thresholds[row + i];
                for (int64_t e = 0; e < c.exclude.shape[1]; e++)
                    if (int64_t poi = c.exclude.at(row + i)[e]; poi >= begin && poi < end)
                        hidden.push_back(poi * CATALOGUE_LANES + i);
            }
            std::sort(hidden.begin(), hidden.end());
            auto next_hidden = hidden.begin();

            for (int64_t first = begin; first < end; first += CATALOGUE_POIS) {
                const int n = std::min<int64_t>(CATALOGUE_POIS, end - first);
                t.fill(first, n);
                for (; next_hidden != hidden.end() && *next_hidden < (first + n) * CATALOGUE_LANES; ++next_hidden)
                    t.tile[(*next_hidden / CATALOGUE_LANES - first) * width + *next_hidden % CATALOGUE_LANES] =
                        -INFINITY;
                for (int lane = 0, v = 0; lane < width; lane += L, v++) {
                    float* scores = t.tile + lane;
                    for (int j = 0; k && j < n; j++) {
                        vf score = load(scores + j * width);
                        if (!lanes_above(score, worst[v])) continue;
                        for (int i = 0; i < L; i++) {
                            if (!(score[i] > worst[v][i])) continue;
                            Candidate* heap = &found.best[((row + lane + i) * stretches + stretch) * k];
                            replace_worst(heap, k, {score[i], int32_t(first + j)});
                            worst[v][i] = heap->score;
                        }
                    }
                    if (c.counts) {
                        // "Not below", so that a NaN on either side counts against the target.
                        vi total{};
                        for (int j = 0; j < n; j++) total -= ~(load(scores + j * width) < threshold[v]);
                        above[v] += total;
                    }
                    if (c.lse) {
                        for (int j = 0; !in_base_2 && j < n; j++)
                            store(scores + j * width, load(scores + j * width) * LOG2E);
                        softmax[v].add(scores, width, n, [](int, vf) {});
                    }
                }
            }
            for (int i = 0; i < t.count; i++) {
                found.counts[(row + i) * stretches + stretch] = above[i / L][i % L];
                found.log2_sums[(row + i) * stretches + stretch] = softmax[i / L].log2_sum(i % L);
            }
            if (stretches == 1)
                for (int i = 0; i < t.count; i++) found.write(c, row + i);
        }
    });
    if (stretches > 1)
        for (int64_t row = 0; row < rows; row++) found.write(c, row);
}
