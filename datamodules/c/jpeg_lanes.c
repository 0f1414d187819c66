/* Gives each lane the next crop as soon as it is free. Lanes share nothing, so a bad file harms no other. */

#include "jpeg.h"

static int lies_inside(Box box, const Header *header) {
    return box.top >= 0 && box.height > 0 && box.top <= header->height - box.height && box.left >= 0 && box.width > 0 &&
           box.left <= header->width - box.width;
}

static void leave(Lane *lane) {
    end_resize(&lane->crop->resize), free(lane->planes.memory);
    lane->crop = NULL, lane->planes.memory = NULL;
}

static int enter(Lane *lane, Crop *crop) {
    Box wanted = crop->box;
    lane->crop = crop;
    if (!read_header(crop->data, crop->size, &lane->header) || !lies_inside(wanted, &lane->header)) return 0;
    if (crop->resize.y.size) { /* its window may need only a part of the box */
        if (!start_resize(&crop->resize)) return 0;
        const Axis *y = &crop->resize.y, *x = &crop->resize.x;
        wanted = (Box){wanted.top + y->begin, wanted.left + x->begin, y->end - y->begin, x->end - x->begin};
    }
    if (!start_reader(&lane->reader, &lane->header, crop->data + crop->size) || !start_planes(lane, wanted)) return 0;
    return start_blocks(lane), start_scales(lane), 1;
}

void decode_crops(Crop *crops, ssize count) {
    Lane *lanes = calloc(LANES, sizeof(Lane));
    for (ssize next = 0; lanes;) {
        int busy = 0;
        for (Lane *lane = lanes; lane < lanes + LANES; busy += lane++->crop != NULL)
            while (!lane->crop && next < count)
                if (!enter(lane, &crops[next++])) leave(lane);
        if (!busy) break;
        read_round(lanes);
        for (Lane *lane = lanes; lane < lanes + LANES; lane++) {
            Progress progress = lane->crop ? place_tokens(lane) : GOING;
            if (progress == GOING) continue;
            lane->crop->done = progress == FINISHED && ends_well(&lane->reader);
            leave(lane);
        }
    }
    free(lanes);
}
