// score[i, j] = scale * q[i] . k[j] + bias[i, j] in base 2, and its backward pass: what attention and the return
// head share. A tile has a row for each key and a lane for each query, so a softmax needs no sum across lanes and
// no product pads the head size to compute scores.

constexpr int MOST_QUERIES = 64, FORWARD_KEYS = 64, BACKWARD_KEYS = 48;

// A task is one head of one sequence. When those are too few to share evenly, each is cut into parts, which take
// every parts-th block of queries.
struct Plan {
    int64_t heads, parts, tasks, run = 0;

    Plan(const Scoring& scoring, int threads, bool may_cut) : heads(scoring.q.shape[1]), parts(1) {
        int64_t whole = scoring.relation.key_spans.shape[0] * heads;
        if (may_cut && whole > 0 && whole < 4 * threads)
            parts = std::clamp<int64_t>(scoring.relation.query_length / 256, 1,
                                        threads / std::gcd<int64_t>(whole, threads));
        tasks = whole * parts;
        // Little work is shared out as the linear layers share its rows.
        if (parts == 1 && scoring.relation.query_length <= 64 && tasks <= 256) run = ceil_div(tasks, threads);
        if (tasks * scoring.relation.query_length * scoring.relation.key_length < 2048) run = tasks;
    }
    int64_t sequence(int64_t task) const { return task / parts / heads; }
    int64_t head(int64_t task) const { return task / parts % heads; }
    int64_t part(int64_t task) const { return task % parts; }
};

// The rows of one head of one sequence, by the number of a chosen slot.
struct Rows {
    float* first;
    int64_t stride;
    const int32_t* slots;
    INLINE float* operator()(int64_t i) const { return first + slots[i] * stride; }
};

inline void pad_rows(float* to, Rows from, int count, int64_t size) {
    for (int i = 0; i < count; i++) pad_row(to + i * padded(size), from(i), size);
}

class Scores {
public:
    Pairs pairs;
    const int64_t size, pitch;  // the head size, and that padded
    Buffer<float> tile;
    Upcoming upcoming;
    int64_t sequence = 0, head = 0;
    int first_query = 0, query_count = 0, width = 0;  // the current block

    Scores(const Scoring& scoring, const Plan& plan, bool backward)
        : pairs(scoring.relation, true, LOG2E, backward ? BACKWARD_KEYS * MOST_QUERIES : 0),
          size(scoring.q.shape[3]), pitch(padded(size)), tile(FORWARD_KEYS * MOST_QUERIES),
          scoring(scoring), plan(plan), tile_keys(backward ? BACKWARD_KEYS : FORWARD_KEYS),
          k(scoring.relation.key_length * pitch), q_columns(pitch * MOST_QUERIES) {}

    template <class Wanted>
    void start(int64_t task, Wanted wanted_query) {
        sequence = plan.sequence(task), head = plan.head(task), part = plan.part(task);
        pairs.queries.gather(sequence, wanted_query);
        pairs.keys.gather_real(sequence);
        pairs.use_head(head);
        if (has_content) pad_keys(k, scoring.k);
    }
    void start(int64_t task) {
        start(task, [this](int64_t slot) { return pairs.queries.is_real(slot); });
    }

    // Names the tensors, by query and by key, of this thread's next task, the last needed first.
    void expect(const Tasks& tasks, int64_t task, std::initializer_list<const Floats*> by_query,
                std::initializer_list<const Floats*> by_key) {
        const Relation& relation = scoring.relation;
        upcoming.reset();
        auto add = [&](const Floats* x, const Longs& spans) {
            int64_t next = plan.sequence(task + 1), own = plan.head(task + 1);
            const int64_t* span = spans.at(next);
            if (!*x || (!has_content && (x == &scoring.q || x == &scoring.k))) return;
            if (span[LENGTH] > 256) return;  // it would push the current task out of the cache
            upcoming.add(relation.packed ? x->at(0, own, span[START]) : x->at(next, own), x->stride[2], span[LENGTH],
                         size);
        };
        if (!tasks.has_next()) return;
        for (const Floats* x : by_query) add(x, relation.query_spans);
        for (const Floats* x : by_key) add(x, relation.key_spans);
    }

    INLINE Rows rows(const Floats& x, const Side& side, int from = 0) const {
        float* first = scoring.relation.packed ? x.at(0, head, side.start) : x.at(sequence, head);
        return {first, x.stride[2], side.slots + from};
    }
    INLINE Rows block_rows(const Floats& x) const { return rows(x, pairs.queries, first_query); }

    void pad_keys(float* to, const Floats& x) const { pad_rows(to, rows(x, pairs.keys), pairs.keys.count, size); }
    void pad_block(float* to, const Floats& x) const { pad_rows(to, block_rows(x), query_count, size); }
    void clear_left_out(const Floats& x, const Side& side, int64_t floats) const {
        if (part) return;
        Rows all = rows(x, side);
        side.each_left_out([&](int slot) { clear(all.first + slot * all.stride, floats); });
    }

    template <class Visit>
    INLINE void each_block(Visit visit) {
        const Side &queries = pairs.queries, &keys = pairs.keys;
        constexpr int step = 4 * L;
        lead = keys.length - queries.length;
        seen_by_all = scoring.causal ? 0 : keys.count;
        // The part-filled vector, and then the narrow block, come first, where a query has the fewest keys.
        for (int first = 0, stop = (queries.count - 1) % (scoring.causal ? L : step) + 1, block = 0;
             first < queries.count; first = stop, stop += (queries.count - stop - 1) % step + 1, block++) {
            if (block % plan.parts != part) continue;
            first_query = first, query_count = stop - first, width = padded(query_count);
            while (seen_by_all < keys.count && keys.slots[seen_by_all] <= queries.slots[first] + lead) seen_by_all++;
            if (has_content)
                rows_to_columns(q_columns, block_rows(scoring.q), query_count, size, scoring.scale * LOG2E);
            visit();
        }
    }

    // Fills `tile` with each tile of the block's scores in turn, with -inf where a key is hidden. At the diagonal the
    // tiles narrow, leaving out the vectors of queries that see none of their keys. visit(place, skipped) is told how
    // many lanes that is.
    template <bool Backward, class Visit>
    INLINE void each_tile(Visit visit) {
        const int32_t *query_slot = pairs.queries.slots + first_query, *key_slot = pairs.keys.slots;
        for (int skipped = 0, first = 0, seen = seen_by_all; skipped < width; skipped += L) {
            while (seen < pairs.keys.count && key_slot[seen] <= query_slot[skipped + L - 1] + lead) seen++;
            for (Tile place; first < seen; first += place.rows) {
                place = {first, std::min(tile_keys, seen - first), first_query + skipped, width - skipped};
                float* scores = tile;
                if (!has_content) clear(scores, place.size());
                else
                    product(place.rows, place.width, size, {k + first * pitch, pitch, 1}, q_columns + skipped, width,
                            scores, place.width, false, &upcoming);
                pairs.read_curves<true, Backward>(place, scores);
                // Later vectors see all of these keys.
                vi last_seen = query_slots(skipped) + lead;
                for (int j = std::max(seen_by_all - first, 0); j < place.rows; j++) {
                    float* at = scores + j * place.width;
                    store(at, key_slot[first + j] <= last_seen ? load(at) : splat(-INFINITY));
                }
                visit(place, skipped);
            }
        }
    }

    INLINE vi query_slots(int lane) const { return load(pairs.queries.slots + first_query + lane); }

    // value(i) for the block's queries from `lane` on, and `spare` past the last.
    template <class Value>
    INLINE vf gather(int lane, float spare, Value value) const {
        float lanes[L];
        for (int i = 0; i < L; i++) lanes[i] = lane + i < query_count ? value(lane + i) : spare;
        return load(lanes);
    }

protected:
    const Scoring& scoring;
    const Plan& plan;
    const int tile_keys;
    const bool has_content = scoring.scale != 0;  // without it, q and k are never read
    Buffer<float> k, q_columns;
    int64_t part = 0;
    int lead = 0, seen_by_all = 0;
};

// Turns tiles of the scores' gradient into the gradients of q, k and the curves.
class ScoresBackward : public Scores {
public:
    ScoresBackward(const Scoring& scoring, const Plan& plan, const ScoringGradients& grads)
        : Scores(scoring, plan, true), grads(grads), q(MOST_QUERIES * pitch), dq_columns(pitch * MOST_QUERIES),
          extra(MOST_QUERIES * pitch), dk(scoring.relation.key_length * pitch) {}

    template <class Visit>
    INLINE void each_block(CurveTotals& totals, int64_t task, Visit visit) {
        if (grads.q) clear(dk, pairs.keys.count * pitch), clear_left_out(grads.q, pairs.queries, size);
        Scores::each_block([&] {
            if (grads.q) pad_block(q, scoring.q), clear(dq_columns, size * width);
            visit();
            if (grads.q)
                columns_to_rows(dq_columns, block_rows(grads.q), query_count, size,
                                [&](int) { return splat(scoring.scale); });
            for (int i = 0; has_extra && i < query_count; i++)
                add_row(block_rows(grads.q)(i), extra + i * pitch, size, scoring.scale);
            has_extra = false;
            if (pairs.keys.count > 256) pairs.flush_gradient(totals, task);
        });
        pairs.flush_gradient(totals, task);
    }

    void add_gradient(Tile place, const float* grad) {
        int64_t offset = place.first_row * pitch, skipped = width - place.width;
        pairs.add_gradient(place, grad, grads.relation);
        if (!grads.q) return;
        product(size, place.width, place.rows, {k + offset, 1, pitch}, grad, place.width, dq_columns + skipped, width,
                true, &upcoming);
        product(place.rows, pitch, query_count - skipped, {grad, place.width, 1}, q + skipped * pitch, pitch,
                dk + offset, pitch, true, &upcoming);
    }

    // Adds `weight` times a row to the gradient of one of the block's queries, which is then scaled.
    INLINE void add_to_query(int query, const float* row, float weight) {
        if (!grads.q) return;
        if (!has_extra) clear(extra, query_count * pitch), has_extra = true;
        add_row(extra + query * pitch, row, size, weight);
    }

    // Writes this task's sums for the keys. A later part adds to what the earlier ones wrote.
    void write_keys(const Floats& to, float* sums, float scale) const {
        Rows row = rows(to, pairs.keys);
        clear_left_out(to, pairs.keys, size);
        const int64_t size = this->size, pitch = this->pitch;
        for (int j = 0, count = pairs.keys.count; j < count; j++) {
            float *to_row = row(j), *from = sums + j * pitch;
            if (!part) trim_row(to_row, from, size, scale);
            else add_row(to_row, from, size, scale);
        }
    }
    void write_dk() const {
        if (grads.k) write_keys(grads.k, dk, scoring.scale);
    }

private:
    const ScoringGradients& grads;
    Buffer<float> q, dq_columns, extra, dk;
    bool has_extra = false;
};
