// The append's rotation by itself, for the rotary layers.
#include "attention/append/token.h"
#include "runtime/entries.h"

namespace fac::FAC_ISA {

void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, const Tensor& out, int threads) {
  for_each_token(x, x.shape[0] * x.shape[1], threads, [&](Token& token, Index n) {
    const Slot slot{n / x.shape[1], n % x.shape[1]};
    token.load_from(slot);
    token.rotate(cos, sin, slot, interleaved);
    token.store_in(out, slot);
  });
}

}  // namespace fac::FAC_ISA
