// The Python module. Each operator takes the address of a job, which torchcal.ops has checked and filled in.
#include <Python.h>

#include <algorithm>

#include "cholesky/job.h"
#include "coupled/job.h"
#include "dispatch.h"
#include "factors/rows.h"
#include "machine/interpreter.h"
#include "radial/numerov.h"
#include "voxel/moments.h"
#include "woods_saxon/terms.h"

namespace torchcal {
namespace {

template <class Job, bool (*operation)(const Job&)>
PyObject* call(PyObject*, PyObject* address) {
    const auto* job = static_cast<const Job*>(PyLong_AsVoidPtr(address));
    if (PyErr_Occurred()) return nullptr;
    bool ok;
    Py_BEGIN_ALLOW_THREADS
    ok = operation(*job);
    Py_END_ALLOW_THREADS
    if (!ok) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

PyObject* set_parallel_for(PyObject*, PyObject* address) {
    torch_parallel_for = reinterpret_cast<ParallelFor>(PyLong_AsVoidPtr(address));
    if (PyErr_Occurred()) return nullptr;
    Py_RETURN_NONE;
}

PyObject* limit_vector_bytes(PyObject*, PyObject* argument) {
    const long limit = PyLong_AsLong(argument);
    if (PyErr_Occurred()) return nullptr;
    vector_bytes = std::min<long>(limit, widest_vector_bytes());
    return PyLong_FromLong(vector_bytes);
}

PyMethodDef methods[] = {
    {"set_parallel_for", set_parallel_for, METH_O, "Set the address of torch_parallel_for."},
    {"limit_vector_bytes", limit_vector_bytes, METH_O, "Use vectors of at most this size; returns the size in use."},
    {"radial_forward", call<radial::Job, radial::forward>, METH_O, nullptr},
    {"radial_adjoint", call<radial::Job, radial::adjoint>, METH_O, nullptr},
    {"woods_saxon_forward", call<woods_saxon::Job, woods_saxon::forward>, METH_O, nullptr},
    {"woods_saxon_adjoint", call<woods_saxon::Job, woods_saxon::adjoint>, METH_O, nullptr},
    {"cholesky_factor", call<cholesky::Job, cholesky::factor>, METH_O, nullptr},
    {"coupled_solve", call<coupled::Job, coupled::solve>, METH_O, nullptr},
    {"voxel_insert", call<voxel::Job, voxel::insert>, METH_O, nullptr},
    {"voxel_gather", call<voxel::Job, voxel::gather>, METH_O, nullptr},
    {"voxel_solve", call<voxel::SolveJob, voxel::solve>, METH_O, nullptr},
    {"factors_forward", call<factors::Job, factors::forward>, METH_O, nullptr},
    {"factors_adjoint", call<factors::Job, factors::adjoint>, METH_O, nullptr},
    {"machine_run", call<machine::Job, machine::run>, METH_O, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace torchcal

PyMODINIT_FUNC PyInit__cpu() { return PyModule_Create(&torchcal::definition); }
