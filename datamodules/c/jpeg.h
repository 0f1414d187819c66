/* A decoder for crops of ordinary JPEGs, which gives the same bytes as libjpeg-turbo.
 *
 * Each Huffman code must be read before the next can be found, so one file leaves most of a core idle. Here several
 * files are read in turns, each in a lane, and the processor overlaps them. The stages are:
 *
 *   jpeg_headers.c  checks the segments, and says whether the file is ordinary
 *   jpeg_entropy.c  cuts a round of tokens from the bits of every lane
 *   jpeg_blocks.c   turns one lane's tokens into the coefficients of the blocks that its crop touches
 *   jpeg_dct.c      turns those into samples
 *   jpeg_colour.c   turns those into rows of RGB, for the output or the resize
 *   jpeg_lanes.c    keeps the lanes busy
 *
 * It never judges a file. At anything irregular it gives the file up, and the library decodes it or names the damage.
 * A unit is what the standard calls an MCU: the blocks of all components that cover one patch of the picture. */

#include <assert.h> /* for the fuzzer, as a sanitizer does not see a write from one member into the next */

#include "native.h"

enum {
    LANES = 4,
    ROUND = 256, /* the tokens that a lane reads before any is used */
    SIDE = 8,    /* of a block */
    BLOCK = SIDE * SIDE,
    COMPONENTS = 3,
    MOST_IN_UNIT = 6,
    TABLES = 4, /* of Huffman codes: two for DC values, and then two for AC values */
    FIRST_AC = 2,
    LONGEST_CODE = 16,
    LOOKUP_BITS = 10, /* more would crowd the first-level cache */
    WINDOW = 4096,
    BATCH = 16, /* the blocks that gather before they are transformed */
};

enum { MARKER = 0xFF, FIRST_RESTART = 0xD0, RESTARTS = 8, START_OF_IMAGE = 0xD8, END_OF_IMAGE = 0xD9 };

typedef struct {
    int height, width, components;
    int across, down; /* the luma blocks in a unit */
    int blocks;       /* all blocks in a unit */
    int interval;     /* the units between restart markers, or 0 */
    uint8_t component[MOST_IN_UNIT], dc_table[COMPONENTS], ac_table[COMPONENTS];
    const uint8_t *steps[COMPONENTS]; /* of quantisation, in zigzag order */
    const uint8_t *codes[TABLES];     /* how many have each length, and then their symbols */
    const uint8_t *scan;
} Header;

/* A token is a Huffman code and the value after it. Its entry has 16 bits:
 *   0 to 4    the bits of both
 *   5         whether a restart marker came before it
 *   6 to 9    the bits of the value
 *   10 to 15  how far it moves on in the block */
enum { LENGTH_MASK = 31, RESTARTED = 32, SIZE_AT = 6, SIZE_MASK = 15, ADVANCE_AT = 10 };

/* A position is `block in the unit * POSITIONS + coefficients passed`. Past the last coefficient, a block has ended. */
enum { POSITIONS = 2 * BLOCK };

typedef struct {
    uint16_t entries[ROUND];
    uint16_t bits[ROUND];     /* they end with the value */
    uint8_t positions[ROUND]; /* after the token, without the high bits */
    int count, stopped;       /* none follows these if the scan has ended or is damaged */
} Tokens;

typedef struct {
    uint16_t table; /* where the next code is looked up */
    uint16_t from;  /* the position that it moves on from */
} Step;

typedef struct {
    uint32_t limit[LONGEST_CODE + 1]; /* codes up to each length lie below this, when padded to the longest */
    int32_t offset[LONGEST_CODE + 1]; /* from a code of each length to its symbol's number */
} LongCodes;

typedef struct {
    size_t bit, position;
    uint16_t lookup[TABLES << LOOKUP_BITS]; /* entries, or 0 for a longer code */
    Step steps[MOST_IN_UNIT * POSITIONS];
    Tokens tokens;
    uint8_t window[WINDOW + 2 * sizeof(Vector)]; /* a part of the scan, without its stuffed bytes */
    size_t filled;
    const uint8_t *next, *end; /* what is left of the file */
    int marker;                /* the one that follows the window, or 0 */
    unsigned restarts;
    LongCodes long_codes[TABLES];
    const Header *header;
} Reader;

/* Blocks are numbered in the order of the scan. */
typedef struct {
    int16_t values[BATCH + ROUND / 2 + 2][BLOCK]; /* from block `first` on; a block has two tokens or more */
    ssize first, current, total;
    ssize from, to, in_row; /* the next row's wanted blocks, and all blocks in a row of units */
    ssize until_restart;
    int in_unit, dc[COMPONENTS];
} Blocks;

/* For each block in a unit, paired with the block after it: each row's steps, and the most that they may multiply. */
typedef struct {
    int16_t steps[SIDE][2][SIDE], limits[SIDE][2][SIDE];
} Scales;

/* The samples of the wanted units, in two rows of units that take turns. */
typedef struct {
    Box wanted;              /* in the picture */
    int row, end_row;        /* of units: the next one, and the one after the last */
    int first_unit, units;   /* in each row */
    ssize line;              /* the next one to be coloured */
    uint8_t *samples[COMPONENTS], *band;
    ssize stride, band_stride;
    uint8_t *memory;
} Planes;

typedef struct {
    Crop *crop; /* NULL while the lane is idle */
    Header header;
    Reader reader;
    Blocks blocks;
    Scales scales[MOST_IN_UNIT];
    Planes planes;
} Lane;

typedef enum { GOING, FINISHED, IRREGULAR } Progress;

#pragma GCC visibility push(hidden)
extern const uint8_t ZIGZAG[BLOCK];

int read_header(const uint8_t *data, ssize size, Header *header);

int start_reader(Reader *reader, const Header *header, const uint8_t *end);
void read_round(Lane lanes[LANES]);
int ends_well(Reader *reader);

void start_blocks(Lane *lane);
Progress place_tokens(Lane *lane);

void start_scales(Lane *lane);
int transform(Lane *lane, int count);

int start_planes(Lane *lane, Box wanted);
void colour_row(Lane *lane);
#pragma GCC visibility pop
