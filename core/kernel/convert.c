/* Turns a table of cells into Arrow buffers. */
#include "cell_table.h"

enum { AS_TEXT, AS_INT64, AS_FLOAT64 };

typedef struct {
    size_t column, kind, validity, values, text, room, used, present; /* Places are offsets in the arena. */
    int flags, markers;
    Marks marks;
} Output;

/* What two bytes of a cell stand for, or -1 if they are no escape. */
static inline int escaped_byte(const Table *t, Cell cell, int first, int second) {
    static const char letters[] = "0bfnrtv", meanings[] = "\0\b\f\n\r\t\v";
    if (first != t->quote && first != t->escape) return -1;
    if (!t->dump) return second == t->quote || second == first ? second : -1;
    if (first != '\\') return cell.wrapping == QUOTED && second == first ? second : -1;
    const char *letter = second ? strchr(letters, second) : NULL;
    if (letter) return meanings[letter - letters];
    return second > 127 || is_digit(second) || ((second | 32) >= 'a' && (second | 32) <= 'z') ? -1 : second;
}

static size_t unescape(const Table *t, Cell cell, uint8_t *to) {
    const uint8_t *at = cell.at, *end = at + cell.size, *start = to;
    while (at < end) {
        if (t->escape < 0 && *at != t->quote) { /* All up to the next quote is plain. */
            const uint8_t *found = memchr(at, t->quote, (size_t)(end - at));
            size_t plain = (size_t)((found ? found : end) - at);
            memcpy(to, at, plain);
            to += plain, at += plain;
        } else {
            int byte = *at++, meant = at < end ? escaped_byte(t, cell, byte, *at) : -1;
            if (meant >= 0) byte = meant, at++;
            *to++ = (uint8_t)byte;
        }
    }
    return (size_t)(to - start);
}

static inline bool has_no_escapes(const Table *t, Cell cell) {
    uint64_t found = 0;
    int escape = t->escape < 0 ? t->quote : t->escape;
    for (int i = 0; i < OVERRUN; i += VECTOR)
        found |= find_any(cell.at + i, t->quote, escape, t->quote, escape) << i;
    return !(found & ((1U << cell.size) - 1));
}

/* Returns the size of the text. */
static NO_INLINE size_t put_any_text(const Table *t, size_t row, Output *out, uint8_t *text, size_t used) {
    Cell cell = cell_at(t, row, out->column);
    if (used + cell.size > out->room) return out->flags = TEXT, 0;
    bool is_short = cell.size <= OVERRUN && (size_t)(cell.at - t->data) + OVERRUN <= t->size;
    if (cell.wrapping && !(is_short && has_no_escapes(t, cell))) return unescape(t, cell, text + used);
    if (is_short) memcpy(text + used, cell.at, OVERRUN);
    else memcpy(text + used, cell.at, cell.size);
    return cell.size;
}

/* Short cells are not held to the room one by one, so a tile of them may go beyond it. */
static HOT uint64_t fill_text(const Table *t, size_t first, size_t last, Output *out, uint8_t *arena) {
    uint8_t *text = arena + out->text, *offsets = arena + out->values;
    size_t used = out->used;
    const int quote = t->quote;
    uint64_t valid = 0;
    Walk walk = walk_from(t, first, out->column);
    if (used > out->room) walk.safe = 0;
    for (size_t row = first; row < last; row++) {
        Cell cell;
        if (take_short(&walk, OVERRUN, &cell) && cell.at[0] != quote) memcpy(text + used, cell.at, OVERRUN);
        else cell.size = put_any_text(t, row, out, text, used);
        used += cell.size;
        valid |= (uint64_t)(cell.size != 0) << row % TILE;
        store32(offsets + 4 * row + 4, (uint32_t)used);
    }
    out->used = used;
    return valid;
}

/* Returns whether the cell has a value. One that fails is null with the bits of 1, a missing one with 0. */
static NO_INLINE bool put_any_number(const Table *t, size_t row, Output *out, uint8_t *to) {
    Cell cell = cell_at(t, row, out->column);
    uint64_t digits;
    if (short_digits(t, cell, &digits)) {
        double value = (double)(int64_t)digits;
        store64(to, out->kind == AS_INT64 ? digits : load64(&value));
        return cell.size != 0;
    }
    if (!(cell = strip(cell)).size) return store64(to, 0), false;
    Number number;
    int flags = read_cell(t, cell, out->marks, &number);
    if (out->kind == AS_INT64) {
        int64_t value;
        if (flags & FINITE && to_int64(&number, &value)) return store64(to, (uint64_t)value), true;
    } else if (flags & (FINITE | NOT_A_NUMBER | INFINITE)) {
        double value = flags & FINITE ? to_double(&number) : flags & INFINITE ? INFINITY : NAN;
        store64(to, load64(&value) | (uint64_t)(number.negative & !(flags & NOT_A_NUMBER)) << 63);
        if (!(flags & FINITE && isinf(value))) return true;
    }
    bool is_missing = out->markers && flags & (MARKER | NOT_A_NUMBER);
    out->flags |= is_missing ? MARKER : TEXT;
    store64(to, !is_missing);
    return false;
}

static HOT uint64_t fill_numbers(const Table *t, size_t first, size_t last, Output *out, uint8_t *arena) {
    uint8_t *values = arena + out->values;
    uint64_t valid = 0, integer;
    Walk walk = walk_from(t, first, out->column);
    if (out->kind != AS_INT64) walk.safe = 0;
    for (size_t row = first; row < last; row++) {
        Cell cell;
        if (take_short(&walk, 7, &cell) && some_digits(cell.at, cell.size, &integer))
            store64(values + 8 * row, integer);
        else cell.size = put_any_number(t, row, out, values + 8 * row);
        valid |= (uint64_t)(cell.size != 0) << row % TILE;
    }
    return valid;
}

static size_t allot(uint64_t *total, uint64_t size) {
    uint64_t place = *total;
    *total += (size + 63) / 64 * 64;
    return (size_t)place;
}

/* Gives each output its places, and returns the size of the arena. */
static HOT uint64_t lay_out(const Table *table, uint32_t *sizes, Output *outputs, size_t count) {
    const Table t = *table;
    for (size_t row = 0; row < t.rows; row++) {
        const uint8_t *edge = t.edges + 4 * row * t.stride;
        for (size_t i = 0; i < t.width; i++) sizes[i] += load32(edge + 4 * i + 4) - load32(edge + 4 * i);
    }
    uint64_t total = 0, tile = t.rows < TILE ? t.rows : TILE;
    for (Output *out = outputs; out < outputs + count; out++) {
        out->validity = allot(&total, (t.rows + 7) / 8);
        out->values = allot(&total, (out->kind == AS_TEXT ? 4 : 8) * ((uint64_t)t.rows + 1));
        if (out->kind == AS_TEXT) out->room = sizes[out->column] < t.size ? sizes[out->column] : t.size;
        out->text = allot(&total, out->kind == AS_TEXT ? out->room + OVERRUN * (tile + 1) : 0);
    }
    return total;
}

static void fill(const Table *t, Output *outputs, size_t count, uint8_t *arena) {
    for (Output *out = outputs; out < outputs + count; out++) store32(arena + out->values, 0);
    for (size_t first = 0; first < t->rows; first += TILE) {
        size_t last = first + TILE < t->rows ? first + TILE : t->rows;
        for (Output *out = outputs; out < outputs + count; out++) {
            prefetch_share(t, first, last, (size_t)(out - outputs), count);
            uint64_t valid = (out->kind == AS_TEXT ? fill_text : fill_numbers)(t, first, last, out, arena);
            store64(arena + out->validity + first / 8, valid);
            out->present += count_bits(valid);
        }
    }
}

EXPORTED(convert_cells, args) {
    SCOPED(close_request) Request r = {0};
    VIEW kinds = {0}, view = {0};
    PyObject *allocate;
    Marks marks;
    int markers;
    if (!PyArg_ParseTuple(args, "O&y*(ii)pO", open_request, &r, &kinds, &marks.decimal, &marks.groups,
                          &markers, &allocate))
        return NULL;
    if ((size_t)kinds.len != r.count) return refuse("each column needs one kind");
    MEMORY Output *outputs = calloc(r.count + 1, sizeof *outputs);
    MEMORY uint32_t *sizes = calloc(r.table.width, sizeof *sizes);
    if (!outputs || !sizes) return PyErr_NoMemory();
    for (size_t i = 0; i < r.count; i++) {
        outputs[i] = (Output){column_of(&r, i), span_of(&kinds).at[i], .marks = marks, .markers = markers};
    }
    unsigned long long total;
    WITHOUT_GIL(total = lay_out(&r.table, sizes, outputs, r.count));
    REFERENCE *arena = PyObject_CallFunction(allocate, "K", total), *places = arena ? PyList_New(0) : NULL;
    if (!places || PyObject_GetBuffer(arena, &view, PyBUF_WRITABLE) < 0) return NULL;
    if ((uint64_t)view.len < total) return refuse("the arena is too small");
    WITHOUT_GIL(fill(&r.table, outputs, r.count, view.buf));
    for (const Output *out = outputs; out < outputs + r.count; out++) {
        if (!add_to(places, Py_BuildValue("nnnnni", out->validity, out->values, out->text, out->used,
                                          r.table.rows - out->present, out->flags)))
            return NULL;
    }
    return PyTuple_Pack(2, arena, places);
}
