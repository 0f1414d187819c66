/* Prints a hash of what every loop makes of each input, so that builds for two processors can be compared. */

#include "cases.h"

static void show(const void *bytes, ssize count) {
    uint64_t hash = 0;
    for (ssize at = 0; at < count; at++) hash = (hash ^ ((const uint8_t *)bytes)[at]) * 0x100000001B3;
    printf(" %016llx", (unsigned long long)hash);
}

static void show_pointwise(const uint8_t *pixels, ssize count, ssize width, const uint8_t *table) {
    const float scale[3] = {0.0171f, 0.0175f, 0.0174f}, shift[3] = {-2.118f, -2.036f, -1.804f};
    float *planes = malloc(12 * count), *floats = malloc(12 * (count + 3));
    uint8_t *bytes = malloc(3 * count);
    to_planes(pixels, count, scale, shift, planes, count), show(planes, 12 * count);
    to_floats(pixels, count, scale, shift, floats), show(floats, 12 * count);
    blend_pair(planes, floats, 3 * count, 0.3f, 0.6f), show(planes, 12 * count), show(floats, 12 * count);
    look_up(pixels, 3 * count, table, bytes), show(bytes, 3 * count);
    look_up_rgb(pixels, count, table, bytes), show(bytes, 3 * count);
    smooth_inside(pixels, count / width, width, bytes), show(bytes, 3 * count);
    turn_hue(pixels, count, table[0], bytes), show(bytes, 3 * count);
    slide_row(pixels, count, 2, (float[]){-0.06f, 0.87f, 0.23f, -0.04f}, floats, bytes), show(bytes, 3 * count);
    free(planes), free(floats), free(bytes);
}

int main(int count, char **paths) {
    static uint8_t input[1 << 22];
    int decoded = 0;
    for (int at = 1; at < count; at++) {
        FILE *file = fopen(paths[at], "rb");
        if (!file) return perror(paths[at]), 1;
        size_t size = fread(input, 1, sizeof input, file);
        fclose(file);
        Crop crops[CROPS];
        if (!make_crops(input, size, crops)) continue;
        decode_crops(crops, CROPS);
        printf("%s", paths[at]);
        for (Crop *crop = crops; crop < crops + CROPS; decoded += crop++->done)
            show(crop->out.pixels, crop->done * rows_of(crop) * crop->out.stride);
        const Box whole = crops->box;
        if (crops->done) show_pointwise(crops->out.pixels, whole.height * whole.width, whole.width, input);
        printf("\n"), free_crops(crops);
    }
    printf("%d crops were decoded\n", decoded);
    return !decoded;
}
