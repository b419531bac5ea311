// The mask of fastpoi/ops/dropout.py, bit for bit.

struct Mask {
    const bool active;
    const float gain;
    const uint32_t least;

    explicit Mask(const Dropout& dropout)
        : active(dropout.p > 0), gain(1 / (1 - dropout.p)), least(dropout.p * 4294967296.0) {}

    // x where the pair is kept, else zero. `word` is the product of its keys.
    INLINE vf apply(vf x, vu word) const { return word >= least ? x : vf{}; }
};
