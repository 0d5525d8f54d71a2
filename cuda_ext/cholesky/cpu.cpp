// Matrices go to threads, and then to vector lanes. L is found in square tiles that stay in the registers.
#include <algorithm>
#include <cmath>
#include <memory>

#include "dispatch.h"
#include "job.h"
#include "shared.h"

namespace torchcal::cholesky {
namespace {

template <int bytes>
class Pack {
  public:
    static constexpr int lanes = bytes / sizeof(double);

    explicit Pack(int64_t size)
        : size(size),
          padded((size + tile - 1) / tile * tile),
          triangle(new Entry[padded * (padded + 1) / 2]),
          inverses(new Entry[padded]) {}

    // Lanes past `live` repeat the last matrix.
    TC_INLINE void factor(const double* matrices, double* factors, int live) {
        for (int lane = 0; lane < lanes; ++lane) sources[lane] = matrices + std::min(lane, live - 1) * size * size;
        for (int64_t top = 0; top < padded; top += tile) {
            for (int64_t left = 0; left <= top; left += tile) find_tile(top, left);
            for (int lane = 0; lane < live; ++lane)
                for (int64_t i = top; i < std::min(top + tile, size); ++i)
                    write_row(factors + (lane * size + i) * size, i, lane);
        }
    }

  private:
    using V = typename Vector<double, bytes>::type;
    struct alignas(bytes) Entry {
        V value;
    };
    static constexpr int tile = bytes == 64 ? 4 : 3;  // as AVX-512 has 32 registers, and the others 16

    TC_INLINE Entry* row(int64_t i) { return &triangle[i * (i + 1) / 2]; }

    // The matrix is padded with the identity.
    TC_INLINE V given(int64_t i, int64_t j) const {
        V entry{};
        if (i >= size || j > i) return entry + double(i == j);
        for (int lane = 0; lane < lanes; ++lane) entry[lane] = sources[lane][i * size + j];
        return entry;
    }

    // L[i][j] = (A[i][j] − Σ L[i][k] L[j][k]) / L[j][j], over k < j.
    TC_INLINE void find_tile(int64_t top, int64_t left) {
        V sums[tile][tile] = {};
        for (int64_t k = 0; k < left; ++k)
            for (int a = 0; a < tile; ++a)
                for (int b = 0; b < tile; ++b) sums[a][b] += row(top + a)[k].value * row(left + b)[k].value;
        for (int b = 0; b < tile; ++b) {
            for (int a = 0; a < tile; ++a) {
                const int64_t i = top + a, j = left + b;
                if (j > i) continue;
                V rest = given(i, j) - sums[a][b];
                for (int64_t k = left; k < j; ++k) rest -= row(i)[k].value * row(j)[k].value;
                row(i)[j].value = i == j ? pivot(rest, j) : rest * inverses[j].value;
            }
        }
    }

    TC_INLINE V pivot(V square, int64_t j) {
        for (int lane = 0; lane < lanes; ++lane) square[lane] = square[lane] > 0 ? std::sqrt(square[lane]) : NAN;
        inverses[j].value = 1 / square;
        return square;
    }

    TC_INLINE void write_row(double* target, int64_t i, int lane) {
        const double* source = reinterpret_cast<const double*>(row(i)) + lane;
        for (int64_t j = 0; j <= i; ++j) target[j] = source[j * lanes];
        std::fill(target + i + 1, target + size, 0.0);
    }

    const int64_t size, padded;
    const std::unique_ptr<Entry[]> triangle, inverses;
    const double* sources[lanes];
};

struct Kernel {
    template <int bytes>
    static TC_INLINE void run(const Job& job, int64_t begin, int64_t end) {
        Pack<bytes> pack(job.size);
        for (int64_t first = begin; first < end; first += pack.lanes) {
            const int64_t offset = first * job.size * job.size;
            pack.factor(job.matrices + offset, job.factors + offset, std::min<int64_t>(pack.lanes, end - first));
        }
    }
};

}  // namespace

bool factor(const Job& job) {
    const int64_t matrices_worth_a_thread = 8;
    return parallel_for<Kernel>(job, job.count, matrices_worth_a_thread);
}

}  // namespace torchcal::cholesky
