// A whole encoder layer from the kernels above, in one call: on short sequences, a call from Python costs more than a
// kernel. The blocks are numbered as the weights are: the input's projection, the output's, and the two feed-forward.
// Without the last two it is multi-head attention, with no norm or residual.

struct LayerSteps {
    enum Kept { MIXED, ATTENDED, NORMED, FED };  // the last two only where the norms come last
    const Layer& l;
    const int64_t rows, size;
    const float* const real;
    const bool has_padding, whole = bool(l.weights[2]);
    Buffer<float> cleared;
    Dense blocks[4] = {}, norms[2] = {};
    Attention attention = {};

    explicit LayerSteps(const Layer& l, int threads)
        : l(l), rows(l.x.shape[0]), size(l.x.shape[1]), real(l.relation.key_planes.at(REAL)),
          has_padding(std::count(real, real + rows, 0.f)), cleared(has_padding * rows * size) {
        const Floats x = without_padding(l.x, cleared, threads), attended = whole ? kept(ATTENDED) : l.out;
        const Floats fed_from = l.norm_first ? attended : kept(NORMED), fed = l.norm_first ? l.out : kept(FED);
        const Floats inputs[] = {x, kept(MIXED), fed_from, l.hidden}, outputs[] = {l.qkv, attended, l.hidden, fed};
        int32_t* keys = l.dropout_keys.data;
        auto dropout = [&](double p, int64_t count) {
            return p ? Dropout{{std::exchange(keys, keys + count)}, p} : Dropout{};
        };
        const Relation& pairs = l.relation;
        attention.scoring = {by_head(l.qkv, 0), by_head(l.qkv, 1), pairs, l.causal, l.scale};
        attention.v = by_head(l.qkv, 2), attention.out = by_head(kept(MIXED), 0), attention.lse = l.lse;
        attention.dropout = dropout(l.dropout_p[0], 2 * pairs.key_length + pairs.key_spans.shape[0] * l.heads);
        for (int i = 0; i < 2 + 2 * whole; i++) {
            Dense& d = blocks[i];
            d.x = inputs[i], d.weight = l.weights[i], d.bias = l.biases[i], d.out = outputs[i], d.relu = i == 2;
            if (i % 2 && whole) d.residual = inputs[i - 1];
            if (i) d.dropout = dropout(l.dropout_p[i], rows + d.weight.shape[0] + 1);
        }
        for (int i = 0; i < 2; i++) {
            Dense& d = l.norm_first ? blocks[2 * i] : norms[i];
            d.norm_weight = l.gains[i], d.norm_bias = l.shifts[i], d.eps = l.eps[i];
            if (!l.norm_first) d.x = outputs[2 * i + 1], d.out = i ? l.out : fed_from;
        }
    }

    Floats kept(Kept which) const { return matrix(l.kept.at(which), rows, size); }

    // The `part`-th `size` columns of rows, as [B, H, n, d] or packed.
    Floats by_head(const Floats& x, int part) const {
        const int64_t each = size / l.heads, n = l.lse.shape[2];
        return {x.data + part * size, {l.lse.shape[0], l.heads, n, each}, {n * x.stride[0], each, x.stride[0], 1}};
    }

    // Padding may hold NaN, which a product would carry into the weights' gradients.
    Floats without_padding(const Floats& x, float* room, int threads) const {
        if (!has_padding) return x;
        parallel(threads, ceil_div(rows, 256), [&](Tasks& tasks) {
            for (int64_t task; tasks.take(task);)
                for (int64_t row = task * 256; row < std::min(rows, task * 256 + 256); row++)
                    if (!real[row]) clear(room + row * size, size);
                    else if (room != x.data) trim_row(room + row * size, x.at(row), size);
        });
        return matrix(room, rows, size);
    }
};

void layer_forward(const Layer& l, int threads) {
    const LayerSteps s(l, threads);
    for (int i = 0; i < 2 + 2 * s.whole; i++) {
        dense_forward(s.blocks[i], threads);
        if (!i) attention_forward(s.attention, threads);
        if (i % 2 && !l.norm_first) dense_forward(s.norms[i / 2], threads);
    }
    s.without_padding(l.out, l.out.data, threads);
}

void layer_backward(const Layer& l, Floats grad, const LayerGradients& all, int threads) {
    const LayerSteps s(l, threads);
    const int64_t rows = s.rows, size = s.size, hidden = l.hidden.shape[1];
    Buffer<float> sums(rows * size), inner(rows * size), wide(rows * std::max(hidden, 3 * size));
    const Floats first = matrix(sums, rows, size), second = matrix(inner, rows, size);
    const Floats dhidden = matrix(wide, rows, hidden), dqkv = matrix(wide, rows, 3 * size);
    auto pass = [&](int i, const Floats& from, const Floats& to, const Floats& added) {
        DenseGradients own{to, all.weights[i], all.biases[i], {}, {}, added};
        if (s.blocks[i].norm_weight) own.norm_weight = all.gains[i / 2], own.norm_bias = all.shifts[i / 2];
        dense_backward(s.blocks[i], from, own, threads);
    };
    auto pass_norm = [&](int i, const Floats& from) {
        if (l.norm_first) return from;
        dense_backward(s.norms[i], from, {first, {}, {}, all.gains[i], all.shifts[i], {}}, threads);
        return first;
    };
    grad = pass_norm(1, s.without_padding(grad, sums, threads));
    if (s.whole) pass(3, grad, dhidden, {}), pass(2, dhidden, second, grad), grad = pass_norm(0, second);
    const Floats spare = grad.data == second.data ? first : second;
    pass(1, grad, spare, {});
    const AttentionGradients by_head{
        {s.by_head(dqkv, 0), s.by_head(dqkv, 1), all.relation}, s.by_head(dqkv, 2), {}, {}, {}};
    attention_backward(s.attention, s.by_head(spare, 0), by_head, threads);
    pass(0, dqkv, all.x, s.whole ? grad : Floats{});
}
