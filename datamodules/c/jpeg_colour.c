/* From planes of samples to rows of RGB, with libjpeg's smooth upsampling and its rounding.
 *
 * Rows go on to the resize a band at a time, while they are in the cache. So memory follows the crop's width. */

#include "jpeg.h"

enum {
    RUN = 32,    /* the pixels that are coloured at a time */
    MARGIN = 64, /* around a line, for the neighbours of its ends and for the excess of a run */
    NEUTRAL = 128,
};

/* The library's factors, of 32768. Those above 1 lack their whole part. It has one more bit for red, which changes
 * none of the 256 results. */
enum { RED_FROM_CR = 13173, BLUE_FROM_CB = 25297, GREEN_FROM_CB = -11277, GREEN_FROM_CR = -23401, POINT = 15 };

int start_planes(Lane *lane, Box wanted) {
    const Header *header = &lane->header;
    Planes *planes = &lane->planes;
    /* Subsampled colour is interpolated, so it needs one more pixel on each side. */
    int more_y = header->down - 1, more_x = header->across - 1;
    int high = SIDE * header->down, wide = SIDE * header->across;
    planes->wanted = wanted, planes->line = wanted.top;
    planes->row = MAX(wanted.top - more_y, 0) / high;
    planes->end_row = (MIN(wanted.top + wanted.height + more_y, header->height) - 1) / high + 1;
    planes->first_unit = MAX(wanted.left - more_x, 0) / wide;
    planes->units = (MIN(wanted.left + wanted.width + more_x, header->width) - 1) / wide + 1 - planes->first_unit;
    planes->stride = planes->units * wide + MARGIN, planes->band_stride = 3 * (wanted.width + RUN);
    ssize lines = 2 * (high + (header->components - 1) * SIDE);
    planes->memory = calloc(MARGIN + lines * planes->stride + BAND * planes->band_stride, 1);
    if (!planes->memory) return 0;
    uint8_t *next = planes->memory + MARGIN;
    for (int c = 0; c < header->components; next += 2 * (c++ ? SIDE : high) * planes->stride) planes->samples[c] = next;
    planes->band = next;
    return 1;
}

/* Pixels are worked on as 16-bit numbers: the even ones of a run in one vector, and the odd ones in another. */
typedef struct {
    Vector even, odd;
} Run;

INLINE Run whole(const uint8_t *line) {
    Vector bytes = load(line);
    return (Run){both(bytes, all16(0xFF)), right16(bytes, 8)};
}

INLINE Vector thrice(Vector a) { return add16(add16(a, a), a); }

/* A pixel takes three parts of its own sample and one of the next nearest: first down, if `tall`, and then across.
 * Even and odd pixels round differently, so that the errors cancel. */
INLINE Run doubled(const uint8_t *near, const uint8_t *far, const int tall) {
    Vector v[3];
    for (int n = 0; n < 3; n++) {
        v[n] = load_widened(near + n - 1);
        if (tall) v[n] = add16(thrice(v[n]), load_widened(far + n - 1));
    }
    Vector own = thrice(v[1]);
    return (Run){right16(add16(add16(own, v[0]), all16(tall ? 8 : 1)), tall ? 4 : 2),
                 right16(add16(add16(own, v[2]), all16(tall ? 7 : 2)), tall ? 4 : 2)};
}

INLINE void to_rgb(Vector luma, Vector cb, Vector cr, Vector rgb[3]) {
    cb = sub16(cb, all16(NEUTRAL)), cr = sub16(cr, all16(NEUTRAL));
    Vector factors = pairs16(GREEN_FROM_CB, GREEN_FROM_CR), half = all32(1 << (POINT - 1));
    Vector low = right32(add32(dot_pairs(zip_low16(cb, cr), factors), half), POINT);
    Vector high = right32(add32(dot_pairs(zip_high16(cb, cr), factors), half), POINT);
    rgb[0] = add16(add16(luma, cr), fraction16(cr, all16(RED_FROM_CR)));
    rgb[1] = add16(luma, pack16(low, high));
    rgb[2] = add16(add16(luma, cb), fraction16(cb, all16(BLUE_FROM_CB)));
}

/* Where byte `n` of RGB lies in channel `c`, whose 8 even pixels come before its 8 odd ones. -1 if it is another's. */
#define FROM(c, n) ((n) % 3 == (c) ? (n) / 6 + (n) / 3 % 2 * 8 : -1)
#define FOUR(c, n) FROM(c, n), FROM(c, n + 1), FROM(c, n + 2), FROM(c, n + 3)
#define SIXTEEN(c, n) {FOUR(c, n), FOUR(c, n + 4), FOUR(c, n + 8), FOUR(c, n + 12)}
#define CHANNEL(c) {SIXTEEN(c, 0), SIXTEEN(c, 16), SIXTEEN(c, 32)}
static const int8_t INTERLEAVED[3][3][16] = {CHANNEL(0), CHANNEL(1), CHANNEL(2)};

INLINE void write_run(const Vector even[3], const Vector odd[3], uint8_t *out) {
    for (int part = 0; part < 3; part++) {
        Vector bytes = all8(0);
        for (int c = 0; c < 3; c++)
            bytes = either(bytes, shuffled(pack8(even[c], odd[c]), load_twice(INTERLEAVED[c][part])));
        store_halves(out + 16 * part, out + 3 * RUN / 2 + 16 * part, bytes);
    }
}

/* Colours the wanted part of the next line, from the even pixel at or before its start. */
INLINE void colour_line(const Lane *lane, const int components, const int across, const int down, uint8_t *out) {
    const Planes *planes = &lane->planes;
    ssize y = planes->line, start = planes->wanted.left / 2 * 2;
    ssize width = planes->wanted.left + planes->wanted.width - start;
    ssize other = MIN(MAX(y / 2 + (y % 2 ? 1 : -1), 0), (lane->header.height - 1) / 2);
    start -= planes->first_unit * SIDE * across;
    const uint8_t *luma = planes->samples[0] + y % (2 * SIDE * down) * planes->stride + start;
    const uint8_t *blue = planes->samples[1], *red = planes->samples[2];
    ssize near = y / down % (2 * SIDE) * planes->stride + start / across;
    ssize far = other % (2 * SIDE) * planes->stride + start / across;
    for (ssize x = 0; x < width; x += RUN, near += RUN / across, far += RUN / across) {
        Run grey = whole(luma + x);
        Vector even[3] = {grey.even, grey.even, grey.even}, odd[3] = {grey.odd, grey.odd, grey.odd};
        if (components > 1) {
            Run cb = across > 1 ? doubled(blue + near, blue + far, down > 1) : whole(blue + near);
            Run cr = across > 1 ? doubled(red + near, red + far, down > 1) : whole(red + near);
            to_rgb(grey.even, cb.even, cr.even, even), to_rgb(grey.odd, cb.odd, cr.odd, odd);
        }
        write_run(even, odd, out + 3 * x);
    }
}

/* At the picture's edges, a sample is its own neighbour. Elsewhere no wanted pixel reaches these places. */
static void repeat_edges(const Lane *lane) {
    const Planes *planes = &lane->planes;
    ssize count = MIN((lane->header.width + 1) / 2 - planes->first_unit * SIDE, planes->units * SIDE);
    for (int c = 1; c < COMPONENTS; c++)
        for (int y = 0; y < SIDE; y++) {
            uint8_t *line = planes->samples[c] + (planes->row % 2 * SIDE + y) * planes->stride;
            line[-1] = line[0], line[count] = line[count - 1];
        }
}

/* Hands on the lines that a new row of units completes. With 4:2:0, its last line waits for the row below. */
WIDE void colour_row(Lane *lane) {
    const Header *header = &lane->header;
    Planes *planes = &lane->planes;
    Crop *crop = lane->crop;
    const Box wanted = planes->wanted;
    if (header->across > 1) repeat_edges(lane);
    ssize bottom = wanted.top + wanted.height, stop = bottom;
    if (++planes->row < planes->end_row) stop = MIN(planes->row * SIDE * header->down - (header->down - 1), bottom);
    while (planes->line < stop) {
        ssize number = planes->line - wanted.top, slot = crop->resize.y.size ? number % BAND : 0;
        uint8_t *out = planes->band + slot * planes->band_stride;
        if (header->components == 1) colour_line(lane, 1, 1, 1, out);
        else if (header->across == 1) colour_line(lane, COMPONENTS, 1, 1, out);
        else if (header->down == 1) colour_line(lane, COMPONENTS, 2, 1, out);
        else colour_line(lane, COMPONENTS, 2, 2, out);
        planes->line++;
        const uint8_t *first = planes->band + 3 * (wanted.left % 2), *band[BAND];
        if (!crop->resize.y.size) {
            memcpy(crop->out.pixels + number * crop->out.stride, first, 3 * wanted.width);
        } else if (slot == BAND - 1 || planes->line == bottom) {
            for (int n = 0; n < BAND; n++) band[n] = first + MIN(n, slot) * planes->band_stride;
            resize_band(&crop->resize, band, 3, crop->out);
        }
    }
}
