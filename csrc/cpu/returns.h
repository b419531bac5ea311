// The return head: the share of a query's attention that falls on check-ins at its target POI, as the difference of
// two log-sum-exps. Scores also gain match_weights[i, f] wherever query_codes[f, i] == key_codes[f, j].
// A task owns one head of one packed sequence, and skips the queries that have no target.

constexpr int MOST_MATCHES = 16;

// The codes and weights of one block of queries.
class Matches {
public:
    vi target[MOST_QUERIES / L];
    vf dweights[MOST_MATCHES][MOST_QUERIES / L];
    const int count;

    Matches(const Returns& r, const Scores& s) : count(r.query_codes.shape[0]), r(r), s(s) {}

    void start_block() {
        const Side& queries = s.pairs.queries;
        Rows weight = s.block_rows(r.match_weights);
        for (int i = 0; i < s.width; i++) {
            int real = std::min(i, s.query_count - 1);
            int64_t slot = queries.start + queries.slots[s.first_query + real];
            target[i / L][i % L] = r.targets[slot];
            for (int f = 0; f < count; f++) {
                codes[f][i / L][i % L] = r.query_codes.at(f)[slot];
                weights[f][i / L][i % L] = weight(real)[f] * LOG2E;
            }
        }
        std::memset(dweights, 0, count * sizeof dweights[0]);
    }

    // Packed sequences have no padding, so a tile's keys are consecutive.
    INLINE const int64_t* pois(Tile tile) const { return r.pois.data + s.pairs.keys.start + tile.first_row; }

    void add_to(Tile tile, float* scores) const {
        each(tile, [&](int f, int lane, int v, const int64_t* key_codes) {
            vi code = codes[f][v];
            vf weight = weights[f][v];
            for (int j = 0, at = lane; j < tile.rows; j++, at += tile.width) {
                vf score = load(scores + at);
                store(scores + at, code == int32_t(key_codes[j]) ? score + weight : score);
            }
        });
    }

    void add_gradient(Tile tile, const float* grad) {
        each(tile, [&](int f, int lane, int v, const int64_t* key_codes) {
            vi code = codes[f][v];
            vf sum{};
            for (int j = 0, at = lane; j < tile.rows; j++, at += tile.width)
                sum += code == int32_t(key_codes[j]) ? load(grad + at) : vf{};
            dweights[f][v] += sum;
        });
    }

private:
    const Returns& r;
    const Scores& s;
    vi codes[MOST_MATCHES][MOST_QUERIES / L];
    vf weights[MOST_MATCHES][MOST_QUERIES / L];

    template <class Visit>
    INLINE void each(Tile tile, Visit visit) const {
        for (int f = 0; f < count; f++)
            for (int lane = 0; lane < tile.width; lane += L)
                visit(f, lane, (s.width - tile.width + lane) / L,
                      r.key_codes.at(f) + s.pairs.keys.start + tile.first_row);
    }
};

// One of the two halves of Returns::lse, as [1, H, total].
inline Floats lse_half(Floats lse, int half) {
    lse.data = lse.at(half);
    return lse;
}

inline void write_scores(const Returns& r, Scores& s, const Matches& matches) {
    s.each_tile<false>([&](Tile tile, int skipped) {
        matches.add_to(tile, s.tile);
        for (int i = skipped; i < s.query_count; i++) {
            const int own = s.pairs.queries.slots[s.first_query + i];
            float* to =
                r.scores.at(matches.target[i / L][i % L], s.head) + r.scores.shape[2] - 1 - own + tile.first_row;
            for (int j = 0; j < std::min(tile.rows, own + 1 - tile.first_row); j++)
                to[j] = s.tile[j * tile.width + i - skipped] * LN2;
        }
    });
}

void returns_forward(const Returns& r, int threads) {
    const Plan plan(r.scoring, threads, true);
    const Floats lse[2] = {lse_half(r.lse, 0), lse_half(r.lse, 1)};
    parallel(threads, plan.tasks, [&](Tasks& tasks) {
        Scores s(r.scoring, plan, false);
        Matches matches(r, s);
        RunningSoftmax softmax[2][MOST_QUERIES / L];
        for (int64_t task; tasks.take(task);) {
            s.start(task, [&](int64_t slot) { return r.targets[slot] >= 0; });
            for (const Floats& half : lse)
                if (half) s.clear_left_out(half, s.pairs.queries, 1);
            s.each_block([&] {
                matches.start_block();
                if (r.scores) return write_scores(r, s, matches);
                for (auto& half : softmax)
                    for (RunningSoftmax& running : half) running.reset();
                s.each_tile<false>([&](Tile tile, int skipped) {
                    matches.add_to(tile, s.tile);
                    const int64_t* pois = matches.pois(tile);
                    for (int lane = 0, v = skipped / L; lane < tile.width; lane += L, v++) {
                        float* scores = s.tile + lane;
                        vi target = matches.target[v];
                        softmax[0][v].add(scores, tile.width, tile.rows, [=](int j, vf) {
                            float* at = scores + j * tile.width;
                            store(at, target == int32_t(pois[j]) ? load(at) : splat(-INFINITY));
                        });
                        softmax[1][v].add(scores, tile.width, tile.rows, [](int, vf) {});
                    }
                });
                for (int half = 0; half < 2; half++) {
                    Rows to = s.block_rows(lse[half]);
                    for (int i = 0; i < s.query_count; i++) *to(i) = softmax[half][i / L].log2_sum(i % L) * LN2;
                }
            });
        }
    });
}

void returns_backward(const Returns& r, Floats grad, const ScoringGradients& grads, Floats dweights, int threads) {
    const Plan plan(r.scoring, threads, false);
    const Floats lse[2] = {lse_half(r.lse, 0), lse_half(r.lse, 1)};
    CurveTotals totals(plan.tasks);
    parallel(threads, plan.tasks, [&](Tasks& tasks) {
        ScoresBackward s(r.scoring, plan, grads);
        Matches matches(r, s);
        vf saved[2][MOST_QUERIES / L], upstream[2][MOST_QUERIES / L];
        for (int64_t task; tasks.take(task);) {
            s.start(task, [&](int64_t slot) { return r.targets[slot] >= 0; });
            s.clear_left_out(dweights, s.pairs.queries, matches.count);
            s.each_block(totals, task, [&] {
                matches.start_block();
                for (int half = 0; half < 2; half++) {
                    Rows from = s.block_rows(lse[half]), g = s.block_rows(lse_half(grad, half));
                    for (int lane = 0; lane < s.width; lane += L) {
                        saved[half][lane / L] =
                            s.gather(lane, INFINITY, [&](int i) { return std::max(*from(i) * LOG2E, -FLT_MAX); });
                        upstream[half][lane / L] = s.gather(lane, 0, [&](int i) { return *g(i); });
                    }
                }
                s.each_tile<true>([&](Tile tile, int skipped) {
                    float* scores = s.tile;
                    matches.add_to(tile, scores);
                    const int64_t* pois = matches.pois(tile);
                    for (int lane = 0, v = skipped / L; lane < tile.width; lane += L, v++) {
                        vi target = matches.target[v];
                        vf all = saved[0][v], own = saved[1][v];
                        vf dall = upstream[0][v], down = upstream[1][v];
                        for (int j = 0, at = lane; j < tile.rows; j++, at += tile.width) {
                            vf score = load(scores + at);
                            vf hit = target == int32_t(pois[j]) ? vexp2(score - own) : vf{};
                            store(scores + at, dall * vexp2(score - all) + down * hit);
                        }
                    }
                    matches.add_gradient(tile, scores);
                    s.add_gradient(tile, scores);
                });
                Rows to = s.block_rows(dweights);
                for (int i = 0; i < s.query_count; i++)
                    for (int f = 0; f < matches.count; f++) to(i)[f] = matches.dweights[f][i / L][i % L];
            });
            s.write_dk();
        }
    });
    totals.write(grads.relation, [&](int64_t task) { return plan.head(task); });
}
