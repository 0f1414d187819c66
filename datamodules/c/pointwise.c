/* Loops in which a value depends on few others: normalising, tables, smoothing, blending and shearing. */

#include "native.h"

/* A batch is larger than the caches, so normalising mostly waits for memory. It asks for it this many values early. */
enum { AHEAD = 512 };

/* value * scale + shift for `count` RGB pixels, into three planes that lie `apart` floats from each other. */
WIDE void to_planes(const uint8_t *in, ssize count, const float *scale, const float *shift, float *restrict out,
                    ssize apart) {
    float scales[3][8], shifts[3][8];
    ssize at = 0, ahead = count < 4 * AHEAD ? 3 * count : AHEAD; /* a small frame asks for the next one */
    for (int c = 0; c < 3; c++)
        for (int n = 0; n < 8; n++) scales[c][n] = scale[c], shifts[c][n] = shift[c];
    for (; at + 10 <= count; at += 8) {
        Vector pixels = load_halves(in + 3 * at, in + 3 * at + 12);
        for (int c = 0; c < 3; c++) {
            Vector channel = add32(BYTES(0, -1, -1, -1, 3, -1, -1, -1, 6, -1, -1, -1, 9, -1, -1, -1), all32(c));
            __builtin_prefetch(out + c * apart + at + ahead, 1);
            store_scaled(out + c * apart + at, shuffled(pixels, channel), scales[c], shifts[c]);
        }
    }
    for (; at < count; at++)
        for (int c = 0; c < 3; c++) out[c * apart + at] = in[3 * at + c] * scale[c] + shift[c];
}

/* The same with the channels last. Eight pixels fill three vectors. */
WIDE void to_floats(const uint8_t *restrict in, ssize count, const float *scale, const float *shift,
                    float *restrict out) {
    float scales[24], shifts[24];
    ssize at = 0;
    for (int n = 0; n < 24; n++) scales[n] = scale[n % 3], shifts[n] = shift[n % 3];
    Vector widened = load((const int32_t[8]){-256, -255, -254, -253, -252, -251, -250, -249}); /* bytes 0 to 7 */
    for (; at + 32 <= 3 * count; at += 24)
        for (int n = 0; n < 24; n += 8) {
            __builtin_prefetch(out + at + n + 3 * AHEAD, 1);
            store_scaled(out + at + n, shuffled(load_twice(in + at + n), widened), scales + n, shifts + n);
        }
    for (; at < 3 * count; at++) out[at] = in[at] * scale[at % 3] + shift[at % 3];
}

/* A shuffle looks up 16 entries, and gives 0 for a negative index. So in each half of the table, every sixteen entries
 * undo those before them, for the indices that reach that far. A value's top bit then picks the half. */
WIDE void look_up(const uint8_t *in, ssize count, const uint8_t *table, uint8_t *out) {
    uint8_t changes[256];
    ssize at = 0;
    for (int n = 0; n < 256; n++) changes[n] = table[n] ^ (n % 128 < 16 ? 0 : table[n - 16]);
    for (; at + 32 <= count; at += 32) {
        Vector values = load(in + at), index = both(values, all8(127)), low = all8(0), high = low;
        for (int part = 0; part < 128; part += 16, index = add8(index, all8(-16))) {
            low = differing(low, shuffled(load_twice(changes + part), index));
            high = differing(high, shuffled(load_twice(changes + 128 + part), index));
        }
        Vector is_low = shuffled(all8(-1), values);
        store(out + at, either(both(is_low, low), only_second(is_low, high)));
    }
    for (; at < count; at++) out[at] = table[in[at]];
}

/* The table has three bytes for each level, one for each channel. */
void look_up_rgb(const uint8_t *restrict in, ssize count, const uint8_t *restrict table, uint8_t *restrict out) {
    uint32_t placed[3][256]; /* each in its own byte, so that one write stores a pixel and a byte of the next */
    for (int n = 0; n < 3 * 256; n++) placed[n % 3][n / 3] = table[n] << n % 3 * 8;
    for (; count > 1; count--, in += 3, out += 3) {
        uint32_t pixel = placed[0][in[0]] | placed[1][in[1]] | placed[2][in[2]];
        memcpy(out, &pixel, sizeof pixel);
    }
    for (int c = 0; c < 3 * count; c++) out[c] = table[3 * in[c] + c];
}

/* Pillow's SMOOTH for the inside of an RGB frame: five parts of a pixel, and one of each neighbour. */
WIDE void smooth_inside(const uint8_t *restrict in, ssize height, ssize width, uint8_t *restrict out) {
    for (ssize row = 1, step = 3 * width; row < height - 1; row++)
        for (ssize at = row * step + 3; at < (row + 1) * step - 3; at++) {
            uint16_t sum = 4 * in[at] + 13 / 2;
            for (int y = -1; y <= 1; y++) sum += in[at + y * step - 3] + in[at + y * step] + in[at + y * step + 3];
            out[at] = sum / 13;
        }
}

/* Turns the hue of `count` RGB pixels by `steps` 255ths of the circle. That keeps each pixel's lowest and highest value,
 * so its place on the circle is counted in their difference, of which six go round. */
WIDE void turn_hue(const uint8_t *restrict in, ssize count, uint8_t steps, uint8_t *restrict out) {
    const uint16_t sixths = 6 * steps / 255, rest = 6 * steps % 255;
    for (ssize at = 0; at < 3 * count; at += 3) {
        int16_t r = in[at], g = in[at + 1], b = in[at + 2];
        int16_t low = MIN(MIN(r, g), b), high = MAX(MAX(r, g), b), span = high - low, circle = 6 * span;
        int16_t place = high == r ? g - b : high == g ? 2 * span + b - r : 4 * span + r - g;
        place += span * sixths + (uint16_t)(span * rest + 127) / 255;
        place += place < 0 ? circle : place > circle ? -circle : 0;
        int16_t from_cyan = place - 3 * span, from_green = place - 2 * span, from_blue = place - 4 * span;
        int16_t red = MAX(from_cyan, (int16_t)-from_cyan) - span;
        int16_t green = 2 * span - MAX(from_green, (int16_t)-from_green);
        int16_t blue = 2 * span - MAX(from_blue, (int16_t)-from_blue);
        red = MAX(red, 0), green = MAX(green, 0), blue = MAX(blue, 0);
        out[at] = low + MIN(red, span), out[at + 1] = low + MIN(green, span), out[at + 2] = low + MIN(blue, span);
    }
}

/* Each takes that share of the other. As in torch.lerp, a blend starts from its nearer end. */
WIDE void blend_pair(float *restrict a, float *restrict b, ssize count, float into_a, float into_b) {
    int near_a = into_a < 0.5f, near_b = into_b < 0.5f;
    float for_a = near_a ? into_a : into_a - 1, for_b = near_b ? into_b : into_b - 1;
    for (ssize at = 0; at < count; at++) {
        float x = a[at], y = b[at];
        a[at] = fmaf(for_a, y - x, near_a ? x : y), b[at] = fmaf(for_b, x - y, near_b ? y : x);
    }
}

/* Moves a row of RGB left by `whole` pixels and a fraction, which four weights stand for. `padded` is spare memory for
 * width + 3 pixels. */
WIDE void slide_row(const uint8_t *restrict in, ssize width, ssize whole, const float *weights, float *restrict padded,
                    uint8_t *restrict out) {
    ssize first = MIN(MAX(1 - whole, 0), width + 3), stop = MAX(MIN(width + 1 - whole, width + 3), first);
    for (ssize x = 0; x < first; x++)
        for (int c = 0; c < 3; c++) padded[3 * x + c] = in[c];
    for (ssize at = 3 * first; at < 3 * stop; at++) padded[at] = in[at + 3 * (whole - 1)];
    for (ssize x = stop; x < width + 3; x++)
        for (int c = 0; c < 3; c++) padded[3 * x + c] = in[3 * (width - 1) + c];
    const float a = weights[0], b = weights[1], c = weights[2], d = weights[3];
    for (ssize at = 0; at < 3 * width; at++) {
        int value = padded[at] * a + padded[at + 3] * b + padded[at + 6] * c + padded[at + 9] * d;
        out[at] = MIN(MAX(value, 0), 255);
    }
}
