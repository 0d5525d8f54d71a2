// The arithmetic of one row, or of one vector of rows. torchcal/ops/factors.py has the formulas.
#pragma once
#include "shared.h"

namespace torchcal::factors {

enum Kind : int64_t { stack, quadratic, log_prob };

// Row-major arrays. `result` is written by the forward pass, and is the cotangent of the adjoint.
struct Job {
    const void *covariates, *coef, *bounds, *vectors;
    void *result, *covariates_grad, *vectors_grad;  // a null gradient is not wanted
    void *coef_grads, *scratch;                     // (workers, entries, 1 + width + 2 bounds) and (slots, workers)
    int64_t rows, width, size, workers, kind, is_double;
};

bool forward(const Job&);
bool adjoint(const Job&);

TC_INLINE int64_t packed(int64_t j, int64_t k) { return j * (j + 1) / 2 + k; }
TC_INLINE int64_t coefficients(const Job& job) { return packed(job.size, 0) * (3 + job.width); }
TC_INLINE int64_t slots(const Job& job) {
    return job.width + 3 * job.size + 4 * packed(job.size, 0) + coefficients(job);
}

// A Worker has the type V of its rows, load, store and exp on V, and slots(job) values of memory from `at`.
template <class Real, class Worker>
struct Rows {
    using V = typename Worker::V;
    using Slots = typename Worker::Slots;

    const Job job;
    Worker worker;
    const int64_t K = job.size, P = job.width, entries = packed(K, 0);
    const Real *coef = static_cast<const Real*>(job.coef), *bounds = static_cast<const Real*>(job.bounds);
    const Slots a = worker.at(0), v = worker.at(P), u = worker.at(P + K), w = worker.at(P + 2 * K);
    const Slots raw = worker.at(P + 3 * K), eta = worker.at(P + 3 * K + entries);
    const Slots L = worker.at(P + 3 * K + 2 * entries), pull = worker.at(P + 3 * K + 3 * entries);
    const Slots coef_grad = worker.at(P + 3 * K + 4 * entries);

    // η holds φ below the diagonal, and log d on it.
    TC_INLINE void predict() {
        for (int64_t p = 0; p < P; ++p) a[p] = worker.load(job.covariates, P, p);
        for (int64_t m = 0; m < entries; ++m) {
            const Real* c = coef + m * (1 + P);
            V x = V{} + c[0];
            for (int64_t p = 0; p < P; ++p) x += c[1 + p] * a[p];
            raw[m] = x;
            eta[m] = Worker::clamp(x, bounds[2 * m], bounds[2 * m + 1]);
        }
        if (job.kind != stack)
            for (int64_t k = 0; k < K; ++k) v[k] = worker.load(job.vectors, K, k);
    }

    TC_INLINE void fill_factor() {
        for (int64_t j = 0; j < K; ++j) {
            for (int64_t k = 0; k < j; ++k) {
                V sum{};
                for (int64_t m = k; m < j; ++m) sum += eta[packed(j, m)] * L[packed(m, k)];
                L[packed(j, k)] = sum;
            }
            L[packed(j, j)] = Worker::exp(Real(0.5) * eta[packed(j, j)]);
        }
    }

    // Leaves u = T⁻ᵀ v and w = D u.
    TC_INLINE V quadratic_form() {
        V total{};
        for (int64_t k = K - 1; k >= 0; --k) {
            V sum = v[k];
            for (int64_t j = k + 1; j < K; ++j) sum += eta[packed(j, k)] * u[j];
            const V scaled = sum * Worker::exp(eta[packed(k, k)]);
            u[k] = sum, w[k] = scaled, total += sum * scaled;
        }
        return total;
    }

    // Leaves u = T v and w = D⁻¹ u.
    TC_INLINE V log_density() {
        V total = V{} + Real(K * 1.8378770664093454836);
        for (int64_t j = 0; j < K; ++j) {
            V sum = v[j];
            for (int64_t k = 0; k < j; ++k) sum -= eta[packed(j, k)] * v[k];
            const V log_d = eta[packed(j, j)], scaled = sum * Worker::exp(-log_d);
            u[j] = sum, w[j] = scaled, total += log_d + sum * scaled;
        }
        return Real(-0.5) * total;
    }

    TC_INLINE void forward() {
        predict();
        if (job.kind != stack)
            return worker.store(job.result, 1, 0, job.kind == quadratic ? quadratic_form() : log_density());
        fill_factor();
        for (int64_t j = 0; j < K; ++j)
            for (int64_t k = 0; k < K; ++k) worker.store(job.result, K * K, j * K + k, k <= j ? L[packed(j, k)] : V{});
    }

    // Row j of `pull` holds the gradient in row j of L until that has been passed up, and then the gradient in η.
    TC_INLINE void pull_factor() {
        fill_factor();
        for (int64_t j = 0; j < K; ++j)
            for (int64_t k = 0; k <= j; ++k) pull[packed(j, k)] = worker.load(job.result, K * K, j * K + k);
        for (int64_t j = K - 1; j >= 0; --j) {
            pull[packed(j, j)] *= Real(0.5) * L[packed(j, j)];
            for (int64_t m = j - 1; m >= 0; --m) {
                V sum{};
                for (int64_t k = 0; k <= m; ++k) {
                    const V gradient = pull[packed(j, k)];
                    sum += gradient * L[packed(m, k)];
                    pull[packed(m, k)] += gradient * eta[packed(j, m)];
                }
                pull[packed(j, m)] = sum;
            }
        }
    }

    TC_INLINE void pull_quadratic() {
        quadratic_form();
        const V cotangent = worker.load(job.result, 1, 0);
        for (int64_t j = 0; j < K; ++j) {
            V sum = Real(2) * cotangent * w[j];
            pull[packed(j, j)] = Real(0.5) * sum * u[j];
            for (int64_t k = 0; k < j; ++k) sum += eta[packed(j, k)] * w[k], pull[packed(j, k)] = u[j] * w[k];
            w[j] = sum;
            if (job.vectors_grad) worker.store(job.vectors_grad, K, j, sum);
        }
    }

    TC_INLINE void pull_density() {
        log_density();
        const V cotangent = worker.load(job.result, 1, 0);
        for (int64_t k = K - 1; k >= 0; --k) {
            w[k] *= cotangent;
            pull[packed(k, k)] = Real(0.5) * (w[k] * u[k] - cotangent);
            V sum = -w[k];
            for (int64_t j = k + 1; j < K; ++j) sum += eta[packed(j, k)] * w[j], pull[packed(j, k)] = w[j] * v[k];
            if (job.vectors_grad) worker.store(job.vectors_grad, K, k, sum);
        }
    }

    // Adds to coef_grad. A predictor that is clamped passes its gradient to that bound.
    TC_INLINE void adjoint() {
        predict();
        job.kind == stack ? pull_factor() : job.kind == quadratic ? pull_quadratic() : pull_density();
        for (int64_t m = 0; m < entries; ++m) {
            const int64_t first = m * (3 + P);
            const V gradient = worker.where_equal(raw[m], eta[m], pull[m]), clamped = pull[m] - gradient;
            coef_grad[first] += gradient;
            for (int64_t p = 0; p < P; ++p) coef_grad[first + 1 + p] += gradient * a[p];
            for (int64_t end = 0; end < 2; ++end)
                coef_grad[first + 1 + P + end] += worker.where_equal(eta[m], V{} + bounds[2 * m + end], clamped);
            pull[m] = gradient;
        }
        if (!job.covariates_grad) return;
        for (int64_t p = 0; p < P; ++p) {
            V sum{};
            for (int64_t m = 0; m < entries; ++m) sum += coef[m * (1 + P) + 1 + p] * pull[m];
            worker.store(job.covariates_grad, P, p, sum);
        }
    }
};

}  // namespace torchcal::factors
