// The compiler's vector types, and the few operations that need an intrinsic.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

constexpr int L = FASTPOI_LANES;
typedef float vf __attribute__((vector_size(4 * L), may_alias));
typedef int32_t vi __attribute__((vector_size(4 * L), may_alias));
typedef uint32_t vu __attribute__((vector_size(4 * L), may_alias));
typedef float unaligned_vf __attribute__((vector_size(4 * L), may_alias, aligned(4)));

constexpr float LOG2E = 1.44269504088896341f, LN2 = 0.693147180559945309f;

INLINE int64_t padded(int64_t count) { return (count + L - 1) / L * L; }
INLINE vf splat(float x) { return x - vf{}; }
INLINE vi splat(int32_t x) { return x + vi{}; }
INLINE vf load(const float* from) { return *reinterpret_cast<const unaligned_vf*>(from); }
INLINE vi load(const int32_t* from) { return (vi)load(reinterpret_cast<const float*>(from)); }
INLINE vf load(const int16_t* from) {
#if FASTPOI_LANES == 16
    return _mm512_maskz_cvtepi32_ps(0xffff,
                                    _mm512_maskz_cvtepi16_epi32(0xffff, _mm256_loadu_si256((const __m256i*)from)));
#else
    typedef int16_t shorts __attribute__((vector_size(2 * L), may_alias, aligned(2)));
    return __builtin_convertvector(__builtin_convertvector(*reinterpret_cast<const shorts*>(from), vi), vf);
#endif
}
INLINE void store(float* to, vf x) { *reinterpret_cast<unaligned_vf*>(to) = x; }
INLINE vi vmin(vi a, vi b) { return a < b ? a : b; }
INLINE vi vmax(vi a, vi b) { return a > b ? a : b; }
INLINE vf vabs(vf x) { return (vf)((vi)x & 0x7fffffff); }

template <int... I>
INLINE vi counting(std::integer_sequence<int, I...>) { return vi{I...}; }
INLINE vi lane_numbers() { return counting(std::make_integer_sequence<int, L>()); }

// vmax(a, b) is b when either is NaN. The `first` forms touch only min(count, L) floats, and load zeros for the rest.
// lanes_above has a bit for each lane. lookup<N> reads table[index mod N].
#if FASTPOI_LANES == 16
INLINE __mmask16 first_lanes(int64_t count) { return count >= L ? 0xffff : (1u << count) - 1; }
INLINE vf load_first(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
INLINE void store_first(float* to, vf x, int64_t count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }
INLINE vf vsqrt(vf x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
INLINE vf vmax(vf a, vf b) { return _mm512_maskz_max_ps(0xffff, a, b); }
INLINE uint32_t lanes_above(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
template <int N>
INLINE vf lookup(const float* table, vi index) {
    if (N == 16) return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)index, load(table));
    return _mm512_permutex2var_ps(load(table), (__m512i)index, load(table + 16));
}
#elif FASTPOI_LANES == 8
INLINE __m256i first_lanes(int64_t count) { return (__m256i)(lane_numbers() < int32_t(count)); }
INLINE vf load_first(const float* from, int64_t count) {
    return count >= L ? load(from) : (vf)_mm256_maskload_ps(from, first_lanes(count));
}
INLINE void store_first(float* to, vf x, int64_t count) {
    count >= L ? store(to, x) : _mm256_maskstore_ps(to, first_lanes(count), x);
}
INLINE vf vsqrt(vf x) { return _mm256_sqrt_ps(x); }
INLINE vf vmax(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE uint32_t lanes_above(vf a, vf b) { return _mm256_movemask_ps((__m256)(a > b)); }
template <int N>
INLINE vf lookup(const float* table, vi index) {
    if constexpr (N == 8) return _mm256_permutevar8x32_ps(load(table), (__m256i)index);
    else return _mm256_blendv_ps(lookup<N / 2>(table, index), lookup<N / 2>(table + N / 2, index),
                                 (__m256)((vu)index << (N == 16 ? 28 : 27)));
}
#else
INLINE vf load_first(const float* from, int64_t count) {
    return count >= L ? load(from) : vf{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
INLINE void store_first(float* to, vf x, int64_t count) {
    if (count >= L) return store(to, x);
    for (int i = 0; i < count; i++) to[i] = x[i];
}
INLINE vf vsqrt(vf x) { return vf{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])}; }
INLINE vf vmax(vf a, vf b) { return a > b ? a : b; }
INLINE uint32_t lanes_above(vf a, vf b) {
    vi above = (a > b) & vi{1, 2, 4, 8};
    return above[0] | above[1] | above[2] | above[3];
}
template <int N>
INLINE vf lookup(const float* table, vi index) {
    index &= N - 1;
    return vf{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}
#endif

// Interleaves the low (Half = 0) or high halves of a and b.
template <int Half, int... I>
INLINE vf zip(vf a, vf b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (I % 2 * L + I / 2 + Half * L / 2)...);
#else
    return __builtin_shuffle(a, b, vi{(I % 2 * L + I / 2 + Half * L / 2)...});
#endif
}
template <int Half>
INLINE vf zip(vf a, vf b) { return zip<Half>(a, b, std::make_integer_sequence<int, L>()); }

INLINE void transpose(vf (&rows)[L]) {
    UNROLL for (int round = 1; round < L; round *= 2) {
        vf next[L];
        UNROLL for (int i = 0; i < L / 2; i++) {
            next[2 * i] = zip<0>(rows[i], rows[i + L / 2]);
            next[2 * i + 1] = zip<1>(rows[i], rows[i + L / 2]);
        }
        UNROLL for (int i = 0; i < L; i++) rows[i] = next[i];
    }
}

INLINE float sum_lanes(vf x) {
    UNROLL for (int round = 1; round < L; round *= 2) x = zip<0>(x, x) + zip<1>(x, x);
    return x[0];
}

// The least and the greatest lane, of `low` and of `high`.
INLINE std::pair<int32_t, int32_t> lane_range(vi low, vi high) {
    vf x = (vf)low, y = (vf)high;
    UNROLL for (int round = 1; round < L; round *= 2) {
        x = (vf)vmin((vi)zip<0>(x, x), (vi)zip<1>(x, x));
        y = (vf)vmax((vi)zip<0>(y, y), (vi)zip<1>(y, y));
    }
    return {((vi)x)[0], ((vi)y)[0]};
}

// 2^x for x <= 127, right to 3e-7. It is zero below 2^-100, which keeps slow denormals out of the products.
INLINE vf vexp2(vf x) {
    constexpr float ROUNDER = 12582912.f + 127;  // adding it leaves round(x) + 127 in the low bits
    vf shifted = x + ROUNDER, f = x - (shifted - ROUNDER);
    vf p = 1.f + f * (0.69314698f + f * (0.24022242f + f * (0.055507337f + f * (0.0096715130f + f * 0.0013264727f))));
    return x < -100.f ? vf{} : p * (vf)((vu)shifted << 23);
}

INLINE float dot(const float* a, const float* b, int64_t count) {
    vf sum{};
    for (int64_t c = 0; c < count; c += L) sum += load_first(a + c, count - c) * load_first(b + c, count - c);
    return sum_lanes(sum);
}

// Copies `count` floats into a row of padded(count), and back.
INLINE void pad_row(float* to, const float* from, int64_t count) {
    int64_t c = 0;
    for (; c + L <= count; c += L) store(to + c, load(from + c));
    if (c < count) store(to + c, load_first(from + c, count - c));
}
INLINE void trim_row(float* to, const float* from, int64_t count, float scale = 1) {
    int64_t c = 0;
    for (; c + L <= count; c += L) store(to + c, load(from + c) * scale);
    if (c < count) store_first(to + c, load(from + c) * scale, count - c);
}
INLINE void add_row(float* to, const float* from, int64_t count, float scale = 1) {
    for (int64_t c = 0; c < count; c += L)
        store_first(to + c, load_first(to + c, count - c) + load_first(from + c, count - c) * scale, count - c);
}
INLINE void clear(float* to, int64_t count) { std::memset(to, 0, sizeof(float) * count); }

// A softmax's running maximum and sum, in base 2, for one vector of rows.
struct RunningSoftmax {
    vf top, sum;

    INLINE void reset() { top = splat(-FLT_MAX), sum = vf{}; }

    // Takes in `count` scores that lie `stride` apart, and hands each weight to use(j, weight).
    // Returns the factor by which earlier weights shrank.
    template <class Use>
    INLINE vf add(const float* scores, int64_t stride, int count, Use use) {
        vf even = top, odd = top, total{};
        for (int j = 0; j < count; j += 2) {
            even = vmax(load(scores + j * stride), even);
            odd = vmax(load(scores + std::min(j + 1, count - 1) * stride), odd);
        }
        vf next = vmax(even, odd), shrink = vexp2(top - next);
        for (int j = 0; j < count; j++) {
            vf weight = vexp2(load(scores + j * stride) - next);
            total += weight;
            use(j, weight);
        }
        top = next, sum = sum * shrink + total;
        return shrink;
    }

    INLINE void join(const RunningSoftmax& other) {
        vf next = vmax(top, other.top);
        sum = sum * vexp2(top - next) + other.sum * vexp2(other.top - next), top = next;
    }

    INLINE float log2_sum(int lane) const { return top[lane] + std::log2(sum[lane]); }
};
