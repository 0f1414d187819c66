/* The target of `make fuzz`. Whatever the decoder takes, libjpeg-turbo must take too, and give the same bytes. */

#include "cases.h"
/* It needs stdio.h first. */
#include <jpeglib.h>

static void refuse(j_common_ptr library) {
    library->err->output_message(library);
    abort();
}

static void warn(j_common_ptr library, int level) {
    if (level < 0) refuse(library);
}

/* The library's pixels, down to the bottom of the box. */
static Rows expected(const Crop *crop) {
    struct jpeg_decompress_struct library;
    struct jpeg_error_mgr errors;
    library.err = jpeg_std_error(&errors);
    errors.error_exit = refuse, errors.emit_message = warn;
    jpeg_create_decompress(&library);
    jpeg_mem_src(&library, crop->data, crop->size);
    jpeg_read_header(&library, TRUE);
    library.out_color_space = JCS_RGB;
    jpeg_start_decompress(&library);
    Rows rows = {malloc((crop->box.height + 1) * 3 * library.output_width), 3 * library.output_width};
    for (ssize y = -crop->box.top; y < crop->box.height; y++)
        jpeg_read_scanlines(&library, &(uint8_t *){rows.pixels + MAX(y, 0) * rows.stride}, 1);
    jpeg_destroy_decompress(&library);
    return rows;
}

static void compare(const Crop *crop, Resize resize) {
    Rows whole = expected(crop), part = {whole.pixels + 3 * crop->box.left, whole.stride};
    Rows resized = {malloc(rows_of(crop) * crop->out.stride), crop->out.stride};
    if (resize.y.size) resize_frame(&resize, part, 3, resized), part = resized;
    for (ssize y = 0; y < rows_of(crop); y++)
        assert(!memcmp(part.pixels + y * part.stride, crop->out.pixels + y * crop->out.stride, crop->out.stride));
    free(whole.pixels), free(resized.pixels);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    Crop crops[CROPS], before[CROPS];
    if (!make_crops(input, size, crops)) return 0;
    memcpy(before, crops, sizeof crops);
    decode_crops(crops, CROPS);
    for (int n = 0; n < CROPS; n++)
        if (crops[n].done) compare(&crops[n], before[n].resize);
    return free_crops(crops), 0;
}
