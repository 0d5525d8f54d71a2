// The arithmetic of the voxel operators. torchcal/ops/voxel.py defines the layouts.
#pragma once
#include <cmath>

#include "shared.h"

namespace torchcal::voxel {

struct Job {
    double* grid;           // (depth, size, size / 2 + 1, channels)
    void *values, *weights;  // (particles, 2 reach + 1, reach + 1), complex and real
    const double* planes;   // (particles, 2, 3)
    const double *data, *density;  // (particles, bands, columns)
    const int64_t* band_of;        // by squared radius
    int64_t particles, reach, size, first, depth, radii, bands, data_columns, density_columns, is_double;

    TC_INLINE int64_t channels() const { return 2 * data_columns + density_columns; }
    TC_INLINE int64_t pixels() const { return (2 * reach + 1) * (reach + 1); }

    // The channels of the voxel at frequency (x, y, z), or null if the grid does not hold it.
    TC_INLINE double* voxel(int64_t x, int64_t y, int64_t z, int64_t& band) const {
        const int64_t row = y + size / 2, plane = z + size / 2 - first, square = x * x + y * y + z * z;
        if (x < 0 || x > size / 2 || row < 0 || row >= size || plane < 0 || plane >= depth || square >= radii)
            return nullptr;
        band = band_of[square];
        return grid + ((plane * size + row) * (size / 2 + 1) + x) * channels();
    }
};

// Calls visit(dx, dy, dz, share) for the corners of a cell, for a point at these fractions of its edges.
template <class Visit>
TC_INLINE void trilinear(double fx, double fy, double fz, Visit visit) {
    const auto row = [&](int dy, int dz, double share) { visit(0, dy, dz, share * (1 - fx)), visit(1, dy, dz, share * fx); };
    row(0, 0, (1 - fy) * (1 - fz)), row(1, 0, fy * (1 - fz)), row(0, 1, (1 - fy) * fz), row(1, 1, fy * fz);
}

struct Pixel {
    int64_t particle, ky, kx;

    TC_INLINE int64_t index(const Job& job) const { return particle * job.pixels() + (ky + job.reach) * (job.reach + 1) + kx; }
    static TC_INLINE Pixel at(const Job& job, int64_t n) {
        return {n / job.pixels(), n % job.pixels() / (job.reach + 1) - job.reach, n % (job.reach + 1)};
    }
};

// Calls visit(channels, table row, share, sign) for each voxel that a pixel (sign 1) or its Friedel mate (-1) reaches.
template <class Visit>
TC_INLINE void stencil(const Job& job, Pixel pixel, Visit visit) {
    const double *axes = job.planes + 6 * pixel.particle, kx = pixel.kx, ky = pixel.ky;
    const double x = kx * axes[0] + ky * axes[3], y = kx * axes[1] + ky * axes[4], z = kx * axes[2] + ky * axes[5];
    if (x * x + y * y + z * z > 4.0 * (job.size + 2) * (job.size + 2)) return;
    // The one with x ≥ 0 first. The other reaches the plane x = 0 at most.
    for (int sign = x < 0 ? -1 : 1, turn = 0; turn < 2 && sign * x > -1; sign = -sign, ++turn) {
        const double x0 = floor(sign * x), y0 = floor(sign * y), z0 = floor(sign * z);
        const int64_t i = int64_t(x0), j = int64_t(y0), k = int64_t(z0), row = pixel.particle * job.bands;
        const double fx = sign * x - x0, fy = sign * y - y0, fz = sign * z - z0;
        const auto farther = [](int64_t low) { return low < 0 ? low * low : (low + 1) * (low + 1); };
        int64_t band = 0;
        double* first = job.voxel(i, j, k, band);
        // Nearly every cell is held whole, and its corners need no checks.
        if (job.bands == 1 && first && job.voxel(i + 1, j + 1, k + 1, band) && farther(i) + farther(j) + farther(k) < job.radii) {
            const int64_t along_x = job.channels(), along_y = along_x * (job.size / 2 + 1), along_z = along_y * job.size;
            trilinear(fx, fy, fz, [&](int dx, int dy, int dz, double share) {
                visit(first + dx * along_x + dy * along_y + dz * along_z, row, share, sign);
            });
        } else {
            trilinear(fx, fy, fz, [&](int dx, int dy, int dz, double share) {
                if (double* voxel = job.voxel(i + dx, j + dy, k + dz, band)) visit(voxel, row + band, share, sign);
            });
        }
    }
}

template <class Real>
TC_INLINE void gather_pixel(const Job& job, Pixel pixel) {
    double re = 0, im = 0, weight = 0;
    stencil(job, pixel, [&](const double* voxel, int64_t row, double share, int sign) {
        for (int64_t c = 0; c < job.data_columns; ++c) {
            const double factor = share * job.data[row * job.data_columns + c];
            re += factor * voxel[c], im += sign * factor * voxel[job.data_columns + c];
        }
        for (int64_t c = 0; c < job.density_columns; ++c)
            weight += share * job.density[row * job.density_columns + c] * voxel[2 * job.data_columns + c];
    });
    static_cast<Complex<Real>*>(job.values)[pixel.index(job)] = {Real(re), Real(im)};
    static_cast<Real*>(job.weights)[pixel.index(job)] = Real(weight);
}

constexpr int most_terms = 12;

struct SolveJob {
    const double* moments;      // (voxels, channels)
    Complex<float>* solution;   // (systems, 1 + kept, stride), of which the first `voxels` are written
    float* weight;              // (systems, stride)
    int64_t voxels, stride, systems, terms, kept;
    double ridge;
};

// A x = b by A = L D Lᵀ. A slope that the earlier terms already explain is left at zero.
template <int fixed_terms = 0>
TC_INLINE void solve_voxel(const SolveJob& job, int64_t voxel, int64_t system) {
    constexpr int room = fixed_terms ? fixed_terms : most_terms;
    const int terms = fixed_terms ? fixed_terms : int(job.terms), packed = terms * (terms + 1) / 2;
    const double* channels = job.moments + voxel * job.systems * (2 * terms + packed);
    const double *re = channels + system * terms, *im = re + job.systems * terms;
    const double* a = channels + 2 * job.systems * terms + system * packed;
    Complex<float>* out = job.solution + system * (1 + job.kept) * job.stride + voxel;
    job.weight[system * job.stride + voxel] = float(a[0]);
    if (!(a[0] > 0)) {
        for (int q = 0; q <= job.kept; ++q) out[q * job.stride] = {0, 0};
        return;
    }
    double lower[room][room], inverse[room];
    Complex<double> x[room];
    for (int q = 0; q < terms; ++q) {
        const double* row = a + q * (q + 1) / 2;
        const double diagonal = row[q] + (q ? job.ridge * a[0] : 0);
        double pivot = diagonal, unscaled[room];
        x[q] = {re[q], im[q]};
        for (int r = 0; r < q; ++r) {
            unscaled[r] = row[r];
            for (int s = 0; s < r; ++s) unscaled[r] -= unscaled[s] * lower[r][s];
            lower[q][r] = unscaled[r] * inverse[r];
            pivot -= unscaled[r] * lower[q][r];
            x[q] = x[q] - scaled(x[r], lower[q][r]);
        }
        inverse[q] = pivot > 1e-10 * diagonal ? 1 / pivot : 0;
    }
    out[0] = {float(re[0] * inverse[0]), float(im[0] * inverse[0])};
    for (int q = terms - 1; q >= 0; --q) {
        x[q] = scaled(x[q], inverse[q]);
        for (int r = q + 1; r < terms; ++r) x[q] = x[q] - scaled(x[r], lower[r][q]);
        if (q < job.kept) out[(1 + q) * job.stride] = {float(x[q].re), float(x[q].im)};
    }
}

bool insert(const Job& job);
bool gather(const Job& job);
bool solve(const SolveJob& job);

}  // namespace torchcal::voxel
