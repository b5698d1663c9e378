// A persistent pool of threads, for processes in which PyTorch's cannot be shared.
#pragma once

namespace fac {

// Calls work(argument) on this thread, and on up to `threads` - 1 others that come free before that call has returned.
// It then waits for those. `work` must not throw. Any number of threads may be in here at once.
void run_on_pool(void (*work)(void*), void* argument, int threads);

// For a forked child. The next call starts a new pool.
void abandon_pool();

}  // namespace fac
