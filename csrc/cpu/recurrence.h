// An LSTM over runs of rows, each from a zero state: its states, or for each run a query's attention over them.
// The input's part of the gates is computed once a row, however many runs read it. A few runs of about one length
// advance together, and the backward pass unrolls them again, so memory does not grow with the runs' total length.

INLINE vf sigmoid(vf x) {
    const vf power = x * -LOG2E;
    return 1.f / (1.f + vexp2(power > 120.f ? splat(120.f) : power));
}
INLINE vf vtanh(vf x) { return 2.f * sigmoid(2.f * x) - 1.f; }

struct RecurrencePlan {
    const int64_t size, pitch;
    int64_t longest = 1, pieces;
    std::vector<int64_t> offsets{0};  // of the runs, laid end to end
    Buffer<float> rows, columns;      // the weight with padded gates, and its transpose

    RecurrencePlan(const Recurrence& r, int threads)
        : size(r.weight.shape[1]), pitch(padded(size)), rows(4 * pitch * pitch), columns(4 * pitch * pitch) {
        for (int64_t run = 0; run < r.starts.shape[0]; run++) {
            longest = std::max(longest, r.stops[run] - r.starts[run]);
            offsets.push_back(offsets.back() + r.stops[run] - r.starts[run]);
        }
        pieces = std::min<int64_t>(ceil_div(offsets.back(), 128), threads > 1 ? 2 * threads : 1);
        clear(rows, 4 * pitch * pitch);
        for (int64_t o = 0; o < 4 * size; o++) pad_row(rows + padded_row(o) * pitch, r.weight.at(o), size);
        rows_to_columns(columns, [&](int64_t o) { return rows + o * pitch; }, 4 * pitch, pitch, 1);
    }
    int64_t padded_row(int64_t o) const { return o / size * pitch + o % size; }
    int64_t first_run(int64_t piece) const {
        return std::lower_bound(offsets.begin(), offsets.end(), offsets.back() * piece / pieces) - offsets.begin();
    }
};

// Holds a slot for each step of each of a block's runs, by step and then by run. The longest run is first.
class Unrolled {
public:
    static constexpr int MOST_RUNS = 48, LEAST_RUNS = 6, USUAL_SLOTS = 384;
    const int64_t size, pitch, room;
    Buffer<float> gates, cells, squashed, earlier, states, shares;  // `earlier` is the state that a step starts from
    std::vector<int64_t> firsts;                                    // each step's first slot
    const int64_t* runs = nullptr;

    Unrolled(const Recurrence& r, const RecurrencePlan& plan)
        : size(plan.size), pitch(plan.pitch), room(std::max<int64_t>(USUAL_SLOTS, LEAST_RUNS * plan.longest)),
          gates(room * 4 * pitch), cells(room * pitch), squashed(room * pitch), earlier(room * pitch),
          states(room * pitch), shares(room + L), r(r), plan(plan) {}

    template <class Visit>
    void each_block(int64_t piece, Visit visit) {
        std::vector<int64_t> order(plan.first_run(piece + 1) - plan.first_run(piece));
        std::iota(order.begin(), order.end(), plan.first_run(piece));
        std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return length(a) > length(b); });
        for (int64_t done = 0, left, count; (left = order.size() - done); done += count) {
            runs = &order[done];
            count = std::clamp<int64_t>(USUAL_SLOTS / length(runs[0]) / LEAST_RUNS * LEAST_RUNS, LEAST_RUNS, MOST_RUNS);
            unroll(count = std::min(count, left));
            visit(count);
        }
    }

    INLINE int64_t length(int64_t run) const { return r.stops[run] - r.starts[run]; }
    INLINE int64_t row(int64_t run, int64_t step) const {
        return r.reverse ? r.stops[run] - 1 - step : r.starts[run] + step;
    }
    INLINE int64_t place(int64_t run, int64_t step) const { return plan.offsets[run] + row(run, step) - r.starts[run]; }
    INLINE int64_t count(int64_t step) const { return firsts[step + 1] - firsts[step]; }
    INLINE float* state(int64_t i, int64_t step) const { return states + (firsts[step] + i) * pitch; }

    // Leaves the softmax over the block's i-th run in the first of `shares`.
    void attend(int64_t i) {
        const int64_t n = length(runs[i]);
        float top = -FLT_MAX;
        for (int64_t step = 0; step < n; step++)
            top = std::max(top, shares[step] = dot(r.query.at(runs[i]), state(i, step), size));
        store(shares + n, splat(-INFINITY));
        vf sum{};
        for (int64_t at = 0; at < n; at += L) {
            const vf weight = vexp2((load(shares + at) - top) * LOG2E);
            store(shares + at, weight), sum += weight;
        }
        trim_row(shares, shares, n, 1 / sum_lanes(sum));
    }

private:
    const Recurrence& r;
    const RecurrencePlan& plan;

    void unroll(int64_t active) {
        const int64_t size = this->size, pitch = this->pitch, steps = length(runs[0]);
        firsts.assign(1, 0);
        for (int64_t step = 0; step <= steps; step++) {
            while (active && length(runs[active - 1]) <= step) active--;
            firsts.push_back(firsts.back() + active);
        }
        for (int64_t step = 0; step < steps; step++) {
            const int64_t first = firsts[step], n = count(step);
            for (int64_t i = 0; i < n; i++)
                for (int gate = 0; gate < 4; gate++)
                    pad_row(gates + ((first + i) * 4 + gate) * pitch, r.gates.at(row(runs[i], step)) + gate * size,
                            size);
            if (step)
                product(n, 4 * pitch, size, {earlier + first * pitch, pitch, 1}, plan.columns, 4 * pitch,
                        gates + first * 4 * pitch, 4 * pitch, true);
            for (int64_t i = 0; i < n; i++) {
                const int64_t at = (first + i) * pitch;
                float *own = gates + 4 * at, *cell = cells + at, *tanh = squashed + at, *state = states + at;
                const float* before = step ? cell - count(step - 1) * pitch : nullptr;
                for (int64_t c = 0; c < 2 * pitch; c += L) store(own + c, sigmoid(load(own + c)));
                for (int64_t c = 0; c < pitch; c += L) {
                    const vf added = vtanh(load(own + 2 * pitch + c));
                    store(own + 2 * pitch + c, added), store(own + 3 * pitch + c, sigmoid(load(own + 3 * pitch + c)));
                    store(cell + c, load(own + c) * added + (before ? load(own + pitch + c) * load(before + c) : vf{}));
                }
                for (int64_t c = 0; c < pitch; c += L) {
                    store(tanh + c, vtanh(load(cell + c)));
                    store(state + c, load(tanh + c) * load(own + 3 * pitch + c));
                }
                if (i < count(step + 1)) pad_row(earlier + at + n * pitch, state, pitch);
                if (r.others) add_row(state, r.others.at(row(runs[i], step)), size);
            }
        }
    }
};

inline Dense input_gates(const Recurrence& r) {
    return {r.x, r.input_weight, r.bias, {}, {}, {}, r.gates, 0, false, {}};
}

void recurrence_forward(const Recurrence& r, int threads) {
    dense_forward(input_gates(r), threads);
    const RecurrencePlan plan(r, threads);
    parallel(threads, plan.pieces, [&](Tasks& tasks) {
        Unrolled u(r, plan);
        for (int64_t piece; tasks.take(piece);)
            u.each_block(piece, [&](int64_t count) {
                for (int64_t i = 0; i < count; i++) {
                    const int64_t run = u.runs[i];
                    if (r.query) u.attend(i), clear(r.out.at(run), u.size);
                    for (int64_t step = 0; step < u.length(run); step++)
                        if (r.query) add_row(r.out.at(run), u.state(i, step), u.size, u.shares[step]);
                        else trim_row(r.out.at(u.place(run, step)), u.state(i, step), u.size);
                }
            });
    });
}

// Replaces the states of a block's i-th run with their gradients.
inline void to_state_gradients(const Recurrence& r, Unrolled& u, int64_t i, const Floats& grad, const Floats& dquery) {
    const int64_t run = u.runs[i], size = u.size;
    const float* g = r.query ? grad.at(run) : nullptr;
    const float mean = g ? dot(g, r.out.at(run), size) : 0;
    if (g) u.attend(i), clear(dquery.at(run), size);
    for (int64_t step = 0; step < u.length(run); step++) {
        float* state = u.state(i, step);
        if (!g) {
            pad_row(state, grad.at(u.place(run, step)), size);
            continue;
        }
        const float dscore = u.shares[step] * (dot(g, state, size) - mean);
        add_row(dquery.at(run), state, size, dscore);
        trim_row(state, g, size, u.shares[step]), add_row(state, r.query.at(run), size, dscore);
    }
}

void recurrence_backward(const Recurrence& r, Floats grad, const RecurrenceGradients& grads, int threads) {
    const RecurrencePlan plan(r, threads);
    const int64_t size = plan.size, pitch = plan.pitch, total = r.x.shape[0];
    // Each piece sums the weight's gradient, and for the rows that it reads those of the gates and of `others`.
    struct Sums {
        int64_t low = INT64_MAX, high = 0;
        std::vector<float> weight, rows;
    };
    std::vector<Sums> all(plan.pieces);
    parallel(threads, plan.pieces, [&](Tasks& tasks) {
        Unrolled u(r, plan);
        Buffer<float> dstates(Unrolled::MOST_RUNS * pitch), dcells(Unrolled::MOST_RUNS * pitch);
        for (int64_t piece; tasks.take(piece);) {
            Sums& sums = all[piece];
            for (int64_t run = plan.first_run(piece); run < plan.first_run(piece + 1); run++)
                sums.low = std::min(sums.low, r.starts[run]), sums.high = std::max(sums.high, r.stops[run]);
            sums.weight.resize(4 * pitch * pitch),
                sums.rows.resize(std::max<int64_t>(sums.high - sums.low, 0) * 5 * pitch);
            u.each_block(piece, [&](int64_t count) {
                for (int64_t i = 0; i < count; i++) to_state_gradients(r, u, i, grad, grads.query);
                clear(dstates, count * pitch), clear(dcells, count * pitch);
                for (int64_t step = u.length(u.runs[0]); step--;) {
                    const int64_t first = u.firsts[step], n = u.count(step);
                    for (int64_t i = 0; i < n; i++) {
                        const int64_t at = (first + i) * pitch;
                        float *gates = u.gates + 4 * at,
                              *row = &sums.rows[(u.row(u.runs[i], step) - sums.low) * 5 * pitch];
                        const float* before = step ? u.cells + at - u.count(step - 1) * pitch : nullptr;
                        for (int64_t c = 0; c < pitch; c += L) {
                            const vf in = load(gates + c), forget = load(gates + pitch + c);
                            const vf added = load(gates + 2 * pitch + c), out = load(gates + 3 * pitch + c);
                            const vf own = load(u.states + at + c), dh = own + load(dstates + i * pitch + c);
                            const vf tanh = load(u.squashed + at + c);
                            const vf dc = load(dcells + i * pitch + c) + dh * out * (1.f - tanh * tanh);
                            const vf found[] = {dc * added * in * (1.f - in),
                                                before ? dc * load(before + c) * forget * (1.f - forget) : vf{},
                                                dc * in * (1.f - added * added), dh * tanh * out * (1.f - out), own};
                            store(dcells + i * pitch + c, dc * forget);
                            UNROLL for (int k = 0; k < 5; k++) {
                                if (k < 4) store(gates + k * pitch + c, found[k]);
                                store(row + k * pitch + c, load(row + k * pitch + c) + found[k]);
                            }
                        }
                    }
                    if (step)
                        product(n, pitch, 4 * pitch, {u.gates + first * 4 * pitch, 4 * pitch, 1}, plan.rows, pitch,
                                dstates, pitch, false);
                }
                for (int64_t slot = count, end = u.firsts.back(); slot < end; slot += 64)
                    product(4 * pitch, pitch, std::min<int64_t>(64, end - slot),
                            {u.gates + slot * 4 * pitch, 1, 4 * pitch}, u.earlier + slot * pitch, pitch,
                            sums.weight.data(), pitch, true);
            });
        }
    });
    Buffer<float> dgates(total * 4 * size);
    parallel(threads, total, [&](Tasks& tasks) {
        for (int64_t row; tasks.take(row);)
            for (int k = 0; k < 4 + bool(r.others); k++) {
                float* to = k < 4 ? dgates + (row * 4 + k) * size : grads.others.at(row);
                clear(to, size);
                for (const Sums& sums : all)
                    if (sums.low <= row && row < sums.high)
                        add_row(to, &sums.rows[((row - sums.low) * 5 + k) * pitch], size);
            }
    }, 128);
    for (int64_t o = 0; o < 4 * size; o++) {
        clear(grads.weight.at(o), size);
        for (const Sums& sums : all) add_row(grads.weight.at(o), &sums.weight[plan.padded_row(o) * pitch], size);
    }
    dense_backward(input_gates(r), matrix(dgates, total, 4 * size),
                   {grads.x, grads.input_weight, grads.bias, {}, {}, {}}, threads);
}
