// out = dropout(softmax(scores)) v. A task owns one head of one sequence and walks it in blocks of queries, with a
// running softmax over tiles of keys. The backward pass computes each tile again from the saved log-sum-exp.

// The dropout mask of one task.
struct TileMask : Mask {
    Buffer<uint32_t> row_keys, column_keys;  // by the number of a chosen slot
    const Attention& a;

    explicit TileMask(const Attention& a)
        : Mask(a.dropout), row_keys(a.scoring.relation.query_length + L), column_keys(a.scoring.relation.key_length),
          a(a) {}

    void start(const Plan& plan, int64_t task, const Pairs& pairs) {
        if (!active) return;
        const int32_t *rows = a.dropout.keys.data, *columns = rows + a.scoring.relation.query_length;
        const uint32_t stream = columns[a.scoring.relation.key_length + task / plan.parts] | 1;
        for (int i = 0; i < pairs.queries.count; i++) row_keys[i] = stream * rows[pairs.queries.slots[i]];
        for (int j = 0; j < pairs.keys.count; j++) column_keys[j] = columns[pairs.keys.slots[j]];
    }
    INLINE vu rows_from(int query) const { return (vu)load(reinterpret_cast<const int32_t*>(row_keys + query)); }
};

void attention_forward(const Attention& a, int threads) {
    const Plan plan(a.scoring, threads, true);
    parallel(threads, plan.tasks, [&](Tasks& tasks) {
        Scores s(a.scoring, plan, false);
        TileMask mask(a);
        Buffer<float> v(a.scoring.relation.key_length * s.pitch), out_columns(s.pitch * MOST_QUERIES);
        RunningSoftmax softmax[MOST_QUERIES / L];

        auto weigh = [&](Tile tile, int skipped) {
            const int64_t width = tile.width, block_width = s.width;
            const Mask dropout = mask;
            const uint32_t* column_keys = mask.column_keys + tile.first_row;
            for (int lane = 0; lane < width; lane += L) {
                float* scores = s.tile + lane;
                vu row_key = mask.rows_from(s.first_query + skipped + lane);
                auto keep = [=](int j, vf weight) { store(scores + j * width, weight); };
                auto drop = [=](int j, vf weight) { keep(j, dropout.apply(weight, row_key * column_keys[j])); };
                RunningSoftmax& running = softmax[(skipped + lane) / L];
                vf shrink = dropout.active ? running.add(scores, width, tile.rows, drop)
                                           : running.add(scores, width, tile.rows, keep);
                if (tile.first_row && any_above(splat(1.f), shrink))
                    for (float *at = out_columns + skipped + lane, *end = at + s.size * block_width; at < end;
                         at += block_width)
                        store(at, load(at) * shrink);
            }
            product(s.size, width, tile.rows, {v + tile.first_row * s.pitch, 1, s.pitch}, s.tile, width,
                    out_columns + skipped, block_width, true, &s.upcoming);
        };

        for (int64_t task; tasks.take(task);) {
            s.start(task);
            s.pad_keys(v, a.v);
            mask.start(plan, task, s.pairs);
            s.expect(tasks, task, {&a.out, &a.scoring.q}, {&a.v, &a.scoring.k});
            s.clear_left_out(a.out, s.pairs.queries, s.size);
            s.clear_left_out(a.lse, s.pairs.queries, 1);
            s.each_block([&] {
                for (RunningSoftmax& running : softmax) running.reset();
                clear(out_columns, s.size * s.width);
                s.each_tile<false>(weigh);
                columns_to_rows(out_columns, s.block_rows(a.out), s.query_count, s.size, [&](int lane) {
                    vf sum = softmax[lane / L].sum;
                    return sum == 0.f ? vf{} : mask.gain / sum;
                });
                Rows lse = s.block_rows(a.lse);
                for (int i = 0; i < s.query_count; i++) *lse(i) = std::max(softmax[i / L].log2_sum(i % L), -FLT_MAX);
            });
        }
    });
}

void attention_backward(const Attention& a, Floats grad, const ScoringGradients& grads, Floats grad_v, int threads) {
    const Plan plan(a.scoring, threads, true);
    CurveTotals totals(plan.tasks);
    Turns turns(plan.tasks / plan.parts);
    parallel(threads, plan.tasks, [&](Tasks& tasks) {
        ScoresBackward s(a.scoring, plan, grads);
        TileMask mask(a);
        const int64_t pitch = s.pitch, key_floats = a.scoring.relation.key_length * pitch;
        Buffer<float> v(key_floats), dv(key_floats), g(MOST_QUERIES * pitch), g_columns(pitch * MOST_QUERIES);
        Buffer<float> dscores(BACKWARD_KEYS * MOST_QUERIES);
        vf lse[MOST_QUERIES / L], delta[MOST_QUERIES / L];

        auto differentiate = [&](Tile tile, int skipped) {
            const int64_t width = tile.width, offset = tile.first_row * pitch;
            const Mask dropout = mask;
            const uint32_t* column_keys = mask.column_keys + tile.first_row;
            float *weights = s.tile, *ds = dscores;
            product(tile.rows, width, s.size, {v + offset, pitch, 1}, g_columns + skipped, s.width, ds, width, false,
                    &s.upcoming);
            for (int lane = 0; lane < width; lane += L) {
                vu row_key = mask.rows_from(s.first_query + skipped + lane);
                vf row_lse = lse[(skipped + lane) / L], row_delta = delta[(skipped + lane) / L];
                for (int64_t j = 0, at = lane; j < tile.rows; j++, at += width) {
                    vf weight = vexp2(load(weights + at) - row_lse);
                    vf kept = dropout.active ? dropout.apply(weight, row_key * column_keys[j]) : weight;
                    store(ds + at, kept * load(ds + at) - weight * row_delta);
                    store(weights + at, kept);
                }
            }
            product(tile.rows, pitch, s.query_count - skipped, {weights, width, 1}, g + skipped * pitch, pitch,
                    dv + offset, pitch, true, &s.upcoming);
            s.add_gradient(tile, ds);
        };

        for (int64_t task; tasks.take(task);) {
            s.start(task);
            s.pad_keys(v, a.v);
            mask.start(plan, task, s.pairs);
            s.expect(tasks, task, {&grads.q, &a.out, &grad, &a.scoring.q}, {&grad_v, &grads.k, &a.v, &a.scoring.k});
            clear(dv, s.pairs.keys.count * pitch);
            s.each_block(totals, task, [&] {
                s.pad_block(g, grad);
                rows_to_columns(g_columns, [&](int64_t i) { return g + i * pitch; }, s.query_count, s.size, mask.gain);
                Rows out = s.block_rows(a.out), saved = s.block_rows(a.lse);
                for (int lane = 0; lane < s.width; lane += L) {
                    lse[lane / L] = s.gather(lane, INFINITY, [&](int i) { return *saved(i); });
                    delta[lane / L] = s.gather(lane, 0, [&](int i) { return dot(g + i * pitch, out(i), s.size); });
                }
                s.each_tile<true>(differentiate);
            });
            turns.take(task / plan.parts, plan.part(task), [&] {
                s.write_dk();
                s.write_keys(grad_v, dv, mask.gain);
            });
        }
    });
    totals.write(grads.relation, [&](int64_t task) { return plan.head(task); });
}
