// The kernels without Python, for builds that Python cannot load: sanitized, or for another processor.
// It serves calls on its standard input and output. driver.py is the other end.
// Where the extension would return false, this reports the error "false".
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "attention/append/append.h"
#include "attention/masks.h"
#include "attention/sequences.h"
#include "runtime/self_check.h"

namespace fac {
namespace {

struct CallHeader {
  char entry[32], instruction_set[32];
  Index threads, fields;
};

// Numbers and lists travel as tensors too. The bytes follow.
struct FieldHeader {
  char name[32];
  Index dtype, shape[4], stride[4], bytes;
};

void receive(void* to, std::size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::abort();
}

void send_text(const std::string& text) {
  std::printf("%s\n", text.c_str());
  std::fflush(stdout);
}

class Fields {
 public:
  explicit Fields(Index count) {
    while (count--) {
      FieldHeader header;
      receive(&header, sizeof header);
      // Each has an allocation of its own, at its exact size, so a sanitizer sees the first byte out of bounds.
      Buffer& buffer = buffers_.emplace_back(Buffer{std::make_unique<char[]>(header.bytes), header.bytes});
      receive(buffer.data.get(), buffer.bytes);
      Tensor& tensor = tensors_[header.name] = {buffer.data.get(), true, Dtype(header.dtype)};
      std::copy_n(header.shape, 4, tensor.shape);
      std::copy_n(header.stride, 4, tensor.stride);
    }
  }

  void get(const char* name, Tensor& tensor) { tensor = tensors_[name]; }

  template <class Number>
  void get(const char* name, Number& number) const {
    number = read<double>(tensors_.at(name).data);
  }

  template <class Row>
  void get(const char* name, std::vector<Row>& rows) const {
    const Tensor& table = tensors_.at(name);
    for (Index i = 0; i < table.shape[2]; ++i) rows.push_back(read<Row>(table.at(0, 0, i)));
  }

  void send_back() const {
    for (const Buffer& buffer : buffers_) std::fwrite(buffer.data.get(), 1, buffer.bytes, stdout);
  }

 private:
  struct Buffer {
    std::unique_ptr<char[]> data;
    Index bytes;
  };
  std::vector<Buffer> buffers_;
  std::map<std::string, Tensor> tensors_;
};

#define GET(name) fields.get(#name, problem.name)
#define ALL_ARE_FLAT(part) void()

Problem attention_from(Fields& fields, int threads) {
  Problem problem;
  FAC_REQUEST_FIELDS(ALL_ARE_FLAT, GET);
  GET(precision), GET(out), GET(lse), GET(dout), GET(dq), GET(dk), GET(dv), GET(dbias);
  if (!find_sequences(problem)) throw std::invalid_argument("false");
  find_extents(problem, threads);
  return problem;
}

void forward(const Kernels& kernels, Fields& fields, int threads) {
  Problem problem = attention_from(fields, threads);
  clear_padding(problem);
  problem.k_new ? append_and_forward(problem, threads, kernels.forward) : kernels.forward(problem, threads);
}

DeltaProblem delta_rule_from(Fields& fields) {
  DeltaProblem problem;
  GET(q), GET(k), GET(v), GET(g), GET(beta), GET(initial_state), GET(offsets), GET(out), GET(final_state);
  GET(dout), GET(dfinal_state), GET(dq), GET(dk), GET(dv), GET(dg), GET(dbeta), GET(dinitial_state);
  GET(scale), GET(l2norm);
  return problem;
}

void run(const CallHeader& call, Fields& fields) {
  const std::string entry = call.entry, instruction_set = call.instruction_set;
  for (const Kernels* kernels : built_kernels()) {
    if (instruction_set != kernels->name) continue;
    if (entry == "self_check") {
      if (!builds_agree(*kernels, *built_kernels()[0])) throw std::invalid_argument("false");
      return;
    }
    if (entry == "forward") return forward(*kernels, fields, call.threads);
    if (entry == "append") {
      Problem problem = attention_from(fields, call.threads);
      return append_and_forward(problem, call.threads, copy_queries);
    }
    if (entry == "rotate") {
      Problem problem;
      GET(q), GET(rotary_cos), GET(rotary_sin), GET(rotary_interleaved), GET(out);
      const Problem& p = problem;
      return kernels->rotate(p.q, p.rotary_cos, p.rotary_sin, p.rotary_interleaved, p.out, call.threads);
    }
    if (entry == "backward") return kernels->backward(attention_from(fields, call.threads), call.threads);
    if (entry == "delta_rule") return kernels->delta_rule(delta_rule_from(fields), call.threads);
    if (entry == "delta_rule_backward") return kernels->delta_rule_backward(delta_rule_from(fields), call.threads);
  }
  throw std::invalid_argument("this build has no " + entry + " for " + instruction_set);
}

}  // namespace
}  // namespace fac

// It first lists its instruction sets. With --detect, those are the ones that the processor has, the best first.
int main(int argc, char** argv) {
  using namespace fac;
  const bool detects = argc > 1 && argv[1] == std::string("--detect");
  std::string names;
  for (const Kernels* kernels : detects ? supported_kernels() : built_kernels())
    names += kernels->name + std::string(" ");
  send_text(names);
  for (CallHeader call; std::fread(&call, sizeof call, 1, stdin);) {
    Fields fields(call.fields);
    std::string error;
    try {
      run(call, fields);
    } catch (const std::exception& exception) {
      error = exception.what();
    }
    fields.send_back();
    send_text(error);
  }
}
