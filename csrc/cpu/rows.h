// Work on chosen rows of an embedding table. The rows are far apart in memory, so each loop asks for them early.

constexpr int ROWS_AHEAD = 12, FLOATS_A_TASK = 32 * 1024;

INLINE void prefetch_row(const float* row, int64_t size) {
    for (int64_t c = 0; c < size; c += 16) __builtin_prefetch(row + c);
    __builtin_prefetch(row + size - 1);
}

// `floats` is what a row reads or writes.
template <class Visit>
INLINE void each_row(int64_t rows, int64_t floats, int threads, Visit visit) {
    const int64_t each = ceil_div(FLOATS_A_TASK, floats + L);
    parallel(threads, ceil_div(rows, each), [&](Tasks& tasks) {
        const Visit own = visit;  // a copy stays in registers
        for (int64_t task; tasks.take(task);)
            for (int64_t row = task * each, end = std::min(rows, row + each); row < end; row++) own(row);
    });
}

INLINE bool is_large(const Floats& table) { return table.shape[0] * table.shape[1] > 128 * 1024; }

// to = the sum over begin <= i < end of weight(i) * row(i), four vectors at a time.
template <class Row, class Weight>
INLINE void sum_rows(float* to, int64_t size, int64_t begin, int64_t end, Row row, Weight weight) {
    int64_t c = 0;
    for (; c + 4 * L <= size; c += 4 * L) {
        vf sums[4] = {};
        for (int64_t i = begin; i < end; i++)
            UNROLL for (int v = 0; v < 4; v++) sums[v] += weight(i) * load(row(i) + c + v * L);
        UNROLL for (int v = 0; v < 4; v++) store(to + c + v * L, sums[v]);
    }
    if (c == size) return;
    vf sums[4] = {};
    for (int64_t i = begin; i < end; i++)
        UNROLL for (int v = 0; v < 4; v++)
            if (c + v * L < size) sums[v] += weight(i) * load_first(row(i) + c + v * L, size - c - v * L);
    UNROLL for (int v = 0; v < 4; v++)
        if (c + v * L < size) store_first(to + c + v * L, sums[v], size - c - v * L);
}

// out[n, j] = query[n] . table[ids[n * k + j]]
void dot_rows(Floats query, Floats table, Longs ids, Floats out, int threads) {
    const int64_t size = table.shape[1], last = ids.shape[0] - 1, k = out.shape[1];
    each_row(query.shape[0], k * size, threads, [=, far = is_large(table)](int64_t n) {
        for (int64_t j = 0; j < k; j++) {
            if (far) prefetch_row(table.at(ids[std::min(n * k + j + ROWS_AHEAD, last)]), size);
            out.at(n)[j] = dot(query.at(n), table.at(ids[n * k + j]), size);
        }
    });
}

// out[n] = sum over j of weights[n * k + j] * table[ids[n * k + j]]. Absent weights are 1.
void gather_rows(Floats table, Longs ids, Floats weights, Floats out, int threads) {
    const int64_t size = table.shape[1], last = ids.shape[0] - 1, k = ids.shape[0] / std::max<int64_t>(out.shape[0], 1);
    each_row(out.shape[0], k * size, threads, [=, far = is_large(table)](int64_t n) {
        for (int64_t at = n * k; far && at < (n + 1) * k; at++)
            prefetch_row(table.at(ids[std::min(at + k + ROWS_AHEAD, last)]), size);
        sum_rows(out.at(n), size, n * k, (n + 1) * k, [&](int64_t at) { return table.at(ids[at]); },
                 [&](int64_t at) { return weights ? weights[at] : 1.f; });
    });
}

// The transpose of gather_rows. Each row of `table` is summed in the order of the ids, so no thread count changes it.
void scatter_rows(Floats from, Longs ids, Floats weights, Floats table, int threads) {
    const int64_t size = table.shape[1], total = ids.shape[0], k = total / std::max<int64_t>(from.shape[0], 1);
    if (total * 8 < table.shape[0] && table.stride[0] == size) {  // mostly zeros
        each_row(ceil_div(table.shape[0], 1024), 1024 * size, threads, [=](int64_t part) {
            clear(table.at(part * 1024), std::min<int64_t>(1024, table.shape[0] - part * 1024) * size);
        });
        for (int64_t at = 0; at < total; at++)
            add_row(table.at(ids[at]), from.at(at / k), size, weights ? weights[at] : 1);
        return;
    }
    // A counting sort by row, so that each row is summed in registers and written once.
    std::vector<int32_t> ends(table.shape[0] + 1);
    Buffer<int32_t> sources(total), places(weights ? total : 0);
    for (int64_t at = 0; at < total; at++) ends[ids[at] + 1]++;
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    for (int64_t n = 0, at = 0; at < total; n++)
        for (int64_t j = 0; j < k; j++, at++) {
            int32_t to = ends[ids[at]]++;
            sources[to] = n;
            if (weights) places[to] = at;
        }
    const int32_t *end = ends.data(), *source = sources, *place = places;
    each_row(table.shape[0], size + size * total / std::max<int64_t>(table.shape[0], 1), threads, [=](int64_t row) {
        sum_rows(table.at(row), size, row ? end[row - 1] : 0, end[row], [&](int64_t i) { return from.at(source[i]); },
                 [&](int64_t i) { return weights ? weights[place[i]] : 1.f; });
    });
}

// One AdamW step on the given rows.
void row_adam(const RowAdam& step, int threads) {
    const int64_t size = step.table.shape[1], rows = step.rows.shape[0];
    each_row(rows, 4 * size, threads, [a = step, size, rows](int64_t i) {
        int64_t ahead = a.rows[std::min(i + ROWS_AHEAD / 2, rows - 1)];
        prefetch_row(a.table.at(ahead), size);
        prefetch_row(a.moments.at(ahead), 2 * size);
        float *weight = a.table.at(a.rows[i]), *mean = a.moments.at(a.rows[i]), *square = mean + size;
        for (int64_t c = 0; c < size; c += L) {
            int64_t left = size - c;
            vf g = load_first(a.grad.at(i) + c, left);
            vf m = a.beta1 * load_first(mean + c, left) + (1 - a.beta1) * g;
            vf v = a.beta2 * load_first(square + c, left) + (1 - a.beta2) * g * g;
            vf w = load_first(weight + c, left) * a.shrink - a.step_size * m / (vsqrt(v * a.variance_scale) + a.eps);
            store_first(mean + c, m, left), store_first(square + c, v, left), store_first(weight + c, w, left);
        }
    });
}
