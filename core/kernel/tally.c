/* Tallies what the columns of a table of cells hold. */
#include "cell_table.h"

enum { FEW_TEXTS = 16 };

typedef struct {
    uint64_t numbers;
    uint32_t flags, texts;
    uint8_t example[48];
} Tally;

static inline bool is_code(Cell digits) { return (digits.size > 1) & (digits.at[0] == '0'); }

/* Returns 1 for a short integer, which is left to the caller to count. */
static NO_INLINE size_t tally_any(const Table *t, size_t row, size_t column, const Marks *marks,
                                  Tally *tallies) {
    uint64_t value;
    Cell cell = cell_at(t, row, column);
    if (short_digits(t, cell, &value) && !is_code(cell)) return cell.size != 0;
    cell = strip(cell);
    for (Tally *tally = tallies; cell.size && tally < tallies + 2; tally++, marks++) {
        if (tally->texts > FEW_TEXTS) continue;
        Number number;
        int flags = read_cell(t, cell, *marks, &number);
        if (flags & (TEXT | CODE)) {
            uint8_t example[sizeof tally->example] = {0};
            memcpy(example, cell.at, cell.size < sizeof example ? cell.size : sizeof example);
            if (!tally->texts++ || memcmp(example, tally->example, sizeof example) < 0)
                memcpy(tally->example, example, sizeof example);
        } else {
            tally->flags |= (uint32_t)flags, tally->numbers += (flags & FINITE) != 0;
        }
    }
    return 0;
}

static HOT void tally_tile(const Table *t, size_t first, size_t last, size_t column, const Marks *marks,
                           uint8_t *stored) {
    Tally tallies[2];
    memcpy(tallies, stored, sizeof tallies);
    if (tallies[0].texts > FEW_TEXTS && tallies[1].texts > FEW_TEXTS) return;
    uint64_t integers = 0, value;
    Walk walk = walk_from(t, first, column);
    for (size_t row = first; row < last; row++) {
        Cell cell;
        bool is_integer =
            take_short(&walk, 7, &cell) && some_digits(cell.at, cell.size, &value) && !is_code(cell);
        integers += is_integer ? cell.size != 0 : tally_any(t, row, column, marks, tallies);
    }
    for (int i = 0; i < 2; i++) tallies[i].numbers += integers, tallies[i].flags |= integers ? INTEGER : 0;
    memcpy(stored, tallies, sizeof tallies);
}

static void tally_all(const Request *r, const Marks *marks, uint8_t *tallies) {
    for (size_t first = 0; first < r->table.rows; first += TILE) {
        size_t last = first + TILE < r->table.rows ? first + TILE : r->table.rows;
        for (size_t i = 0; i < r->count; i++) {
            prefetch_share(&r->table, first, last, i, r->count);
            tally_tile(&r->table, first, last, column_of(r, i), marks, tallies + 2 * i * sizeof(Tally));
        }
    }
}

EXPORTED(tally_cells, args) {
    SCOPED(close_request) Request r = {0};
    VIEW tallies = {0};
    Marks marks[2];
    if (!PyArg_ParseTuple(args, "O&(ii)(ii)w*", open_request, &r, &marks[0].decimal, &marks[0].groups,
                          &marks[1].decimal, &marks[1].groups, &tallies))
        return NULL;
    if ((size_t)tallies.len / (2 * sizeof(Tally)) < r.count) return refuse("there are too few tallies");
    WITHOUT_GIL(tally_all(&r, marks, tallies.buf));
    Py_RETURN_NONE;
}
