/* PyTorch's antialiased resize. It reads a crop where it lies or as it is decoded, and writes only a window. */

#include "native.h"

/* Orders for bytes: four pixels by channel, and two neighbours in each of four rows as 16-bit numbers. */
#define BY_CHANNEL BYTES(0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11, -1, -1, -1, -1)
#define TRANSPOSED BYTES(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)
#define NEIGHBOURS(n) BYTES(n, -1, n + 1, -1, n + 4, -1, n + 5, -1, n + 8, -1, n + 9, -1, n + 12, -1, n + 13, -1)

/* The usual numbers of taps each get a loop of their own. */
#define WITH_TAPS(taps, loop, ...)                                                                                     \
    (taps == 4 ? loop(4, __VA_ARGS__) : taps == 6 ? loop(6, __VA_ARGS__) : taps == 8 ? loop(8, __VA_ARGS__)            \
                                                                                      : loop(taps, __VA_ARGS__))

static inline double filter(double x, int cubic) {
    x = fabs(x);
    if (!cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* Antialiasing widens the filter by the scale. The largest weight of the whole axis sets the precision. */
WIDE static int weigh(Axis *axis, int cubic, int flip) {
    int same = axis->size == axis->stored;
    double scale = same ? 1 : axis->scale, stretch = MAX(scale, 1), shrink = 1 / stretch;
    double reach = same ? 0.5 : (cubic ? 2 : 1) * stretch, largest = 0;
    int taps = axis->taps = 2 * (int)ceil(reach);
    double *exact = calloc(axis->size * taps, sizeof(double));
    axis->starts = calloc(axis->count + 3, sizeof(int32_t)); /* `across` makes four pixels at a time */
    axis->weights = calloc((axis->count + 3) * taps, sizeof(int16_t));
    if (!exact || !axis->starts || !axis->weights) return free(exact), 0;
    for (ssize at = 0; at < axis->size; at++) {
        double centre = scale * (at + 0.5), total = 0, *own = exact + at * taps;
        ssize start = MIN(MAX((ssize)(centre - reach + 0.5), 0), axis->stored - 1), kept = at - axis->first;
        ssize used = MIN(MIN((ssize)(centre + reach + 0.5), axis->stored) - start, taps);
        for (int tap = 0; tap < used; tap++) total += own[tap] = filter((tap + start - centre + 0.5) * shrink, cubic);
        for (int tap = 0; tap < used && total != 0; tap++) own[tap] /= total, largest = MAX(largest, own[tap]);
        if (kept < 0 || kept >= axis->count) continue;
        axis->begin = kept ? axis->begin : start, axis->end = MIN(start + taps, axis->stored);
        axis->starts[flip ? axis->count - 1 - kept : kept] = start - axis->begin;
    }
    for (axis->bits = 1; axis->bits < 22 && (int)(0.5 + largest * (2 << axis->bits)) < 1 << 15;) axis->bits++;
    for (ssize kept = 0; kept < axis->count; kept++) {
        const double *from = exact + (axis->first + kept) * taps, unit = 1 << axis->bits;
        int16_t *to = axis->weights + (flip ? axis->count - 1 - kept : kept) * taps;
        for (int tap = 0; tap < taps; tap++) to[tap] = from[tap] * unit + copysign(0.5, from[tap]);
    }
    return free(exact), 1;
}

INLINE Vector pair_of_weights(const int16_t *weights) {
    int32_t pair;
    memcpy(&pair, weights, sizeof pair);
    return all32(pair);
}

INLINE Vector to_bytes(const Vector sums[4], int bits) {
    Vector shift = all32(bits);
    Vector low = pack16(right32_by(sums[0], shift), right32_by(sums[1], shift));
    Vector high = pack16(right32_by(sums[2], shift), right32_by(sums[3], shift));
    return pack8(low, high);
}

/* Transposes groups of four bytes, in each half of the vectors. */
INLINE void transpose(Vector v[4]) {
    Vector a = zip_low32(v[0], v[1]), b = zip_low32(v[2], v[3]);
    Vector c = zip_high32(v[0], v[1]), d = zip_high32(v[2], v[3]);
    v[0] = zip_low64(a, b), v[1] = zip_high64(a, b);
    v[2] = zip_low64(c, d), v[3] = zip_high64(c, d);
}

/* Four pixels of each row make three columns. */
INLINE void three_columns(const uint8_t *const rows[BAND], ssize at, Vector by_channel, Vector (*columns)[3]) {
    Vector v[4];
    for (int n = 0; n < 4; n++) v[n] = shuffled(load_halves(rows[n] + at, rows[n + 4] + at), by_channel);
    transpose(v);
    for (int n = 0; n < 3; n++)
        for (int c = 0; c < 3; c++) columns[n][c] = shuffled(v[c], NEIGHBOURS(n));
}

/* Turns a band into columns. Each is a vector for red, green and blue, in which the pixel of each row lies beside its
 * right neighbour as two 16-bit numbers, ready to be multiplied by a pair of weights. */
WIDE static void to_columns(const uint8_t *band[BAND], ssize width, int depth, Vector (*columns)[3]) {
    Vector by_channel = depth == 3 ? BY_CHANNEL : TRANSPOSED;
    const uint8_t *rows[BAND]; /* a copy can stay in registers */
    uint8_t ends[BAND][32] = {{0}};
    ssize at = 0, bytes = width * depth;
    memcpy(rows, band, sizeof rows);
    for (; at + 16 <= bytes; at += 3 * depth, columns += 3) three_columns(rows, at, by_channel, columns);
    /* From here on, a vector would reach past the caller's array. */
    for (int n = 0; n < BAND; n++) rows[n] = memcpy(ends[n], band[n] + at, bytes - at);
    for (bytes -= at, at = 0; at < bytes; at += 3 * depth, columns += 3) three_columns(rows, at, by_channel, columns);
}

/* Resizes a band's columns across, into rows of RGB. */
INLINE void across(const int taps, Vector (*columns)[3], const Axis *axis, uint8_t *out, ssize step) {
    const int32_t *starts = axis->starts;
    const int16_t *own = axis->weights;
    const int bits = axis->bits;
    Vector half = all32(1 << (bits - 1));
    for (ssize left = axis->count; left > 0; left -= 4, out += 12) {
        Vector sums[12], v[4] = {half, half, half, half};
#pragma GCC unroll 4
        for (int n = 0; n < 4; n++, own += taps) {
            Vector(*from)[3] = columns + *starts++, *pixel = sums + 3 * n;
            pixel[0] = pixel[1] = pixel[2] = half;
            for (int tap = 0; tap < taps; tap += 2) {
                Vector weights = pair_of_weights(own + tap);
                for (int c = 0; c < 3; c++) pixel[c] = add32(pixel[c], dot_pairs(from[tap][c], weights));
            }
            /* Each pixel but the first completes four more bytes of every row. */
            if (n) v[n - 1] = shuffled(to_bytes(sums + 4 * (n - 1), bits), TRANSPOSED);
        }
        transpose(v);
        for (int n = 0; n < 4; n++) store_halves(out + n * step, out + (n + 4) * step, v[n]);
    }
}

/* Makes one output row, of 32 bytes or more, from the rows that start at `rows`. */
INLINE void down(const int taps, const uint8_t *rows, ssize step, const int16_t *restrict own, int bits, ssize bytes,
                   uint8_t *restrict out) {
    Vector half = all32(1 << (bits - 1)), zero = all8(0);
    for (ssize next = 0; next < bytes; next += 32) {
        ssize x = MIN(next, bytes - 32); /* the last vector overlaps the one before */
        Vector sums[4] = {half, half, half, half};
        for (int tap = 0; tap < taps; tap += 2) {
            Vector weights = pair_of_weights(own + tap);
            Vector upper = load(rows + tap * step + x), lower = load(rows + (tap + 1) * step + x);
            Vector low = zip_low8(upper, lower), high = zip_high8(upper, lower);
            Vector pairs[4] = {zip_low8(low, zero), zip_high8(low, zero), zip_low8(high, zero), zip_high8(high, zero)};
            for (int n = 0; n < 4; n++) sums[n] = add32(sums[n], dot_pairs(pairs[n], weights));
        }
        store(out + x, to_bytes(sums, bits));
    }
}

WIDE int start_resize(Resize *resize) {
    Axis *y = &resize->y, *x = &resize->x;
    if (!weigh(y, resize->cubic, 0) || !weigh(x, resize->cubic, resize->flip)) return 0;
    resize->step = (3 * x->count + 64) / 32 * 32, resize->ring = 4 * BAND + 2 * y->taps;
    resize->first = resize->taken = y->begin;
    ssize columns = x->end - x->begin + x->taps + 8;
    resize->memory = malloc(32 + resize->ring * resize->step + columns * sizeof(Vector[3]));
    if (resize->memory) resize->rows = resize->memory + -(uintptr_t)resize->memory % 32;
    return resize->memory != NULL;
}

/* Across first and then down, with whole numbers between, as Pillow does it. Taps that reach past the frame read
 * spare memory of ours, and have the weight 0. A band's rows start at the first column that is needed. */
WIDE void resize_band(Resize *resize, const uint8_t *band[BAND], int depth, Rows out) {
    const Axis *y = &resize->y, *x = &resize->x;
    const ssize step = resize->step, row = resize->taken, bytes = 3 * x->count;
    uint8_t *rows = resize->rows;
    Vector(*columns)[3] = (Vector(*)[3])(rows + resize->ring * step);
    if (row + BAND + y->taps - resize->first > resize->ring) {
        memmove(rows, rows + (row - y->taps - resize->first) * step, y->taps * step);
        resize->first = row - y->taps;
    }
    to_columns(band, x->end - x->begin, depth, columns);
    WITH_TAPS(x->taps, across, columns, x, rows + (row - resize->first) * step, step);
    for (resize->taken += BAND; resize->made < y->count; resize->made++) {
        ssize top = y->begin + y->starts[resize->made];
        if (MIN(top + y->taps, y->end) > resize->taken) break;
        uint8_t narrow[32], *to = out.pixels + resize->made * out.stride;
        WITH_TAPS(y->taps, down, rows + (top - resize->first) * step, step, y->weights + resize->made * y->taps,
                  y->bits, MAX(bytes, 32), bytes < 32 ? narrow : to);
        if (bytes < 32) memcpy(to, narrow, bytes);
    }
}

void end_resize(Resize *resize) {
    free(resize->y.starts), free(resize->y.weights), free(resize->x.starts), free(resize->x.weights);
    free(resize->memory);
}

int resize_frame(Resize *resize, Rows in, int depth, Rows out) {
    int started = start_resize(resize);
    while (started && resize->taken < resize->y.end) {
        const uint8_t *band[BAND];
        for (int n = 0; n < BAND; n++)
            band[n] = in.pixels + MIN(resize->taken + n, resize->y.end - 1) * in.stride + resize->x.begin * depth;
        resize_band(resize, band, depth, out);
    }
    return end_resize(resize), started;
}
