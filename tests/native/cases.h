/* One input of the fuzzer as several crops. Its first bytes choose the boxes and resizes, and the rest is a JPEG. */

#include <stdio.h>

#include "../../datamodules/c/jpeg.h"

enum { CHOICES = 16, CROPS = LANES + 1, MOST_PIXELS = 1 << 19 };

static void choose_axis(Axis *axis, ssize stored, unsigned choice) {
    ssize size = 1 + choice % 40, first = choice / 40 % size;
    *axis = (Axis){.stored = stored, .size = size, .first = first, .scale = (double)stored / size};
    axis->count = 1 + choice / 7 % (size - first);
}

static ssize rows_of(const Crop *crop) { return crop->resize.y.size ? crop->resize.y.count : crop->box.height; }

/* Files and outputs get memory of exactly their size, so that the sanitizer sees any step outside. The first crop is
 * the whole picture, the odd ones are resized, and the file of the last is cut short. */
static int make_crops(const uint8_t *input, size_t size, Crop crops[CROPS]) {
    Header header;
    if (size <= CHOICES) return 0;
    read_header(input + CHOICES, size - CHOICES, &header);
    ssize height = MAX(header.height, 1), width = MAX(header.width, 1);
    for (int n = 0; n < CROPS; n++) {
        unsigned choice[6];
        for (int at = 0; at < 6; at++) choice[at] = input[(3 * n + 2 * at) % CHOICES] * 251 + input[(n + at) % CHOICES];
        Crop *crop = &crops[n];
        *crop = (Crop){.size = size - CHOICES, .box = {0, 0, height, width}};
        Box *box = &crop->box;
        if (n) {
            box->top = choice[0] % height, box->height = 1 + choice[1] % (height - box->top);
            box->left = choice[2] % width, box->width = 1 + choice[3] % (width - box->left);
        }
        box->height = MIN(box->height, MOST_PIXELS / box->width);
        if (n % 2) {
            choose_axis(&crop->resize.y, box->height, choice[4]), choose_axis(&crop->resize.x, box->width, choice[5]);
            crop->resize.cubic = choice[4] >> 3 & 1, crop->resize.flip = choice[5] >> 3 & 1;
        }
        if (n == CROPS - 1) crop->size = choice[4] % crop->size;
        crop->data = memcpy(malloc(crop->size), input + CHOICES, crop->size);
        crop->out.stride = 3 * (n % 2 ? crop->resize.x.count : box->width);
        crop->out.pixels = malloc(rows_of(crop) * crop->out.stride);
    }
    return 1;
}

static void free_crops(Crop crops[CROPS]) {
    for (int n = 0; n < CROPS; n++) free((void *)crops[n].data), free(crops[n].out.pixels);
}
