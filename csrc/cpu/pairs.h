// The bias of a tile of pairs. One side's check-ins lie along the lanes and the other's are broadcast, a row each.

// The times and places of one sequence's chosen slots, close together. Dropping padding here means that no kernel
// reads a padded slot or needs a mask for one.
class Side {
public:
    int count = 0;
    int64_t start = 0, length = 0;  // the sequence's place in the planes
    Buffer<int32_t> slots;

    Side(Floats planes, Longs spans, int64_t longest)
        : slots(longest + L), all(planes), spans(spans), pitch(padded(longest) + L), chosen(REAL * pitch) {}

    template <class Wanted>
    void gather(int64_t sequence, Wanted wanted) {
        const int64_t* span = spans.at(sequence);
        start = span[START], length = span[LENGTH];
        int32_t* slot = slots;
        int found = 0;
        for (int i = 0, end = length; i < end; i++) slot[found] = i, found += wanted(span[START] + i);
        if (!(count = found)) return;
        // Spare lanes repeat the last check-in, so that they widen no range of positions.
        store(reinterpret_cast<float*>(slot + found), (vf)splat(slot[found - 1]));
        for (int p = 0; p < REAL; p++) {
            float* to = chosen + p * pitch;
            const float* from = all.at(p) + start;
            if (slot[found - 1] - slot[0] == found - 1) pad_row(to, from + slot[0], found);
            else for (int i = 0; i < found; i++) to[i] = from[slot[i]];
            store(to + found, splat(from[slot[found - 1]]));
        }
    }
    void gather_real(int64_t sequence) {
        gather(sequence, [this](int64_t slot) { return is_real(slot); });
    }

    INLINE bool is_real(int64_t flat_slot) const { return all.at(REAL)[flat_slot] != 0; }
    INLINE const float* plane(Plane p) const { return chosen + p * pitch; }

    template <class Visit>
    INLINE void each_left_out(Visit visit) const {
        if (count == length) return;
        for (int slot = 0, i = 0; slot < length; slot++)
            if (i < count && slots[i] == slot) i++;
            else visit(slot);
    }

private:
    const Floats all;
    const Longs spans;
    const int64_t pitch;
    Buffer<float> chosen;
};

// `rows` rows of `width` floats, a multiple of L. Its corner is check-in `first_row` by check-in `first_lane`.
struct Tile {
    int first_row, rows, first_lane, width;
    INLINE int size() const { return rows * width; }
};

// Each task's share of the curves' gradients. They are added in the order of the tasks, so that runs repeat exactly.
class CurveTotals {
public:
    explicit CurveTotals(int64_t tasks) : tasks(tasks), totals(tasks * TERMS * 24) {}
    double* of(int64_t task, int term) { return &totals[(task * TERMS + term) * 24]; }

    template <class HeadOf>
    void write(const CurveGradients& to, HeadOf head_of) {
        for (int term = 0; term < TERMS; term++) {
            const Floats& grad = to.curves[term];
            if (!grad) continue;
            int64_t knots = grad.shape[1];
            std::vector<double> sums(grad.shape[0] * knots);
            for (int64_t task = 0; task < tasks; task++)
                for (int k = 0; k < knots; k++) sums[head_of(task) * knots + k] += of(task, term)[k];
            std::copy(sums.begin(), sums.end(), grad.data);
        }
    }

private:
    const int64_t tasks;
    std::vector<double> totals;
};

class Pairs {
public:
    Side queries, keys;

    // The curves are scaled by `gain`. `tile_size` is the room for positions, which only a backward pass needs.
    Pairs(const Relation& relation, bool queries_in_lanes, float gain, int64_t tile_size)
        : queries(relation.query_planes, relation.query_spans, relation.query_length),
          keys(relation.key_planes, relation.key_spans, relation.key_length),
          relation(relation), queries_in_lanes(queries_in_lanes), gain(gain), tile_size(tile_size),
          positions(TERMS * tile_size) {
        for (int term = 0; term < TERMS; term++) {
            if (has(term)) curves[term].shape(relation.curves[term].shape[1], term == DAILY);
            gradients[term].reset();
        }
        if (has(DISTANCE)) arc = Arc(relation.distance_unit, curves[DISTANCE].knots);
    }

    void use_head(int64_t head) {
        if (head == loaded_head) return;
        loaded_head = head;
        for (int term = 0; term < TERMS; term++)
            if (has(term)) curves[term].set(relation.curves[term].at(head), gain);
    }

    // Add: adds the bias to `scores`. Keep: stores each pair's positions for add_gradient.
    template <bool Add, bool Keep>
    void read_curves(Tile tile, float* scores) {
        const Side &lanes = queries_in_lanes ? queries : keys, &rows = queries_in_lanes ? keys : queries;
        const float *day = rows.plane(DAY), *second = rows.plane(SECOND);
        const float *x = rows.plane(X), *y = rows.plane(Y), *z = rows.plane(Z);
        const int32_t* slot = rows.slots;
        const float per_second = 1 / relation.time_unit, per_hour = (queries_in_lanes ? 1.f : -1.f) / 3600;
        const Arc arc = this->arc;
        for (int lane = 0; lane < tile.width; lane += L) {
            auto own = [&](Plane p) { return load(lanes.plane(p) + tile.first_lane + lane); };
            vf own_day = own(DAY), own_second = own(SECOND), own_x = own(X), own_y = own(Y), own_z = own(Z);
            vi own_slot = load(lanes.slots + tile.first_lane + lane);
            if (has(TIME))
                read<TIME, Add, Keep>(tile, lane, scores, [=](int j) {
                    return 1.f + vabs((own_day - day[j]) * 86400.f + (own_second - second[j])) * per_second;
                });
            if (has(DISTANCE) && arc.far)
                read<DISTANCE, Add, Keep>(tile, lane, scores, [=](int j) {
                    return arc.position<true>(own_x - x[j], own_y - y[j], own_z - z[j]);
                });
            else if (has(DISTANCE))
                read<DISTANCE, Add, Keep>(tile, lane, scores, [=](int j) {
                    return arc.position<false>(own_x - x[j], own_y - y[j], own_z - z[j]);
                });
            if (has(DAILY))
                read<DAILY, Add, Keep>(tile, lane, scores, [=](int j) {
                    vf hours = (own_second - second[j]) * per_hour;
                    return vabs(hours < 0.f ? hours + 24.f : hours);
                });
            if (has(STEPS))
                read<STEPS, Add, Keep>(tile, lane, scores, [=](int j) {
                    return 1.f + vabs(__builtin_convertvector(own_slot - slot[j], vf));
                });
        }
    }

    void add_gradient(Tile tile, const float* grad, const CurveGradients& wanted) {
        for (int term = 0; term < TERMS; term++)
            if (wanted.curves[term]) gradients[term].add(curves[term], positions + term * tile_size, grad, tile.size());
    }

    void flush_gradient(CurveTotals& totals, int64_t task) {
        for (int term = 0; term < TERMS; term++)
            if (has(term)) gradients[term].flush(totals.of(task, term));
    }

private:
    const Relation& relation;
    const bool queries_in_lanes;
    const float gain;
    const int64_t tile_size;
    Buffer<float> positions;
    Curve curves[TERMS];
    CurveGradient gradients[TERMS];
    Arc arc;
    int64_t loaded_head = -1;

    INLINE bool has(int term) const { return bool(relation.curves[term]); }

    template <Term T, bool Add, bool Keep, class Position>
    INLINE void read(Tile tile, int lane, float* scores, Position position_of) {
        const Curve curve = curves[T];  // a copy stays in registers; the stores below might alias the original
        float* kept = positions + T * tile_size;
        for (int j = 0, at = lane; j < tile.rows; j++, at += tile.width) {
            vf position = position_of(tile.first_row + j);
            if (T != DAILY) position = curve.limit(position);
            if (Keep) store(kept + at, position);
            if (Add) store(scores + at, load(scores + at) + curve.at<T == DAILY>(position));
        }
    }
};
