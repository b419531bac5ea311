// With casters.h, the only file that knows Python. The ops have checked the arrays' shapes; the values that become
// addresses (spans and ids) are checked here. Every call releases the GIL. "Fields" are an op's NamedTuple, in order.
#include <pybind11/stl.h>

#include <array>
#include <string>

#include "casters.h"
#include "crowd.h"
#include "kernels.h"
#include "sampler.h"
#include "trajectory.h"

using namespace fastpoi;

namespace {

std::vector<const Kernels*> supported() {
    std::vector<const Kernels*> sets;
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw"))
        sets.push_back(&avx512_kernels);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2_kernels);
#endif
    sets.push_back(&baseline_kernels);
    return sets;
}

const Kernels* kernels = supported().front();

void check_spans(const Longs& spans, const Floats& planes, int64_t sequences, int64_t longest, bool packed) {
    bool fits = spans.shape[0] == sequences && spans.shape[1] > LENGTH && planes.shape[0] == REAL + 1;
    int64_t end = 0;
    for (int64_t b = 0; fits && b < sequences; end += spans.at(b++)[LENGTH]) {
        int64_t length = spans.at(b)[LENGTH];
        fits = spans.at(b)[START] == end && (packed ? length >= 0 && length <= longest : length == longest);
    }
    if (!fits || end != planes.shape[1])
        throw std::invalid_argument(
            "the trajectory's tensors do not fit together; make a new Trajectory, do not slice one");
}

void check_rows(const Longs& ids, const Floats& table, const char* name) {
    if (ids.shape[0] > INT32_MAX) throw std::invalid_argument(std::string(name) + " has over 2**31 - 1 entries");
    check_ids(ids, table.shape[0], name, "the table's rows");
}

using Curves = std::array<Floats, TERMS>;
using Backend = py::handle;
using RelationFields =
    std::tuple<Planes, Longs, Planes, Longs, Floats, Floats, Floats, Floats, double, double, int64_t, int64_t, bool>;

CurveGradients curve_gradients(const Curves& c) { return {{c[0], c[1], c[2], c[3]}}; }

Relation relation(const RelationFields& fields) {
    auto& [query_planes, query_spans, key_planes, key_spans, time, distance, daily, steps, time_unit, distance_unit,
           queries, keys, packed] = fields;
    check_spans(query_spans, query_planes, key_spans.shape[0], queries, packed);
    check_spans(key_spans, key_planes, key_spans.shape[0], keys, packed);
    return {query_planes, key_planes,    query_spans, key_spans, {time, distance, daily, steps},
            time_unit,    distance_unit, queries,     keys,      packed};
}

using AttentionFields = std::tuple<Floats, Floats, Floats, RelationFields, Array<int32_t>, Floats, Floats, Floats,
                                   Flat<int64_t>, bool, float, double, Backend>;

Attention attention(const AttentionFields& fields, Floats out, Floats lse) {
    auto& [q, k, v, pairs, keys, mask, key_table, value_table, units, causal, scale, p, backend] = fields;
    return {{q, k, relation(pairs), causal, scale}, v, out, lse, {keys, p}, mask, {key_table, value_table, units}};
}

using ReturnsFields = std::tuple<Floats, Floats, RelationFields, float, Floats, Longs, Longs, Longs, Longs, Floats>;

Returns returns(const ReturnsFields& fields) {
    auto& [q, k, pairs, scale, weights, query_codes, key_codes, pois, targets, lse] = fields;
    return {{q, k, relation(pairs), true, scale}, weights, query_codes, key_codes, pois, targets, lse, {}};
}

using DenseFields =
    std::tuple<Matrix, Floats, Floats, Floats, Floats, Matrix, Array<int32_t>, float, bool, double, Backend>;

Dense dense(const DenseFields& fields, Floats out) {
    auto& [x, weight, bias, norm_weight, norm_bias, residual, keys, eps, relu, p, backend] = fields;
    return {x, weight, bias, norm_weight, norm_bias, residual, out, eps, relu, {keys, p}};
}

using LayerWeights = std::array<Floats, 12>;  // each linear layer's weight and bias, then each norm's
using LayerFields = std::tuple<Matrix, RelationFields, LayerWeights, Array<int32_t>, std::array<double, 4>, float,
                               float, int64_t, bool, bool, Backend>;
using LayerOutputs = std::tuple<Matrix, Floats, Floats, Floats, Floats>;

template <class Owner>
void set_weights(Owner& owner, const LayerWeights& given) {
    for (int i = 0; i < 4; i++) owner.weights[i] = given[2 * i], owner.biases[i] = given[2 * i + 1];
    for (int i = 0; i < 2; i++) owner.gains[i] = given[8 + 2 * i], owner.shifts[i] = given[9 + 2 * i];
}

Layer layer(const LayerFields& fields, const LayerOutputs& outputs) {
    auto& [x, pairs, weights, keys, p, eps1, eps2, heads, causal, norm_first, backend] = fields;
    auto& [out, qkv, hidden, kept, lse] = outputs;
    const float scale = 1 / std::sqrt(double(x.shape[1] / heads));
    Layer made{x, relation(pairs), {}, {}, {}, {}, keys, {p[0], p[1], p[2], p[3]}, {eps1, eps2}, scale, heads, causal,
               norm_first, out, qkv, hidden, kept, lse};
    return set_weights(made, weights), made;
}

using RecurrenceFields = std::tuple<Floats, Floats, Floats, Floats, Longs, Longs, Floats, Floats, bool, Floats, Floats>;

Recurrence recurrence(const RecurrenceFields& fields) {
    const Recurrence r = std::apply([](auto... own) { return Recurrence{own...}; }, fields);
    for (int64_t i = 0; i < r.starts.shape[0]; i++)
        if (r.starts[i] < 0 || r.starts[i] >= r.stops[i] || r.stops[i] > r.x.shape[0])
            throw std::invalid_argument("a run is empty, or reaches outside the rows");
    return r;
}

using ScorerFields = std::tuple<Floats, Floats, Floats, Floats, Floats, Floats, double>;

Scorer scorer(const ScorerFields& fields, const Longs& targets) {
    auto& [query, table, bias, anchors, points, curve, unit] = fields;
    check_rows(targets, table, "targets");
    return {query, table, bias, anchors, points, curve, unit};
}

using MatchingFields = std::tuple<Floats, Floats, Flat<int64_t>, Flat<int64_t>, Floats, RelationFields>;

Matching matching(const MatchingFields& fields) {
    auto& [values, table, rows, ids, points, pairs] = fields;
    check_ids(ids, points.shape[1], "ids", "POI ids");
    check_rows(rows, table, "rows");
    const Relation own = relation(pairs);
    // The diagonal of a box round all places bounds their chords.
    double square = 0;
    for (int axis = 0; axis < 3; axis++) {
        float low = 1, high = -1;
        auto widen = [&](float x) { low = std::min(low, x), high = std::max(high, x); };
        for (int64_t i = 0; i < (ids.shape[0] ? ids.shape[0] : points.shape[1]); i++)
            widen(points.at(axis)[ids.shape[0] ? ids[i] : i]);
        for (int64_t j = 0; j < own.key_planes.shape[1]; j++)
            if (own.key_planes.at(REAL)[j]) widen(own.key_planes.at(X + axis)[j]);
        square += (high - low) * (high - low);
    }
    return {values, table, rows, ids, points, own, std::sqrt(square) * EARTH_KM > 2500};
}

using AskingFields = std::tuple<Longs, Longs, Longs, Longs, Longs, Floats, Longs, Floats>;

Asking asking(const AskingFields& fields) {
    return std::apply([](auto... own) { return Asking{own...}; }, fields);
}

template <class Time>
int prepare(Array<Time> times, Array<double> coords, Array<bool> mask, Longs offsets, int64_t max_length, Floats planes,
            Longs spans, int threads) {
    return prepare_trajectory(times, coords, mask, offsets, max_length, planes, spans, threads);
}

// An array that takes over the vector's memory.
template <class T>
py::array_t<T> adopt(std::vector<T>&& values) {
    auto* own = new std::vector<T>(std::move(values));
    return py::array_t<T>(own->size(), own->data(),
                          py::capsule(own, [](void* p) { delete static_cast<std::vector<T>*>(p); }));
}

}  // namespace

PYBIND11_MODULE(_C, m) {
    open_torch();
    const py::call_guard<py::gil_scoped_release> free;

    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* set : supported()) names.push_back(set->name);
        return names;
    });
    m.def("use_instruction_set", [](const std::string& name) {
        for (const Kernels* set : supported())
            if (name == set->name) return void(kernels = set);
        throw std::invalid_argument("this CPU has no instruction set called " + name);
    });

    m.def("prepare_trajectory", prepare<int64_t>, free);
    m.def("prepare_float_trajectory", prepare<double>, free);
    m.def("attention_forward", [](AttentionFields a, Floats out, Floats lse, int threads) {
        kernels->attention_forward(attention(a, out, lse), threads);
    }, free);
    m.def("attention_backward", [](AttentionFields a, Floats out, Floats lse, Floats grad, std::array<Floats, 6> g,
                                   Curves curves, int threads) {
        const AttentionGradients grads{{g[0], g[1], curve_gradients(curves)}, g[2], g[3], g[4], g[5]};
        kernels->attention_backward(attention(a, out, lse), grad, grads, threads);
    }, free);
    m.def("bias_forward", [](RelationFields r, Floats out, int threads) {
        kernels->bias_forward(relation(r), out, threads);
    }, free);
    m.def("bias_backward", [](RelationFields r, Floats grad, Curves curves, int threads) {
        kernels->bias_backward(relation(r), grad, curve_gradients(curves), threads);
    }, free);
    m.def("returns_forward", [](ReturnsFields r, int threads) { kernels->returns_forward(returns(r), threads); }, free);
    m.def("return_scores", [](ReturnsFields fields, Floats scores, int threads) {
        Returns r = returns(fields);
        r.scores = scores, kernels->returns_forward(r, threads);
    }, free);
    m.def(
        "returns_backward",
        [](ReturnsFields r, Floats grad, Floats dq, Floats dk, Floats dweights, Curves curves, int threads) {
            kernels->returns_backward(returns(r), grad, {dq, dk, curve_gradients(curves)}, dweights, threads);
        },
        free);
    m.def("dense_forward", [](DenseFields d, Matrix out, int threads) {
        kernels->dense_forward(dense(d, out), threads);
    }, free);
    m.def(
        "dense_backward",
        [](DenseFields d, Matrix out, Matrix grad, Matrix dx, std::array<Floats, 4> g, int threads) {
            kernels->dense_backward(dense(d, out), grad, {dx, g[0], g[1], g[2], g[3], {}}, threads);
        },
        free);
    m.def("layer_forward", [](LayerFields l, LayerOutputs outputs, int threads) {
        kernels->layer_forward(layer(l, outputs), threads);
    }, free);
    m.def("layer_backward", [](LayerFields l, LayerOutputs outputs, Matrix grad, Matrix dx, LayerWeights weights,
                               Curves curves, int threads) {
        LayerGradients grads{dx, {}, {}, {}, {}, curve_gradients(curves)};
        set_weights(grads, weights);
        kernels->layer_backward(layer(l, outputs), grad, grads, threads);
    }, free);
    m.def("recurrence_forward", [](RecurrenceFields r, int threads) {
        kernels->recurrence_forward(recurrence(r), threads);
    }, free);
    m.def("recurrence_backward", [](RecurrenceFields r, Floats grad, std::array<Floats, 6> g, int threads) {
        kernels->recurrence_backward(recurrence(r), grad, {g[0], g[1], g[2], g[3], g[4], g[5]}, threads);
    }, free);
    m.def("scan_catalogue", [](ScorerFields s, Longs exclude, Longs targets, Floats thresholds, Array<bool> offered,
                               Array<int16_t> compact, Floats steps, Floats top_scores, Longs top_ids, Floats lse,
                               Longs counts, int threads) {
        kernels->scan_catalogue({scorer(s, targets), exclude, targets, thresholds, top_scores, lse, top_ids, counts,
                                 offered, compact, steps}, threads);
    }, free);
    m.def(
        "cross_entropy_gradients",
        [](ScorerFields s, Longs targets, Floats lse, bool finds_lse, Floats weights, std::array<Floats, 4> g,
           int threads) {
            kernels->cross_entropy_gradients({scorer(s, targets), {}, targets, {}, {}, lse, {}, {}, {}, {}, {}},
                                             finds_lse, weights, {g[0], g[1], g[2], g[3]}, threads);
        },
        free);
    m.def("dot_rows", [](Floats query, Floats table, Flat<int64_t> ids, Floats out, int threads) {
        check_rows(ids, table, "ids");
        kernels->dot_rows(query, table, ids, out, threads);
    }, free);
    m.def("gather_rows", [](Floats table, Flat<int64_t> ids, Flat<float> weights, Floats out, int threads) {
        check_rows(ids, table, "ids");
        kernels->gather_rows(table, ids, weights, out, threads);
    }, free);
    m.def("scatter_rows", [](Floats from, Flat<int64_t> ids, Flat<float> weights, Floats table, int threads) {
        check_rows(ids, table, "ids");
        kernels->scatter_rows(from, ids, weights, table, threads);
    }, free);
    m.def("row_adam", [](Floats table, Floats moments, Floats grad, Flat<int64_t> rows, std::array<float, 6> s,
                         int threads) {
        check_rows(rows, table, "rows");
        kernels->row_adam({table, moments, grad, rows, s[0], s[1], s[2], s[3], s[4], s[5]}, threads);
    }, free);
    m.def("matching_forward", [](MatchingFields f, Planes out, int threads) {
        kernels->matching_forward(matching(f), out, threads);
    }, free);
    m.def("matching_backward", [](MatchingFields f, Planes grad, Floats dvalues, Floats dvectors, int threads) {
        kernels->matching_backward(matching(f), grad, dvalues, dvectors, threads);
    }, free);
    m.def("match_catalogue", [](MatchingFields f, Longs asking, Floats out, int threads) {
        check_ids(asking, std::get<0>(f).shape[0], "asking", "slots");
        kernels->match_catalogue(matching(f), asking, out, threads);
    }, free);

    py::class_<Crowd>(m, "Crowd")
        .def(py::init<Longs, Array<int32_t>, Longs, Floats, Array<int32_t>, int>(), py::keep_alive<1, 2>(),
             py::keep_alive<1, 3>(), py::keep_alive<1, 4>(), py::keep_alive<1, 5>(), py::keep_alive<1, 6>(), free)
        .def("describe", [](const Crowd& crowd, AskingFields a, Longs candidates, Floats out, int threads) {
            crowd.describe(asking(a), candidates, out, threads);
        }, free)
        .def("list", [](const Crowd& crowd, AskingFields a, int threads) {
            auto [keys, features] = (py::gil_scoped_release(), crowd.list(asking(a), threads));
            return py::make_tuple(adopt(std::move(keys)), adopt(std::move(features)));
        });

    py::class_<Sampler>(m, "Sampler")
        .def(py::init<Array<double>, Array<double>, double, double, double, bool, Longs, int32_t, int>(),
             py::keep_alive<1, 8>(), free)
        .def("draw", &Sampler::draw, free)
        .def("log_weight", &Sampler::log_weight, free);
}
