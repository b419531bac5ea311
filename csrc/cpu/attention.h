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
    INLINE bool keeps(int query, int key) const { return row_keys[query] * column_keys[key] >= least; }
    INLINE vu rows_from(int query) const { return (vu)load(reinterpret_cast<const int32_t*>(row_keys + query)); }
};

void attention_forward(const Attention& a, int threads) {
    const Plan plan(a.scoring, threads, true);
    parallel(threads, plan.tasks, [&](Tasks& tasks) {
        Scores s(a.scoring, plan, false);
        TileMask mask(a);
        AddedMask added(a.mask, s);
        NearPairs near(a, s);
        Buffer<float> v(a.scoring.relation.key_length * s.pitch), out_columns(s.pitch * MOST_QUERIES);
        RunningSoftmax softmax[MOST_QUERIES / L];

        auto weigh = [&](Tile tile, int skipped) {
            const int64_t width = tile.width, block_width = s.width;
            const Mask dropout = mask;
            const uint32_t* column_keys = mask.column_keys + tile.first_row;
            if (a.mask) added.add_to(tile);
            if (a.tables.keys) near.add_to(tile);
            for (int lane = 0; lane < width; lane += L) {
                float* scores = s.tile + lane;
                vu row_key = mask.rows_from(s.first_query + skipped + lane);
                auto keep = [=](int j, vf weight) { store(scores + j * width, weight); };
                auto drop = [=](int j, vf weight) { keep(j, dropout.apply(weight, row_key * column_keys[j])); };
                RunningSoftmax& running = softmax[(skipped + lane) / L];
                vf shrink = dropout.active ? running.add(scores, width, tile.rows, drop)
                                           : running.add(scores, width, tile.rows, keep);
                if (tile.first_row && lanes_above(splat(1.f), shrink))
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
                near.found.clear();
                s.each_tile<false>(weigh);
                columns_to_rows(out_columns, s.block_rows(a.out), s.query_count, s.size, [&](int lane) {
                    vf sum = softmax[lane / L].sum;
                    return sum == 0.f ? vf{} : mask.gain / sum;
                });
                Rows lse = s.block_rows(a.lse);
                for (int i = 0; i < s.query_count; i++) *lse(i) = std::max(softmax[i / L].log2_sum(i % L), -FLT_MAX);
                for (const NearPairs::Pair& pair : near.found)
                    if (!mask.active || mask.keeps(s.first_query + pair.query, pair.key))
                        add_row(s.block_rows(a.out)(pair.query), a.tables.values.at(s.head, pair.row), s.size,
                                mask.gain * vexp2(splat(pair.score - *lse(pair.query)))[0]);
            });
        }
    }, plan.run);
}

void attention_backward(const Attention& a, Floats grad, const AttentionGradients& all, int threads) {
    const Plan plan(a.scoring, threads, !a.tables.keys);
    const ScoringGradients& grads = all.scoring;
    const Floats& grad_v = all.v;
    // Each run of tasks has its own sums for the tables, so that they are added in a fixed order.
    const int64_t table_rows = a.tables.keys.shape[1], table_floats = plan.heads * table_rows * a.v.shape[3];
    const int64_t run = table_floats ? std::max<int64_t>(ceil_div(plan.tasks, 4 * threads), 1) : 0;
    std::vector<float> table_sums(2 * table_floats * (run ? std::max<int64_t>(ceil_div(plan.tasks, run), 1) : 0));
    const Floats* curves = grads.relation.curves;
    const bool scored = grads.q || all.mask || a.tables.keys || curves[TIME] || curves[DISTANCE] || curves[DAILY];
    CurveTotals totals(plan.tasks);
    Turns turns(plan.tasks / plan.parts);
    parallel(threads, plan.tasks, [&](Tasks& tasks) {
        ScoresBackward s(a.scoring, plan, grads);
        TileMask mask(a);
        AddedMask added(a.mask, s);
        NearPairs near(a, s);
        float* own_sums = nullptr;
        const int64_t pitch = s.pitch, key_floats = a.scoring.relation.key_length * pitch;
        Buffer<float> v(key_floats), dv(key_floats), g(MOST_QUERIES * pitch), g_columns(pitch * MOST_QUERIES);
        Buffer<float> dscores(BACKWARD_KEYS * MOST_QUERIES);
        vf lse[MOST_QUERIES / L], delta[MOST_QUERIES / L];

        auto differentiate = [&](Tile tile, int skipped) {
            const int64_t width = tile.width, offset = tile.first_row * pitch;
            const Mask dropout = mask;
            const uint32_t* column_keys = mask.column_keys + tile.first_row;
            float *weights = s.tile, *ds = dscores;
            if (scored)
                product(tile.rows, width, s.size, {v + offset, pitch, 1}, g_columns + skipped, s.width, ds, width,
                        false, &s.upcoming);
            if (a.mask) added.add_to(tile);
            near.found.clear();
            if (a.tables.keys) near.add_to(tile);
            for (const NearPairs::Pair& pair : near.found)
                ds[pair.at] += mask.gain * dot(g + pair.query * pitch, a.tables.values.at(s.head, pair.row), s.size);
            for (int lane = 0; lane < width; lane += L) {
                vu row_key = mask.rows_from(s.first_query + skipped + lane);
                vf row_lse = lse[(skipped + lane) / L], row_delta = delta[(skipped + lane) / L];
                for (int64_t j = 0, at = lane; j < tile.rows; j++, at += width) {
                    vf weight = vexp2(load(weights + at) - row_lse);
                    vf kept = dropout.active ? dropout.apply(weight, row_key * column_keys[j]) : weight;
                    if (scored) store(ds + at, kept * load(ds + at) - weight * row_delta);
                    store(weights + at, kept);
                }
            }
            product(tile.rows, pitch, s.query_count - skipped, {weights, width, 1}, g + skipped * pitch, pitch,
                    dv + offset, pitch, true, &s.upcoming);
            s.add_gradient(tile, ds);
            if (all.mask) added.write_gradient(all.mask, tile, ds);
            for (const NearPairs::Pair& pair : near.found) {
                float* sums = own_sums + (s.head * table_rows + pair.row) * s.size;
                add_row(sums, s.block_rows(a.scoring.q)(pair.query), s.size, a.scoring.scale * ds[pair.at]);
                add_row(sums + table_floats, g + pair.query * pitch, s.size, mask.gain * weights[pair.at]);
                s.add_to_query(pair.query, a.tables.keys.at(s.head, pair.row), ds[pair.at]);
            }
        };

        for (int64_t task; tasks.take(task);) {
            s.start(task);
            mask.start(plan, task, s.pairs);
            if (scored) {
                s.pad_keys(v, a.v);
                s.expect(tasks, task, {&grads.q, &a.out, &grad, &a.scoring.q}, {&grad_v, &grads.k, &a.v, &a.scoring.k});
            } else s.expect(tasks, task, {&grad, &a.scoring.q}, {&grad_v, &a.scoring.k});
            if (run) own_sums = &table_sums[task / run * 2 * table_floats];
            clear(dv, s.pairs.keys.count * pitch);
            s.each_block(totals, task, [&] {
                s.pad_block(g, grad);
                auto own = [&](int64_t i) { return g + i * pitch; };
                if (scored) rows_to_columns(g_columns, own, s.query_count, s.size, mask.gain);
                Rows out = s.block_rows(a.out), saved = s.block_rows(a.lse);
                for (int lane = 0; lane < s.width; lane += L) {
                    lse[lane / L] = s.gather(lane, INFINITY, [&](int i) { return *saved(i); });
                    delta[lane / L] =
                        s.gather(lane, 0, [&](int i) { return scored ? dot(own(i), out(i), s.size) : 0; });
                }
                scored ? s.each_tile<true>(differentiate) : s.each_tile<false>(differentiate);
            });
            turns.take(task / plan.parts, plan.part(task), [&] {
                s.write_dk();
                s.write_keys(grad_v, dv, mask.gain);
            });
        }
    }, run ? run : plan.run);
    totals.write(grads.relation, [&](int64_t task) { return plan.head(task); });
    if (!run) return;
    for (size_t at = 2 * table_floats; at < table_sums.size(); at += 2 * table_floats)
        add_row(table_sums.data(), &table_sums[at], 2 * table_floats);
    std::copy_n(table_sums.data(), table_floats, all.key_table.data);
    std::copy_n(&table_sums[table_floats], table_floats, all.value_table.data);
}
