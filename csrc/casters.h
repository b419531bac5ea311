// How tensors and NumPy arrays become Arrays. Tensors come through DLPack's table of C functions, so the extension
// needs none of torch's headers, and a tensor costs no Python call.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "array.h"

namespace py = pybind11;

namespace fastpoi {

// An array whose dimensions are joined into one, but for the `Before` first and the `After` last.
template <class T, int Before, int After>
struct Joined : Array<T> {};
template <class T>
using Flat = Joined<T, 0, 0>;
using Matrix = Joined<float, 0, 1>;
using Planes = Joined<float, 1, 0>;

// What is read of DLPack 1's DLTensor and DLPackExchangeAPI.
struct Described {
    char* data;
    int32_t device_type, device, dimensions;
    uint8_t type_code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
};
struct Exchange {
    uint32_t major, minor;
    void *earlier, *unused[3];
    int (*describe)(void* tensor, Described*);
};

inline py::handle torch_module, tensor_type;
inline const Exchange* exchange;

inline void open_torch() {
    torch_module = py::module_::import("torch").release();
    tensor_type = py::object(torch_module.attr("Tensor")).release();
    exchange = tensor_type.attr("__dlpack_c_exchange_api__").cast<py::capsule>().get_pointer<Exchange>();
    if (exchange->major != 1 || !exchange->describe) throw py::import_error("this torch does not offer DLPack 1");
}

// A tensor of another dtype, or with strides that do not suit, is copied. So a result's buffer must need no copy.
template <class T, int Before, int After>
class ArrayCaster {
public:
    static bool read(py::handle source, Array<T>& to) {
        if (source.is_none()) return true;
        if (PyObject_TypeCheck(source.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()))) {
            if (read_tensor(source, to)) return true;
            const py::object layout = torch_module.attr("contiguous_format");
            const py::object dtype = torch_module.attr(NAME);
            const py::object copy = source.attr("to")(dtype, py::arg("copy") = true, py::arg("memory_format") = layout);
            py::detail::loader_life_support::add_patient(copy);
            return read_tensor(copy, to);
        }
        if (!py::isinstance<py::array_t<T, 0>>(source)) return false;
        const auto given = py::reinterpret_borrow<py::array>(source);
        return fill(const_cast<void*>(given.data()), given.ndim(), given.shape(), given.strides(), sizeof(T), to);
    }

private:
    static constexpr bool IS_BOOL = std::is_same_v<T, bool>, IS_FLOAT = std::is_floating_point_v<T>;
    static constexpr const char* NAME = IS_BOOL          ? "bool"
                                        : sizeof(T) == 2 ? "int16"
                                        : sizeof(T) == 4 ? (IS_FLOAT ? "float32" : "int32")
                                                         : (IS_FLOAT ? "float64" : "int64");

    static bool read_tensor(py::handle tensor, Array<T>& to) {
        constexpr int CPU = 1, PINNED = 3, CODE = IS_BOOL ? 6 : IS_FLOAT ? 2 : 0;
        Described own;
        if (exchange->describe(tensor.ptr(), &own)) throw py::error_already_set();
        return (own.device_type == CPU || own.device_type == PINNED) && own.type_code == CODE &&
               own.bits == 8 * sizeof(T) &&
               fill(own.data + own.byte_offset, own.dimensions, own.shape, own.strides, 1, to);
    }

    template <class Size>
    static bool fill(void* data, int dimensions, const Size* shape, const Size* strides, int unit, Array<T>& to) {
        static T nothing;
        const bool empty = std::find(shape, shape + dimensions, 0) < shape + dimensions;
        int count = 0;
        auto add = [&](int first, int stop) {
            int64_t size = 1, stride = 1;
            for (int i = stop - 1; i >= first; size *= shape[i--])
                if (size == 1) stride = strides[i] / unit;
                else if (!empty && shape[i] > 1 && strides[i] / unit != size * stride) return false;
            if (count < 4) to.shape[count] = size, to.stride[count] = stride;
            return ++count <= 4;
        };
        const int before = Before < 0 ? dimensions : Before, stop = dimensions - After;
        bool fits = before <= stop;
        for (int i = 0; fits && i < before; i++) fits = add(i, i + 1);
        if (Before >= 0) fits = fits && add(before, stop);
        for (int i = stop; fits && i < dimensions; i++) fits = add(i, i + 1);
        to.data = empty ? &nothing : static_cast<T*>(data);
        return fits && count && to.data && (empty || to.shape[count - 1] == 1 || to.stride[count - 1] == 1);
    }
};

}  // namespace fastpoi

template <class T>
struct py::detail::type_caster<fastpoi::Array<T>> {
    PYBIND11_TYPE_CASTER(fastpoi::Array<T>, const_name("Tensor | ndarray | None"));
    bool load(handle source, bool) { return fastpoi::ArrayCaster<T, -1, 0>::read(source, value); }
};

template <class T, int Before, int After>
struct py::detail::type_caster<fastpoi::Joined<T, Before, After>> {
    using Value = fastpoi::Joined<T, Before, After>;
    PYBIND11_TYPE_CASTER(Value, const_name("Tensor | ndarray | None"));
    bool load(handle source, bool) { return fastpoi::ArrayCaster<T, Before, After>::read(source, value); }
};
