// Rows go to threads, and blocks of coupled channels to vector lanes.
#include "dispatch.h"
#include "job.h"
#include "symmetric.h"

namespace torchcal::coupled {
namespace {

// U = 2 + Σ SERIES[k] T^(k + 1) + SLOPE diag(T')²
constexpr int DEGREE = 4;
constexpr double SERIES[DEGREE] = {1.0, 1.0 / 12, 1.0 / 360, 1.0 / 20160};
constexpr double SLOPE = 1.0 / 240;

// The blocks from `first`, one in each lane. Spare lanes repeat the last block, with no source.
template <int bytes>
class Group {
    using V = typename Vector<double, bytes>::type;
    using Z = Complex<V>;

    const Job& job;
    const int64_t first, lanes, n, packed;
    Aligned<V> couplings;         // (packed, terms)
    Aligned<Z> t, square, tail;   // whole matrices
    Aligned<Z> inverses;          // −(w_{i+1} w_i⁻¹)⁻¹, packed: at every radius for the adjoint, or else the latest
    const int64_t inverse_stride;
    Aligned<Z> column;
    Aligned<Z> powers;            // (DEGREE, n, 2): (−T)^k applied to the wave and to the adjoint wave
    Aligned<Z> partners;          // (n, DEGREE)

    TC_INLINE int64_t block(int lane) const { return first + std::min<int64_t>(lane, lanes - 1); }

    TC_INLINE Z combination(const Complex<double>* weights, int64_t entry) const {
        Z sum{};
        for (int64_t p = 0; p < job.terms; ++p) {
            const V coupling = couplings[entry * job.terms + p];
            sum.re += coupling * weights[p].re, sum.im += coupling * weights[p].im;
        }
        return sum;
    }

    // matrix += U at the radius with this offset into the forms
    TC_INLINE void add_weight(int64_t offset, Z* matrix) {
        for (int64_t i = 0; i < n; ++i)
            for (int64_t j = 0; j <= i; ++j) t[i * n + j] = t[j * n + i] = combination(job.forms + offset, triangle(i) + j);
        commuting_product(&t[0], &t[0], n, [&](int64_t i, int64_t j, const Z& value) {
            Z rest = scaled(t[i * n + j], SERIES[2]) + scaled(value, SERIES[3]);
            if (i == j) rest.re += SERIES[1];
            square[i * n + j] = square[j * n + i] = value;
            tail[i * n + j] = tail[j * n + i] = rest;
        });
        commuting_product(&square[0], &tail[0], n, [&](int64_t i, int64_t j, const Z& value) {
            matrix[triangle(i) + j] = matrix[triangle(i) + j] + t[i * n + j] + value;
        });
        for (int64_t i = 0; i < n; ++i) {
            const Z slope = combination(job.slopes + offset, triangle(i) + i);
            add_product(matrix[triangle(i) + i], slope, scaled(slope, SLOPE));
            matrix[triangle(i) + i].re += 2.0;
        }
    }

    // Adds the gradients of −yᵀ U w at one radius, for the wave w and the adjoint wave y at the head of `powers`.
    // Since d(T^k) = Σ T^a dT T^b, that in T is a sum of DEGREE outer products, and no matrices are multiplied.
    TC_INLINE void add_gradients(int64_t offset) {
        for (int64_t entry = 0; entry < packed; ++entry) t[entry] = combination(job.forms + offset, entry);
        for (int k = 1; k < DEGREE; ++k) apply_negated(&t[0], &powers[2 * n * (k - 1)], &powers[2 * n * k], n);
        const auto wave = [&](int k, int64_t i) { return powers[2 * (n * k + i)]; };
        const auto adjoint_wave = [&](int k, int64_t i) { return powers[2 * (n * k + i) + 1]; };
        for (int64_t i = 0; i < n; ++i)
            for (int a = 0; a < DEGREE; ++a) {
                Z sum{};
                for (int b = 0; a + b < DEGREE; ++b) sum = sum + scaled(wave(b, i), (a + b) % 2 ? -SERIES[a + b] : SERIES[a + b]);
                partners[i * DEGREE + a] = sum;
            }
        Z* in_t = &square[0];
        Z* in_slope = &column[0];
        for (int64_t i = 0; i < n; ++i) {
            for (int64_t j = 0; j <= i; ++j) {
                Z lower{}, upper{};
                for (int a = 0; a < DEGREE; ++a) {
                    add_product(lower, adjoint_wave(a, i), partners[j * DEGREE + a]);
                    add_product(upper, adjoint_wave(a, j), partners[i * DEGREE + a]);
                }
                in_t[triangle(i) + j] = i == j ? lower : lower + upper;
            }
            const Z slope = combination(job.slopes + offset, triangle(i) + i);
            in_slope[i] = wave(0, i) * adjoint_wave(0, i) * scaled(slope, 2 * SLOPE);
        }
        for (int64_t p = 0; p < job.terms; ++p) {
            Z in_form{}, in_form_slope{};
            for (int64_t entry = 0; entry < packed; ++entry) in_form = in_form + scaled(in_t[entry], couplings[entry * job.terms + p]);
            for (int64_t i = 0; i < n; ++i)
                in_form_slope = in_form_slope + scaled(in_slope[i], couplings[(triangle(i) + i) * job.terms + p]);
            subtract_conjugate(job.forms_grad[offset + p], in_form);
            subtract_conjugate(job.slopes_grad[offset + p], in_form_slope);
        }
    }

    TC_INLINE void subtract_conjugate(Complex<double>& total, const Z& value) const {
        for (int lane = 0; lane < lanes; ++lane) total.re -= value.re[lane], total.im += value.im[lane];
    }

   public:
    static constexpr int width = bytes / sizeof(double);

    TC_INLINE Group(const Job& job, int64_t first, bool keeps_inverses)
        : job(job),
          first(first),
          lanes(std::min<int64_t>(width, job.blocks - first)),
          n(*std::max_element(job.sizes + first, job.sizes + first + lanes)),
          packed(triangle(n)),
          couplings(packed * job.terms),
          t(n * n),
          square(n * n),
          tail(n * n),
          inverses(packed * (keeps_inverses ? job.points : 1)),
          inverse_stride(keeps_inverses ? packed : 0),
          column(n),
          powers(DEGREE * n * 2),
          partners(n * DEGREE) {
        for (int lane = 0; lane < width; ++lane)
            for (int64_t p = 0; p < job.terms; ++p) {
                const double* matrix = job.couplings + (block(lane) * job.terms + p) * job.channels * job.channels;
                for (int64_t i = 0; i < n; ++i)
                    for (int64_t j = 0; j <= i; ++j) couplings[(triangle(i) + j) * job.terms + p][lane] = matrix[i * job.channels + j];
            }
    }

    // Eliminates the radii from the inside out.
    TC_INLINE void factorise(int64_t row) {
        Z* matrix = &inverses[0];
        std::fill_n(matrix, packed, Z{});
        for (int lane = 0; lane < width; ++lane)
            for (int64_t i = 0; i < n; ++i) matrix[triangle(i) + i].re[lane] = -job.start[block(lane) * job.channels + i];
        for (int64_t point = 0; point < job.points; ++point) {
            if (point > 0 && inverse_stride) matrix = std::copy_n(matrix, packed, matrix + packed) - packed;
            add_weight((row * job.points + point) * job.terms, matrix);
            if (point == job.points - 1) subtract_outer(row, matrix);
            sweep(matrix, &column[0], n);
        }
    }

    TC_INLINE void subtract_outer(int64_t row, Z* matrix) const {
        for (int lane = 0; lane < width; ++lane) {
            const auto* outer = job.outer + (row * job.blocks + block(lane)) * job.channels * job.channels;
            for (int64_t i = 0; i < n; ++i)
                for (int64_t j = 0; j <= i; ++j) {
                    matrix[triangle(i) + j].re[lane] -= outer[i * job.channels + j].re;
                    matrix[triangle(i) + j].im[lane] -= outer[i * job.channels + j].im;
                }
        }
    }

    // The system is symmetric, so the adjoint wave solves it too, with the conjugate cotangent as its source.
    TC_INLINE void read_sources(int64_t row) {
        std::fill_n(&powers[0], 2 * n, Z{});
        for (int lane = 0; lane < lanes; ++lane)
            for (int64_t i = 0; i < n; ++i) {
                const int64_t at = (row * job.blocks + first + lane) * job.channels + i;
                powers[2 * i].re[lane] = job.source[at].re, powers[2 * i].im[lane] = job.source[at].im;
                if (job.cotangent) powers[2 * i + 1].re[lane] = job.cotangent[at].re, powers[2 * i + 1].im[lane] = -job.cotangent[at].im;
            }
    }

    // Takes both waves to this radius from the one above it, or from their sources.
    TC_INLINE void step_inwards(int64_t point) {
        apply_negated(&inverses[point * inverse_stride], &powers[0], &powers[2 * n], n);
        std::copy_n(&powers[2 * n], 2 * n, &powers[0]);
    }

    TC_INLINE void write(int64_t row) const {
        for (int lane = 0; lane < lanes; ++lane)
            for (int64_t i = 0; i < n; ++i) {
                const Z value = job.cotangent ? conjugate(powers[2 * i + 1]) : powers[2 * i];
                job.wave[(row * job.blocks + first + lane) * job.channels + i] = {value.re[lane], value.im[lane]};
            }
    }

    TC_INLINE void sweep_in(int64_t row) {
        for (int64_t point = job.points - 1; point >= 0; --point) {
            add_gradients((row * job.points + point) * job.terms);
            if (point > 0) step_inwards(point - 1);
        }
    }
};

struct Kernel {
    template <int bytes>
    static TC_INLINE void run(const Job& job, int64_t begin, int64_t end) {
        const bool is_adjoint = job.cotangent != nullptr;
        for (int64_t first = 0; first < job.blocks; first += Group<bytes>::width) {
            Group<bytes> group(job, first, is_adjoint);
            for (int64_t row = begin; row < end; ++row) {
                group.factorise(row);
                group.read_sources(row);
                group.step_inwards(job.points - 1);
                group.write(row);
                if (is_adjoint) group.sweep_in(row);
            }
        }
    }
};

}  // namespace

bool solve(const Job& job) { return parallel_for<Kernel>(job, job.rows, 1); }

}  // namespace torchcal::coupled
