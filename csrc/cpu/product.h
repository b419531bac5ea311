// The one matrix product: C[m, :] (+)= sum over k of A[m, k] * B[k, :]. A is read by broadcast, so it may have any
// strides; rows of B and C are whole vectors.

struct Strided {
    const float* data;
    int64_t row, column;
};

// Rows that the next piece of work will read or write. A product asks for a few between its blocks, so that they come
// from memory while it computes. On short sequences, waiting for them otherwise takes as long as the products.
class Upcoming {
public:
    INLINE void reset() { count = 0; }
    INLINE void add(const float* first, int64_t stride, int64_t rows, int64_t size) {
        if (rows > 0) runs[count++] = {first, stride, rows, size};
    }
    INLINE void fetch(int64_t floats) {
        while (count && floats > 0) {
            Run& run = runs[count - 1];
            for (int64_t c = 0; c < run.size; c += 16) __builtin_prefetch(run.row + c, 0, 2);
            __builtin_prefetch(run.row + run.size - 1, 0, 2);
            run.row += run.stride, floats -= padded(run.size);
            count -= !--run.rows;
        }
    }

private:
    struct Run {
        const float* row;
        int64_t stride, rows, size;
    } runs[8];
    int count = 0;
};

template <int Rows, int Vectors>
INLINE void product_block(Strided a, const float* b, int64_t ldb, float* c, int64_t ldc, int64_t depth, bool add) {
    vf sums[Rows][Vectors];
    UNROLL for (int m = 0; m < Rows; m++)
        UNROLL for (int v = 0; v < Vectors; v++) sums[m][v] = add ? load(c + m * ldc + v * L) : vf{};
    for (const float* column = a.data; depth--; column += a.column, b += ldb) {
        vf right[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) right[v] = load(b + v * L);
        UNROLL for (int m = 0; m < Rows; m++) {
            vf left = splat(column[m * a.row]);
            UNROLL for (int v = 0; v < Vectors; v++) sums[m][v] += left * right[v];
        }
    }
    UNROLL for (int m = 0; m < Rows; m++)
        UNROLL for (int v = 0; v < Vectors; v++) store(c + m * ldc + v * L, sums[m][v]);
}

template <int Rows, int Vectors>
void product_panel(int64_t rows, Strided a, const float* b, int64_t ldb, float* c, int64_t ldc, int64_t depth, bool add,
                   Upcoming* upcoming) {
    for (; rows >= Rows; rows -= Rows, a.data += Rows * a.row, c += Rows * ldc) {
        if (upcoming) upcoming->fetch(depth * Rows * Vectors * L / 32);
        product_block<Rows, Vectors>(a, b, ldb, c, ldc, depth, add);
    }
    if constexpr (Rows > 1)
        if (rows) product_panel<(Rows > 4 ? 4 : Rows / 2), Vectors>(rows, a, b, ldb, c, ldc, depth, add, upcoming);
}

// `width` is a multiple of L. The blocks fill 32 registers with AVX-512 and 16 elsewhere.
inline void product(int64_t rows, int64_t width, int64_t depth, Strided a, const float* b, int64_t ldb, float* c,
                    int64_t ldc, bool add, Upcoming* upcoming = nullptr) {
    constexpr int WIDEST = L == 16 ? 4 : 3;
    for (int64_t left = width / L; left > 0;) {
        int vectors = left == WIDEST + 1 ? WIDEST - 1 : std::min<int64_t>(left, WIDEST);
        auto panel = vectors == 1   ? product_panel<8, 1>
                     : vectors == 2 ? product_panel<(L == 16 ? 8 : 6), 2>
                     : vectors == 3 ? product_panel<(L == 16 ? 8 : 4), 3>
                                    : product_panel<6, WIDEST>;
        panel(rows, a, b, ldb, c, ldc, depth, add, upcoming);
        left -= vectors, b += vectors * L, c += vectors * L;
    }
}

// to[c, i] = scale * row(i)[c], for padded(size) rows of padded(count) floats; zero past `count` and `size`.
template <class Row>
INLINE void rows_to_columns(float* to, Row row, int64_t count, int64_t size, float scale) {
    int64_t width = padded(count);
    for (int64_t i = 0; i < count; i += L)
        for (int64_t c = 0; c < size; c += L) {
            vf block[L];
            UNROLL for (int r = 0; r < L; r++) block[r] = i + r < count ? load_first(row(i + r) + c, size - c) : vf{};
            transpose(block);
            UNROLL for (int r = 0; r < L; r++) store(to + (c + r) * width + i, block[r] * scale);
        }
}

// The inverse: row(i)[c] = scale(i) * from[c, i], where scale(i) is a vector for the rows from i on.
template <class Row, class Scale>
INLINE void columns_to_rows(const float* from, Row row, int64_t count, int64_t size, Scale scale) {
    int64_t width = padded(count);
    for (int64_t i = 0; i < count; i += L) {
        vf factor = scale(i);
        for (int64_t c = 0; c < size; c += L) {
            vf block[L];
            UNROLL for (int r = 0; r < L; r++)
                block[r] = c + r < size ? load(from + (c + r) * width + i) * factor : vf{};
            transpose(block);
            UNROLL for (int r = 0; r < L; r++)
                if (i + r < count) store_first(row(i + r) + c, block[r], size - c);
        }
    }
}
