/* The segments before the scan. Only what libjpeg-turbo takes as grey or YCbCr without a warning is ordinary. */

#include "jpeg.h"

enum {
    BASELINE = 0xC0,
    EXTENDED = 0xC1,
    HUFFMAN = 0xC4,
    SCAN = 0xDA,
    QUANTISATION = 0xDB,
    INTERVAL = 0xDD,
    JFIF = 0xE0,
    ADOBE = 0xEE,
    LAST_APPLICATION = 0xEF,
    COMMENT = 0xFE,
};
enum {
    QUANTISATION_TABLES = 4,
    MOST_SYMBOLS = 256,
    LONGEST_SIDE = 65500,
    NARROWEST = 8, /* the library has other rules for narrower pictures */
    ADOBE_YCBCR = 1,
};

/* What the scan's header refers to. */
typedef struct {
    const uint8_t *components; /* three bytes each: a name, the sampling, and a quantisation table */
    const uint8_t *steps[QUANTISATION_TABLES];
} Declared;

static int number(const uint8_t *at) { return at[0] << 8 | at[1]; }

static int read_quantisation(const uint8_t *at, ssize size, Declared *declared) {
    for (; size > BLOCK; at += 1 + BLOCK, size -= 1 + BLOCK) {
        if (at[0] >= QUANTISATION_TABLES || memchr(at + 1, 0, BLOCK)) return 0; /* the first also for 16-bit steps */
        declared->steps[at[0]] = at + 1;
    }
    return size == 0;
}

static int read_huffman(const uint8_t *at, ssize size, Header *header) {
    while (size > LONGEST_CODE) {
        int is_ac = at[0] >> 4, table = at[0] & 15, symbols = 0;
        for (int length = 1; length <= LONGEST_CODE; length++) symbols += at[length];
        int used = 1 + LONGEST_CODE + symbols;
        if (is_ac > 1 || table >= FIRST_AC || symbols > MOST_SYMBOLS || used > size) return 0;
        header->codes[is_ac * FIRST_AC + table] = at + 1;
        at += used, size -= used;
    }
    return size == 0;
}

static int read_frame(const uint8_t *at, ssize size, Header *header, Declared *declared) {
    if (declared->components || size < 6 || at[0] != 8) return 0;
    header->height = number(at + 1), header->width = number(at + 3), header->components = at[5];
    if ((at[5] != 1 && at[5] != COMPONENTS) || size != 6 + 3 * at[5]) return 0;
    const uint8_t *luma = declared->components = at + 6;
    if (luma[1] != 0x11 && luma[1] != 0x21 && luma[1] != 0x22) return 0;
    header->across = header->down = 1; /* a component that is alone comes block by block, whatever its sampling */
    if (header->components > 1) {
        const uint8_t *blue = luma + 3, *red = luma + 6;
        if (blue[1] != 0x11 || red[1] != 0x11) return 0;
        if (luma[0] == 'R' || luma[0] == blue[0] || luma[0] == red[0] || blue[0] == red[0]) return 0;
        header->across = luma[1] >> 4, header->down = luma[1] & 15;
    }
    header->blocks = header->across * header->down;
    for (int c = 1; c < header->components; c++) header->component[header->blocks++] = c;
    return header->height && header->width >= NARROWEST && MAX(header->height, header->width) <= LONGEST_SIDE;
}

/* It must hold every component, in the frame's order, with all coefficients. */
static int read_scan(const uint8_t *at, ssize size, Header *header, const Declared *declared) {
    if (!declared->components || size != 4 + 2 * header->components || at[0] != header->components) return 0;
    for (int c = 0; c < header->components; c++) {
        const uint8_t *own = declared->components + 3 * c;
        int dc = at[2 + 2 * c] >> 4, ac = FIRST_AC + (at[2 + 2 * c] & 15);
        if (at[1 + 2 * c] != own[0] || own[2] >= QUANTISATION_TABLES || dc >= FIRST_AC || ac >= TABLES) return 0;
        header->steps[c] = declared->steps[own[2]], header->dc_table[c] = dc, header->ac_table[c] = ac;
        if (!header->steps[c] || !header->codes[dc] || !header->codes[ac]) return 0;
    }
    header->scan = at + size;
    return at[size - 3] == 0 && at[size - 2] == BLOCK - 1 && at[size - 1] == 0;
}

static int read_segment(int marker, const uint8_t *at, ssize size, Header *header, Declared *declared) {
    switch (marker) {
    case BASELINE:
    case EXTENDED: return read_frame(at, size, header, declared);
    case HUFFMAN: return read_huffman(at, size, header);
    case QUANTISATION: return read_quantisation(at, size, declared);
    case SCAN: return read_scan(at, size, header, declared);
    case INTERVAL: return size == 2 && (header->interval = number(at), 1);
    case JFIF: return size < 6 || memcmp(at, "JFIF", 5) || at[5] == 1; /* its major version */
    case ADOBE: return size < 12 || memcmp(at, "Adobe", 5) || at[11] == ADOBE_YCBCR;
    default: return marker == COMMENT || (marker > JFIF && marker <= LAST_APPLICATION);
    }
}

int read_header(const uint8_t *data, ssize size, Header *header) {
    Declared declared = {0};
    *header = (Header){0};
    if (size < 2 || data[0] != MARKER || data[1] != START_OF_IMAGE) return 0;
    for (ssize at = 2, length; !header->scan; at += 2 + length) {
        if (size - at < 4 || data[at] != MARKER) return 0;
        length = number(data + at + 2); /* it counts its own two bytes */
        if (length < 2 || length > size - at - 2) return 0;
        if (!read_segment(data[at + 1], data + at + 4, length - 2, header, &declared)) return 0;
    }
    return 1;
}
