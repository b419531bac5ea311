// out = residual + dropout(relu(layer_norm(x) weight' + bias)), each step optional, for x [N, in].
// A block of rows passes through all the steps while it is in the cache. The backward pass normalises again.

constexpr int DENSE_ROWS = 48;

// What both passes prepare once a call.
struct DenseSetup {
    const int64_t rows, in, out, in_pitch, out_pitch, blocks;
    Buffer<float> gain, shift;
    Buffer<uint32_t> column_keys;
    Mask mask;

    explicit DenseSetup(const Dense& d)
        : rows(d.x.shape[0]), in(d.weight.shape[1]), out(d.weight.shape[0]), in_pitch(padded(in)),
          out_pitch(padded(out)), blocks(ceil_div(rows, DENSE_ROWS)), gain(in_pitch), shift(in_pitch),
          column_keys(out_pitch), mask(d.dropout) {
        if (d.norm_weight) pad_row(gain, d.norm_weight.data, in);
        d.norm_bias ? pad_row(shift, d.norm_bias.data, in) : clear(shift, in_pitch);
        for (int64_t c = 0; mask.active && c < out; c++)
            column_keys[c] = uint32_t(d.dropout.keys[rows + c]) * (d.dropout.keys[rows + out] | 1);
    }

    INLINE int count(int64_t block) const { return std::min<int64_t>(DENSE_ROWS, rows - block * DENSE_ROWS); }
    INLINE void expect(Upcoming& upcoming, int64_t block, std::initializer_list<const Floats*> tensors) const {
        upcoming.reset();
        for (const Floats* x : tensors)
            if (*x && block < blocks) upcoming.add(x->at(block * DENSE_ROWS), x->stride[0], count(block), x->shape[1]);
    }
    INLINE vu keys(uint32_t row_key, int64_t c) const {
        return row_key * *reinterpret_cast<const vu*>(column_keys + c);
    }

    // Writes a block's rows with zero mean and unit variance to `unit`, and scaled and shifted to `normed`.
    // Each sum has a loop of its own, so that the rows' long chains of additions overlap.
    void normalise(const Dense& d, int64_t block, float* unit, float* normed, float* inverse_std) const {
        const int64_t in = this->in, pitch = in_pitch;
        const int n = count(block);
        const vi last_lanes = lane_numbers() < int32_t(in - pitch + L);
        float mean[DENSE_ROWS];
        for (int r = 0; r < n; r++) {
            const float* x = d.x.at(block * DENSE_ROWS + r);
            vf sum{};
            for (int64_t c = 0; c < in; c += L) sum += load_first(x + c, in - c);
            mean[r] = sum_lanes(sum) / in;
        }
        for (int r = 0; r < n; r++) {
            const float* x = d.x.at(block * DENSE_ROWS + r);
            vf sum{};
            for (int64_t c = 0; c < in; c += L) {
                vf centred = load_first(x + c, in - c) - mean[r];
                if (c + L > in) centred = last_lanes ? centred : vf{};
                store(unit + r * pitch + c, centred);
                sum += centred * centred;
            }
            inverse_std[r] = sum_lanes(sum) / in + d.eps;
        }
        for (int r = 0; r < n; r++) inverse_std[r] = 1 / std::sqrt(inverse_std[r]);
        for (int64_t c = 0; c < in; c += L) {
            vf g = load(gain + c), b = load(shift + c);
            for (int r = 0; r < n; r++) {
                vf value = load(unit + r * pitch + c) * inverse_std[r];
                store(unit + r * pitch + c, value);
                store(normed + r * pitch + c, value * g + b);
            }
        }
    }
};

void dense_forward(const Dense& d, int threads) {
    const DenseSetup p(d);
    Buffer<float> columns(p.in_pitch * p.out_pitch), bias(p.out_pitch);
    rows_to_columns(columns, [&](int64_t o) { return d.weight.at(o); }, p.out, p.in, 1);
    d.bias ? pad_row(bias, d.bias.data, p.out) : clear(bias, p.out_pitch);
    constexpr int GROUP = 4;
    parallel(threads, ceil_div(p.blocks, GROUP), [&](Tasks& tasks) {
        Buffer<float> normed(DENSE_ROWS * p.in_pitch), sums(DENSE_ROWS * p.out_pitch);
        float inverse_std[DENSE_ROWS];
        Upcoming upcoming;
        const Mask mask = p.mask;
        const int64_t out = p.out, pitch = p.out_pitch;
        const bool relu = d.relu;
        const float* shift = bias;
        for (int64_t task; tasks.take(task);)
            for (int64_t block = task * GROUP; block < std::min(p.blocks, (task + 1) * GROUP); block++) {
                int64_t first = block * DENSE_ROWS;
                Strided x{d.x.at(first), d.x.stride[0], 1};
                if (d.norm_weight) p.normalise(d, block, normed, normed, inverse_std), x = {normed, p.in_pitch, 1};
                p.expect(upcoming, block + 1, {&d.out, &d.residual, &d.x});
                product(p.count(block), pitch, p.in, x, columns, pitch, sums, pitch, false, &upcoming);
                for (int r = 0; r < p.count(block); r++) {
                    const float *from = sums + r * pitch, *residual = d.residual ? d.residual.at(first + r) : nullptr;
                    float* to = d.out.at(first + r);
                    uint32_t row_key = mask.active ? d.dropout.keys[first + r] : 0;
                    for (int64_t c = 0; c < out; c += L) {
                        vf y = load(from + c) + load(shift + c);
                        if (relu) y = vmax(vf{}, y);
                        if (mask.active) y = mask.apply(y * mask.gain, p.keys(row_key, c));
                        if (residual) y += load_first(residual + c, out - c);
                        store_first(to + c, y, out - c);
                    }
                }
            }
    });
}

// From the gradient of the normed rows to that of x, adding to the gradients of the gain and the shift.
inline void normalise_backward(const DenseSetup& p, int n, float* dnormed, const float* unit, const float* inverse_std,
                               float* dgain, float* dshift, float* dx, int64_t dx_stride) {
    const int64_t in = p.in, pitch = p.in_pitch;
    for (int64_t c = 0; c < in; c += L) {
        vf gain = load(p.gain + c), gain_sum{}, shift_sum{};
        for (int r = 0; r < n; r++) {
            vf g = load(dnormed + r * pitch + c);
            gain_sum += g * load(unit + r * pitch + c), shift_sum += g;
            store(dnormed + r * pitch + c, g * gain);
        }
        store(dgain + c, load(dgain + c) + gain_sum);
        store(dshift + c, load(dshift + c) + shift_sum);
    }
    float mean[DENSE_ROWS], along[DENSE_ROWS];
    for (int r = 0; r < n; r++) {
        vf sum{}, weighted{};
        for (int64_t at = r * pitch; at < (r + 1) * pitch; at += L)
            sum += load(dnormed + at), weighted += load(dnormed + at) * load(unit + at);
        mean[r] = sum_lanes(sum) / in, along[r] = sum_lanes(weighted) / in;
    }
    for (int r = 0; r < n; r++)
        for (int64_t c = 0; c < in; c += L) {
            vf g = load(dnormed + r * pitch + c) - mean[r] - load(unit + r * pitch + c) * along[r];
            store_first(dx + r * dx_stride + c, g * inverse_std[r], in - c);
        }
}

void dense_backward(const Dense& d, Floats grad, const DenseGradients& grads, int threads) {
    const DenseSetup p(d);
    const int64_t in_pitch = p.in_pitch, out_pitch = p.out_pitch, out = p.out;
    Buffer<float> weight(out * in_pitch);
    for (int64_t o = 0; o < out; o++) pad_row(weight + o * in_pitch, d.weight.at(o), p.in);
    // Each piece of the rows has its own sums: the weight's rows, the gain, the shift and the bias.
    const int64_t pieces = std::clamp<int64_t>(p.blocks / 4, 1, 2 * threads), floats = (out + 2) * in_pitch + out_pitch;
    Buffer<float> all_sums(pieces * floats);
    parallel(threads, pieces, [&](Tasks& tasks) {
        Buffer<float> unit(DENSE_ROWS * in_pitch), x(DENSE_ROWS * in_pitch), dx(DENSE_ROWS * in_pitch);
        Buffer<float> g(DENSE_ROWS * out_pitch);
        float inverse_std[DENSE_ROWS];
        Upcoming upcoming;
        const Mask mask = p.mask;
        for (int64_t piece; tasks.take(piece);) {
            float *dweight = all_sums + piece * floats, *dgain = dweight + out * in_pitch;
            float *dshift = dgain + in_pitch, *dbias = dshift + in_pitch;
            clear(dweight, floats);
            for (int64_t block = p.blocks * piece / pieces; block < p.blocks * (piece + 1) / pieces; block++) {
                const int64_t first = block * DENSE_ROWS;
                const int n = p.count(block);
                for (int r = 0; r < n; r++) {
                    const float *from = grad.at(first + r), *result = d.relu ? d.out.at(first + r) : nullptr;
                    float* to = g + r * out_pitch;
                    uint32_t row_key = mask.active ? d.dropout.keys[first + r] : 0;
                    for (int64_t c = 0; c < out; c += L) {
                        vf y = load_first(from + c, out - c) * mask.gain;
                        // After a ReLU there is no residual, so a positive result was also kept by dropout.
                        if (result) y = load_first(result + c, out - c) > 0.f ? y : vf{};
                        else if (mask.active) y = mask.apply(y, p.keys(row_key, c));
                        store(to + c, y);
                        store(dbias + c, load(dbias + c) + y);
                    }
                }
                if (d.norm_weight) p.normalise(d, block, unit, x, inverse_std);
                else for (int r = 0; r < n; r++) pad_row(x + r * in_pitch, d.x.at(first + r), p.in);
                p.expect(upcoming, block + 1, {&grads.x, &d.x, &d.out, &grad});
                product(out, in_pitch, n, {g, 1, out_pitch}, x, in_pitch, dweight, in_pitch, true, &upcoming);
                product(n, in_pitch, out, {g, out_pitch, 1}, weight, in_pitch, dx, in_pitch, false, &upcoming);
                if (d.norm_weight)
                    normalise_backward(p, n, dx, unit, inverse_std, dgain, dshift, grads.x.at(first),
                                       grads.x.stride[0]);
                else for (int r = 0; r < n; r++) trim_row(grads.x.at(first + r), dx + r * in_pitch, p.in);
            }
        }
    });
    float* sums = all_sums;
    for (int64_t piece = 1; piece < pieces; piece++)
        for (int64_t at = 0; at < floats; at += L) store(sums + at, load(sums + at) + load(sums + piece * floats + at));
    for (int64_t o = 0; o < out; o++) trim_row(grads.weight.at(o), sums + o * in_pitch, p.in);
    if (grads.norm_weight) trim_row(grads.norm_weight.data, sums + out * in_pitch, p.in);
    if (grads.norm_bias) trim_row(grads.norm_bias.data, sums + (out + 1) * in_pitch, p.in);
    if (grads.bias) trim_row(grads.bias.data, sums + (out + 2) * in_pitch, out);
}
