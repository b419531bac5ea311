// The generator of fastpoi/ops/dropout.py, bit for bit. Words are uint32_t or vu.

class Mask {
public:
    const bool active;
    const float gain;

    explicit Mask(Dropout dropout)
        : active(dropout.p > 0), gain(1 / (1 - dropout.p)), seed(dropout.seed), least(dropout.p * 4294967296.0) {}

    void start(uint32_t sequence, uint32_t head) {
        stream = mix(mix(uint32_t(seed) + sequence * GOLDEN) + uint32_t(seed >> 32) + head * GOLDEN);
    }
    template <class Word>
    INLINE Word row_key(Word row) const { return mix(stream + 2 * row * GOLDEN); }
    template <class Word>
    INLINE Word column_key(Word column) const { return mix(stream + (2 * column + 1) * GOLDEN); }

    // x where the pair is kept, else zero. `keys` is the row's key xor the column's.
    INLINE vf apply(vf x, vu keys) const { return scramble(keys) >= least ? x : vf{}; }

private:
    static constexpr uint32_t GOLDEN = 0x9E3779B9;
    const uint64_t seed;
    const uint32_t least;
    uint32_t stream = 0;

    template <class Word>
    static INLINE Word scramble(Word x) {
        x *= 0x7FEB352Du;
        return (x ^ x >> 15) * 0x846CA68Bu;
    }
    template <class Word>
    static INLINE Word mix(Word x) {
        x = scramble(x ^ x >> 16);
        return x ^ x >> 16;
    }
};
