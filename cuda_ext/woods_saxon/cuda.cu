// A thread takes one radius of a row, or in the adjoint one term.
#include "launch.h"
#include "terms.h"

namespace torchcal::woods_saxon {
namespace {

template <class Real>
__device__ Value term_at(const Job& job, int64_t row, int term, int64_t i) {
    const Real* numbers = static_cast<const Real*>(job.numbers) + 3 * (row * terms + term);
    return at(shape_of(term), numbers[0], numbers[1], numbers[2], double(i + 1));
}

template <class Real>
__global__ void forward_kernel(Job job) {
    const int64_t n = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, row = n / job.points, i = n % job.points;
    if (row >= job.rows) return;
    static_cast<Complex<Real>*>(job.central)[n] = static_cast<Complex<Real>*>(job.spin_orbit)[n] = {};
    for (int term = 0; term < terms; ++term) part_of<Real>(job, row, term)[2 * i] += term_at<Real>(job, row, term, i).value;
}

template <class Real>
__global__ void adjoint_kernel(Job job) {
    const int64_t n = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, row = n / terms;
    if (row >= job.rows) return;
    const int term = n % terms;
    double sums[3] = {};
    for (int64_t i = 0; i < job.points; ++i) {
        const Value found = term_at<Real>(job, row, term, i);
        for (int k = 0; k < 3; ++k) sums[k] += part_of<Real>(job, row, term)[2 * i] * found.slopes[k];
    }
    for (int k = 0; k < 3; ++k) static_cast<Real*>(job.numbers_grad)[3 * n + k] = sums[k];
}

constexpr unsigned threads = 64;

}  // namespace

TC_EXPORT const char* woods_saxon_forward(const Job* job, int device, void* stream) {
    const auto kernel = job->is_double ? forward_kernel<double> : forward_kernel<float>;
    return launch(kernel, (job->rows * job->points + threads - 1) / threads, threads, device, stream, *job);
}

TC_EXPORT const char* woods_saxon_adjoint(const Job* job, int device, void* stream) {
    const auto kernel = job->is_double ? adjoint_kernel<double> : adjoint_kernel<float>;
    return launch(kernel, (job->rows * terms + threads - 1) / threads, threads, device, stream, *job);
}

}  // namespace torchcal::woods_saxon
