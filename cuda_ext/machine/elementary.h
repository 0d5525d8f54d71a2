// exp and log without branches or tables, so that one source serves a scalar and a vector of lanes.
// The C library's take one lane at a time, and would cost more than all the rest of a typical step.
#pragma once
#include <cmath>
#include <cstring>

#include "shared.h"

namespace torchcal::machine {

template <class V>
struct BitsOf {
    typedef uint64_t type __attribute__((vector_size(sizeof(V))));
};
template <>
struct BitsOf<double> {
    using type = uint64_t;
};

template <class To, class From>
TC_INLINE To reinterpreted(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class V>
TC_INLINE V filled(double value) { return value - V{}; }

// Adding this to a small number rounds it to an integer, which is then in the lowest bits.
constexpr double rounder = 0x1.8p52;
// ln 2 in two parts. The first is short enough for its product with an exponent to be exact.
constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;

// 2ⁿ for an integer n of the normal range.
template <class V>
TC_INLINE V power_of_two(V n) {
    return reinterpreted<V>((reinterpreted<typename BitsOf<V>::type>(n + rounder) + 1023) << 52);
}

// eˣ = 2ⁿ eʳ with |r| ≤ ½ ln 2, where 14 terms of the series reach the last digit.
template <class V>
TC_INLINE V exponential(V x) {
    x = x > 710.0 ? filled<V>(710) : x;
    x = x < -750.0 ? filled<V>(-750) : x;
    const V n = (x * 0x1.71547652b82fep0 + rounder) - rounder;
    const V r = (x - n * ln2_high) - n * ln2_low;
    V sum = filled<V>(1.0 / 6227020800);
    double factorial = 6227020800;
    for (int k = 13; k > 0; --k) factorial /= k, sum = sum * r + 1 / factorial;
    const V half = (n * 0.5 + rounder) - rounder;
    return sum * power_of_two(half) * power_of_two(n - half);
}

// ln x = n ln 2 + 2 artanh s, where x = 2ⁿ m with m within √2 of 1, and s = (m − 1)/(m + 1).
template <class V>
TC_INLINE V logarithm(V x) {
    using Bits = typename BitsOf<V>::type;
    const V normal = x < 0x1p-1022 ? x * 0x1p54 : x;
    const Bits exponent = (reinterpreted<Bits>(normal) + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd)) >> 52;
    const V m = reinterpreted<V>(reinterpreted<Bits>(normal) - ((exponent - 1023) << 52));
    V n = reinterpreted<V>(exponent + 0x4330000000000000) - (0x1p52 + 1023);
    n = x < 0x1p-1022 ? n - 54 : n;
    const V s = (m - 1) / (m + 1), square = s * s;
    V sum = filled<V>(2.0 / 21);
    for (int k = 19; k > 1; k -= 2) sum = sum * square + 2.0 / k;
    V result = n * ln2_high + (2 * s + (s * square * sum + n * ln2_low));
    result = x < HUGE_VAL ? result : x;
    result = x == 0.0 ? filled<V>(-HUGE_VAL) : result;
    return x < 0.0 ? filled<V>(NAN) : result;
}

}  // namespace torchcal::machine
