// The terms of the usual optical potential at one radius. torchcal/ops/woods_saxon.py states the formulas.
#pragma once
#include "machine/elementary.h"
#include "shared.h"

namespace torchcal::woods_saxon {

// Mirrors _Job in torchcal/ops/woods_saxon.py. All arrays are contiguous.
struct Job {
    void* numbers;       // (rows, terms, 3) real
    void* central;       // (rows, points) complex: the result, or for the adjoint its cotangent
    void* spin_orbit;    // likewise
    void* numbers_grad;  // (rows, terms, 3) real
    int64_t rows, points, is_double;
};

bool forward(const Job& job);
bool adjoint(const Job& job);

// Each shape has a real term and then an imaginary one, but for the last.
enum Shape { volume, surface, thomas, coulomb };
constexpr int terms = 7;

TC_INLINE Shape shape_of(int term) { return Shape(term / 2); }

// The term's part of the potential at the first radius. That at the next is two numbers further on.
template <class Real>
TC_INLINE Real* part_of(const Job& job, int64_t row, int term) {
    return static_cast<Real*>(shape_of(term) == thomas ? job.spin_orbit : job.central) + 2 * row * job.points + term % 2;
}

// A term's value, and its derivative in each of its three numbers.
struct Value {
    double value, slopes[3];
};

TC_INLINE Value sphere(double charge, double radius, double energy, double r) {
    const double inverse = 1 / radius, square = r * r * inverse * inverse;
    const double shape = r < radius ? (3 - square) * inverse / 2 : 1 / r;
    const double slope = r < radius ? 1.5 * (square - 1) * inverse * inverse : 0;
    return {charge * shape - energy, {shape, charge * slope, -1}};
}

TC_INLINE Value well(Shape shape, double depth, double radius, double diffuseness, double r) {
    const double inverse = 1 / diffuseness, x = (r - radius) * inverse;
    const double f = 1 / (1 + machine::exponential(x)), peak = f * (1 - f);
    const double height = shape == thomas ? -2 * inverse / r : -4;
    const double form = shape == volume ? -f : height * peak;
    const double in_x = shape == volume ? peak : form * (2 * f - 1);
    const double in_diffuseness = in_x * x + (shape == thomas ? form : 0);
    return {depth * form, {form, -depth * inverse * in_x, -depth * inverse * in_diffuseness}};
}

TC_INLINE Value at(Shape shape, double first, double second, double third, double r) {
    return shape == coulomb ? sphere(first, second, third, r) : well(shape, first, second, third, r);
}

}  // namespace torchcal::woods_saxon
