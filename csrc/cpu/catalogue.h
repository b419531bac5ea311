// Tiles of score[r, p] = query[r] . table[p] + bias[p] + curve(km(anchor[r], point[p])). A block of rows lies along
// the lanes, and the table's rows are read in place.

constexpr int CATALOGUE_LANES = L == 16 ? 64 : 3 * L, CATALOGUE_POIS = 48;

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
    void start(int64_t row, bool scoring = true, int most = CATALOGUE_LANES) {
        first_row = row, count = std::min<int64_t>(most, c.query.shape[0] - row), width = padded(count);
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
