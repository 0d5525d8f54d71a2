// A thread owns a tile of voxels, which stays in its cache while every particle's plane passes through it.
// So there are no atomics, and the sums do not depend on the number of threads.
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "dispatch.h"
#include "moments.h"

namespace torchcal::voxel {
namespace {

struct Point {
    double at[3];

    TC_INLINE double dot(const Point& b) const { return at[0] * b.at[0] + at[1] * b.at[1] + at[2] * b.at[2]; }
    TC_INLINE Point cross(const Point& b) const {
        return {at[1] * b.at[2] - at[2] * b.at[1], at[2] * b.at[0] - at[0] * b.at[2], at[0] * b.at[1] - at[1] * b.at[0]};
    }
    // The largest dot product with a point of the cube [-1, 1]³.
    TC_INLINE double extent() const { return std::abs(at[0]) + std::abs(at[1]) + std::abs(at[2]); }
};

struct Plane {
    Point normal, to_kx, to_ky, per_kx;  // ky = to_ky · p, and per_kx holds the reciprocals of the first axis

    explicit Plane(const double* axes) {
        const Point u{axes[0], axes[1], axes[2]}, v{axes[3], axes[4], axes[5]};
        normal = u.cross(v), to_kx = v.cross(normal), to_ky = normal.cross(u);
        for (int i = 0; i < 3; ++i) {
            to_kx.at[i] /= normal.dot(normal), to_ky.at[i] /= normal.dot(normal);
            per_kx.at[i] = 1 / (std::abs(u.at[i]) > 1e-12 ? u.at[i] : 1e-12);
        }
    }
};

// A copy of a table in which each row is whole cache lines, so that it is read in aligned vectors to its end.
struct Table {
    struct alignas(64) Line {
        double at[8];
    };
    std::vector<Line> lines;

    Table(const double* table, int64_t rows, int64_t columns) : lines(1 + rows * stride(columns) / 8) {
        for (int64_t row = 0; row < rows; ++row) std::copy_n(table + row * columns, columns, start() + row * stride(columns));
    }

    double* start() { return reinterpret_cast<double*>(lines.data()); }
    static TC_INLINE int64_t stride(int64_t columns) { return (columns + 7) & ~int64_t(7); }
};

struct Tiling {
    Job job;  // whose tables are Tables
    std::vector<Plane> planes;
    mutable std::atomic<int64_t> next;
};

// What one particle adds to a voxel: the multiples (re, im, weight) of a row of each table.
struct Entry {
    double factor[3];
    int64_t row;
};

// Each channel is loaded and stored once for all the entries.
template <int bytes, int count>
TC_INLINE void add_entries(const Job& job, double* voxel, const Entry* entries) {
    using V = typename Vector<double, bytes>::type;
    constexpr int width = bytes / sizeof(double);
    for (int part = 0; part < 3; ++part) {
        const int64_t columns = part < 2 ? job.data_columns : job.density_columns;
        double *to = voxel + part * job.data_columns, factors[count];
        const V* rows[count];
        for (int e = 0; e < count; ++e) {
            rows[e] = reinterpret_cast<const V*>((part < 2 ? job.data : job.density) + entries[e].row * Table::stride(columns));
            factors[e] = entries[e].factor[part];
        }
        const auto added = [&](V sum, int64_t n) {
            for (int e = 0; e < count; ++e) sum += rows[e][n] * factors[e];
            return sum;
        };
        int64_t n = 0;
        for (V sum; n < columns / width; ++n, to += width) {
            __builtin_memcpy(&sum, to, bytes);
            sum = added(sum, n);
            __builtin_memcpy(to, &sum, bytes);
        }
        if (const int rest = columns % width) {
            const V sum = added(V{}, n);
            for (int lane = 0; lane < width - 1; ++lane)
                if (lane < rest) to[lane] += sum[lane];
        }
    }
}

typedef double Four __attribute__((vector_size(32), aligned(8)));  // (re, im, weight) or (x, y, z)

struct Spot {
    int kx, ky;
};
constexpr int spots_at_once = 12;  // few rows in a tile are longer, so their lengths cost no mispredicted branch

// One particle's pixels on the whole plane: the stored one at k, the conjugate of that at -k, or on the axis both.
template <class Real>
struct Image {
    const int64_t width, origin;
    const Complex<Real>* values;
    const Real* weights;

    TC_INLINE Image(const Job& job, int64_t particle)
        : width(job.reach + 1), origin(particle * job.pixels() + job.reach * width),
          values(static_cast<const Complex<Real>*>(job.values) + origin), weights(static_cast<const Real*>(job.weights) + origin) {}

    TC_INLINE Four at(Spot k) const {
        const int64_t n = k.ky * width + k.kx;
        const auto direct = [&] { return Four{values[n].re, values[n].im, weights[n]}; };
        const auto mate = [&] { return Four{values[-n].re, -values[-n].im, weights[-n]}; };
        return k.kx > 0 ? direct() : k.kx < 0 ? mate() : direct() + mate();
    }

    TC_INLINE void prefetch(Spot k) const {
        const int64_t n = (k.kx < 0 ? -1 : 1) * (k.ky * width + k.kx);
        __builtin_prefetch(values + n), __builtin_prefetch(weights + n);
    }
};

// The first and the last integer from `low` to `high`.
TC_INLINE std::pair<int, int> integers(double low, double high) { return {int(std::ceil(low)), int(std::floor(high))}; }

// A particle's pixels are first summed per voxel, so that its long table rows are added about 3 times a pixel, not 8.
// Those sums then wait until their voxel has `queue` of them. A `queue` of 0 is for rows of one number, which scale the
// pixels instead, so that the sums run over all particles.
template <class Real, int bytes, int edge, int queue>
struct Tile {
    static constexpr int side = edge + 2;  // with a rim, which is written and never read
    static constexpr int words = (side * side * side + 63) / 64, voxels = 64 * words;
    static constexpr double span = side - 1, half = span / 2;

    struct alignas(32) Cell {
        double sum[4];
    } cells[voxels];
    Entry waiting[queue > 1 ? voxels : 1][std::max(queue, 1)];
    double* target[voxels];
    int64_t band[voxels], usual_band;
    uint8_t touched[voxels], queued[voxels];
    uint64_t owned[words];
    Point corner, centre;

    TC_INLINE bool move_to(const Job& job, int64_t x0, int64_t y0, int64_t z0) {
        corner = {x0 - 1.0, y0 - 1.0, z0 - 1.0}, centre = {x0 - 1 + half, y0 - 1 + half, z0 - 1 + half};
        std::fill_n(owned, words, 0), std::fill_n(cells, voxels, Cell{});
        for (int z = 0; z < edge; ++z)
            for (int y = 0; y < edge; ++y)
                for (int x = 0; x < edge; ++x) {
                    const int n = ((z + 1) * side + y + 1) * side + x + 1;
                    if (!(target[n] = job.voxel(x0 + x, y0 + y, z0 + z, band[n]))) continue;
                    owned[n / 64] |= uint64_t(1) << n % 64, usual_band = band[n];
                }
        return std::any_of(owned, owned + words, [](uint64_t word) { return word != 0; });
    }

    TC_INLINE bool meets(const Plane& plane) const { return std::abs(plane.normal.dot(centre)) < half * plane.normal.extent(); }

    // Lists the particle's pixels in the tile from `spot` on, returns the end, and asks for them and for the table rows.
    TC_INLINE Spot* locate(const Job& job, int64_t particle, const Plane& plane, Spot* spot) const {
        const double reach = job.reach, *axes = job.planes + 6 * particle;
        const double middle = plane.to_ky.dot(centre), range = half * plane.to_ky.extent();
        const auto [first_ky, last_ky] = integers(std::clamp(middle - range, -reach, reach + 1), std::clamp(middle + range, -reach - 1, reach));
        const Image<Real> image(job, particle);
        for (int ky = first_ky; ky <= last_ky; ++ky) {
            double low = -reach, high = reach;
            for (int i = 0; i < 3; ++i) {
                const double start = ky * axes[3 + i] - corner.at[i];
                const double enter = -start * plane.per_kx.at[i], leave = (span - start) * plane.per_kx.at[i];
                low = std::max(low, std::min(enter, leave)), high = std::min(high, std::max(enter, leave));
            }
            if (low > high) continue;
            const auto [first, last] = integers(low, high);
            image.prefetch({first, ky}), image.prefetch({last, ky});
            int i = 0;
            do {
                for (int j = i; j < i + spots_at_once; ++j) spot[j] = {first + j, ky};
            } while (first + (i += spots_at_once) <= last);
            spot += last + 1 - first;
        }
        const int64_t row = particle * job.bands + usual_band;
        for (int64_t c = 0; c < job.data_columns; c += 8) __builtin_prefetch(job.data + row * Table::stride(job.data_columns) + c);
        for (int64_t c = 0; c < job.density_columns; c += 8) __builtin_prefetch(job.density + row * Table::stride(job.density_columns) + c);
        return spot;
    }

    TC_INLINE void add(const Job& job, int64_t particle, const Spot* spot, const Spot* end) {
        const double* axes = job.planes + 6 * particle;
        const Four u{axes[0], axes[1], axes[2]}, v{axes[3], axes[4], axes[5]}, from{corner.at[0], corner.at[1], corner.at[2]};
        const int64_t row = particle * Table::stride(1);
        const Four factor = queue ? Four{1, 1, 1} : Four{job.data[row], job.data[row], job.density[row]};
        const Image<Real> image(job, particle);
        for (; spot < end; ++spot) {
            const Four value = image.at(*spot);
            splat(queue ? value : factor * value, double(spot->ky) * v - from + double(spot->kx) * u);
        }
    }

    TC_INLINE void splat(Four value, Four at) {
        auto cell = __builtin_convertvector(at, Vector<int, 16>::type);
        for (int i = 0; i < 4; ++i) cell[i] = std::min(cell[i], edge);
        const Four fraction = at - __builtin_convertvector(cell, Four), right = value * fraction[0], left = value - right;
        const Four y = fraction[1] - Four{}, z = fraction[2] - Four{};
        const auto row = [&](int dy, int dz, Four share) {
            const int n = ((cell[2] + dz) * side + cell[1] + dy) * side + cell[0];
            *reinterpret_cast<Four*>(cells[n].sum) += left * share, *reinterpret_cast<Four*>(cells[n + 1].sum) += right * share;
            if (queue) __builtin_memset(touched + n, 1, 2);
        };
        row(0, 0, (1 - y) * (1 - z)), row(1, 0, y * (1 - z)), row(0, 1, (1 - y) * z), row(1, 1, y * z);
    }

    TC_INLINE void flush(const Job& job, int64_t particle) {
        if constexpr (queue > 0) {
            const int64_t first_row = particle * job.bands;
            int full[voxels], count = 0;
            for (int word = 0; word < words; ++word) {
                if (!owned[word]) continue;
                for (uint64_t bits = take_flags(touched + 64 * word) & owned[word]; bits; bits &= bits - 1) {
                    const int n = 64 * word + __builtin_ctzll(bits);
                    const Entry entry{{cells[n].sum[0], cells[n].sum[1], cells[n].sum[2]}, first_row + band[n]};
                    cells[n] = {};
                    if constexpr (queue == 1) {
                        add_entries<bytes, 1>(job, target[n], &entry);
                    } else {
                        const int place = queued[n];
                        waiting[n][place] = entry, queued[n] = (place + 1) % queue;
                        full[count] = n, count += place == queue - 1;
                    }
                }
            }
            for (int i = 0; i < count; ++i) add_entries<bytes, queue>(job, target[full[i]], waiting[full[i]]);
        }
    }

    TC_INLINE void finish(const Job& job) {
        for (int n = 0; n < voxels; queued[n++] = 0) {
            if constexpr (queue == 0) {
                if (owned[n / 64] >> n % 64 & 1)
                    for (int part = 0; part < 3; ++part) target[n][part] += cells[n].sum[part];
            } else if (queue > 1 && queued[n]) {
                std::fill(waiting[n] + queued[n], waiting[n] + queue, Entry{{}, waiting[n][0].row});
                add_entries<bytes, queue>(job, target[n], waiting[n]);
            }
        }
    }

    // Clears 64 bytes of 0 or 1, and returns them as bits. The product gathers the bytes of a little-endian word.
    static TC_INLINE uint64_t take_flags(uint8_t* flags) {
        uint64_t eight[8], bits = 0;
        __builtin_memcpy(eight, flags, 64), __builtin_memset(flags, 0, 64);
        for (int i = 0; i < 8; ++i) bits |= (eight[i] * 0x0102040810204080 >> 56) << 8 * i;
        return bits;
    }
};

template <class Real, int edge, int queue>
struct Insert {
    // Tiles near the origin meet more planes, so threads take them one at a time.
    template <int bytes>
    static TC_INLINE void run(const Tiling& tiling, int64_t, int64_t) {
        const Job job = tiling.job;
        const auto tile = std::make_unique<Tile<Real, bytes, edge, queue>>();
        const std::unique_ptr<Spot[]> spots(new Spot[2 * job.pixels() + spots_at_once]);
        std::vector<int64_t> met(job.particles);
        const int64_t along_x = (job.size / 2 + edge) / edge, along_y = (job.size + edge - 1) / edge;
        for (int64_t n, z; (z = (n = tiling.next++) / along_x / along_y * edge) < job.depth;) {
            const int64_t x = n % along_x * edge, y = n / along_x % along_y * edge;
            if (!tile->move_to(job, x, y - job.size / 2, z + job.first - job.size / 2)) continue;
            int64_t count = 0;
            for (int64_t particle = 0; particle < job.particles; ++particle)
                met[count] = particle, count += tile->meets(tiling.planes[particle]);
            // Pixels are scattered over a large batch. A particle's arrive from memory while the one before is flushed.
            for (int64_t i = 0; i < count; ++i) {
                const Spot* end = tile->locate(job, met[i], tiling.planes[met[i]], spots.get());
                if (i) tile->flush(job, met[i - 1]);
                tile->add(job, met[i], spots.get(), end);
            }
            if (count) tile->flush(job, met[count - 1]);
            tile->finish(job);
        }
    }
};

template <class Real>
bool insert_tiles(const Tiling& tiling) {
    const int64_t most_threads = 1024;
    const Job& job = tiling.job;
    if (job.bands == 1 && job.data_columns == 1 && job.density_columns == 1)
        return parallel_for<Insert<Real, 14, 0>>(tiling, most_threads, 1);
    return job.channels() > 12 ? parallel_for<Insert<Real, 8, 8>>(tiling, most_threads, 1)
                               : parallel_for<Insert<Real, 14, 1>>(tiling, most_threads, 1);
}

// The projections of one volume are the common case, which constant column counts make twice as fast.
template <class Real, bool one_volume>
struct Gather {
    template <int>
    static TC_INLINE void run(const Job& shared, int64_t begin, int64_t end) {
        Job job = shared;
        if (one_volume) job.data_columns = job.bands = 1, job.density_columns = 0;
        for (int64_t particle = begin; particle < end; ++particle)
            for (int64_t ky = -job.reach; ky <= job.reach; ++ky)
                for (int64_t kx = 0; kx <= job.reach; ++kx) gather_pixel<Real>(job, {particle, ky, kx});
    }
};

template <int fixed_terms>
struct Solve {
    // Runs of voxels keep the writes to each system's planes sequential. Reads then jump, so the next run is fetched ahead.
    template <int>
    static TC_INLINE void run(const SolveJob& job, int64_t begin, int64_t end) {
        const int64_t width = job.terms * (job.terms + 5) / 2, last = job.voxels * job.systems * width - 1;
        for (; begin < end; begin += 16) {
            int64_t ahead = (begin + 16) * job.systems * width;
            for (int64_t system = 0; system < job.systems; ++system)
                for (int64_t voxel = begin; voxel < std::min(end, begin + 16); ++voxel, ahead += width) {
                    for (int64_t c = 0; c < width; c += 8) __builtin_prefetch(job.moments + std::min(ahead + c, last));
                    solve_voxel<fixed_terms>(job, voxel, system);
                }
        }
    }
};

}  // namespace

bool insert(const Job& job) try {
    Table data(job.data, job.particles * job.bands, job.data_columns);
    Table density(job.density, job.particles * job.bands, job.density_columns);
    Tiling tiling{job, {}, {0}};
    tiling.job.data = data.start(), tiling.job.density = density.start();
    for (int64_t particle = 0; particle < job.particles; ++particle) tiling.planes.emplace_back(job.planes + 6 * particle);
    return job.is_double ? insert_tiles<double>(tiling) : insert_tiles<float>(tiling);
} catch (const std::bad_alloc&) {
    return false;
}

bool gather(const Job& job) {
    const int64_t grain = 1 + 4096 / job.pixels();
    if (job.is_double) return parallel_for<Gather<double, false>>(job, job.particles, grain);
    return job.data_columns == 1 && job.density_columns == 0 && job.bands == 1
               ? parallel_for<Gather<float, true>>(job, job.particles, grain)
               : parallel_for<Gather<float, false>>(job, job.particles, grain);
}

bool solve(const SolveJob& job) {
    switch (job.terms) {
        case 1: return parallel_for<Solve<1>>(job, job.voxels, 4096);
        case 2: return parallel_for<Solve<2>>(job, job.voxels, 4096);
        case 3: return parallel_for<Solve<3>>(job, job.voxels, 4096);
        default: return parallel_for<Solve<0>>(job, job.voxels, 4096);
    }
}

}  // namespace torchcal::voxel
