// Small complex symmetric matrices, a different one in each lane of the vector V.
#pragma once
#include <algorithm>
#include <cstring>
#include <new>

#include "shared.h"

namespace torchcal::coupled {

// Zeroed storage. The standard allocator does not know the alignment of vectors beyond the baseline instruction set.
template <class T>
class Aligned {
    static constexpr std::align_val_t alignment{64};
    T* data;

   public:
    explicit Aligned(int64_t count) : data(static_cast<T*>(::operator new(count * sizeof(T), alignment))) {
        std::memset(static_cast<void*>(data), 0, count * sizeof(T));
    }
    Aligned(const Aligned&) = delete;
    ~Aligned() { ::operator delete(data, alignment); }
    TC_INLINE T& operator[](int64_t i) const { return data[i]; }
};

// A packed matrix holds its lower triangle, row after row.
TC_INLINE int64_t triangle(int64_t n) { return n * (n + 1) / 2; }

// sum += a b, as four fused operations
template <class V>
TC_INLINE void add_product(Complex<V>& sum, const Complex<V>& a, const Complex<V>& b) {
    sum.re += a.re * b.re, sum.im += a.re * b.im;
    sum.re -= a.im * b.im, sum.im += a.im * b.re;
}

// emit(i, j, (a b)_ij) once for each j <= i. a and b are whole matrices that commute, so the product is symmetric.
// Four entries at a time halve the loads.
template <class V, class Emit>
TC_INLINE void commuting_product(const Complex<V>* a, const Complex<V>* b, int64_t n, Emit emit) {
    for (int64_t i = 0; i < n; i += 2) {
        const int64_t next_i = std::min(i + 1, n - 1);
        for (int64_t j = 0; j <= i; j += 2) {
            const int64_t next_j = std::min(j + 1, n - 1);
            Complex<V> upper_left{}, upper_right{}, lower_left{}, lower_right{};
            for (int64_t k = 0; k < n; ++k) {
                const Complex<V> upper = a[i * n + k], lower = a[next_i * n + k];
                const Complex<V> left = b[j * n + k], right = b[next_j * n + k];
                add_product(upper_left, upper, left), add_product(upper_right, upper, right);
                add_product(lower_left, lower, left), add_product(lower_right, lower, right);
            }
            emit(i, j, upper_left);
            if (j < i) emit(i, next_j, upper_right);
            if (next_i > i) emit(next_i, j, lower_left), emit(next_i, next_j, lower_right);
        }
    }
}

// Replaces a packed matrix by minus its inverse, with Goodnight's sweep operator. `column` is room for n entries.
// Lanes cannot exchange different rows, so there is no pivoting. Absorption keeps the pivots from zero; without it a
// wave's node must fall within 1e-8 of a step from a radius to cost half the digits.
template <class V>
TC_INLINE void sweep(Complex<V>* packed, Complex<V>* column, int64_t n) {
    for (int64_t k = 0; k < n; ++k) {
        const auto entry = [&](int64_t i) -> Complex<V>& { return packed[i < k ? triangle(k) + i : triangle(i) + k]; };
        for (int64_t i = 0; i < n; ++i) column[i] = entry(i);
        const Complex<V> inverse = reciprocal(column[k]), negated = scaled(inverse, -1.0);
        for (int64_t i = 0; i < n; ++i) {
            if (i == k) continue;
            const Complex<V> factor = column[i] * negated;
            Complex<V>* row = packed + triangle(i);
            for (int64_t j = 0; j <= i; ++j) add_product(row[j], factor, column[j]);
            entry(i) = scaled(factor, -1.0);
        }
        entry(k) = negated;
    }
}

// out = −packed in, for two vectors at once
template <class V>
TC_INLINE void apply_negated(const Complex<V>* packed, const Complex<V>* in, Complex<V>* out, int64_t n) {
    for (int64_t i = 0; i < n; ++i) {
        const Complex<V> first = in[2 * i], second = in[2 * i + 1];
        Complex<V> first_sum = packed[triangle(i) + i] * first, second_sum = packed[triangle(i) + i] * second;
        for (int64_t j = 0; j < i; ++j) {
            const Complex<V> entry = packed[triangle(i) + j];
            add_product(first_sum, entry, in[2 * j]), add_product(second_sum, entry, in[2 * j + 1]);
            add_product(out[2 * j], entry, first), add_product(out[2 * j + 1], entry, second);
        }
        out[2 * i] = first_sum, out[2 * i + 1] = second_sum;
    }
    for (int64_t i = 0; i < 2 * n; ++i) out[i] = scaled(out[i], -1.0);
}

}  // namespace torchcal::coupled
