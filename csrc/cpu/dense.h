// out = residual + dropout(relu(layer_norm(x) weight' + bias)), each step optional, for x [N, in].
// A block of rows passes through all the steps while it is in the cache. The backward pass normalises again.
// A weight too large for the level 2 cache is taken a stretch of its outputs at a time.

constexpr int DENSE_ROWS = 48, STRETCH_FLOATS = 128 * 1024;

INLINE Floats matrix(float* data, int64_t rows, int64_t columns) { return {data, {rows, columns}, {columns, 1}}; }

// What both passes prepare once a call.
struct DenseSetup {
    const int64_t rows, in, out, in_pitch, out_pitch, blocks, width, stretches;
    Buffer<float> gain, shift, bias;
    Buffer<uint32_t> column_keys;
    Mask mask;

    explicit DenseSetup(const Dense& d)
        : rows(d.x.shape[0]), in(d.x.shape[1]), out(d.weight ? d.weight.shape[d.transposed] : in), in_pitch(padded(in)),
          out_pitch(padded(out)), blocks(ceil_div(rows, DENSE_ROWS)),
          width(!d.weight || in * out <= STRETCH_FLOATS ? out_pitch : stretch_width()), stretches(ceil_div(out, width)),
          gain(in_pitch), shift(in_pitch), bias(out_pitch), column_keys(out_pitch), mask(d.dropout) {
        d.bias ? pad_row(bias, d.bias.data, out) : clear(bias, out_pitch);
        if (d.norm_weight) pad_row(gain, d.norm_weight.data, in);
        d.norm_bias ? pad_row(shift, d.norm_bias.data, in) : clear(shift, in_pitch);
        for (int64_t c = 0; mask.active && c < out; c++)
            column_keys[c] = uint32_t(d.dropout.keys[rows + c]) * (d.dropout.keys[rows + out] | 1);
    }

    int64_t stretch_width() const { return in > 2048 ? 32 : std::max<int64_t>(STRETCH_FLOATS / 128 / in, 1) * 64; }
    // Waking a thread takes as long as about so many multiplications.
    int useful(int threads) const { return (rows + 8) * in * std::max<int64_t>(out, 64) < 1 << 20 ? 1 : threads; }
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
    constexpr int64_t PANEL = 64;  // outputs at a time, whose weights lie together
    const DenseSetup p(d);
    threads = p.useful(threads);
    parallel(threads, p.stretches * p.blocks, [&](Tasks& tasks) {
        Buffer<float> columns(bool(d.weight) * p.in_pitch * p.width);
        Buffer<float> normed(DENSE_ROWS * p.in_pitch), sums(DENSE_ROWS * PANEL);
        float inverse_std[DENSE_ROWS];
        Upcoming upcoming;
        const Mask mask = p.mask;
        const bool relu = d.relu;
        for (int64_t task, loaded = -1; tasks.take(task); loaded = task / p.blocks) {
            const int64_t block = task % p.blocks, first = block * DENSE_ROWS, begin = task / p.blocks * p.width;
            Strided x{d.x.at(first), d.x.stride[0], 1};
            if (d.norm_weight) p.normalise(d, block, normed, normed, inverse_std), x = {normed, p.in_pitch, 1};
            const int64_t next = tasks.has_next() ? block + 1 : p.blocks;
            p.width > 256 ? p.expect(upcoming, next, {&d.x}) : p.expect(upcoming, next, {&d.out, &d.residual, &d.x});
            for (int64_t left = begin; left < std::min(begin + p.width, p.out); left += PANEL) {
                const int64_t out = std::min({PANEL, p.width, p.out - left}), pitch = padded(out);
                float* panel = columns + (left - begin) * p.in_pitch;
                if (d.weight && loaded != task / p.blocks) {
                    if (!d.transposed)
                        rows_to_columns(panel, [&](int64_t o) { return d.weight.at(left + o); }, out, p.in, 1);
                    else for (int64_t i = 0; i < p.in; i++) pad_row(panel + i * pitch, d.weight.at(i) + left, out);
                }
                if (d.weight) product(p.count(block), pitch, p.in, x, panel, pitch, sums, pitch, false, &upcoming);
                for (int r = 0, n = p.count(block); r < n; r++) {
                    const float *from = d.weight ? sums + r * pitch : x.data + r * x.row + left,
                                *shift = p.bias + left;
                    const float* residual = d.residual ? d.residual.at(first + r) + left : nullptr;
                    float* to = d.out.at(first + r) + left;
                    uint32_t row_key = mask.active ? d.dropout.keys[first + r] : 0;
                    for (int64_t c = 0; c < out; c += L) {
                        vf y = load_first(from + c, out - c) + load(shift + c);
                        if (relu) y = vmax(vf{}, y);
                        if (mask.active) y = mask.apply(y * mask.gain, p.keys(row_key, left + c));
                        if (residual) y += load_first(residual + c, out - c);
                        store_first(to + c, y, out - c);
                    }
                }
            }
        }
    }, p.stretches >= 4 * threads ? p.blocks : std::min<int64_t>(ceil_div(p.blocks, threads), 16));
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

// With one stretch, a block's gradients all come from one pass. With more, that pass gives the weight's, and the
// input's is a product of its own.
void dense_backward(const Dense& d, Floats grad, const DenseGradients& grads, int threads) {
    const DenseSetup p(d);
    const bool wide = p.stretches > 1, masks = d.relu || p.mask.active;
    const int64_t in_pitch = p.in_pitch, width = p.width, weight_floats = bool(d.weight) * width * in_pitch;
    Buffer<float> weight(!wide * weight_floats), masked(wide * masks * p.rows * p.out);
    for (int64_t o = 0; d.weight && !wide && o < p.out; o++) pad_row(weight + o * in_pitch, d.weight.at(o), p.in);
    const int64_t pieces =
        std::clamp<int64_t>(p.blocks, 1, p.useful(threads) / std::gcd<int64_t>(p.stretches, p.useful(threads)));
    Turns turns(p.stretches);
    parallel(p.useful(threads), p.stretches * pieces, [&](Tasks& tasks) {
        Buffer<float> unit(DENSE_ROWS * in_pitch), x(DENSE_ROWS * in_pitch), dx(DENSE_ROWS * in_pitch);
        Buffer<float> g(DENSE_ROWS * width), sums(weight_floats + 2 * in_pitch + width);
        float *dweight = sums, *dgain = dweight + weight_floats, *dshift = dgain + in_pitch, *dbias = dshift + in_pitch;
        float inverse_std[DENSE_ROWS], *dnormed = d.weight ? dx : g;
        Upcoming upcoming;
        const Mask mask = p.mask;
        for (int64_t task; tasks.take(task);) {
            const int64_t piece = task % pieces, left = task / pieces * width, out = std::min(width, p.out - left);
            const int64_t begin = p.blocks * piece / pieces, end = p.blocks * (piece + 1) / pieces;
            clear(dweight, (begin == end) * weight_floats), clear(dgain, 2 * in_pitch + width);
            for (int64_t block = begin; block < end; block++) {
                const int64_t first = block * DENSE_ROWS;
                const int n = p.count(block);
                for (int r = 0; r < n; r++) {
                    const float *from = grad.at(first + r) + left,
                                *result = d.relu ? d.out.at(first + r) + left : nullptr;
                    float* to = g + r * width;
                    uint32_t row_key = mask.active ? d.dropout.keys[first + r] : 0;
                    for (int64_t c = 0; c < out; c += L) {
                        vf y = load_first(from + c, out - c) * mask.gain;
                        // After a ReLU there is no residual, so a positive result was also kept by dropout.
                        if (result) y = load_first(result + c, out - c) > 0.f ? y : vf{};
                        else if (mask.active) y = mask.apply(y, p.keys(row_key, left + c));
                        store(to + c, y);
                        store(dbias + c, load(dbias + c) + y);
                    }
                    if (wide && masks) trim_row(masked + (first + r) * p.out + left, to, out);
                }
                if (d.norm_weight) p.normalise(d, block, unit, x, inverse_std);
                else for (int r = 0; d.weight && r < n; r++) pad_row(x + r * in_pitch, d.x.at(first + r), p.in);
                if (wide) p.expect(upcoming, block + 1, {&d.x});
                else p.expect(upcoming, block + 1, {&grads.added, &grads.x, &d.x, &d.out, &grad});
                if (d.weight)
                    product(out, in_pitch, n, {g, 1, width}, x, in_pitch, dweight, in_pitch, block > begin, &upcoming);
                if (wide) continue;
                if (d.weight)
                    product(n, in_pitch, out, {g, width, 1}, weight, in_pitch, dx, in_pitch, false, &upcoming);
                if (d.norm_weight)
                    normalise_backward(p, n, dnormed, unit, inverse_std, dgain, dshift, grads.x.at(first),
                                       grads.x.stride[0]);
                else for (int r = 0; r < n; r++) trim_row(grads.x.at(first + r), dnormed + r * in_pitch, p.in);
                for (int r = 0; grads.added && r < n; r++)
                    add_row(grads.x.at(first + r), grads.added.at(first + r), p.in);
            }
            turns.take(task / pieces, piece, [&] {
                auto write = [&](float* to, const float* from, int64_t count) {
                    piece ? add_row(to, from, count) : trim_row(to, from, count);
                };
                for (int64_t o = 0; d.weight && o < out; o++)
                    write(grads.weight.at(left + o), dweight + o * in_pitch, p.in);
                if (grads.bias) write(grads.bias.data + left, dbias, out);
                if (grads.norm_weight && !wide) write(grads.norm_weight.data, dgain, p.in);
                if (grads.norm_bias && !wide) write(grads.norm_bias.data, dshift, p.in);
            });
        }
    }, 1);
    if (!wide) return;
    Dense inverse{}, norm{};
    inverse.x = masks ? matrix(masked, p.rows, p.out) : grad, inverse.weight = d.weight, inverse.transposed = true;
    inverse.residual = d.norm_weight ? Floats{} : grads.added, inverse.out = grads.x;
    dense_forward(inverse, threads);
    norm.x = d.x, norm.norm_weight = d.norm_weight, norm.eps = d.eps;
    if (d.norm_weight)
        dense_backward(norm, grads.x, {grads.x, {}, {}, grads.norm_weight, grads.norm_bias, grads.added}, threads);
}
