// The dense bias [B, H, n_q, n], zero at padding. A task owns a band of one head's rows; keys lie along the lanes.

constexpr int BIAS_BAND = 256, BIAS_ROWS = 16, BIAS_WIDTH = 128;

struct BiasPlan {
    int64_t heads, bands, tasks;

    explicit BiasPlan(const Floats& bias)
        : heads(bias.shape[1]), bands(ceil_div(bias.shape[2], BIAS_BAND)), tasks(bias.shape[0] * heads * bands) {}
    int64_t head(int64_t task) const { return task / bands % heads; }
};

// Calls visit(tile, each_vector) for each tile of a task.
template <class Visit>
INLINE void each_bias_tile(const Relation& relation, const Floats& bias, const BiasPlan& plan, int64_t task,
                           Pairs& pairs, Visit visit) {
    int64_t sequence = task / plan.bands / plan.heads, top = task % plan.bands * BIAS_BAND;
    pairs.queries.gather(sequence, [](int64_t) { return true; });
    pairs.keys.gather(sequence, [](int64_t) { return true; });
    pairs.use_head(plan.head(task));
    const float* real_query = relation.query_planes.at(REAL) + pairs.queries.start;
    const float* real_key = relation.key_planes.at(REAL) + pairs.keys.start;
    int stop = std::min<int64_t>(top + BIAS_BAND, pairs.queries.count), keys = pairs.keys.count;
    for (int row = top; row < stop; row += BIAS_ROWS)
        for (int first = 0; first < keys; first += BIAS_WIDTH) {
            int count = std::min(BIAS_WIDTH, keys - first);
            Tile tile{row, std::min(BIAS_ROWS, stop - row), first, int(padded(count))};
            float* corner = bias.at(sequence, plan.head(task), row) + first;
            // Calls move(place in the tile, place in `bias`, floats left in the row, which lanes are real).
            visit(tile, [=, stride = bias.stride[2]](auto move) {
                for (int j = 0; j < tile.rows; j++)
                    for (int lane = 0; lane < count; lane += L)
                        move(j * tile.width + lane, corner + j * stride + lane, count - lane,
                             load_first(real_key + first + lane, count - lane) * real_query[row + j] != 0.f);
            });
        }
}

void bias_forward(const Relation& relation, Floats out, int threads) {
    const BiasPlan plan(out);
    if (relation.packed) clear(out.data, out.shape[0] * out.shape[1] * out.shape[2] * out.shape[3]);
    parallel(threads, plan.tasks, [&](Tasks& tasks) {
        Pairs pairs(relation, false, 1, 0);
        Buffer<float> buffer(BIAS_ROWS * BIAS_WIDTH);
        float* sums = buffer;
        for (int64_t task; tasks.take(task);)
            each_bias_tile(relation, out, plan, task, pairs, [&](Tile tile, auto each_vector) {
                clear(sums, tile.size());
                pairs.read_curves<true, false>(tile, sums);
                each_vector([=](int at, float* to, int left, vi real) {
                    store_first(to, real ? load(sums + at) : vf{}, left);
                });
            });
    });
}

void bias_backward(const Relation& relation, Floats grad, const CurveGradients& grads, int threads) {
    const BiasPlan plan(grad);
    CurveTotals totals(plan.tasks);
    parallel(threads, plan.tasks, [&](Tasks& tasks) {
        Pairs pairs(relation, false, 1, BIAS_ROWS * BIAS_WIDTH);
        Buffer<float> buffer(BIAS_ROWS * BIAS_WIDTH);
        float* masked = buffer;
        for (int64_t task; tasks.take(task);) {
            each_bias_tile(relation, grad, plan, task, pairs, [&](Tile tile, auto each_vector) {
                each_vector([=](int at, float* from, int left, vi real) {
                    store(masked + at, real ? load_first(from, left) : vf{});
                });
                pairs.read_curves<false, true>(tile, nullptr);
                pairs.add_gradient(tile, masked, grads);
            });
            pairs.flush_gradient(totals, task);
        }
    });
    totals.write(grads, [&](int64_t task) { return plan.head(task); });
}
