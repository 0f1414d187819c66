/* Huffman decoding, of all lanes in lock step.
 *
 * The loop has no branch that depends on ordinary data, as a wrong guess would stall every lane. It only finds where
 * each token ends, and leaves the values to jpeg_blocks.c. */

#include "jpeg.h"

enum {
    LARGEST_DC = 11, /* the bits of a value in an 8-bit picture */
    LARGEST_AC = 10,
    END_OF_BLOCK = 0x00,
    SIXTEEN_ZEROS = 0xF0,
    ROUND_BYTES = ROUND * (LONGEST_CODE + LARGEST_DC) / 8 + 2 * sizeof(uint64_t), /* the most that a round looks at */
    CUT_SHORT = MARKER, /* stands for the marker where the file just ends */
    FILLER = 1 << ADVANCE_AT, /* an entry that takes no bits */
};

/* 0 for a symbol that no encoder should use. */
static unsigned entry_of(int table, int length, int symbol) {
    int size = symbol & SIZE_MASK, advance = (symbol >> 4) + 1;
    if (table < FIRST_AC ? symbol > LARGEST_DC : size > LARGEST_AC) return 0;
    if (table >= FIRST_AC && symbol == END_OF_BLOCK) advance = BLOCK - 1;
    else if (!size && symbol && symbol != SIXTEEN_ZEROS) return 0;
    return (length + size) | size << SIZE_AT | advance << ADVANCE_AT;
}

WIDE static int build_table(Reader *reader, int table) {
    const uint8_t *counts = reader->header->codes[table], *symbols = counts + LONGEST_CODE;
    uint16_t *lookup = reader->lookup + (table << LOOKUP_BITS), *end = lookup + (1 << LOOKUP_BITS);
    LongCodes *codes = &reader->long_codes[table];
    for (int length = 1, code = 0, number = 0; length <= LONGEST_CODE; length++, code *= 2) {
        codes->offset[length] = number - code;
        if ((code += counts[length - 1]) >= 1 << length) return 0; /* no code is all ones */
        codes->limit[length] = code << (LONGEST_CODE - length);
        for (int last = number + counts[length - 1]; number < last; number++) {
            if (table < FIRST_AC && symbols[number] > SIZE_MASK) return 0;
            uint16_t entry = entry_of(table, length, symbols[number]);
            for (int copies = 1 << LOOKUP_BITS >> length; copies; copies--) *lookup++ = entry;
        }
    }
    assert(lookup <= end);
    memset(lookup, 0, (end - lookup) * sizeof *lookup);
    return 1;
}

/* With a table of what follows each position, the end of a block is no branch. */
WIDE static void build_steps(Reader *reader) {
    const Header *header = reader->header;
    for (int block = 0; block < header->blocks; block++) {
        int next = (block + 1) % header->blocks;
        int ac = header->ac_table[header->component[block]], dc = header->dc_table[header->component[next]];
        Step *steps = reader->steps + block * POSITIONS;
        for (int passed = 0; passed < BLOCK; passed++) {
            steps[passed] = (Step){ac << LOOKUP_BITS, block * POSITIONS + passed};
            steps[BLOCK + passed] = (Step){dc << LOOKUP_BITS, next * POSITIONS};
        }
    }
}

/* Copies the scan into the window, up to the next marker, and drops the 0 that is stuffed after each 0xFF.
 *
 * Ones follow it. They are no code, so the loop needs no test for the end: a lookup fails there. */
WIDE static void fill(Reader *reader) {
    const uint8_t *in = reader->next, *end = reader->end;
    uint8_t *out = reader->window + reader->filled, *full = reader->window + WINDOW;
    while (out < full) {
        if (end - in > (ssize)sizeof(Vector)) {
            Vector bytes = load(in);
            __builtin_prefetch(in + WINDOW); /* for the next time; it cannot fault */
            uint32_t markers = equal_bytes(bytes, all8(MARKER));
            store(out, bytes);
            if (!markers) {
                in += sizeof bytes, out += sizeof bytes;
                continue;
            }
            in += __builtin_ctz(markers), out += __builtin_ctz(markers);
        } else if (end - in < 2) {
            reader->marker = CUT_SHORT;
            break;
        } else if (*in != MARKER) {
            *out++ = *in++;
            continue;
        }
        in += 2;
        if ((reader->marker = in[-1])) break;
        *out++ = MARKER;
    }
    assert(out + sizeof(Vector) <= reader->window + sizeof reader->window);
    store(out, all8(0xFF));
    reader->next = in, reader->filled = out - reader->window;
}

/* Makes sure that the window lasts for a round, or ends at a marker. */
WIDE static void top_up(Reader *reader) {
    size_t used = reader->bit / 8;
    if (reader->marker || reader->filled - used >= ROUND_BYTES) return;
    memmove(reader->window, reader->window + used, reader->filled -= used);
    reader->bit %= 8;
    fill(reader);
}

/* Moves the window past its marker, if that is the restart marker which is due. */
WIDE static int restart(Reader *reader) {
    if (!reader->header->interval || reader->marker != FIRST_RESTART + (int)(reader->restarts % RESTARTS)) return 0;
    reader->restarts++, reader->bit = reader->filled = reader->marker = 0;
    return fill(reader), 1;
}

int start_reader(Reader *reader, const Header *header, const uint8_t *end) {
    reader->header = header, reader->next = header->scan, reader->end = end;
    reader->bit = reader->filled = reader->marker = reader->restarts = reader->tokens.stopped = 0;
    reader->position = (header->blocks - 1) * POSITIONS + BLOCK; /* as if a unit had just ended */
    for (int table = 0; table < TABLES; table++)
        if (header->codes[table] && !build_table(reader, table)) return 0;
    return build_steps(reader), 1;
}

/* The next 57 bits or more, from the top down. That is enough for two tokens. */
INLINE uint64_t peek(const Reader *reader, size_t bit) {
    uint64_t bytes;
    assert(bit / 8 + sizeof bytes <= reader->filled + sizeof(Vector));
    memcpy(&bytes, reader->window + bit / 8, sizeof bytes);
    return __builtin_bswap64(bytes) << bit % 8;
}

/* The entry for a code of any length, or 0. */
INLINE unsigned search(const Reader *reader, int table, uint64_t bits) {
    const LongCodes *codes = &reader->long_codes[table];
    uint32_t code = bits >> (64 - LONGEST_CODE);
    if (code < codes->limit[LOOKUP_BITS]) return reader->lookup[table << LOOKUP_BITS | bits >> (64 - LOOKUP_BITS)];
    int length = LOOKUP_BITS + 1;
    for (int shorter = LOOKUP_BITS + 1; shorter <= LONGEST_CODE; shorter++) length += code >= codes->limit[shorter];
    if (length > LONGEST_CODE) return 0;
    int number = (int)(code >> (LONGEST_CODE - length)) + codes->offset[length];
    return entry_of(table, length, reader->header->codes[table][LONGEST_CODE + number]);
}

/* For a failed lookup: a long code, a restart marker, the end of the scan, or damage. It may move `bit`. */
WIDE __attribute__((noinline)) static unsigned rare_entry(Reader *reader, size_t position, int token) {
    Step step = reader->steps[position];
    int table = step.table >> LOOKUP_BITS;
    unsigned entry = search(reader, table, peek(reader, reader->bit));
    if (entry) return entry;
    ssize left = 8 * (ssize)reader->filled - (ssize)reader->bit;
    if (step.from == 0 && left >= 0 && left < 8 && restart(reader))
        if ((entry = search(reader, table, peek(reader, 0)))) return entry | RESTARTED;
    /* One filler counts, as it shows whether a block has ended. None does if the last token ran into the ones. */
    reader->tokens.count = MIN(reader->tokens.count, token + (left >= 0)), reader->tokens.stopped = 1;
    return FILLER;
}

INLINE void read_two(Reader *reader, size_t *position, size_t first) {
    size_t bit = reader->bit;
    uint64_t bits = peek(reader, bit);
#pragma GCC unroll 2
    for (size_t token = first; token != first + 2; token++) {
        const Step *step = &reader->steps[*position];
        size_t entry = reader->lookup[step->table + (bits >> (64 - LOOKUP_BITS))];
        reader->tokens.entries[token] = entry;
        if (__builtin_expect(!entry, 0)) {
            reader->bit = bit;
            reader->tokens.entries[token] = entry = rare_entry(reader, *position, token);
            entry &= ~RESTARTED, bits = peek(reader, bit = reader->bit);
        }
        /* A rotation brings the next code to the top and the value to the bottom. It ignores the entry's high bits. */
        bits = bits << (entry & 63) | bits >> (-entry & 63);
        bit += entry & LENGTH_MASK;
        reader->tokens.bits[token] = bits;
        reader->tokens.positions[token] = *position = step->from + (entry >> ADVANCE_AT);
    }
    reader->bit = bit;
}

WIDE void read_round(Lane lanes[LANES]) {
    size_t positions[LANES];
    for (int n = 0; n < LANES; n++) {
        if (lanes[n].crop) top_up(&lanes[n].reader);
        positions[n] = lanes[n].reader.position, lanes[n].reader.tokens.count = ROUND;
    }
    for (size_t token = 0; token < ROUND; token += 2)
#pragma GCC unroll 8
        for (int n = 0; n < LANES; n++)
            if (__builtin_expect(lanes[n].crop != NULL, 1)) read_two(&lanes[n].reader, &positions[n], token);
    for (int n = 0; n < LANES; n++) lanes[n].reader.position = positions[n];
}

/* Whether the markers in the rest of the scan are in order. The library sees them too, even below a crop. */
WIDE int ends_well(Reader *reader) {
    do
        while (!reader->marker) reader->filled = 0, fill(reader);
    while (restart(reader));
    return reader->marker == END_OF_IMAGE;
}
