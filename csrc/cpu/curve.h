// Piecewise-linear curves and their gradients.
//
// A curve is read at a position. Where knots double, the position is 1 + x / unit and knot k lies at 2^k, so the
// exponent bits are the segment. For the daily curve the position is in hours and knot k lies at k.

constexpr int MOST_KNOTS = 25;  // the daily curve's 24, and its first again

INLINE int32_t bits(float x) {
    int32_t word;
    std::memcpy(&word, &x, 4);
    return word;
}

struct Curve {
    // On a segment the value is base + slope * position. Doubling curves are indexed by the biased exponent mod 16.
    float base[32] = {}, slope[32] = {};
    float edge[MOST_KNOTS + 4], inverse_width[MOST_KNOTS + 3];  // past the last knot too: see CurveGradient
    int knots = 0;
    bool daily = false;

    void shape(int count, bool is_daily) {
        daily = is_daily, knots = count + daily;
        for (int k = 0; k < MOST_KNOTS + 4; k++) edge[k] = daily ? k : 1 << k;
        for (int k = 0; k < MOST_KNOTS + 3; k++) inverse_width[k] = 1 / (edge[k + 1] - edge[k]);
    }

    void set(const float* values, float gain) {
        for (int k = 0; k < knots - daily; k++) {
            float next = k + 1 < knots - daily ? values[k + 1] : values[daily ? 0 : k];
            int index = daily ? k : (127 + k) % 16;
            slope[index] = gain * (next - values[k]) * inverse_width[k];
            base[index] = gain * values[k] - slope[index] * edge[k];
        }
    }

    // Positive floats order as their bits do, and integer comparisons have more ports.
    INLINE vf limit(vf position) const { return (vf)vmin((vi)position, splat(bits(edge[knots - 1]))); }

    template <bool Daily>
    INLINE vf at(vf position) const {
        vi index = Daily ? __builtin_convertvector(position, vi) : (vi)position >> 23;
        return lookup<(Daily ? 32 : 16)>(base, index) + lookup<(Daily ? 32 : 16)>(slope, index) * position;
    }

    INLINE int segment(int32_t position_bits) const {
        float position;
        std::memcpy(&position, &position_bits, 4);
        return std::clamp(daily ? int(position) : (position_bits >> 23) - 127, 0, knots - 2);
    }
};

// Positions on a distance curve, from the squared chord between unit vectors.
class Arc {
public:
    bool far = false;  // the curve reaches past 2,500 km, where the short series is no longer right to 0.001%

    Arc() = default;
    Arc(double unit_km, int knots) : far(unit_km * ((1 << (knots - 1)) - 1) > 2500), radius(EARTH_KM / unit_km) {}

    template <bool Far>
    INLINE vf position(vf dx, vf dy, vf dz) const {
        vf square = dx * dx + dy * dy + dz * dz, chord = vsqrt(square);
        if (!Far) return 1.f + chord * (radius + square * (radius / 24 + square * (radius * 3 / 640)));
        // Past h = 1/2, asin(h) = pi/2 - 2 asin(sqrt((1 - h) / 2)), so the Taylor series never sees more than 1/2.
        vi wide = chord > 1.f;
        vf z = wide ? vmax(0.5f - 0.25f * chord, vf{}) : 0.25f * square;
        vf series = 143.f / 10240 + z * (6435.f / 557056);
        for (float term : {231.f / 13312, 63.f / 2816, 35.f / 1152, 5.f / 112, 3.f / 40, 1.f / 6, 1.f})
            series = term + z * series;
        vf angle = vsqrt(z) * series;
        return 1.f + 2 * radius * (wide ? 1.57079632679f - 2.f * angle : angle);
    }

private:
    float radius = 0;  // in the curve's units
};

// A histogram without scatter. ramp(k) = sum of grad * clamp(how far along segment k, 0, 1), and knot k gets
// ramp(k - 1) - ramp(k). A run of pairs visits only the segments that it spans, four at a time, and a knot that
// no pair touches gets exactly zero.
struct CurveGradient {
    vf sums[MOST_KNOTS];
    int lowest = MOST_KNOTS, highest = 0;  // of the knots that have a sum

    INLINE void reset() { std::memset(sums, 0, sizeof sums); }

    void add(const Curve& curve, const float* positions, const float* grad, int64_t count) {
        constexpr int RUN = 64 * L;
        for (int64_t start = 0; start < count; start += RUN)
            add_run(curve, positions + start, grad + start, std::min<int64_t>(RUN, count - start));
    }

    // Moves the sums into `totals`, so that no float32 sum grows long.
    void flush(double* totals) {
        for (int k = lowest; k <= highest; k++) totals[k % 24] += sum_lanes(sums[k]), sums[k] = vf{};
        lowest = MOST_KNOTS, highest = 0;
    }

private:
    INLINE void add_run(const Curve& curve, const float* positions, const float* grad, int count) {
        vi low = splat(INT32_MAX), high{};
        vf before{};
        for (int i = 0; i < count; i += L) {
            vi position = (vi)load(positions + i);
            low = vmin(low, position), high = vmax(high, position), before += load(grad + i);
        }
        auto [least, greatest] = lane_range(low, high);
        int k = curve.segment(least), last = curve.segment(greatest);
        lowest = std::min(lowest, k), highest = std::max(highest, last + 1);
        while (k <= last)
            k += last - k >= 2 ? add_ramps<4>(curve, k, last, positions, grad, count, before)
                               : add_ramps<2>(curve, k, last, positions, grad, count, before);
        sums[last + 1] += before;
    }

    template <int Group>
    INLINE int add_ramps(const Curve& curve, int k, int last, const float* positions, const float* grad, int count,
                         vf& before) {
        vf ramps[Group] = {}, edges[Group + 1];
        UNROLL for (int g = 0; g <= Group; g++) edges[g] = splat(curve.edge[k + g]);
        for (int i = 0; i < count; i += L) {
            vf weight = load(grad + i);
            vi position = (vi)load(positions + i);
            UNROLL for (int g = 0; g < Group; g++)
                ramps[g] += weight * ((vf)vmin(vmax(position, (vi)edges[g]), (vi)edges[g + 1]) - edges[g]);
        }
        UNROLL for (int g = 0; g < Group; g++) {
            if (k + g > last) break;
            vf ramp = ramps[g] * curve.inverse_width[k + g];
            sums[k + g] += before - ramp, before = ramp;
        }
        return Group;
    }
};
