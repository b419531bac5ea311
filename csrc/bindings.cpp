// The only file that knows Python. Arrays arrive as NumPy views of tensors whose shapes the ops have checked; the
// values that become addresses (spans and ids) are checked here. Every call releases the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <string>

#include "kernels.h"
#include "sampler.h"

namespace py = pybind11;
using namespace fastpoi;

template <class T>
struct py::detail::type_caster<Array<T>> {
    PYBIND11_TYPE_CASTER(Array<T>, const_name("numpy.ndarray | None"));

    bool load(handle source, bool) {
        if (source.is_none()) return true;
        if (!isinstance<array_t<T, 0>>(source)) return false;
        auto given = reinterpret_borrow<array>(source);
        const int last = given.ndim() - 1;
        if (last < 0 || last > 3 || (given.size() && given.shape(last) > 1 && given.strides(last) != sizeof(T)))
            return false;
        value.data = static_cast<T*>(const_cast<void*>(given.data()));
        for (int i = 0; i <= last; i++)
            value.shape[i] = given.shape(i), value.stride[i] = given.strides(i) / int(sizeof(T));
        return true;
    }
};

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
using RelationFields = std::tuple<Floats, Longs, Floats, Longs, Curves, double, double, int64_t, int64_t, bool>;

CurveGradients curve_gradients(const Curves& c) { return {{c[0], c[1], c[2], c[3]}}; }

Relation relation(const RelationFields& fields) {
    auto& [query_planes, query_spans, key_planes, key_spans, c, time_unit, distance_unit, queries, keys, packed] =
        fields;
    check_spans(query_spans, query_planes, key_spans.shape[0], queries, packed);
    check_spans(key_spans, key_planes, key_spans.shape[0], keys, packed);
    return {query_planes, key_planes,    query_spans, key_spans, {c[0], c[1], c[2], c[3]},
            time_unit,    distance_unit, queries,     keys,      packed};
}

using AttentionFields =
    std::tuple<Floats, Floats, Floats, RelationFields, Array<int32_t>, bool, float, double, Floats, Floats>;

Attention attention(const AttentionFields& fields) {
    auto& [q, k, v, pairs, keys, causal, scale, p, out, lse] = fields;
    return {{q, k, relation(pairs), causal, scale}, v, out, lse, {keys, p}};
}

using ReturnsFields = std::tuple<Floats, Floats, RelationFields, float, Floats, Longs, Longs, Longs, Longs, Floats>;

Returns returns(const ReturnsFields& fields) {
    auto& [q, k, pairs, scale, weights, query_codes, key_codes, pois, targets, lse] = fields;
    return {{q, k, relation(pairs), true, scale}, weights, query_codes, key_codes, pois, targets, lse};
}

using DenseFields =
    std::tuple<Floats, Floats, Floats, Floats, Floats, Floats, Floats, float, bool, Array<int32_t>, double>;

Dense dense(const DenseFields& fields) {
    auto& [x, weight, bias, norm_weight, norm_bias, residual, out, eps, relu, keys, p] = fields;
    return {x, weight, bias, norm_weight, norm_bias, residual, out, eps, relu, {keys, p}};
}

}  // namespace

PYBIND11_MODULE(_C, m) {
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

    m.def(
        "attention_forward", [](AttentionFields a, int threads) { kernels->attention_forward(attention(a), threads); },
        free);
    m.def(
        "attention_backward",
        [](AttentionFields a, Floats grad, Floats dq, Floats dk, Floats dv, Curves curves, int threads) {
            kernels->attention_backward(attention(a), grad, {dq, dk, curve_gradients(curves)}, dv, threads);
        },
        free);
    m.def(
        "bias_forward",
        [](RelationFields r, Floats out, int threads) { kernels->bias_forward(relation(r), out, threads); }, free);
    m.def("bias_backward", [](RelationFields r, Floats grad, Curves curves, int threads) {
        kernels->bias_backward(relation(r), grad, curve_gradients(curves), threads);
    }, free);
    m.def("returns_forward", [](ReturnsFields r, int threads) { kernels->returns_forward(returns(r), threads); }, free);
    m.def(
        "returns_backward",
        [](ReturnsFields r, Floats grad, Floats dq, Floats dk, Floats dweights, Curves curves, int threads) {
            kernels->returns_backward(returns(r), grad, {dq, dk, curve_gradients(curves)}, dweights, threads);
        },
        free);
    m.def("dense_forward", [](DenseFields d, int threads) { kernels->dense_forward(dense(d), threads); }, free);
    m.def("dense_backward", [](DenseFields d, Floats grad, std::array<Floats, 5> g, int threads) {
        kernels->dense_backward(dense(d), grad, {g[0], g[1], g[2], g[3], g[4]}, threads);
    }, free);
    m.def("scan_catalogue", [](Floats query, Floats table, Floats bias, Floats anchors, Floats points, Floats curve,
                               double unit, Longs exclude, Longs targets, Floats thresholds, Floats top_scores, Longs top_ids,
                               Floats lse, Longs counts, int threads) {
        check_rows(targets, table, "targets");
        kernels->scan_catalogue({query, table, bias, anchors, points, curve, unit, exclude, targets, thresholds, top_scores,
                                 lse, top_ids, counts},
                                threads);
    }, free);
    m.def("dot_rows", [](Floats query, Floats table, Longs ids, Floats out, int threads) {
        check_rows(ids, table, "ids");
        kernels->dot_rows(query, table, ids, out, threads);
    }, free);
    m.def("gather_rows", [](Floats table, Longs ids, Floats weights, Floats out, int threads) {
        check_rows(ids, table, "ids");
        kernels->gather_rows(table, ids, weights, out, threads);
    }, free);
    m.def("scatter_rows", [](Floats from, Longs ids, Floats weights, Floats table, int threads) {
        check_rows(ids, table, "ids");
        kernels->scatter_rows(from, ids, weights, table, threads);
    }, free);
    m.def("row_adam", [](Floats table, Floats moments, Floats grad, Longs rows, std::array<float, 6> s, int threads) {
        check_rows(rows, table, "rows");
        kernels->row_adam({table, moments, grad, rows, s[0], s[1], s[2], s[3], s[4], s[5]}, threads);
    }, free);

    py::class_<Sampler>(m, "Sampler")
        .def(py::init<Array<double>, Array<double>, double, double, double, bool, Longs, int>(), py::keep_alive<1, 8>(),
             free)
        .def("draw", &Sampler::draw, free)
        .def("log_weight", &Sampler::log_weight, free);
}
