// Rows go to threads, and radii to vector lanes.
#include <algorithm>
#include <numeric>
#include <type_traits>

#include "dispatch.h"
#include "terms.h"

namespace torchcal::woods_saxon {
namespace {

// Calls visit(term) with each term as a constant, so that no branch on its shape is left inside a loop.
template <int term = 0, class Visit>
TC_INLINE void for_each_term(Visit visit) {
    visit(std::integral_constant<int, term>{});
    if constexpr (term + 1 < terms) for_each_term<term + 1>(visit);
}

// Radii are taken this many at a time, which is a whole number of vectors.
constexpr int run_length = 16;

template <class Real>
struct Forward {
    template <int bytes>
    static TC_INLINE void run(const Job& job, int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
            for (void* potential : {job.central, job.spin_orbit})
                std::fill_n(static_cast<Real*>(potential) + 2 * row * job.points, 2 * job.points, Real(0));
            for_each_term([&](auto term) {
                const Real* numbers = static_cast<const Real*>(job.numbers) + 3 * (row * terms + term);
                Real* part = part_of<Real>(job, row, term);
                for (int first = 0; first < job.points; first += run_length) {
                    double values[run_length];
                    for (int i = 0; i < run_length; ++i)
                        values[i] = at(shape_of(term), numbers[0], numbers[1], numbers[2], first + i + 1).value;
                    for (int i = 0; i < run_length && first + i < job.points; ++i) part[2 * (first + i)] += values[i];
                }
            });
        }
    }
};

template <class Real>
struct Adjoint {
    template <int bytes>
    static TC_INLINE void run(const Job& job, int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
            for_each_term([&](auto term) {
                const int64_t place = 3 * (row * terms + term);
                const Real* numbers = static_cast<const Real*>(job.numbers) + place;
                const Real* part = part_of<Real>(job, row, term);
                double sums[3][run_length] = {};
                for (int first = 0; first < job.points; first += run_length) {
                    double cotangents[run_length] = {};
                    for (int i = 0; i < run_length && first + i < job.points; ++i) cotangents[i] = part[2 * (first + i)];
                    for (int i = 0; i < run_length; ++i) {
                        const Value found = at(shape_of(term), numbers[0], numbers[1], numbers[2], first + i + 1);
                        for (int k = 0; k < 3; ++k) sums[k][i] += cotangents[i] * found.slopes[k];
                    }
                }
                for (int k = 0; k < 3; ++k)
                    static_cast<Real*>(job.numbers_grad)[place + k] = std::accumulate(sums[k], sums[k] + run_length, 0.0);
            });
        }
    }
};

template <template <class> class Kernel>
bool run(const Job& job) {
    const int64_t radii_worth_a_thread = 4000;
    const int64_t grain = 1 + radii_worth_a_thread / job.points;
    return job.is_double ? parallel_for<Kernel<double>>(job, job.rows, grain)
                         : parallel_for<Kernel<float>>(job, job.rows, grain);
}

}  // namespace

bool forward(const Job& job) { return run<Forward>(job); }
bool adjoint(const Job& job) { return run<Adjoint>(job); }

}  // namespace torchcal::woods_saxon
