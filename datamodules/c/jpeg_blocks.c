/* From a round of tokens to blocks of coefficients. Of the blocks outside the crop, only the DC values are followed. */

#include "jpeg.h"

enum {
    MOST_BEGUN = ROUND / 2, /* blocks in a round */
    DC_RANGE = 4096,        /* around 0: twice what an 8-bit picture needs */
    CHECKED_ROWS = 16,
};

const uint8_t ZIGZAG[BLOCK] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
                               41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
                               30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

/* A round's blocks are counted from 0, which is the one that the last round left open. */
typedef struct {
    int16_t values[ROUND];
    uint16_t starts[MOST_BEGUN + 2]; /* each block's first token, and then the end */
    uint8_t owners[ROUND + BLOCK];   /* each token's block */
    int begun;
} Round;

void start_blocks(Lane *lane) {
    const Header *header = &lane->header;
    const Planes *planes = &lane->planes;
    Blocks *blocks = &lane->blocks;
    /* It reads as far down as `Jpeg` lets the library read, so that both meet the same damage. */
    ssize bottom = lane->crop->box.top + lane->crop->box.height + 2;
    ssize rows = MIN((bottom + CHECKED_ROWS - 1) / CHECKED_ROWS * CHECKED_ROWS, header->height);
    memset(blocks, 0, sizeof *blocks);
    blocks->in_row = ((header->width - 1) / (SIDE * header->across) + 1) * header->blocks;
    blocks->total = ((rows - 1) / (SIDE * header->down) + 1) * blocks->in_row;
    blocks->first = blocks->from = planes->row * blocks->in_row + planes->first_unit * header->blocks;
    blocks->to = blocks->from + planes->units * header->blocks;
    blocks->until_restart = header->interval ? header->interval * header->blocks : blocks->total;
    blocks->current = -1;
}

/* A value of n bits that begins with 0 stands for itself less 2^n - 1. */
INLINE void find_values(const Tokens *tokens, Round *round) {
    Vector ones = BYTES(0, 1, 3, 7, 15, 31, 63, 127, -1, -1, -1, -1, -1, -1, -1, -1);
    for (int at = 0; at < ROUND; at += 16) {
        Vector size = both(right16(load(tokens->entries + at), SIZE_AT), all16(SIZE_MASK));
        /* The mask's low byte is looked up by the size, and its high byte by 8 less. */
        Vector mask = shuffled(ones, add16(times16(size, all16(0x0101)), all16(-8 * 256)));
        Vector value = both(load(tokens->bits + at), mask);
        store(round->values + at, sub16(value, only_second(greater16(add16(value, value), mask), mask)));
    }
}

/* A block begins with its DC token, after which one coefficient is passed. */
INLINE void find_starts(const Tokens *tokens, Round *round) {
    uint16_t *last = round->starts;
    *last = 0;
    for (int at = 0; at < ROUND; at += 64) {
        uint64_t found = 0;
        for (int n = 0; n < 64; n += 32)
            found |= (uint64_t)equal_bytes(both(load(tokens->positions + at + n), all8(POSITIONS - 1)), all8(1)) << n;
        for (; found; found &= found - 1) *++last = at + __builtin_ctzll(found);
    }
    assert(last - round->starts <= MOST_BEGUN);
    while (last > round->starts && *last >= tokens->count) last--;
    round->begun = last - round->starts, last[1] = tokens->count;
}

/* A DC token is the difference from the component's last block, or from 0 after a restart marker. */
INLINE int follow_dc(Lane *lane, Round *round, int count) {
    const Header *header = &lane->header;
    Blocks *blocks = &lane->blocks;
    ssize until_restart = blocks->until_restart;
    unsigned in_unit = blocks->in_unit, in_all = header->blocks, spread = 0;
    for (int block = 1; block <= count; block++, until_restart--) {
        int token = round->starts[block], restarted = lane->reader.tokens.entries[token] & RESTARTED;
        if (restarted || !until_restart) {
            if (!restarted || until_restart) return 0;
            until_restart = header->interval * header->blocks, memset(blocks->dc, 0, sizeof blocks->dc);
        }
        int dc = blocks->dc[header->component[in_unit]] += round->values[token];
        round->values[token] = dc, spread |= dc + DC_RANGE / 2;
        in_unit = in_unit + 1 == in_all ? 0 : in_unit + 1;
    }
    blocks->until_restart = until_restart, blocks->in_unit = in_unit;
    return spread < DC_RANGE;
}

/* Writes the tokens of the round's blocks from `first` up to `stop`. The round's block 0 is `values[offset]`.
 *
 * Every token's place is worked out beforehand, so that one loop runs through all blocks. A token without a value
 * writes a 0 where there is one. A run past the end writes the last coefficient, as in the library. */
INLINE void scatter(Lane *lane, Round *round, int first, int stop, ssize offset) {
    uint16_t places[ROUND];
    Vector owner = all8(first);
    for (int block = first; block < stop; block++, owner = add8(owner, all8(1))) { /* the next overwrites the excess */
        uint8_t *owners = round->owners + round->starts[block];
        store(owners, owner), store(owners + sizeof owner, owner);
    }
    size_t begin = round->starts[first], end = round->starts[stop];
    for (size_t at = begin / 32 * 32; at < end; at += 32) {
        Vector passed = both(load(lane->reader.tokens.positions + at), all8(POSITIONS - 1));
        Vector index = min8(add8(passed, all8(-1)), all8(BLOCK - 1)), place = all8(0), before = place;
        /* A shuffle looks up 16 entries. Each quarter of the table undoes the one before, for the indices past it. */
        for (int part = 0; part < BLOCK; part += 16, index = add8(index, all8(-16))) {
            Vector entries = left16(load_twice(ZIGZAG + part), 2);
            place = differing(place, shuffled(differing(entries, before), index)), before = entries;
        }
        Vector owners = load(round->owners + at); /* (256 * owner + 4 * place) / 4 counts coefficients */
        store_halves(places + at, places + at + 16, right16(zip_low8(place, owners), 2));
        store_halves(places + at + 8, places + at + 24, right16(zip_high8(place, owners), 2));
    }
    int16_t *values = (int16_t *)lane->blocks.values;
#pragma GCC unroll 4
    for (size_t at = begin; at < end; at++) {
        assert((size_t)(offset * BLOCK + places[at]) < sizeof lane->blocks.values / sizeof *values);
        values[offset * BLOCK + places[at]] = round->values[at];
    }
}

/* A block is known to be whole once the next has begun. */
WIDE Progress place_tokens(Lane *lane) {
    const Tokens *tokens = &lane->reader.tokens;
    Blocks *blocks = &lane->blocks;
    Round round;
    find_values(tokens, &round), find_starts(tokens, &round);
    ssize current = blocks->current, open = blocks->current = MIN(current + round.begun, blocks->total);
    if (!follow_dc(lane, &round, MIN(open, blocks->total - 1) - current)) return IRREGULAR;
    while (lane->planes.row < lane->planes.end_row && blocks->from <= open) {
        scatter(lane, &round, MAX(blocks->from - current, 0), MIN(blocks->to, open + 1) - current,
                current - blocks->first);
        if (blocks->to > open) {
            int pairs = (open - blocks->first) / 2;
            if (2 * pairs < BATCH) break;
            if (!transform(lane, 2 * pairs)) return IRREGULAR;
            memcpy(blocks->values, blocks->values + 2 * pairs, sizeof(int16_t[2][BLOCK]));
            memset(blocks->values + 2 * pairs, 0, sizeof(int16_t[2][BLOCK]));
            blocks->first += 2 * pairs;
            break;
        }
        if (!transform(lane, blocks->to - blocks->first)) return IRREGULAR;
        colour_row(lane);
        blocks->first = blocks->from += blocks->in_row, blocks->to += blocks->in_row;
    }
    return open == blocks->total ? FINISHED : tokens->stopped ? IRREGULAR : GOING;
}
