// Cholesky factors of many matrices of one size. See torchcal/ops/cholesky.py.
#pragma once
#include <cstdint>

namespace torchcal::cholesky {

struct Job {
    const double* matrices;  // (count, size, size), of which the lower triangles are read
    double* factors;         // likewise, with zeros above the diagonal
    int64_t count, size;
};

bool factor(const Job& job);

}  // namespace torchcal::cholesky
