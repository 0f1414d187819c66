/* The loops that every image passes through, for x86 processors with AVX2 and for 64-bit Arm.
 *
 * Each gives the same bytes as the library call beside its use, which runs wherever these files were not compiled.
 * Only module.c knows of Python. */

#include <math.h>
#include <stddef.h>
#include <stdlib.h>

#include "vectors.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define BAND 8 /* rows that are resized across together: four in each half of a vector */

typedef ptrdiff_t ssize;

/* Rows of RGB that lie `stride` bytes apart. */
typedef struct {
    uint8_t *pixels;
    ssize stride;
} Rows;

/* One axis goes from `stored` to `size` pixels, of which `count` are kept from `first` on. */
typedef struct {
    ssize stored, size, first, count;
    double scale;
    ssize begin, end; /* the source pixels that those need */
    int taps, bits;   /* an even number of weights for each pixel, with this many bits after the point */
    int32_t *starts;  /* each kept pixel's first source pixel, counted from `begin` */
    int16_t *weights;
} Axis;

/* A resize that is given its source a band at a time. All that follows `flip` starts as 0. */
typedef struct {
    Axis y, x;
    int cubic, flip;
    uint8_t *memory, *rows; /* `rows` has room for `ring` source rows, resized across, from `first` on */
    ssize step, ring, first;
    ssize taken, made; /* the next row of the source, and of the output */
} Resize;

typedef struct {
    ssize top, left, height, width;
} Box;

/* A box of a JPEG, to be written to `out` as it is, or through `resize` if that has a size. */
typedef struct {
    const uint8_t *data;
    ssize size;
    Box box;
    Rows out;
    Resize resize;
    int done; /* If not, the file is left to the library, and `out` holds nothing of use. */
} Crop;

#pragma GCC visibility push(hidden)
void decode_crops(Crop *crops, ssize count);

int start_resize(Resize *resize);
void resize_band(Resize *resize, const uint8_t *band[BAND], int depth, Rows out);
void end_resize(Resize *resize);
int resize_frame(Resize *resize, Rows in, int depth, Rows out);

void to_planes(const uint8_t *in, ssize count, const float *scale, const float *shift, float *out, ssize apart);
void to_floats(const uint8_t *in, ssize count, const float *scale, const float *shift, float *out);
void look_up(const uint8_t *in, ssize count, const uint8_t *table, uint8_t *out);
void look_up_rgb(const uint8_t *in, ssize count, const uint8_t *table, uint8_t *out);
void smooth_inside(const uint8_t *in, ssize height, ssize width, uint8_t *out);
void turn_hue(const uint8_t *in, ssize count, uint8_t steps, uint8_t *out);
void blend_pair(float *a, float *b, ssize count, float into_a, float into_b);
void slide_row(const uint8_t *in, ssize width, ssize whole, const float *weights, float *padded, uint8_t *out);
#pragma GCC visibility pop
