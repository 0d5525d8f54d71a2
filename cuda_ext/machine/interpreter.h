// Runs a flat list of scalar instructions on several rows in lockstep. torchcal/ops/machine.py describes them.
// A register holds one number for each lane, and no instruction mixes lanes. A jump is taken by all lanes or by none.
#pragma once
#include "elementary.h"

#ifdef __CUDACC__
#define TC_HINT(pragma)
#else
#define TC_HINT(pragma) _Pragma(pragma)
#endif

namespace torchcal::machine {

// In the order of OPERATIONS in torchcal/ops/machine.py.
enum class Operation : int32_t {
    copy, add, sub, mul, div, mul_add, mul_sub, scale, scale_add, product, product_add, neg, abs,
    min, max, less, less_equal, equal, where, floor, sqrt, exp, log, log1p, expm1, pow, sin, cos, tanh, erf,
    erfc, atan2, lookup, search, read, write, accumulate, push, pop, jump_if_any, jump_if_none, halt,
    linear, load, store, lgamma, digamma,
};

// `target` is a register, but for a write or a store, where it is a stream, and a jump, where it is an instruction.
struct Instruction {
    Operation operation;
    int32_t target, a, b, c;
};

// An array with `length` numbers for each row. `repeat` rows in succession share theirs.
struct Stream {
    double* data;
    int64_t stride, length, repeat;
};

constexpr int stream_count = 9;

struct Job {
    const Instruction* code;
    const double* constants;  // the values of the first registers
    const double* tables;
    const int64_t* chosen;  // the rows to run, or null for all. CUDA passes over a negative one
    double* scratch;        // CUDA alone: the registers and the tape of every thread
    bool* overflowed;       // CUDA alone: marks the rows whose tape was too short
    int64_t rows, constant_count, register_count, table_length, threads, tape_length;
    Stream streams[stream_count];
};

bool run(const Job& job);

// `stride` numbers lie between the starts of two registers.
template <class Stride>
struct Registers {
    double* first;
    Stride stride;
    TC_INLINE double* at(int64_t number) const { return first + number * stride; }
};

// A register is `lanes` numbers, in vectors of `width`.
// Memory gives its `registers()`, and the tape by `push()` and `pop()`. A full tape gives null.
template <int lanes, int width, class Memory>
class Interpreter {
  public:
    // Lanes from `live` on are spare: they compute something, but read and write nothing.
    TC_INLINE Interpreter(const Job& job, Memory& memory, int64_t first, int live)
        : job(job), memory(memory), live(lanes == 1 ? 1 : live) {
        for (int lane = 0; lane < live; ++lane) {
            const int64_t row = job.chosen ? job.chosen[first + lane] : first + lane;
            for (int i = 0; i < stream_count; ++i)
                rows[i][lane] = job.streams[i].data + row / job.streams[i].repeat * job.streams[i].stride;
        }
        for (int64_t i = 0; i < job.register_count; ++i) {
            const double value = i < job.constant_count ? job.constants[i] : 0;
            for (int lane = 0; lane < lanes; ++lane) memory.registers().at(i)[lane] = value;
        }
    }

    // False if the tape is too short.
    TC_INLINE bool run() {
        const Instruction* const code = job.code;
        const auto registers = memory.registers();
        for (const Instruction* next = code;;) {
            const Instruction& now = *next++;
// The formula, of the operands a, b and c, in all lanes at once or in one live lane at a time.
#define TC_APPLY(loop, formula)                                                                              \
    loop(registers.at(now.target), registers.at(now.a), registers.at(now.b), registers.at(now.c),            \
         [&]([[maybe_unused]] double a, [[maybe_unused]] double b, [[maybe_unused]] double c,                \
             [[maybe_unused]] int lane) -> double { return formula; });                                      \
    break;
#define TC_VECTORS(formula) TC_APPLY(in_vectors, formula)
#define TC_LANES(formula) TC_APPLY(by_lane, formula)
            switch (now.operation) {
                case Operation::copy: TC_VECTORS(a)
                case Operation::add: TC_VECTORS(a + b)
                case Operation::sub: TC_VECTORS(a - b)
                case Operation::mul: TC_VECTORS(a * b)
                case Operation::div: TC_VECTORS(a / b)
                case Operation::mul_add: TC_VECTORS(a * b + c)
                case Operation::mul_sub: TC_VECTORS(c - a * b)
                case Operation::scale: {
                    const double factor = job.constants[now.b];
                    TC_VECTORS(a * factor)
                }
                case Operation::scale_add: {
                    const double factor = job.constants[now.b];
                    TC_VECTORS(a * factor + c)
                }
                case Operation::product: TC_VECTORS(unless_zero(b, a) * unless_zero(a, b))
                case Operation::product_add: TC_VECTORS(unless_zero(b, a) * unless_zero(a, b) + c)
                case Operation::neg: TC_VECTORS(-a)
                case Operation::abs: TC_VECTORS(::fabs(a))
                case Operation::min: TC_VECTORS(keeping_nan(a, a < b ? a : b))
                case Operation::max: TC_VECTORS(keeping_nan(a, a > b ? a : b))
                case Operation::less: TC_VECTORS(a < b ? 1.0 : 0.0)
                case Operation::less_equal: TC_VECTORS(a <= b ? 1.0 : 0.0)
                case Operation::equal: TC_VECTORS(a == b ? 1.0 : 0.0)
                case Operation::where: TC_VECTORS(a == 0 ? c : b)
                case Operation::exp: TC_VECTORS(exponential(a))
                case Operation::log: TC_VECTORS(logarithm(a))
                case Operation::floor: TC_VECTORS(::floor(a))
                case Operation::sqrt: TC_VECTORS(::sqrt(a))
                case Operation::log1p: TC_VECTORS(logarithm_of_one_plus(a))
                case Operation::expm1: TC_LANES(::expm1(a))
                case Operation::pow: TC_LANES(::pow(a, b))
                case Operation::sin: TC_LANES(::sin(a))
                case Operation::cos: TC_LANES(::cos(a))
                case Operation::tanh: TC_LANES(::tanh(a))
                case Operation::erf: TC_LANES(::erf(a))
                case Operation::erfc: TC_LANES(::erfc(a))
                case Operation::atan2: TC_LANES(::atan2(a, b))
                case Operation::lgamma: TC_LANES(log_gamma(a))
                case Operation::digamma: TC_LANES(digamma(a))
                case Operation::linear: linear(registers, registers.at(now.target), job.tables + now.a, now.b); break;
                case Operation::load: load(registers.at(now.target), now.b, now.a); break;
                case Operation::store: store(now.target, now.b, registers.at(now.a)); break;
                case Operation::lookup: TC_LANES(entry(job.tables, job.table_length, a))
                case Operation::search: TC_LANES(search(a, b, c))
                case Operation::read: TC_LANES(entry(rows[now.b][lane], job.streams[now.b].length, a))
                case Operation::write:
                    write<false>(now.target, registers.at(now.a), registers.at(now.b), registers.at(now.c));
                    break;
                case Operation::accumulate:
                    write<true>(now.target, registers.at(now.a), registers.at(now.b), registers.at(now.c));
                    break;
                case Operation::push: {
                    double* const top = memory.push();
                    if (!top) return false;
                    copy(top, registers.at(now.a));
                    break;
                }
                case Operation::pop: copy(registers.at(now.target), memory.pop()); break;
                case Operation::jump_if_any:
                    if (any(registers.at(now.a))) next = code + now.target;
                    break;
                case Operation::jump_if_none:
                    if (!any(registers.at(now.a))) next = code + now.target;
                    break;
                case Operation::halt: return true;
            }
#undef TC_APPLY
#undef TC_VECTORS
#undef TC_LANES
        }
    }

  private:
    const Job& job;
    Memory& memory;
    const int live;
    double* rows[stream_count][lanes];

    // The target may be an operand, but never overlaps one in part. GCC's own vector types will not do: outside a
    // function that is compiled for their width, it takes their comparisons apart.
    template <class Formula>
    static TC_INLINE void in_vectors(double* target, const double* a, const double* b, const double* c, Formula formula) {
        TC_HINT("GCC unroll 4")
        for (int first = 0; first < lanes; first += width) {
            TC_HINT("GCC ivdep")
            TC_HINT("GCC unroll 1")
            for (int i = 0; i < width; ++i) target[first + i] = formula(a[first + i], b[first + i], c[first + i], 0);
        }
    }

    template <class Formula>
    TC_INLINE void by_lane(double* target, const double* a, const double* b, const double* c, Formula formula) const {
        for (int lane = 0; lane < live; ++lane) target[lane] = formula(a[lane], b[lane], c[lane], lane);
    }

    static TC_INLINE void copy(double* to, const double* from) {
        in_vectors(to, from, from, from, [](double a, double, double, int) { return a; });
    }

    // A term is a factor and the number of a register. The sum stays in the processor's own registers.
    template <class Registers>
    static TC_INLINE void linear(const Registers& registers, double* target, const double* terms, int count) {
        double sum[lanes] = {};
        for (const double* const end = terms + 2 * count; terms < end; terms += 2) {
            const double factor = terms[0];
            const double* const x = registers.at(int64_t(terms[1]));
            in_vectors(sum, x, x, sum, [factor](double a, double, double c, int) { return a * factor + c; });
        }
        copy(target, sum);
    }

    // Spare lanes keep what they have.
    TC_INLINE void load(double* target, int stream, int place) const {
        const bool exists = place < job.streams[stream].length;
        for (int lane = 0; lane < live; ++lane) target[lane] = exists ? rows[stream][lane][place] : NAN;
    }

    TC_INLINE void store(int stream, int place, const double* values) const {
        if (place >= job.streams[stream].length) return;
        for (int lane = 0; lane < live; ++lane) rows[stream][lane][place] = values[lane];
    }

    static TC_INLINE double unless_zero(double test, double value) { return test == 0 ? 0 : value; }
    static TC_INLINE double keeping_nan(double test, double value) { return test == test ? value : test; }

    TC_INLINE bool any(const double* flags) const {
        for (int lane = 0; lane < live; ++lane)
            if (flags[lane] != 0) return true;
        return false;
    }

    // Places are computed by the program, so none is trusted.
    static TC_INLINE bool is_within(double place, int64_t length) { return place >= 0 && place < double(length); }
    static TC_INLINE double entry(const double* data, int64_t length, double place) {
        return is_within(place, length) ? data[int64_t(place)] : NAN;
    }

    // How many of the `length` increasing entries from `start` are at most x.
    TC_INLINE double search(double x, double start, double length) const {
        if (x != x || !is_within(length, job.table_length + 1)) return NAN;
        int64_t low = 0;
        for (int64_t high = int64_t(length); low < high;) {
            const int64_t middle = (low + high) / 2;
            if (entry(job.tables, job.table_length, start + middle) <= x) low = middle + 1;
            else high = middle;
        }
        return low;
    }

    template <bool adding>
    TC_INLINE void write(int stream, const double* places, const double* values, const double* wanted) const {
        const int64_t length = job.streams[stream].length;
        for (int lane = 0; lane < live; ++lane) {
            if (wanted[lane] == 0 || !is_within(places[lane], length)) continue;
            double& to = rows[stream][lane][int64_t(places[lane])];
            to = adding ? to + values[lane] : values[lane];
        }
    }
};

}  // namespace torchcal::machine
