// One thread runs one row. The threads' registers and tapes are interleaved, so that a warp reads adjacent numbers.
#include "interpreter.h"
#include "launch.h"

namespace torchcal::machine {
namespace {

class Memory {
  public:
    TC_INLINE Memory(const Job& job, int64_t thread)
        : all{job.scratch + thread, job.threads}, top(job.register_count), end(job.register_count + job.tape_length) {}

    TC_INLINE Registers<int64_t> registers() const { return all; }
    TC_INLINE double* push() { return top < end ? all.at(top++) : nullptr; }
    TC_INLINE const double* pop() { return all.at(--top); }

  private:
    Registers<int64_t> all;  // the tape follows the registers
    int64_t top, end;
};

__global__ void run_kernel(Job job) {
    const int64_t thread = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (thread >= job.threads) return;
    for (int64_t row = thread; row < job.rows; row += job.threads) {
        if (job.chosen && job.chosen[row] < 0) continue;
        Memory memory(job, thread);
        if (!Interpreter<1, 1, Memory>(job, memory, row, 1).run()) job.overflowed[row] = true;
    }
}

constexpr unsigned threads_in_a_block = 32;

}  // namespace

TC_EXPORT const char* machine_run(const Job* job, int device, void* stream) {
    const unsigned blocks = (job->threads + threads_in_a_block - 1) / threads_in_a_block;
    return launch(run_kernel, blocks, threads_in_a_block, device, stream, *job);
}

}  // namespace torchcal::machine
