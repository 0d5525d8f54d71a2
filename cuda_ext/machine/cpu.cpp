// Rows go to threads, and then to vector lanes.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "dispatch.h"
#include "interpreter.h"

namespace torchcal::machine {
namespace {

struct alignas(64) CacheLine {
    double numbers[8];
};

// A thread keeps its arrays between calls, unless they are large: fresh pages cost more than a short program does.
class Buffer {
  public:
    double* with_room(size_t numbers) {
        if (numbers > room()) lines.resize(numbers / 4 + 1);
        return reinterpret_cast<double*>(lines.data());
    }
    size_t room() const { return 8 * lines.size(); }
    void trim() {
        if (room() > most_kept) lines = std::vector<CacheLine>();
    }

  private:
    static constexpr size_t most_kept = 1 << 23;
    std::vector<CacheLine> lines;
};

thread_local Buffer register_buffer, tape_buffer;

template <int lanes>
class Memory {
  public:
    explicit Memory(const Job& job)
        : first(register_buffer.with_room(job.register_count * lanes)),
          tape(tape_buffer.with_room(lanes)),
          room(tape_buffer.room()) {}

    TC_INLINE Registers<std::integral_constant<int, lanes>> registers() const { return {first, {}}; }
    TC_INLINE double* push() {
        if (used + lanes > room) grow();
        used += lanes;
        return tape + used - lanes;
    }
    TC_INLINE const double* pop() { return tape + (used -= lanes); }

  private:
    __attribute__((noinline)) void grow() {
        tape = tape_buffer.with_room(used + lanes);
        room = tape_buffer.room();
    }
    double *first, *tape;
    size_t room, used = 0;
};

// Runs as many of the rows from `begin` as fit into the lanes, and returns that number.
template <int width, int count>
TC_INLINE int run_pack(const Job& job, int64_t begin, int64_t end) {
    constexpr int lanes = count * width;
    const int live = std::min<int64_t>(lanes, end - begin);
    Memory<lanes> memory(job);
    Interpreter<lanes, width, Memory<lanes>>(job, memory, begin, live).run();
    return live;
}

struct Kernel {
    template <int bytes>
    static TC_INLINE void run(const Job& job, int64_t begin, int64_t end) {
        constexpr int width = bytes / sizeof(double);
        // Several vectors share the cost of decoding an instruction.
        while (begin < end) {
            if (end - begin > 2 * width) begin += run_pack<width, 4>(job, begin, end);
            else if (end - begin > width) begin += run_pack<width, 2>(job, begin, end);
            else if (end - begin > 1) begin += run_pack<width, 1>(job, begin, end);
            else begin += run_pack<1, 1>(job, begin, end);
        }
        register_buffer.trim();
        tape_buffer.trim();
    }
};

}  // namespace

bool run(const Job& job) {
    const int64_t rows_worth_a_thread = 16;
    return parallel_for<Kernel>(job, job.rows, rows_worth_a_thread);
}

}  // namespace torchcal::machine
