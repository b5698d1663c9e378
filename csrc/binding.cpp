// From Python's objects to the kernels' arguments.
#include <cstdlib>

#include "attention/append/append.h"
#include "attention/backward/schedule.h"
#include "attention/masks.h"
#include "attention/sequences.h"
#include "python_tensors.h"
#include "runtime/kernels.h"
#include "runtime/self_check.h"
#include "runtime/threads.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fac {
namespace {

const Kernels& kernels_named(std::string_view instruction_set) {
  for (const Kernels* kernels : supported_kernels()) {
    if (instruction_set == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor does not have that instruction set");
}

// For a contiguous result. A large one is freshly mapped, and faulting it in by 4 KiB can add a fifth to the call.
Tensor result_from(nb::handle object) {
  const Tensor x = tensor_from(object);
#ifdef MADV_HUGEPAGE
  constexpr Index kHugePage = 2 << 20;
  Index bytes = 0;
  for (int axis = 0; axis < 4; ++axis) bytes = std::max(bytes, x.shape[axis] * x.stride[axis]);
  const Index address = reinterpret_cast<Index>(x.data), skipped = round_up(address, kHugePage) - address;
  if (bytes >= 2 * kHugePage) madvise(x.data + skipped, round_down(bytes - skipped, kHugePage), MADV_HUGEPAGE);
#endif
  return x;
}

// A field of a named tuple. Its place is found once, since a lookup by name would cost a small call too much.
#define FAC_FIELD(tuple, name)                                                                      \
  nb::handle(PyTuple_GetItem(tuple.ptr(), [&] {                                                     \
    static const Index place = nb::cast<Index>(nb::getattr(tuple, "_fields").attr("index")(#name)); \
    return place;                                                                                   \
  }()))
#define FAC_OPEN(name) part = FAC_FIELD(request, name)
#define FAC_GET(name) assign(problem.name, FAC_FIELD(part, name))

void assign(Tensor& tensor, nb::handle object) {
  if (!object.is_none()) tensor = tensor_from(object);
}

template <class Number>
void assign(Number& number, nb::handle object) {
  number = nb::cast<Number>(object);
}

Problem problem_from(nb::handle request, Index precision, const Tensor& out, nb::handle lse) {
  Problem problem;
  nb::handle part = request;
  FAC_REQUEST_FIELDS(FAC_OPEN, FAC_GET);
  problem.precision = precision;
  problem.out = out;
  problem.lse = tensor_from(lse);
  return problem;
}

// These three return false, with nothing written, if an index would lead out of a tensor.

bool forward(std::string_view instruction_set, int threads, nb::handle request, Index precision, nb::handle out,
             nb::handle lse) {
  Problem problem = problem_from(request, precision, result_from(out), lse);
  const nb::gil_scoped_release release;
  if (!find_sequences(problem)) return false;
  find_extents(problem, threads);
  clear_padding(problem);
  const auto attend = kernels_named(instruction_set).forward;
  problem.k_new ? append_and_forward(problem, threads, attend) : attend(problem, threads);
  return true;
}

// `rotated` is for the queries, if there is a rotary table.
bool append(std::string_view, int threads, nb::handle request, Index precision, nb::handle rotated) {
  Problem problem = problem_from(request, precision, tensor_from(rotated), nb::none());
  const nb::gil_scoped_release release;
  if (!find_sequences(problem)) return false;
  append_and_forward(problem, threads, copy_queries);
  return true;
}

void rotate(std::string_view instruction_set, int threads, nb::handle x, nb::handle cos, nb::handle sin,
            bool interleaved, nb::handle out) {
  const Tensor tensors[] = {tensor_from(x), tensor_from(cos), tensor_from(sin), result_from(out)};
  const nb::gil_scoped_release release;
  kernels_named(instruction_set).rotate(tensors[0], tensors[1], tensors[2], interleaved, tensors[3], threads);
}

bool backward(std::string_view instruction_set, int threads, nb::handle request, Index precision, nb::handle out,
              nb::handle lse, nb::handle dout, nb::handle dq, nb::handle dk, nb::handle dv, nb::handle dbias) {
  Problem problem = problem_from(request, precision, tensor_from(out), lse);
  problem.dout = tensor_from(dout);
  problem.dq = result_from(dq);
  problem.dk = result_from(dk);
  problem.dv = result_from(dv);
  problem.dbias = result_from(dbias);
  const nb::gil_scoped_release release;
  if (!find_sequences(problem)) return false;
  find_extents(problem, threads);
  kernels_named(instruction_set).backward(problem, threads);
  return true;
}

// For the tests, which check the balance on more threads than their machine has.
nb::list backward_task_costs(int threads, nb::handle request, nb::handle out) {
  Problem problem = problem_from(request, kFloat32Precision, tensor_from(out), nb::none());
  if (!find_sequences(problem)) throw nb::value_error("an index leads out of a tensor");
  const BackwardSchedule schedule(problem, {{0, Index(problem.sequences.size())}, {0, problem.heads_k()}}, threads, 0,
                                  0);
  nb::list costs;
  for (const BackwardTask& task : schedule.tasks) costs.append(task.cost);
  return costs;
}

DeltaProblem delta_problem_from(nb::handle part, nb::list offsets) {
  DeltaProblem problem;
  FAC_GET(q), FAC_GET(k), FAC_GET(v), FAC_GET(g), FAC_GET(beta), FAC_GET(initial_state);
  FAC_GET(scale), FAC_GET(l2norm);
  for (nb::handle offset : offsets) problem.offsets.push_back(nb::cast<Index>(offset));
  return problem;
}

void delta_rule(std::string_view instruction_set, int threads, nb::handle request, nb::list offsets, nb::handle out,
                nb::handle state) {
  DeltaProblem problem = delta_problem_from(request, offsets);
  problem.out = result_from(out);
  problem.final_state = tensor_from(state);
  const nb::gil_scoped_release release;
  kernels_named(instruction_set).delta_rule(problem, threads);
}

void delta_rule_backward(std::string_view instruction_set, int threads, nb::handle request, nb::list offsets,
                         nb::handle dout, nb::handle dfinal_state, nb::handle gradients) {
  DeltaProblem problem = delta_problem_from(request, offsets);
  problem.dout = tensor_from(dout);
  problem.dfinal_state = tensor_from(dfinal_state);
  const auto gradient = [gradients](const char* name) { return result_from(gradients.attr(name)); };
  problem.dq = gradient("dq"), problem.dk = gradient("dk"), problem.dv = gradient("dv");
  problem.dg = gradient("dg"), problem.dbeta = gradient("dbeta"), problem.dinitial_state = gradient("dinitial_state");
  const nb::gil_scoped_release release;
  kernels_named(instruction_set).delta_rule_backward(problem, threads);
}

}  // namespace
}  // namespace fac

NB_MODULE(_kernels, module) {
  using namespace fac;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  torch = new Torch;

  module.def("instruction_sets", [] {
    nb::list names;
    for (const Kernels* kernels : supported_kernels()) names.append(kernels->name);
    return names;
  });
  module.def("builds_agree", [](std::string_view one, std::string_view other) {
    return builds_agree(kernels_named(one), kernels_named(other));
  });
  module.def("share_pool", [](uintptr_t torch_parallel_for, uintptr_t gomp_parallel) {
    share_pool(reinterpret_cast<TorchParallelFor>(torch_parallel_for), reinterpret_cast<GompParallel>(gomp_parallel));
  });
  module.def("shares_pool", shares_pool);
  module.def("describe", describe);
  module.def("is_set", [](const char* variable) { return std::getenv(variable) != nullptr; });
  const nb::arg given;
  const auto optional = nb::arg().none();
  module.def("forward", forward, given, given, given, given, given, optional);
  module.def("append", append, given, given, given, given, optional);
  module.def("rotate", rotate);
  module.def("backward", backward, given, given, given, given, given, given, given, given, given, given, optional);
  module.def("backward_task_costs", backward_task_costs);
  module.def("delta_rule", delta_rule, given, given, given, given, given, optional);
  module.def("delta_rule_backward", delta_rule_backward, given, given, given, given, given, optional, given);
  module.def(
      "peak_gflops",
      [](std::string_view name, int threads, Index precision) {
        return kernels_named(name).peak_gflops(precision, threads);
      },
      Unlocked());
  module.def(
      "read_bandwidth", [](std::string_view name, int threads) { return kernels_named(name).read_bandwidth(threads); },
      Unlocked());
}
