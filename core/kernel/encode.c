/* Arrow columns to tf.train.Example records, framed or compact. */
#include "wire.h"

enum { TILE = 32 }; /* Rows whose cells are prepared together. */
enum { VALIDITY, LIST_OFFSETS, INDICES, VALUE_OFFSETS, VALUES, KEY, BUFFERS };
typedef enum { SHORT_INT64, SHORT_FLOAT, SHORT_BYTES, SHORT_LOOKUP, GENERAL } Route;
typedef enum { WRITTEN, NO_ROOM, BAD_OFFSETS } Outcome;

typedef struct {
    Route route;
    int kind, list_width, value_width;
    const uint8_t *validity, *list_offsets, *indices, *value_offsets, *values, *key;
    size_t first_row, item_count, values_size, key_size;
} Column;

/* Short values are first copied column by column, where the branches repeat, into a draft of each row of a
 * tile: its states, and then those values. The entries are then written row by row. */
typedef struct {
    Column *columns;
    Head *heads;
    Py_buffer *views; /* BUFFERS of them for each column. */
    size_t count;
    uint32_t signature; /* Of the columns; 0 where no record is to be compact. */
    size_t reserve;     /* Enough for a short entry of every column. Each draft has as many bytes. */
    uint8_t *drafts;
    uint8_t *compact; /* A row's states and values, with its whole entries among them. */
} Batch;

static inline size_t offset_at(const uint8_t *offsets, int width, size_t index) {
    return width == 4 ? load32(offsets + 4 * index) : (size_t)load64(offsets + 8 * index);
}

static inline bool find_bytes(const Column *column, size_t item, size_t *start, size_t *size) {
    size_t end = offset_at(column->value_offsets, column->value_width, item + 1);
    *start = offset_at(column->value_offsets, column->value_width, item);
    *size = end - *start;
    return *start <= end && end <= column->values_size;
}

/* The size of the numbers when packed, or of the bytes values as fields. */
static bool measure_items(const Column *column, size_t first, size_t last, size_t *total) {
    *total = column->kind == FLOAT_LIST ? 4 * (last - first) : 0;
    for (size_t item = first; column->kind == INT64_LIST && item < last; item++) {
        *total += varint_size(load64(column->values + 8 * item));
    }
    for (size_t item = first, start, size; column->kind == BYTES_LIST && item < last; item++) {
        if (!find_bytes(column, item, &start, &size)) return false;
        *total += field_size(size);
    }
    return true;
}

static Outcome put_entry(const Column *column, size_t row, uint8_t **cursor, const uint8_t *limit) {
    size_t first = column->indices ? load32(column->indices + 4 * row) : row, last = first + 1, total;
    if (column->list_offsets) {
        first = offset_at(column->list_offsets, column->list_width, row);
        last = offset_at(column->list_offsets, column->list_width, row + 1);
    }
    if (first > last || last > column->item_count || !measure_items(column, first, last, &total)) {
        return BAD_OFFSETS;
    }
    bool packed = column->kind != BYTES_LIST && total > 0;
    size_t list = packed ? field_size(total) : total;
    size_t entry = field_size(column->key_size) + field_size(field_size(list));
    uint8_t *out = *cursor;
    if (out > limit || field_size(entry) > (size_t)(limit - out)) return NO_ROOM;

    out = put_field(put_field(out, 0x0a, entry), 0x0a, column->key_size);
    memcpy(out, column->key, column->key_size);
    out = put_field(put_field(out + column->key_size, 0x12, field_size(list)), column->kind, list);
    if (packed) out = put_field(out, 0x0a, total);
    if (column->kind == FLOAT_LIST && packed) {
        memcpy(out, column->values + 4 * first, total);
        out += total;
    }
    for (size_t item = first; column->kind == INT64_LIST && item < last; item++) {
        out = put_varint(out, load64(column->values + 8 * item));
    }
    for (size_t item = first, start, size; column->kind == BYTES_LIST && item < last; item++) {
        find_bytes(column, item, &start, &size);
        out = put_field(out, 0x0a, size);
        if (size) memcpy(out, column->values + start, size);
        out += size;
    }
    *cursor = out;
    return WRITTEN;
}

/* Gives the state of a value that is not tiny, or lies near the end of its buffer. */
static NO_INLINE size_t draft_other_bytes(const Column *column, size_t item, uint8_t *to) {
    size_t start, size;
    if (item >= column->item_count || !find_bytes(column, item, &start, &size)) return STATE_WHOLE;
    if (size > SHORT_ENTRY - HEAD_BYTES - column->key_size) return STATE_WHOLE;
    if (size) memcpy(to, column->values + start, size);
    return STATE_SHORT | size;
}

/* A bit for each row of the tile that has a value. */
static inline uint64_t present_in_tile(const Column *column, size_t row, size_t count) {
    if (!column->validity) return UINT64_MAX;
    size_t bit = column->first_row + row;
    uint64_t bits = 0;
    for (size_t at = (bit + count + 7) / 8; at-- > bit / 8;) bits = bits << 8 | column->validity[at];
    return bits >> bit % 8;
}

/* `ends` says where each draft's next value goes. A constant route and width give a loop of their own. */
static inline void draft_cells(const Column *column, Route route, int width, size_t row, size_t count,
                               uint8_t *state, size_t step, uint8_t **ends) {
    const uint8_t *values = column->values, *offsets = column->value_offsets, *indices = column->indices;
    /* From any start before this, COPY bytes can be read. */
    const size_t items = column->item_count,
                 safe = column->values_size > COPY ? column->values_size - COPY : 0;
    uint64_t bits = present_in_tile(column, row, count);
    if (route != GENERAL) { /* There are more columns than the processor will follow by itself. */
        const uint8_t *by_row = route == SHORT_LOOKUP ? indices : route == SHORT_BYTES ? offsets : values;
        size_t size = route == SHORT_LOOKUP ? 4 : (size_t)width;
        prefetch_lines(by_row, size * (row + 2 * TILE), size * TILE);
    }
    if (route == SHORT_BYTES) prefetch_lines(values, offset_at(offsets, width, row + count), 8 * TILE);
    for (size_t stop = row + count; row < stop; row++, bits >>= 1, state += step, ends++) {
        size_t present = -(size_t)(bits & 1), size = 4, start;
        uint8_t *to = *ends;
        if (route == GENERAL) {
            *state = (uint8_t)(STATE_WHOLE & present);
            continue;
        }
        if (route == SHORT_INT64) {
            size = (size_t)(put_varint(to, load64(values + 8 * row) & -(bits & 1)) - to);
        } else if (route == SHORT_FLOAT) {
            memcpy(to, values + 4 * row, size);
        } else {
            size_t item = route == SHORT_BYTES ? row : load32(indices + 4 * row) & present;
            if ((route == SHORT_LOOKUP && item >= items) ||
                (start = offset_at(offsets, width, item)) >= safe ||
                (size = offset_at(offsets, width, item + 1) - start) > COPY) {
                *state = (uint8_t)(present ? draft_other_bytes(column, item, to) : 0);
                if (*state != STATE_WHOLE) *ends += *state & (STATE_SHORT - 1);
                continue;
            }
            memcpy(to, values + start, COPY);
        }
        *ends = to + (size & present);
        *state = (uint8_t)((STATE_SHORT | size) & present);
    }
}

static HOT void draft_tile(const Batch *batch, size_t row, size_t count) {
    uint8_t *ends[TILE];
    for (size_t i = 0; i < TILE; i++) ends[i] = batch->drafts + i * batch->reserve + batch->count;
    for (size_t i = 0; i < batch->count; i++) {
        const Column *column = &batch->columns[i];
        bool is_wide = column->value_width == 8;
#define DRAFT(route, width)                                                                                  \
    draft_cells(column, route, width, row, count, batch->drafts + i, batch->reserve, ends)
        switch (column->route) {
        case SHORT_INT64: DRAFT(SHORT_INT64, 8); break;
        case SHORT_FLOAT: DRAFT(SHORT_FLOAT, 4); break;
        case SHORT_BYTES: is_wide ? DRAFT(SHORT_BYTES, 8) : DRAFT(SHORT_BYTES, 4); break;
        case SHORT_LOOKUP: is_wide ? DRAFT(SHORT_LOOKUP, 8) : DRAFT(SHORT_LOOKUP, 4); break;
        case GENERAL: DRAFT(GENERAL, 0); break;
        }
    }
}

/* Adds to the compact form. Once that is too large, its size stays above the reserve. */
static inline void keep(const Batch *batch, size_t *kept, const uint8_t *from, const uint8_t *end) {
    size_t size = (size_t)(end - from);
    if (*kept + size <= batch->reserve) memcpy(batch->compact + *kept, from, size);
    *kept += size;
}

/* Writes a row's entries, and its compact form, which takes `*kept` bytes. */
static Outcome put_entries(const Batch *batch, const uint8_t *draft, size_t row, uint8_t **end,
                           const uint8_t *limit, size_t *kept) {
    const uint8_t *states_end = draft + batch->count, *from = draft;
    for (Cursor at = {batch->heads, draft, states_end, *end};; at.state++, at.head++) {
        put_short_entries(&at, states_end);
        keep(batch, kept, from, at.value);
        from = at.value, *end = at.entry;
        if (at.state == states_end) return WRITTEN;
        Outcome outcome = put_entry(&batch->columns[at.state - draft], row, &at.entry, limit);
        if (outcome != WRITTEN) return outcome;
        keep(batch, kept, *end, at.entry);
    }
}

/* Encodes rows from `*row` until `stop` or until `out` is full, and notes where each record ends. */
static Outcome put_records(const Batch *batch, size_t *row, size_t stop, uint8_t *out, size_t capacity,
                           uint8_t *ends) {
    if (capacity <= batch->reserve) return NO_ROOM;
    const uint8_t *limit = out + capacity - batch->reserve;
    size_t width = 2, done = 0;
    for (uint8_t *record = out; *row < stop; ++*row, done++) {
        if (record >= limit) return NO_ROOM;
        if (done % TILE == 0) draft_tile(batch, *row, stop - *row < TILE ? stop - *row : TILE);
        /* The entries' length comes before them, so guess that it is as wide as the last one. */
        uint8_t *payload = record + FRAME_HEADER, *entries = payload + 1 + width, *end = entries, prefix[24];
        size_t kept = 0;
        const uint8_t *draft = batch->drafts + done % TILE * batch->reserve;
        Outcome outcome = put_entries(batch, draft, *row, &end, limit, &kept);
        if (outcome != WRITTEN) return outcome;
        size_t size = (size_t)(end - entries), length = field_size(size);
        width = varint_size(size);
        if (entries != payload + 1 + width) memmove(payload + 1 + width, entries, size);
        put_field(prefix, 0x0a, size);
        memcpy(payload, prefix, 1 + width);
        uint32_t crc = masked_crc32c(payload, length);
        store64(record, length);
        if (batch->signature && kept <= batch->reserve && kept < length && LEAST_KEPT < length) {
            store32(record + 4, batch->signature);
            memset(record + COMPACT_HEADER, 0, LEAST_KEPT);
            memcpy(record + COMPACT_HEADER, batch->compact, kept);
            end = record + COMPACT_HEADER + (kept < LEAST_KEPT ? LEAST_KEPT : kept);
        } else {
            store32(record + 8, masked_crc32c(record, 8));
            end = payload + length;
        }
        store32(end, crc);
        record = end + FRAME_FOOTER;
        store64(ends + 8 * done, (uint64_t)(record - out));
    }
    return WRITTEN;
}

static bool holds(const Py_buffer *buffer, size_t first, size_t count, size_t width) {
    return first + count <= (size_t)buffer->len / width;
}

static Route route_of(const Column *column) {
    if (column->list_offsets || column->key_size > SHORT_KEY) return GENERAL;
    if (column->kind == BYTES_LIST) return column->indices ? SHORT_LOOKUP : SHORT_BYTES;
    return column->kind == INT64_LIST ? SHORT_INT64 : SHORT_FLOAT;
}

/* Reads one column's description, and checks that its buffers cover `rows` rows. */
static bool read_column(PyObject *description, size_t rows, Column *column, Py_buffer *views) {
    size_t item;
    if (!PyArg_ParseTuple(description, "y*inz*z*iz*nnz*iz*", &views[KEY], &column->kind, &column->first_row,
                          &views[VALIDITY], &views[LIST_OFFSETS], &column->list_width, &views[INDICES], &item,
                          &column->item_count, &views[VALUE_OFFSETS], &column->value_width, &views[VALUES]))
        return false;
    size_t row = column->first_row, items = column->item_count;
    size_t list_width = (size_t)column->list_width, width = (size_t)column->value_width;
    bool is_list = views[LIST_OFFSETS].buf, is_lookup = views[INDICES].buf;
    bool is_bytes = column->kind == BYTES_LIST;
    bool fits = (row | item | items) <= PY_SSIZE_T_MAX && (width == 4 || width == 8) &&
                (is_bytes || width == (column->kind == INT64_LIST ? 8u : 4u)) &&
                (is_bytes || column->kind == INT64_LIST || column->kind == FLOAT_LIST) &&
                (!views[VALIDITY].buf || (row + rows + 7) / 8 <= (size_t)views[VALIDITY].len) &&
                (!is_list || ((list_width == 4 || list_width == 8) &&
                              holds(&views[LIST_OFFSETS], row, rows + 1, list_width))) &&
                (!is_lookup || (is_bytes && holds(&views[INDICES], row, rows, 4))) &&
                (is_list || is_lookup || rows <= items) &&
                (!items || holds(&views[is_bytes ? VALUE_OFFSETS : VALUES], item, items + is_bytes, width));
    if (!fits) return refuse("a column's buffers do not fit its description");
    column->key = views[KEY].buf;
    column->key_size = (size_t)views[KEY].len;
    column->validity = views[VALIDITY].buf;
    column->values = views[VALUES].buf;
    column->values_size = (size_t)views[VALUES].len;
    if (is_list) column->list_offsets = (uint8_t *)views[LIST_OFFSETS].buf + row * list_width;
    if (is_lookup) column->indices = (uint8_t *)views[INDICES].buf + row * 4;
    if (items && is_bytes) column->value_offsets = (uint8_t *)views[VALUE_OFFSETS].buf + item * width;
    if (items && !is_bytes) column->values += item * width;
    column->route = route_of(column);
    return true;
}

static void free_batch(Batch *batch) {
    for (size_t i = 0; batch->views && i < batch->count * BUFFERS; i++) PyBuffer_Release(&batch->views[i]);
    free(batch->columns), free(batch->heads), free(batch->views), free(batch->drafts);
}

EXPORTED(encode, args) {
    SCOPED(free_batch) Batch batch = {0};
    VIEW out = {0}, ends = {0};
    PyObject *given;
    Py_ssize_t start;
    if (!PyArg_ParseTuple(args, "O!nw*w*|I", &PyList_Type, &given, &start, &out, &ends, &batch.signature))
        return NULL;
    if (start < 0) return refuse("the first row is negative");
    size_t count = (size_t)PyList_Size(given), row = (size_t)start, stop = row + (size_t)ends.len / 8;
    batch.count = count, batch.reserve = (count + 2) * SHORT_ENTRY;
    batch.columns = calloc(count + 1, sizeof(Column)), batch.heads = calloc(count + 1, sizeof(Head));
    batch.views = calloc(count * BUFFERS + 1, sizeof(Py_buffer));
    batch.drafts = malloc((TILE + 1) * batch.reserve);
    if (!batch.columns || !batch.heads || !batch.views || !batch.drafts) return PyErr_NoMemory();
    batch.compact = batch.drafts + TILE * batch.reserve;
    for (size_t i = 0; i < count; i++) {
        Column *column = &batch.columns[i];
        PyObject *description = PyList_GetItem(given, (Py_ssize_t)i);
        if (!description || !read_column(description, stop, column, &batch.views[i * BUFFERS])) return NULL;
        make_head(&batch.heads[i], column->key, column->key_size, column->kind);
    }
    Outcome outcome;
    WITHOUT_GIL(outcome = put_records(&batch, &row, stop, out.buf, (size_t)out.len, ends.buf));
    if (outcome == BAD_OFFSETS) return refuse("an offset points outside its buffer");
    return PyLong_FromSize_t(row - (size_t)start);
}
