// Attention's optional terms. Each works on the tiles of one task's Scores.

// The caller's additive mask [B, H, n_q, n], and its gradient.
class AddedMask {
public:
    AddedMask(const Floats& mask, const Scores& s)
        : mask(mask),
          s(s),
          rows(bool(mask) * MOST_QUERIES * FORWARD_KEYS),
          columns(bool(mask) * FORWARD_KEYS * MOST_QUERIES) {}

    void add_to(Tile tile) {
        const int32_t* slots = s.pairs.keys.slots + tile.first_row;
        for (int i = 0; has_holes(tile) && i < count(tile); i++)
            for (int j = 0; j < tile.rows; j++) rows[i * FORWARD_KEYS + j] = row(mask, tile, i)[slots[j]];
        rows_to_columns(columns, [&](int64_t i) { return part(mask, tile, i); }, count(tile), tile.rows, LOG2E);
        float* scores = s.tile;
        for (int at = 0; at < tile.size(); at += L) {
            vf score = load(scores + at);  // a hidden pair stays hidden, whatever the mask holds
            store(scores + at, score == -INFINITY ? score : score + load(columns + at));
        }
    }

    void write_gradient(const Floats& to, Tile tile, const float* grad) {
        const int32_t* slots = s.pairs.keys.slots + tile.first_row;
        columns_to_rows(grad, [&](int64_t i) { return part(to, tile, i); }, count(tile), tile.rows,
                        [&](int) { return splat(1.f); });
        for (int i = 0; has_holes(tile) && i < count(tile); i++)
            for (int j = 0; j < tile.rows; j++) row(to, tile, i)[slots[j]] = rows[i * FORWARD_KEYS + j];
    }

private:
    const Floats& mask;
    const Scores& s;
    Buffer<float> rows, columns;

    INLINE int count(Tile tile) const { return s.first_query + s.query_count - tile.first_lane; }
    INLINE bool has_holes(Tile tile) const {
        const int32_t* slots = s.pairs.keys.slots + tile.first_row;
        return slots[tile.rows - 1] - slots[0] >= tile.rows;
    }
    INLINE float* row(const Floats& x, Tile tile, int i) const {
        return x.at(s.sequence, s.head, s.pairs.queries.slots[tile.first_lane + i]);
    }
    // A query's values for the tile's keys: in place, or gathered if those have padding between them.
    INLINE float* part(const Floats& x, Tile tile, int i) const {
        return has_holes(tile) ? rows + i * FORWARD_KEYS : row(x, tile, i) + s.pairs.keys.slots[tile.first_row];
    }
};

// Row r = gap / unit[i] of two tables [H, R, d] joins key j and value j for query i. Pairs past the last row get
// nothing. They are most of a history's pairs, so the others are listed and handled one by one.
class NearPairs {
public:
    struct Pair {
        int32_t query, key, row, at;  // in the block, among the chosen keys, in the tables, and in the tile
        float score;
    };
    std::vector<Pair> found;

    NearPairs(const Attention& a, const Scores& s) : a(a), s(s) {}

    // Adds the tile's near pairs to `found`, and their keys' rows to the scores.
    void add_to(Tile tile) {
        const Side &queries = s.pairs.queries, &keys = s.pairs.keys;
        const int64_t rows = a.tables.keys.shape[1];
        const float *day = keys.plane(DAY), *second = keys.plane(SECOND), gain = a.scoring.scale * LOG2E;
        const Rows q = s.block_rows(a.scoring.q);
        for (int lane = 0; lane < tile.width; lane += L) {
            const int first = tile.first_lane + lane, in_block = first - s.first_query;
            auto unit = [&](int i) {
                return std::max<int64_t>(a.tables.units[queries.start + queries.slots[s.first_query + i]], 1);
            };
            const vf reach = s.gather(in_block, 0, unit) * (rows * 1.0001f);
            const vf own_day = load(queries.plane(DAY) + first), own_second = load(queries.plane(SECOND) + first);
            for (int j = 0, key = tile.first_row; j < tile.rows; j++, key++) {
                const vf days = own_day - day[key], seconds = own_second - second[key],
                         gap = vabs(days * 86400.f + seconds);
                float* scores = s.tile + j * tile.width + lane;
                for (uint32_t near = lanes_above(load(scores) == -INFINITY ? vf{} : reach, gap); near;
                     near &= near - 1) {
                    const int i = __builtin_ctz(near), query = in_block + i;
                    const int64_t row = std::abs(int64_t(days[i]) * 86400 + int64_t(seconds[i])) / unit(query);
                    if (row >= rows) continue;
                    scores[i] += gain * dot(q(query), a.tables.keys.at(s.head, row), s.size);
                    found.push_back({query, key, int32_t(row), j * tile.width + lane + i, scores[i]});
                }
            }
        }
    }

private:
    const Attention& a;
    const Scores& s;
};
