/* Finds the records and cells of delimited text. sources/formats/text/records.py states the grammar. */
#include "text.h"

enum { WINDOW = 64 };
/* A row's edges are written a window at a time, so they may run this far into the next row's place. */
enum { EDGE_SLACK = 2 * WINDOW };
typedef enum { COMPLETE, INCOMPLETE, UNCLOSED, BROKEN } Outcome;
#define MALFORMED UINT32_MAX

typedef struct {
    const uint8_t *data;
    size_t size;
    int delimiter, quote, escape; /* -1 where there is none */
    int trim, keep_blank, final, dump;
    size_t width;
    const char *comment;
    Py_ssize_t comment_size;
    const uint8_t *headings; /* Each is its length in four bytes, then its text. */
    size_t headings_size;
    /* By their first byte, a bit for each length modulo 64, so that few rows are compared with them. */
    uint64_t heading_lengths[256];
    /* One bit for each of the 64 bytes from `base`. A stop is a line break, a quote or an escape. */
    size_t base;
    uint64_t stops, delimiters;
} Scanner;

typedef struct {
    size_t end, next, cells, lines, quote_line;
    bool malformed;
} Record;

/* The stops from `at` to the end of its window. Line feeds stand in for the bytes past the data. */
static inline uint64_t stops_from(Scanner *s, size_t at, bool with_delimiters) {
    if (at - s->base >= WINDOW) {
        uint8_t padded[WINDOW];
        const uint8_t *bytes = s->data + at;
        if (s->size - at < WINDOW) {
            memset(padded, '\n', WINDOW);
            bytes = memcpy(padded, bytes, s->size - at);
        }
        int quote = s->quote < 0 ? '\n' : s->quote, escape = s->escape < 0 ? '\n' : s->escape;
        int delimiter = s->delimiter;
        uint64_t stops = 0, delimiters = 0;
        for (int i = 0; i < WINDOW; i += VECTOR) {
            stops |= find_any(bytes + i, '\n', '\r', quote, escape) << i;
            if (with_delimiters) delimiters |= find_byte(bytes + i, delimiter) << i;
        }
        s->base = at, s->stops = stops, s->delimiters = delimiters;
    }
    return s->stops & UINT64_MAX << (at - s->base);
}

/* Notes the start of the cell after each delimiter. Four at a time spares most mispredicted branches. */
static inline size_t add_edges(const Scanner *s, size_t base, uint64_t delimiters, uint8_t *edges,
                               size_t cells) {
    size_t count = count_bits(delimiters);
    for (size_t done = 0; cells <= s->width && done < count; done += 4) {
        for (size_t i = 0; i < 4; i++, delimiters &= delimiters - 1) {
            store32(edges + 4 * (cells + done + i),
                    (uint32_t)(base + 1 + lowest_bit(delimiters | 1ULL << 63)));
        }
    }
    return cells + count;
}

static inline bool is_break(int byte) { return byte == '\n' || byte == '\r'; }
static inline bool is_padding(const Scanner *s, size_t at) {
    return s->data[at] == ' ' && s->delimiter != ' ';
}

static inline bool opens_cell(const Scanner *s, size_t start, size_t escape_end, size_t at) {
    while (s->trim && at > start && is_padding(s, at - 1)) at--;
    return at == start || (s->data[at - 1] == s->delimiter && at != escape_end);
}

/* From a backslash outside quotes to just past what it escapes. */
static size_t skip_escaped(const Scanner *s, size_t at, Record *record) {
    if (++at == s->size) return at;
    record->lines += is_break(s->data[at]);
    return at + 1 + (s->data[at] == '\r' && at + 1 < s->size && s->data[at + 1] == '\n');
}

/* A bit for each byte that has an odd count of the marked ones up to it. */
static inline uint64_t odd_so_far(uint64_t marked) {
    for (int shift = 1; shift < WINDOW; shift *= 2) marked ^= marked << shift;
    return marked;
}

/* Inside quotes, passes doubled quotes and line feeds a window at a time, with no branch on either. Stops
 * at what may be a closing quote or a lone CR. */
static size_t skip_long_text(const Scanner *s, size_t at, size_t *lines) {
    const uint8_t *data = s->data;
    const int quote = s->quote;
    size_t feed_count = 0;
    for (; s->size - at >= WINDOW; at += WINDOW) {
        uint64_t quotes = 0, feeds = 0, returns = 0;
        for (int i = 0; i < WINDOW; i += VECTOR) {
            quotes |= find_byte(data + at + i, quote) << i;
            feeds |= find_byte(data + at + i, '\n') << i;
            returns |= find_byte(data + at + i, '\r') << i;
        }
        uint64_t stops = (quotes & odd_so_far(quotes) & ~(quotes >> 1)) | (returns & ~(feeds >> 1));
        feed_count += count_bits(feeds & (stops - 1) & ~stops);
        if (stops) {
            at += lowest_bit(stops);
            break;
        }
    }
    *lines += feed_count;
    return at;
}

/* Moves `*position` from an opening quote to just past the closing one. */
static inline Outcome skip_quoted(Scanner *s, size_t *position, Record *record, bool with_delimiters) {
    const uint8_t *data = s->data;
    size_t at = *position + 1;
    record->quote_line = record->lines;
    for (;;) {
        if (at - *position > WINDOW && s->escape < 0) at = skip_long_text(s, at, &record->lines);
        uint64_t stops = stops_from(s, at, with_delimiters);
        if (!stops) {
            at = s->base + WINDOW;
            continue;
        }
        at = s->base + lowest_bit(stops);
        if (at >= s->size) return s->final ? UNCLOSED : INCOMPLETE;
        int byte = data[at++], next = at < s->size ? data[at] : -2;
        if (is_break(byte)) record->lines += byte == '\n' || next != '\n';
        else if (next == s->quote || (byte == s->escape && next == byte)) at++;
        else if (byte == s->quote) break;
    }
    while (at < s->size && is_padding(s, at)) at++;
    if (at < s->size && data[at] != s->delimiter && !is_break(data[at])) {
        if (record->lines > record->quote_line) return BROKEN;
        record->malformed = true;
    }
    *position = at;
    return COMPLETE;
}

/* From an opening quote, takes at once the cells of a window whose quotes pair up plainly. Returns their
 * size. */
static inline size_t skip_short_cells(const Scanner *s, size_t at, uint8_t *edges, size_t *cells) {
    if (s->escape >= 0 || s->size - at < WINDOW || s->data[at] != s->quote) return 0;
    uint64_t quotes = 0, delimiters = 0, breaks = 0;
    for (int i = 0; i < WINDOW; i += VECTOR) {
        quotes |= find_byte(s->data + at + i, s->quote) << i;
        delimiters |= find_byte(s->data + at + i, s->delimiter) << i;
        breaks |= find_any(s->data + at + i, '\n', '\r', '\n', '\r') << i;
    }
    uint64_t inside = odd_so_far(quotes);
    uint64_t opening = quotes & inside, closing = quotes & ~inside;
    delimiters &= ~inside;
    uint64_t odd =
        breaks | (opening & ~((delimiters | closing) << 1 | 1)) | (closing & ~((delimiters | opening) >> 1));
    if (!(delimiters &= (odd - 1) & ~odd)) return 0;
    if (edges) *cells = add_edges(s, at, delimiters, edges, *cells);
    return highest_bit(delimiters) + 1;
}

static inline Outcome scan_record(Scanner *s, size_t start, uint8_t *edges, Record *record) {
    *record = (Record){0};
    size_t at = start, escape_end = start, cells = 1;
    for (;;) {
        uint64_t stops = stops_from(s, at, edges != NULL);
        if (edges) {
            uint64_t before_stop = (stops - 1) & ~stops & UINT64_MAX << (at - s->base);
            cells = add_edges(s, s->base, s->delimiters & before_stop, edges, cells);
        }
        if (!stops) {
            at = s->base + WINDOW;
            continue;
        }
        at = s->base + lowest_bit(stops);
        if (at >= s->size || is_break(s->data[at])) break;
        if (s->data[at] == s->quote && opens_cell(s, start, escape_end, at)) {
            for (size_t size; (size = skip_short_cells(s, at, edges, &cells));) at += size;
            if (at == s->size || s->data[at] != s->quote) continue;
            Outcome outcome = skip_quoted(s, &at, record, edges != NULL);
            if (outcome != COMPLETE) return outcome;
        } else if (s->dump && s->data[at] == s->escape) {
            escape_end = at = skip_escaped(s, at, record);
        } else {
            at++;
        }
    }
    record->end = record->next = at, record->cells = cells, record->lines++;
    if (at == s->size) return s->final ? COMPLETE : INCOMPLETE;
    record->next++;
    if (s->data[at] == '\n') return COMPLETE;
    if (at + 1 == s->size) return s->final ? COMPLETE : INCOMPLETE;
    record->next += s->data[at + 1] == '\n';
    return COMPLETE;
}

/* Whether a record is no row. One that could have been a row of missing values is counted. */
static inline bool is_blank(const Scanner *s, size_t at, size_t end, size_t *blanks) {
    size_t prefix = (size_t)s->comment_size;
    if (prefix && end - at >= prefix && memcmp(s->data + at, s->comment, prefix) == 0) return true;
    bool could_be_row = s->width == 1;
    for (; at < end; at++) {
        int byte = s->data[at];
        if (byte == s->delimiter) {
            could_be_row = true;
        } else if (byte == s->quote && s->width > 1 && at + 1 < end && s->data[at + 1] == byte) {
            if (++at + 1 < end && s->data[at + 1] == byte) return false;
        } else if (byte != ' ' && byte != '\t') {
            return false;
        }
    }
    if (could_be_row && s->keep_blank) return false;
    *blanks += could_be_row;
    return true;
}

static bool index_headings(Scanner *s) {
    size_t at = 0;
    for (size_t size; s->headings_size - at >= 4; at += 4 + size) {
        if ((size = load32(s->headings + at)) > s->headings_size - at - 4) break;
        if (size) s->heading_lengths[s->headings[at + 4]] |= 1ULL << size % 64;
    }
    if (at == s->headings_size) return true;
    PyErr_SetString(PyExc_ValueError, "a heading is out of range");
    return false;
}

static inline bool is_heading(const Scanner *s, size_t start, size_t end) {
    if (!(s->heading_lengths[s->data[start]] >> (end - start) % 64 & 1)) return false;
    for (size_t at = 0, size; at < s->headings_size; at += 4 + size) {
        const uint8_t *text = s->headings + at + 4;
        size = load32(text - 4);
        if (size && size == end - start && memcmp(text, s->data + start, size) == 0) return true;
    }
    return false;
}

/* Completes a row's edges. Returns 0, or else what is wrong, and then every cell is empty. */
static inline uint32_t close_row(const Scanner *s, size_t start, const Record *record, size_t fewest,
                                 uint8_t *edges) {
    if (record->malformed || record->cells < fewest || record->cells > s->width) {
        memset(edges, 0, 4 * (s->width + 1));
        return record->malformed ? MALFORMED : (uint32_t)record->cells;
    }
    store32(edges, (uint32_t)start);
    for (size_t i = record->cells; i <= s->width; i++) store32(edges + 4 * i, (uint32_t)record->end + 1);
    return 0;
}

static bool start_scanner(Scanner *s, const Py_buffer *data, Py_ssize_t width) {
    s->data = data->buf, s->size = (size_t)data->len, s->width = (size_t)width;
    s->base = (size_t)0 - WINDOW;
    if (data->len < INT32_MAX && width > 0 && width < 1 << 24) return true;
    PyErr_SetString(PyExc_ValueError, "the text or its width is out of range");
    return false;
}

static size_t rows_that_fit(const Py_buffer *edges, size_t width) {
    size_t count = (size_t)edges->len / 4;
    return count < EDGE_SLACK ? 0 : (count - EDGE_SLACK) / (width + 1);
}

HOT EXPORTED(scan_records, args) {
    Scanner s = {0};
    Py_buffer data, records = {0}, edges = {0};
    const char *headings;
    Py_ssize_t headings_size, stop, fewest, width;
    if (!PyArg_ParseTuple(args, "y*(iiipp)y#y#nnpn|w*w*", &data, &s.delimiter, &s.quote, &s.escape, &s.trim,
                          &s.keep_blank, &s.comment, &s.comment_size, &headings, &headings_size, &fewest,
                          &width, &s.final, &stop, &records, &edges))
        return NULL;
    s.headings = (const uint8_t *)headings, s.headings_size = (size_t)headings_size;
    if ((s.dump = s.escape == DUMP)) s.escape = '\\';
    PyObject *result = NULL;
    if (index_headings(&s) && start_scanner(&s, &data, width)) {
        size_t room = edges.obj ? rows_that_fit(&edges, s.width) : SIZE_MAX;
        if (edges.obj && room > (size_t)records.len / 16) room = (size_t)records.len / 16;
        size_t rows = 0, at = 0, lines = 0, blanks = 0, repeats = 0;
        Outcome outcome = COMPLETE;
        Record record = {0};
        Py_BEGIN_ALLOW_THREADS
        while (at < s.size && (Py_ssize_t)at < stop && rows < room) {
            uint8_t *row = edges.obj ? (uint8_t *)edges.buf + 4 * rows * (s.width + 1) : NULL;
            if ((outcome = scan_record(&s, at, row, &record)) != COMPLETE) break;
            if (is_heading(&s, at, record.end)) {
                repeats++;
            } else if (!is_blank(&s, at, record.end, &blanks)) {
                if (row) {
                    uint32_t entry[4] = {(uint32_t)at, (uint32_t)record.end, (uint32_t)lines,
                                         close_row(&s, at, &record, (size_t)fewest, row)};
                    memcpy((uint8_t *)records.buf + 16 * rows, entry, sizeof entry);
                }
                rows++;
            }
            at = record.next, lines += record.lines;
        }
        Py_END_ALLOW_THREADS
        if (outcome > INCOMPLETE) lines += record.quote_line;
        result =
            Py_BuildValue("nnnnni", (Py_ssize_t)rows, (Py_ssize_t)at, (Py_ssize_t)lines, (Py_ssize_t)blanks,
                          (Py_ssize_t)repeats, outcome > INCOMPLETE ? outcome - INCOMPLETE : 0);
    }
    RELEASE(&data, &records, &edges);
    return result;
}

/* Splits each span of the text, given as a start and an end, into cells that have no quotes. */
EXPORTED(split_spans, args) {
    Scanner s = {.quote = -1, .escape = -1};
    Py_buffer data, spans, faults, edges;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "y*y*inw*w*", &data, &spans, &s.delimiter, &width, &faults, &edges))
        return NULL;
    if (start_scanner(&s, &data, width)) {
        size_t rows = (size_t)spans.len / 8, row = 0;
        bool fits = rows <= rows_that_fit(&edges, s.width) && rows <= (size_t)faults.len / 4;
        Py_BEGIN_ALLOW_THREADS
        for (; fits && row < rows; row++) {
            const uint8_t *span = (uint8_t *)spans.buf + 8 * row;
            uint8_t *row_edges = (uint8_t *)edges.buf + 4 * row * (s.width + 1);
            size_t start = load32(span);
            Record record = {.end = load32(span + 4), .cells = 1};
            if (start > record.end || record.end > s.size) break;
            for (size_t at = start; at < record.end; at = s.base + WINDOW) {
                stops_from(&s, at, true);
                uint64_t inside = UINT64_MAX << (at - s.base);
                if (record.end - s.base < WINDOW) inside &= ~(UINT64_MAX << (record.end - s.base));
                record.cells = add_edges(&s, s.base, s.delimiters & inside, row_edges, record.cells);
            }
            store32((uint8_t *)faults.buf + 4 * row, close_row(&s, start, &record, s.width, row_edges));
        }
        Py_END_ALLOW_THREADS
        if (row < rows) PyErr_SetString(PyExc_ValueError, "a span or a buffer is out of range");
    }
    RELEASE(&data, &spans, &faults, &edges);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
