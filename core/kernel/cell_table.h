/* A table of cells that still lie in their text. See schema/cells/parse.py. */
#pragma once

#include "numbers.h"

/* Columns are visited a tile of rows at a time, which stays in the cache and makes one word of validity. */
enum { TILE = 64, OVERRUN = 16 };

typedef struct {
    const uint8_t *data, *edges;
    size_t size, rows, stride, width;
    uint32_t gap;
    int quote, escape, trim, nulls, dump;
    bool plain;   /* Whether cells need nothing but their quotes taken off. */
    Span markers; /* Packed. */
} Table;

typedef enum { AS_WRITTEN, QUOTED, ESCAPED } Wrapping;

typedef struct {
    const uint8_t *at;
    size_t size;
    Wrapping wrapping;
} Cell;

static inline Cell strip(Cell cell) {
    while (cell.size && (cell.at[0] == ' ' || cell.at[0] == '\t')) cell.at++, cell.size--;
    while (cell.size && (cell.at[cell.size - 1] == ' ' || cell.at[cell.size - 1] == '\t')) cell.size--;
    return cell;
}

static Cell unwrap(const Table *t, Cell cell) {
    Cell inner = cell;
    while (t->trim && inner.size && inner.at[0] == ' ') inner.at++, inner.size--;
    if (inner.size && inner.at[0] == t->quote) {
        while (inner.at[inner.size - 1] == ' ' && inner.size > 1) inner.size--;
        cell = (Cell){inner.at + 1, inner.size < 2 ? 0 : inner.size - 2, QUOTED};
    } else {
        if (t->trim) cell = strip(cell);
        if (t->nulls && cell.size == 2 && cell.at[0] == '\\' && cell.at[1] == 'N') cell.size = 0;
        if (t->dump) cell.wrapping = ESCAPED;
    }
    inner = strip(cell);
    if (is_among(t->markers, inner.at, inner.size)) cell.size = 0;
    return cell;
}

/* A cell without its quotes. It is empty if it is missing, or if its edges are out of order or range. */
static inline Cell cell_at(const Table *t, size_t row, size_t column) {
    const uint8_t *edge = t->edges + 4 * (row * t->stride + column);
    size_t start = load32(edge), end = (uint32_t)(load32(edge + 4) - t->gap);
    if (start > end || end > t->size || start == t->size) return (Cell){t->data, 0, AS_WRITTEN};
    Cell cell = {t->data + start, end - start, AS_WRITTEN};
    if (!t->plain) return unwrap(t, cell);
    if (cell.at[0] != t->quote) return cell;
    return cell.size > 1 && cell.at[cell.size - 1] == t->quote ? (Cell){cell.at + 1, cell.size - 2, QUOTED}
                                                               : unwrap(t, cell);
}

/* The way down one column, for the cells that need no `cell_at`: most are short, and have no quotes. */
typedef struct {
    const uint8_t *data, *edge;
    size_t step, safe; /* From any start before `safe`, OVERRUN bytes can be read. */
    uint32_t gap;
} Walk;

static inline Walk walk_from(const Table *t, size_t row, size_t column) {
    size_t safe = t->plain && t->size > OVERRUN ? t->size - OVERRUN : 0;
    return (Walk){t->data, t->edges + 4 * (row * t->stride + column), 4 * t->stride, safe, t->gap};
}

/* Steps to the next cell. False unless it has at most `most` bytes. */
static inline bool take_short(Walk *walk, size_t most, Cell *cell) {
    uint32_t start = load32(walk->edge), size = load32(walk->edge + 4) - walk->gap - start;
    walk->edge += walk->step;
    if (size > most || start >= walk->safe) return false;
    *cell = (Cell){walk->data + start, size, AS_WRITTEN};
    return true;
}

/* Each column of a tile asks for its share of the next tile, which would else be missed line by line. */
static inline void prefetch_share(const Table *t, size_t first, size_t last, size_t share, size_t shares) {
    if (last == t->rows) return;
    size_t edges = 4 * last * t->stride, text = load32(t->edges + edges);
    size_t of_edges = 4 * TILE * t->stride / shares,
           of_text = text - load32(t->edges + 4 * first * t->stride);
    prefetch_lines(t->edges, edges + share * of_edges, of_edges < MOST_PREFETCHED ? of_edges : 0);
    prefetch_lines(t->data, text + share * (of_text / shares),
                   of_text / shares < MOST_PREFETCHED ? of_text / shares : 0);
}

/* Reads a cell of up to seven digits, or an empty one, with no branch on its length. */
static inline bool short_digits(const Table *t, Cell cell, uint64_t *value) {
    if (cell.size > 7 || (size_t)(cell.at - t->data) + 8 > t->size) return false;
    return some_digits(cell.at, cell.size, value);
}

static inline int read_cell(const Table *t, Cell cell, Marks marks, Number *number) {
    bool has_room = (size_t)(cell.at - t->data) + PLAIN_DECIMAL_REACH <= t->size;
    int flags = has_room ? read_plain_decimal(cell.at, cell.size, marks.decimal, number) : 0;
    return flags ? flags : read_number(cell.at, cell.at + cell.size, marks, number);
}

/* A table as Python hands it over, with the columns that are wanted of it. */
typedef struct {
    Table table;
    Py_buffer data, edges, markers, columns;
    size_t count;
} Request;

static void close_request(Request *r) {
    PyBuffer_Release(&r->data), PyBuffer_Release(&r->edges);
    PyBuffer_Release(&r->markers), PyBuffer_Release(&r->columns);
}

static size_t column_of(const Request *r, size_t index) {
    return load32((uint8_t *)r->columns.buf + 4 * index);
}

/* A converter for the format "O&". */
static int open_request(PyObject *fields, Request *r) {
    Table *t = &r->table;
    if (!PyArg_ParseTuple(fields, "y*y*nnpiippy*y*", &r->data, &r->edges, &t->rows, &t->width, &t->gap,
                          &t->quote, &t->escape, &t->trim, &t->nulls, &r->markers, &r->columns))
        return false;
    if ((t->dump = t->escape == DUMP)) t->escape = '\\';
    t->plain = !(t->trim || t->nulls || t->dump || r->markers.len);
    t->data = span_of(&r->data).at, t->size = (size_t)r->data.len;
    t->edges = r->edges.buf, t->markers = span_of(&r->markers), t->stride = t->width + t->gap;
    r->count = (size_t)r->columns.len / 4;
    bool sound = t->size < INT32_MAX && t->rows < INT32_MAX && t->width > 0 && t->width < 1 << 24 &&
                 (uint64_t)t->rows * t->stride + !t->gap <= (uint64_t)r->edges.len / 4;
    for (size_t i = 0; i < r->count; i++) sound &= column_of(r, i) < t->width;
    return sound || refuse("the table of cells is out of range");
}
