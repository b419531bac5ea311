// The CPU kernels' arguments. One source, in cpu/, is built once for each instruction set.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "array.h"
#include "parallel.h"

namespace fastpoi {

// The layouts of fastpoi.Trajectory.
enum Plane { DAY, SECOND, X, Y, Z, REAL };
enum Span { START, LENGTH };  // the columns that these kernels read

constexpr double EARTH_KM = 6371.0088;

// Curves that a score can carry. Only the return head has STEPS.
enum Term { TIME, DISTANCE, DAILY, STEPS, TERMS };

struct Relation {
    Floats query_planes, key_planes;  // [6, slots]
    Longs query_spans, key_spans;     // [B, 5]
    Floats curves[TERMS];             // [H, K]
    double time_unit, distance_unit;
    int64_t query_length, key_length;
    bool packed;
};

struct CurveGradients {
    Floats curves[TERMS];
};

struct Dropout {
    Array<int32_t> keys;  // of the rows, the columns and the streams; absent when p is 0
    double p;
};

// What attention and the return head share. Tensors are [B, H, n, d], or [1, H, total, d] when packed.
struct Scoring {
    Floats q, k;
    Relation relation;
    bool causal;
    float scale;
};

struct ScoringGradients {
    Floats q, k;  // both or neither
    CurveGradients relation;
};

struct GapTables {
    Floats keys, values;  // [H, R, d]
    Longs units;          // seconds, for each query slot
};

struct Attention {
    Scoring scoring;
    Floats v, out, lse;
    Dropout dropout;
    Floats mask;  // [B, H, n_q, n]
    GapTables tables;
};

struct AttentionGradients {
    ScoringGradients scoring;
    Floats v, mask, key_table, value_table;  // the mask's comes filled with zeros
};

struct Returns {
    Scoring scoring;
    Floats match_weights;           // [1, H, total, F]
    Longs query_codes, key_codes;   // [F, total]
    Longs pois, targets;            // [total]; a negative target asks for nothing
    Floats lse;                     // [2, H, total]: over all keys, and over the target's
    Floats scores;                  // in its place, [any, H, n]: a query's row is its target, and ends with its own key
};

struct Dense {
    Floats x, weight, bias, norm_weight, norm_bias, residual, out;
    float eps;
    bool relu;
    Dropout dropout;
    bool transposed = false;  // the weight is [in, out]; for the forward pass only
};

struct DenseGradients {
    Floats x, weight, bias, norm_weight, norm_bias;
    Floats added;  // is added to the gradient of x
};

struct Layer {
    Floats x;  // [N, d]
    Relation relation;
    Floats weights[4], biases[4], gains[2], shifts[2];
    Array<int32_t> dropout_keys;  // those of each dropout that is in use, end to end
    double dropout_p[4];          // of attention, and of the last three linear layers
    float eps[2], scale;
    int64_t heads;
    bool causal, norm_first;
    Floats out, qkv, hidden, kept, lse;  // `kept` is [2 or 4, N * d], and `lse` attention's
};

struct LayerGradients {
    Floats x, weights[4], biases[4], gains[2], shifts[2];
    CurveGradients relation;
};

struct Recurrence {
    Floats x, input_weight, weight, bias;  // [T, in], [4 d, in], [4 d, d], [4 d]; the gates are in torch's order
    Longs starts, stops;                   // [R]; no run is empty
    Floats others, query;                  // [T, d] added to the states, and [R, d]; each optional
    bool reverse;
    Floats out, gates;  // [R, d] with a query, else a row for each of the runs' rows; [T, 4 d]
};

struct RecurrenceGradients {
    Floats x, input_weight, weight, bias, others, query;
};

struct Scorer {
    Floats query, table, bias;  // [R, d], [P, d], [P]
    Floats anchors, points;     // [3, R], [3, P] unit vectors
    Floats curve;               // [1, K]
    double unit;
};

struct Catalogue : Scorer {
    Longs exclude, targets;  // [R, E] padded with -1; [R]
    Floats thresholds;       // [R], in place of targets
    Floats top_scores, lse;  // results, each optional
    Longs top_ids, counts;
    Array<bool> offered;     // [1 or R, P]: what the top k may hold
    Array<int16_t> compact;  // [P, d padded to 16]: the table in whole `steps` [d], for a few rows
    Floats steps;
};

struct CatalogueGradients {
    Floats query, table, bias, curve;
};

struct Candidate {
    float score;
    int32_t id;
};

struct RowAdam {
    Floats table, moments, grad;  // [P, d], [P, 2, d], [R, d]
    Longs rows;                   // [R], distinct
    float step_size, beta1, beta2, variance_scale, eps, shrink;
};

struct Matching {
    Floats values, table;  // [T, d], [any, d]
    Longs rows, ids;       // [T * C], of the table and of the points
    Floats points;         // [3, P]
    Relation relation;
    bool far;  // some pair may be over 2,500 km apart
};

struct Kernels {
    const char* name;
    void (*attention_forward)(const Attention&, int threads);
    void (*attention_backward)(const Attention&, Floats grad, const AttentionGradients&, int threads);
    void (*bias_forward)(const Relation&, Floats out, int threads);
    void (*bias_backward)(const Relation&, Floats grad, const CurveGradients&, int threads);
    void (*returns_forward)(const Returns&, int threads);
    void (*returns_backward)(const Returns&, Floats grad, const ScoringGradients&, Floats dweights, int threads);
    void (*dense_forward)(const Dense&, int threads);
    void (*dense_backward)(const Dense&, Floats grad, const DenseGradients&, int threads);
    void (*layer_forward)(const Layer&, int threads);
    void (*layer_backward)(const Layer&, Floats grad, const LayerGradients&, int threads);
    void (*recurrence_forward)(const Recurrence&, int threads);
    void (*recurrence_backward)(const Recurrence&, Floats grad, const RecurrenceGradients&, int threads);
    void (*scan_catalogue)(const Catalogue&, int threads);
    void (*cross_entropy_gradients)(const Catalogue&, bool finds_lse, Floats weights, const CatalogueGradients&,
                                    int threads);
    void (*dot_rows)(Floats query, Floats table, Longs ids, Floats out, int threads);
    void (*gather_rows)(Floats table, Longs ids, Floats weights, Floats out, int threads);
    void (*scatter_rows)(Floats from, Longs ids, Floats weights, Floats table, int threads);
    void (*row_adam)(const RowAdam&, int threads);
    void (*matching_forward)(const Matching&, Floats out, int threads);
    void (*matching_backward)(const Matching&, Floats grad, Floats dvalues, Floats dvectors, int threads);
    void (*match_catalogue)(const Matching&, Longs asking, Floats out, int threads);
};

extern const Kernels baseline_kernels;
#ifdef __x86_64__
extern const Kernels avx2_kernels, avx512_kernels;
#endif

}  // namespace fastpoi
