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
    size_t width, fewest; /* A row has from `fewest` to `width` cells. */
    Span comment, headings;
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
    size_t prefix = span_size(s->comment);
    if (prefix && end - at >= prefix && memcmp(s->data + at, s->comment.at, prefix) == 0) return true;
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

/* Completes a row's edges. Returns 0, or else what is wrong, and then every cell is empty. */
static inline uint32_t close_row(const Scanner *s, size_t start, const Record *record, uint8_t *edges) {
    if (record->malformed || record->cells < s->fewest || record->cells > s->width) {
        memset(edges, 0, 4 * (s->width + 1));
        return record->malformed ? MALFORMED : (uint32_t)record->cells;
    }
    store32(edges, (uint32_t)start);
    for (size_t i = record->cells; i <= s->width; i++) store32(edges + 4 * i, (uint32_t)record->end + 1);
    return 0;
}

static bool start_scanner(Scanner *s, const Py_buffer *data) {
    s->data = data->buf, s->size = (size_t)data->len, s->base = (size_t)0 - WINDOW;
    bool is_sound = s->size < INT32_MAX && s->width > 0 && s->width < 1 << 24;
    return is_sound || refuse("the text or its width is out of range");
}

static size_t rows_that_fit(const Py_buffer *edges, size_t width) {
    size_t count = (size_t)edges->len / 4;
    return count < EDGE_SLACK ? 0 : (count - EDGE_SLACK) / (width + 1);
}

HOT EXPORTED(scan_records, args) {
    Scanner s = {0};
    VIEW data = {0}, comment = {0}, headings = {0}, records = {0}, edges = {0};
    Py_ssize_t stop;
    if (!PyArg_ParseTuple(args, "y*(iiipp)y*y*nnpn|w*w*", &data, &s.delimiter, &s.quote, &s.escape, &s.trim,
                          &s.keep_blank, &comment, &headings, &s.fewest, &s.width, &s.final, &stop, &records,
                          &edges) ||
        !start_scanner(&s, &data))
        return NULL;
    s.comment = span_of(&comment), s.headings = span_of(&headings);
    if ((s.dump = s.escape == DUMP)) s.escape = '\\';
    size_t room = edges.obj ? rows_that_fit(&edges, s.width) : SIZE_MAX;
    if (edges.obj && room > (size_t)records.len / 16) room = (size_t)records.len / 16;
    size_t rows = 0, at = 0, lines = 0, blanks = 0, repeats = 0;
    Outcome outcome = COMPLETE;
    Record record = {0};
    Py_BEGIN_ALLOW_THREADS
    while (at < s.size && (Py_ssize_t)at < stop && rows < room) {
        uint8_t *row = edges.obj ? (uint8_t *)edges.buf + 4 * rows * (s.width + 1) : NULL;
        if ((outcome = scan_record(&s, at, row, &record)) != COMPLETE) break;
        if (record.end > at && is_among(s.headings, s.data + at, record.end - at)) {
            repeats++;
        } else if (!is_blank(&s, at, record.end, &blanks)) {
            if (row) {
                uint32_t entry[4] = {at, record.end, lines, close_row(&s, at, &record, row)};
                memcpy((uint8_t *)records.buf + 16 * rows, entry, sizeof entry);
            }
            rows++;
        }
        at = record.next, lines += record.lines;
    }
    Py_END_ALLOW_THREADS
    int problem = outcome > INCOMPLETE ? outcome - INCOMPLETE : 0;
    if (problem) lines += record.quote_line;
    return Py_BuildValue("nnnnni", rows, at, lines, blanks, repeats, problem);
}

/* Scans each span of the text, given as a cell's two edges, as one record that has no quotes. */
HOT EXPORTED(split_spans, args) {
    Scanner s = {.quote = -1, .escape = -1, .final = true};
    VIEW data = {0}, spans = {0}, faults = {0}, edges = {0};
    if (!PyArg_ParseTuple(args, "y*y*inw*w*", &data, &spans, &s.delimiter, &s.width, &faults, &edges) ||
        !start_scanner(&s, &data))
        return NULL;
    s.fewest = s.width;
    size_t rows = (size_t)spans.len / 8, row = 0;
    bool fits = rows <= rows_that_fit(&edges, s.width) && rows <= (size_t)faults.len / 4;
    Record record;
    Py_BEGIN_ALLOW_THREADS
    for (uint8_t *span = spans.buf, *cells = edges.buf; fits && row < rows; row++, span += 8) {
        size_t start = load32(span), next = load32(span + 4); /* Both are 0 in a bad row. */
        s.size = next ? next - 1 : 0, s.base = (size_t)0 - WINDOW;
        if (start > s.size || s.size > (size_t)data.len) break;
        scan_record(&s, start, cells, &record);
        store32((uint8_t *)faults.buf + 4 * row, close_row(&s, start, &record, cells));
        cells += 4 * (s.width + 1);
    }
    Py_END_ALLOW_THREADS
    return row < rows ? refuse("a span or a buffer is out of range") : Py_NewRef(Py_None);
}
