/* libjpeg's accurate integer inverse DCT, for two blocks at a time: one in each half of the vectors.
 *
 * The library's versions for different processors agree only while nothing overflows. They do so if every coefficient
 * fits 16 bits once it is scaled, and every sample lies within 512 of mid-grey, as the transform keeps lengths: all
 * numbers between the passes are then below 2^14, so that the sum of any two fits too. Other blocks are irregular. */

#include "jpeg.h"

enum {
    POINT = 13,     /* the bits after the point in a factor */
    KEPT_BITS = 2,  /* and in a number between the passes */
    GAIN_BITS = 3,  /* both passes together multiply by 8 */
    MID_GREY = 128,
    SAMPLE_RANGE = 1024,
};

/* The library's factors, multiplied out. Each output is a sum of these times the even inputs, and the odd ones. */
enum { ONE = 1 << POINT, COS_2 = 10703, COS_6 = 4433, COS_2_ROUNDED_UP = 10704 };
static const int16_t ODD[4][4] = {
    {11363, 9633, 6437, 2260},
    {9633, -2259, -11362, -6436},
    {6437, -11362, 2261, 9633},
    {2260, -6436, 9633, -11363},
};

void start_scales(Lane *lane) {
    const Header *header = &lane->header;
    for (int block = 0; block < header->blocks; block++) {
        Scales *own = &lane->scales[block], *before = &lane->scales[(block ? block : header->blocks) - 1];
        for (int n = 0; n < BLOCK; n++) {
            int row = ZIGZAG[n] / SIDE, column = ZIGZAG[n] % SIDE, step = header->steps[header->component[block]][n];
            own->steps[row][0][column] = before->steps[row][1][column] = step;
            own->limits[row][0][column] = before->limits[row][1][column] = INT16_MAX / step;
        }
    }
}

/* Four columns, from the pairs of inputs 0 and 4, 2 and 6, 1 and 3, and 5 and 7. No 16-bit input overflows a sum. */
INLINE void half_pass(Vector in04, Vector in26, Vector in13, Vector in57, int bits, int level, Vector out[SIDE]) {
    Vector start = all32((level << bits) + (1 << (bits - 1)));
    Vector sum = add32(dot_pairs(in04, pairs16(ONE, ONE)), start);
    Vector difference = add32(dot_pairs(in04, pairs16(ONE, -ONE)), start);
    Vector outer = dot_pairs(in26, pairs16(COS_2, COS_6)), inner = dot_pairs(in26, pairs16(COS_6, -COS_2_ROUNDED_UP));
    Vector even[4] = {add32(sum, outer), add32(difference, inner), sub32(difference, inner), sub32(sum, outer)};
#pragma GCC unroll 4
    for (int n = 0; n < 4; n++) {
        Vector odd = add32(dot_pairs(in13, pairs16(ODD[n][0], ODD[n][1])),
                           dot_pairs(in57, pairs16(ODD[n][2], ODD[n][3])));
        out[n] = right32(add32(even[n], odd), bits), out[SIDE - 1 - n] = right32(sub32(even[n], odd), bits);
    }
}

/* Transforms down the vectors, drops `bits` bits, and adds `level`. */
INLINE void pass(Vector v[SIDE], int bits, int level) {
    Vector low[SIDE], high[SIDE];
    half_pass(zip_low16(v[0], v[4]), zip_low16(v[2], v[6]), zip_low16(v[1], v[3]), zip_low16(v[5], v[7]), bits, level,
              low);
    half_pass(zip_high16(v[0], v[4]), zip_high16(v[2], v[6]), zip_high16(v[1], v[3]), zip_high16(v[5], v[7]), bits,
              level, high);
    for (int n = 0; n < SIDE; n++) v[n] = pack16(low[n], high[n]);
}

/* Three perfect shuffles of the rows transpose a block. */
INLINE void transpose(Vector v[SIDE]) {
#pragma GCC unroll 3
    for (int turn = 0; turn < 3; turn++) {
        Vector next[SIDE];
        for (int n = 0; n < 4; n++)
            next[2 * n] = zip_low16(v[n], v[n + 4]), next[2 * n + 1] = zip_high16(v[n], v[n + 4]);
        for (int n = 0; n < SIDE; n++) v[n] = next[n];
    }
}

/* Clips columns of samples to bytes, and writes them as rows. */
INLINE void write_rows(const Vector columns[SIDE], uint8_t *out[2], ssize stride) {
    Vector v[4];
    for (int n = 0; n < 4; n++) v[n] = pack8(columns[2 * n], columns[2 * n + 1]);
#pragma GCC unroll 3
    for (int turn = 0; turn < 3; turn++) {
        Vector a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = zip_low8(a, c), v[1] = zip_high8(a, c), v[2] = zip_low8(b, d), v[3] = zip_high8(b, d);
    }
    for (int n = 0; n < 4; n++) {
        uint64_t rows[2][2];
        store(rows, v[n]);
        for (int half = 0; half < 2; half++)
            for (int row = 0; row < 2; row++) memcpy(out[half] + (2 * n + row) * stride, &rows[half][row], SIDE);
    }
}

/* Transforms and clears the first blocks that wait. An odd one out is paired with an empty block, which lands in the
 * planes' margin. Returns 0 if any is out of range. */
WIDE int transform(Lane *lane, int count) {
    const Header *header = &lane->header;
    const Planes *planes = &lane->planes;
    const ssize stride = planes->stride;
    const int in_all = header->blocks, done = lane->blocks.first - lane->blocks.from;
    uint8_t *corners[MOST_IN_UNIT];
    int widths[MOST_IN_UNIT], unit = done / in_all, block = done % in_all;
    for (int n = 0; n < in_all; n++) {
        int c = header->component[n], row = planes->row % 2 * (c ? 1 : header->down) + (c ? 0 : n / 2);
        corners[n] = planes->samples[c] + SIDE * (row * stride + (c ? 0 : n % 2));
        widths[n] = SIDE * (c ? 1 : header->across);
    }
    assert((count + 1) / 2 * 2 * sizeof *lane->blocks.values <= sizeof lane->blocks.values);
    Vector too_large = all8(0), spread = too_large;
    for (int at = 0; at < count; at += 2) {
        int16_t(*values)[BLOCK] = lane->blocks.values + at;
        const Scales *scales = &lane->scales[block];
        uint8_t *out[2];
        for (int half = 0; half < 2; half++) {
            out[half] = corners[block] + unit * widths[block];
            int wraps = ++block == in_all;
            unit += wraps, block = wraps ? 0 : block;
        }
        Vector v[SIDE];
        for (int n = 0; n < SIDE; n++) {
            Vector row = load_halves(values[0] + n * SIDE, values[1] + n * SIDE);
            too_large = either(too_large, greater16(abs16(row), load(scales->limits[n])));
            v[n] = times16(row, load(scales->steps[n]));
        }
        for (int n = 0; n < BLOCK; n += 16) store(values[0] + n, all8(0)), store(values[1] + n, all8(0));
        pass(v, POINT - KEPT_BITS, 0);
        transpose(v);
        pass(v, POINT + KEPT_BITS + GAIN_BITS, MID_GREY);
        for (int n = 0; n < SIDE; n++) spread = either(spread, add16(v[n], all16(SAMPLE_RANGE / 2 - MID_GREY)));
        write_rows(v, out, stride);
    }
    return is_zero(either(too_large, both(spread, all16(-SAMPLE_RANGE))));
}
