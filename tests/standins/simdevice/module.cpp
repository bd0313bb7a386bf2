// The extension module `_simdevice`: what Python cannot reach through PyTorch's own classes.
#include "backend.h"
#include "device.h"

#include <pybind11/pybind11.h>

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace sim
{
namespace
{

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_state(py::module_ &module)
{
    py::class_<Settings> type(module, "Settings");
#define X(name)                                                                                    \
    type.def_property(                                                                             \
        #name, [](Settings &self) { return self.name.load(); },                                    \
        [](Settings &self, double value) { self.name = value; });
    SIM_SETTINGS(X)
#undef X
    module.attr("settings") = py::cast(&settings, py::return_value_policy::reference);

    module.def("counters", [] {
        py::dict values;
#define X(name) values[#name] = counters.name.load();
        SIM_COUNTERS(X)
#undef X
        return values;
    });
    module.def("kernel_ns", [] { return counters.kernel_ns.load(); });
    module.def("seed_jitter", seed_jitter);
    module.def("clock_ns", [] { return device_clock_ns(now_ns()); });
    module.attr("DEVICE_COUNT") = DEVICE_COUNT;
}

void bind_launches(py::module_ &module)
{
    module.def(
        "kernel", [](double ms) { launch_kernel(key_of(current_stream()), ms * 1e6); },
        WithoutGil());
    py::class_<Task, TaskRef>(module, "Task")
        .def_property_readonly("end_ns", [](TaskRef task) -> py::object {
            if (!is_complete(task))
                return py::none();
            return py::int_(task->end_ns.load());
        });
    module.def("last_task", [] { return last_task(key_of(current_stream())); });
    module.def("is_capturing", [] { return is_capturing(key_of(current_stream())); });
    module.def("begin_capture", [] { begin_capture(key_of(current_stream())); });
    module.def("end_capture", end_capture);
    py::class_<Graph>(module, "Graph")
        .def(
            "replay",
            [](const Graph &graph) {
                for (const auto &launch : graph)
                    launch(key_of(current_stream()));
            },
            WithoutGil());
}

void bind_groups(py::module_ &module)
{
    py::class_<Group, std::shared_ptr<Group>>(module, "Group")
        .def(py::init([](const std::string &path, int rank, int size, double timeout_s) {
            auto group = std::make_shared<Group>();
            group->communicator = std::make_shared<Communicator>(path, rank, size, timeout_s * 1e9);
            return group;
        }))
        .def("set_link_scale", [](Group &group, double scale) { group.link_scale = scale; })
        .def("status", [](Group &group) {
            Communicator::Status status = group.communicator->status();
            return py::make_tuple(status.last_enqueued, status.last_completed);
        });
    module.def("make_backend", make_backend);
}

} // namespace
} // namespace sim

PYBIND11_MODULE(_simdevice, module)
{
    sim::bind_state(module);
    sim::bind_launches(module);
    sim::bind_groups(module);
}
