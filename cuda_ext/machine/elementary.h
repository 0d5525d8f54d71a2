// exp and log without branches or tables, so that a loop over lanes becomes vector instructions.
// The C library's take one lane at a time, and would cost more than all the rest of a typical step.
#pragma once
#include <cmath>
#include <cstring>

#include "shared.h"

namespace torchcal::machine {

template <class To, class From>
TC_INLINE To reinterpreted(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Adding this to a small number rounds it to an integer, which is then in the lowest bits.
constexpr double rounder = 0x1.8p52;
// ln 2 in two parts. The first is short enough for its product with an exponent to be exact.
constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;

// 2ⁿ for an integer n of the normal range.
TC_INLINE double power_of_two(double n) {
    return reinterpreted<double>((reinterpreted<uint64_t>(n + rounder) + 1023) << 52);
}

// eˣ = 2ⁿ eʳ with |r| ≤ ½ ln 2, where 14 terms of the series reach the last digit.
TC_INLINE double exponential(double x) {
    x = x > 710 ? 710 : x;
    x = x < -750 ? -750 : x;
    const double n = (x * 0x1.71547652b82fep0 + rounder) - rounder;
    const double r = (x - n * ln2_high) - n * ln2_low;
    double factorial = 6227020800, sum = 1 / factorial;
    for (int k = 13; k > 0; --k) factorial /= k, sum = sum * r + 1 / factorial;
    const double half = (n * 0.5 + rounder) - rounder;
    return sum * power_of_two(half) * power_of_two(n - half);
}

// ln x = n ln 2 + 2 artanh s, where x = 2ⁿ m with m within √2 of 1, and s = (m − 1)/(m + 1).
TC_INLINE double logarithm(double x) {
    const bool is_subnormal = x < 0x1p-1022;
    const auto bits = reinterpreted<uint64_t>(x * (is_subnormal ? 0x1p54 : 1));
    const uint64_t exponent = (bits + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd)) >> 52;
    const double m = reinterpreted<double>(bits - ((exponent - 1023) << 52));
    const double n = reinterpreted<double>(exponent + 0x4330000000000000) - (0x1p52 + (is_subnormal ? 1077 : 1023));
    const double s = (m - 1) / (m + 1), square = s * s;
    double sum = 2.0 / 21;
    for (int k = 19; k > 1; k -= 2) sum = sum * square + 2.0 / k;
    double result = n * ln2_high + (2 * s + (s * square * sum + n * ln2_low));
    result = x < HUGE_VAL ? result : x;
    result = x == 0 ? -HUGE_VAL : result;
    return x < 0 ? NAN : result;
}

// The second term makes up for the rounding of 1 + x.
TC_INLINE double logarithm_of_one_plus(double x) {
    const double sum = 1 + x;
    const double lost = (x - (sum - 1)) / sum;
    return logarithm(sum) + (lost == lost ? lost : 0);
}

// The last two take one lane at a time.

TC_INLINE double log_gamma(double x) {
#ifdef __CUDACC__
    return ::lgamma(x);
#else
    int sign;  // which lgamma would write to a variable that all threads share
    return ::lgamma_r(x, &sign);
#endif
}

// By reflection to x > 0, by ψ(x) = ψ(x + 1) − 1/x to x ≥ 10, and there by the asymptotic series.
TC_INLINE double digamma(double x) {
    constexpr double pi = 3.141592653589793;
    double result = 0;
    if (x < 0) {
        const double fraction = x - ::floor(x);
        if (fraction == 0) return NAN;
        result = -pi / ::tan(pi * fraction);
        x = 1 - x;
    }
    for (; x < 10; x += 1) result -= 1 / x;
    const double coefficients[] = {1.0 / 12, -691.0 / 32760, 1.0 / 132, -1.0 / 240, 1.0 / 252, -1.0 / 120, 1.0 / 12};
    const double inverse = 1 / x;
    double series = 0;
    for (const double coefficient : coefficients) series = (series + coefficient) * (inverse * inverse);
    return result + ::log(x) - inverse / 2 - series;
}

}  // namespace torchcal::machine
