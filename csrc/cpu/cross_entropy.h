// The gradients of the sum of weight[r] * (logsumexp(score[r]) - score[r, target[r]]), for the scores of catalogue.h:
//
//     dscore[r, p] = weight[r] * (exp(score[r, p] - lse[r]) - (p == target[r]))
//
// Rows are taken a panel at a time. A task owns a stretch of POIs, which it walks in chunks that stay in the cache, and
// its own sums for the panel's queries. Given `lse`, a tile is scored again. To find it too, a first pass keeps the
// panel's exponentials, which saves one product of four.

constexpr int CHUNK_POIS = 8 * CATALOGUE_POIS;
constexpr int KEPT_TILE = (CATALOGUE_POIS + 1) * CATALOGUE_LANES;  // its last row is what the exponents are less by

struct Panel {
    int64_t row, stop, blocks;
    float* kept;  // [chunks, blocks, tiles of a chunk, KEPT_TILE], or null

    INLINE float* tile(int64_t chunk, int64_t block, int at) const {
        return kept + (chunk / CATALOGUE_POIS * blocks + block * (CHUNK_POIS / CATALOGUE_POIS) + at / CATALOGUE_POIS) *
                          KEPT_TILE;
    }
};

class CrossEntropyTiles : CatalogueTiles {
public:
    CrossEntropyTiles(const Catalogue& c, Floats weights, const CatalogueGradients& grads, const Panel& panel)
        : CatalogueTiles(c, LOG2E, bool(grads.curve)),
          weights(weights),
          grads(grads),
          panel(panel),
          pitch(padded(size)),
          queries(CATALOGUE_LANES * pitch),
          dtable(CHUNK_POIS * pitch),
          dbias(CHUNK_POIS * L) {
        dcurve.reset();
    }

    // `softmax` has one for each vector of the panel's rows.
    void keep_chunk(int64_t first, int pois, RunningSoftmax* softmax) {
        for (int64_t row = panel.row, block = 0; row < panel.stop; row += CATALOGUE_LANES, block++) {
            start(row);
            for (int at = 0; at < pois; at += CATALOGUE_POIS) {
                const int n = std::min(CATALOGUE_POIS, pois - at);
                float* kept = panel.tile(first, block, at);
                expect(first + at + n, kept, nullptr);
                fill(first + at, n, &upcoming);
                for (int lane = 0, stride = width; lane < stride; lane += L) {
                    RunningSoftmax& running = softmax[(row - panel.row + lane) / L];
                    running.add(tile + lane, stride, n, [=](int j, vf e) { store(kept + j * stride + lane, e); });
                    store(kept + KEPT_TILE - CATALOGUE_LANES + lane, running.top);
                }
            }
        }
    }

    // `dquery` has a [pitch, width] block for each block of the panel's rows.
    void add_chunk(int64_t first, int pois, float* dquery, double* curve_sums) {
        const bool in_place = size == pitch && grads.table;
        float* sums = in_place ? grads.table.at(first) : dtable;
        if (!in_place || !panel.row) clear(sums, pois * pitch);
        clear(dbias, pois * L);
        for (int64_t row = panel.row, block = 0; row < panel.stop; row += CATALOGUE_LANES, block++) {
            start(row, !panel.kept);
            for (int i = 0; i < count; i++) pad_row(queries + i * pitch, c.query.at(row + i), size);
            for (int at = 0; at < pois; at += CATALOGUE_POIS) {
                const int n = std::min(CATALOGUE_POIS, pois - at);
                const float* kept = panel.kept ? panel.tile(first, block, at) : nullptr;
                expect(first + at + n, kept ? kept + KEPT_TILE : nullptr, in_place ? sums + (at + n) * pitch : nullptr);
                if (!kept) fill(first + at, n);
                else if (grads.curve) add_distance<false>(first + at, n);
                differentiate(first + at, n, kept, dbias + at * L);
                if (grads.curve) dcurve.add(curve, positions, tile, n * width);
                if (grads.query)
                    product(size, width, n, {c.table.at(first + at), 1, c.table.stride[0]}, tile, width,
                            dquery + block * pitch * CATALOGUE_LANES, width, true, &upcoming);
                if (grads.table)
                    product(n, pitch, count, {tile, width, 1}, queries, pitch, sums + at * pitch, pitch, true,
                            &upcoming);
            }
            if (grads.curve) dcurve.flush(curve_sums);
        }
        for (int j = 0; grads.table && !in_place && j < pois; j++)
            if (panel.row) add_row(grads.table.at(first + j), sums + j * pitch, size);
            else trim_row(grads.table.at(first + j), sums + j * pitch, size);
        for (int j = 0; grads.bias && j < pois; j++)
            grads.bias[first + j] = sum_lanes(load(dbias + j * L)) + (panel.row ? grads.bias[first + j] : 0);
    }

private:
    const Floats weights;
    const CatalogueGradients& grads;
    const Panel panel;
    const int64_t pitch;
    Buffer<float> queries, dtable, dbias;
    CurveGradient dcurve;
    Upcoming upcoming;

    INLINE void expect(int64_t poi, const float* kept, const float* sums) {
        const int64_t left = std::min<int64_t>(CATALOGUE_POIS, c.table.shape[0] - poi);
        upcoming.reset();
        if (sums) upcoming.add(sums, pitch, left, pitch);
        upcoming.add(c.table.at(poi), c.table.stride[0], left, size);
        if (kept) upcoming.add(kept, CATALOGUE_LANES, CATALOGUE_POIS + 1, CATALOGUE_LANES);
    }

    // Fills the tile with the gradients of its scores, and adds those to each POI's vector of `sums`.
    INLINE void differentiate(int64_t first, int pois, const float* kept, float* sums) {
        float* scores = tile;
        for (int lane = 0, stride = width; lane < stride; lane += L) {
            vf weight = load_first(&weights[first_row + lane], count - lane);
            vf lse = lane_numbers() < count - lane ? load_first(&c.lse[first_row + lane], count - lane) * LOG2E
                                                   : splat(INFINITY);
            auto write = [=](auto dscore) {
                for (int j = 0, at = lane; j < pois; j++, at += stride) {
                    vf own = dscore(at);
                    store(scores + at, own), store(sums + j * L, load(sums + j * L) + own);
                }
            };
            if (!kept) {
                write([=](int at) { return weight * vexp2(load(scores + at) - lse); });
                continue;
            }
            vf factor = weight * vexp2(load(kept + KEPT_TILE - CATALOGUE_LANES + lane) - lse);
            vf least = 0x1p-110f / vabs(factor);  // a smaller product would soon be a slow denormal
            write([=](int at) { return load(kept + at) < least ? vf{} : factor * load(kept + at); });
        }
        for (int i = 0; i < count; i++)
            if (uint64_t j = c.targets[first_row + i] - first; j < uint64_t(pois))
                scores[j * width + i] -= weights[first_row + i], sums[j * L + i % L] -= weights[first_row + i];
    }
};

void cross_entropy_gradients(const Catalogue& c, bool finds_lse, Floats weights, const CatalogueGradients& grads,
                             int threads) {
    const int64_t rows = c.query.shape[0], pois = c.table.shape[0], size = c.table.shape[1], pitch = padded(size);
    const int64_t chunks = ceil_div(pois, CHUNK_POIS);
    const int64_t stretches = std::min<int64_t>(chunks, threads > 1 ? 8 * threads : 1);
    // What a panel keeps, and the stretches' sums for it, take about 8 MB unless one block takes more.
    const int64_t kept_floats = finds_lse * chunks * (CHUNK_POIS / CATALOGUE_POIS) * KEPT_TILE;
    const int64_t blocks = std::clamp<int64_t>((1 << 21) / (kept_floats + stretches * pitch * CATALOGUE_LANES), 1,
                                               std::max<int64_t>(ceil_div(rows, CATALOGUE_LANES), 1));
    const int64_t lanes = blocks * CATALOGUE_LANES;
    Buffer<float> dquery(stretches * lanes * pitch), kept(blocks * kept_floats);
    Buffer<RunningSoftmax> softmax(stretches * lanes / L);
    std::vector<double> dcurve(stretches * MOST_KNOTS);

    for (int64_t row = 0; row < std::max<int64_t>(rows, 1); row += lanes) {
        const Panel panel{row, std::min(row + lanes, rows), blocks, finds_lse ? &kept[0] : nullptr};
        auto each_chunk = [&](auto visit) {
            parallel(threads, stretches, [&](Tasks& tasks) {
                CrossEntropyTiles t(c, weights, grads, panel);
                for (int64_t s; tasks.take(s);)
                    for (int64_t start = chunks * s / stretches, at = start; at < chunks * (s + 1) / stretches; at++)
                        visit(t, s, at == start, at * CHUNK_POIS,
                              std::min<int64_t>(CHUNK_POIS, pois - at * CHUNK_POIS));
            });
        };
        if (finds_lse) {
            each_chunk([&](CrossEntropyTiles& t, int64_t s, bool starts, int64_t first, int count) {
                for (int64_t v = 0; starts && v < lanes / L; v++) softmax[s * lanes / L + v].reset();
                t.keep_chunk(first, count, softmax + s * lanes / L);
            });
            for (int64_t i = 0; i < panel.stop - row; i++) {
                for (int64_t s = 1; i % L == 0 && s < stretches; s++) softmax[i / L].join(softmax[(s * lanes + i) / L]);
                c.lse[row + i] = softmax[i / L].log2_sum(i % L) * LN2;
            }
        }
        each_chunk([&](CrossEntropyTiles& t, int64_t s, bool starts, int64_t first, int count) {
            if (starts) clear(dquery + s * lanes * pitch, lanes * pitch);
            t.add_chunk(first, count, dquery + s * lanes * pitch, &dcurve[s * MOST_KNOTS]);
        });
        parallel(threads, grads.query ? ceil_div(panel.stop - row, CATALOGUE_LANES) : 0, [&](Tasks& tasks) {
            for (int64_t block; tasks.take(block);) {
                float* sums = dquery + block * CATALOGUE_LANES * pitch;
                for (int64_t s = 1; s < stretches; s++)
                    add_row(sums, sums + s * lanes * pitch, CATALOGUE_LANES * pitch);
                const int64_t first = row + block * CATALOGUE_LANES;
                columns_to_rows(sums, [&](int64_t i) { return grads.query.at(first + i); },
                                std::min<int64_t>(CATALOGUE_LANES, panel.stop - first), size,
                                [&](int) { return splat(1.f); });
            }
        });
    }
    for (int64_t k = 0; k < grads.curve.shape[1]; k++) {
        for (int64_t s = 1; s < stretches; s++) dcurve[k] += dcurve[s * MOST_KNOTS + k];
        grads.curve[k] = dcurve[k];
    }
}
