// The coupled radial equations and their adjoint. torchcal/ops/coupled.py states the mathematics.
#pragma once
#include "shared.h"

namespace torchcal::coupled {

// Mirrors _Job in torchcal/ops/coupled.py. All arrays are contiguous.
struct Job {
    const Complex<double>* forms;   // (rows, points, terms)
    const Complex<double>* slopes;  // (rows, points, terms)
    const Complex<double>* outer;   // (rows, blocks, channels, channels), of which the lower triangle is read
    const Complex<double>* source;  // (rows, blocks, channels)
    const double* couplings;        // (blocks, terms, channels, channels), symmetric
    const double* start;            // (blocks, channels)
    const int64_t* sizes;           // (blocks): the channels in use. The others have no couplings and no source
    const Complex<double>* cotangent;  // (rows, blocks, channels), for the adjoint
    Complex<double>* wave;             // (rows, blocks, channels), zeroed: the result, or the gradient in the source
    Complex<double>* forms_grad;       // (rows, points, terms), zeroed
    Complex<double>* slopes_grad;      // (rows, points, terms), zeroed
    int64_t rows, points, terms, blocks, channels;
};

// With a cotangent this is the adjoint, and without one the solution.
bool solve(const Job& job);

}  // namespace torchcal::coupled
