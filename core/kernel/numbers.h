/* Reads one cell as a number. schema/cells/numbers.py states the grammar and names the flags. */
#pragma once

#include "text.h"

#include <float.h>
#include <math.h>

enum {
    BY_POINT = 1,
    BY_COMMA = 2,
    BY_SPACE = 4,
    BY_APOSTROPHE = 8,
    INTEGER = 1 << 4,
    WHOLE = 1 << 5,
    FRACTION = 1 << 6,
    INEXACT = 1 << 7,
    CODE = 1 << 8,
    NOT_A_NUMBER = 1 << 9,
    INFINITE = 1 << 10,
    BOOLEAN = 1 << 11,
    MARKER = 1 << 12,
    TEXT = 1 << 13,
    BOTH_MARKS = 1 << 14,
    FINITE = INTEGER | WHOLE | FRACTION,
};
enum { LONGEST_NUMBER = 400, LARGEST_EXPONENT = 9999, MANTISSA_DIGITS = 19 };
enum { PLAIN_DECIMAL_REACH = 40 }; /* How many bytes read_plain_decimal may look at. */
#define ZEROS 0x3030303030303030

typedef struct {
    int decimal, groups;
} Marks;

/* About `mantissa` times ten to the `exponent`; exactly so unless `truncated`. */
typedef struct {
    uint64_t mantissa;
    int exponent, digits, dropped;
    bool negative, truncated;
    const uint8_t *first, *last; /* The text before the exponent. */
} Number;

static inline bool is_digit(int byte) { return byte >= '0' && byte <= '9'; }

static inline bool starts_with(const uint8_t *at, const uint8_t *end, const char *text) {
    return (size_t)(end - at) >= strlen(text) && memcmp(at, text, strlen(text)) == 0;
}

static bool is_any_word(const uint8_t *at, const uint8_t *end, const char *const *words) {
    char lower[10] = {0};
    if (end - at >= (Py_ssize_t)sizeof lower) return false;
    for (int i = 0; at + i < end; i++) {
        if (!at[i]) return false;
        lower[i] = (char)(at[i] >= 'A' && at[i] <= 'Z' ? at[i] + 32 : at[i]);
    }
    while (*words && (**words != *lower || strcmp(*words, lower))) words++;
    return *words != NULL;
}

static int classify_word(const uint8_t *start, const uint8_t *after_sign, const uint8_t *end) {
    static const char *const markers[] = {
        "na",      "n/a",     "n.a.",    "#n/a",    "#na",   "<na>",     "null",     "(null)",  "none",
        "\\n",     "-",       "--",      "?",       ".",     "#div/0!",  "#value!",  "#ref!",   "#name?",
        "#num!",   "#null!",  "#spill!", "#calc!",  "#nv",   "#error!",  "#wert!",   "#bezug!", "#zahl!",
        "#nom?",   "#valor!", "#valeur!", "#nombre!", "err:502", NULL};
    static const char *const booleans[] = {"true", "false", NULL}, *const nans[] = {"nan", NULL};
    static const char *const infinities[] = {"inf", "infinity", NULL};
    if (is_any_word(start, end, markers)) return MARKER;
    if (is_any_word(start, end, booleans)) return BOOLEAN;
    if (is_any_word(after_sign, end, nans)) return NOT_A_NUMBER;
    return is_any_word(after_sign, end, infinities) ? INFINITE : TEXT;
}

/* The value of eight digits, each of which has had '0' taken off. False if some byte was not a digit. */
static inline bool eight_digits(uint64_t digits, uint64_t *value) {
    if ((digits | (digits + 0x0606060606060606)) & 0xF0F0F0F0F0F0F0F0) return false;
    digits = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FF;
    digits = (digits * 100 + (digits >> 16)) & 0x0000FFFF0000FFFF;
    *value = (digits * 10000 + (digits >> 32)) & 0xFFFFFFFF;
    return true;
}

/* The same for the first `count` bytes, from none to eight. All eight must be readable. */
static inline bool some_digits(const uint8_t *at, size_t count, uint64_t *value) {
    size_t half_shift = 32 - 4 * count;
    return eight_digits((load64(at) ^ ZEROS) << half_shift << half_shift, value);
}

/* The flags of a number such as -12.345, found with few branches, or 0 if it needs read_number. */
static inline int read_plain_decimal(const uint8_t *start, size_t size, int decimal, Number *number) {
    static const uint64_t tens[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};
    const uint8_t *at = start + (*start == '-');
    size_t length = size - (size_t)(at - start), before = lowest_bit((find_byte(at, decimal) & 0xFF) | 0x100);
    size_t after = length - before - 1;
    uint64_t whole, first, second = 0, third = 0;
    if (before - 1 > 6 || after - 1 >= MANTISSA_DIGITS || !some_digits(at, before, &whole)) return 0;
    if (((before > 1) & (*at == '0')) | ((whole != 0) & (before + after > MANTISSA_DIGITS))) return 0;
    size_t count = after < 8 ? after : 8;
    if (!some_digits(at + before + 1, count, &first)) return 0;
    uint64_t mantissa = whole * tens[count] + first;
    if (after > 8) {
        size_t more = after < 16 ? after - 8 : 8, rest = after - 8 - more;
        if (!some_digits(at + before + 9, more, &second) || !some_digits(at + before + 17, rest, &third))
            return 0;
        mantissa = (mantissa * tens[more] + second) * tens[rest] + third;
    }
    *number = (Number){mantissa, -(int)after, .negative = at > start, .first = at, .last = start + size};
    return first | second | third ? FRACTION : WHOLE;
}

static inline int take_digits(const uint8_t **position, const uint8_t *end, Number *number) {
    const uint8_t *start = *position, *at = start;
    uint64_t mantissa = number->mantissa;
    int digits = number->digits;
    for (; at < end && is_digit(*at); at++) {
        uint64_t eight;
        if (end - at >= 8 && digits <= MANTISSA_DIGITS - 8 && (mantissa || *at != '0') &&
            eight_digits(load64(at) ^ ZEROS, &eight)) {
            mantissa = mantissa * 100000000 + eight, digits += 8, at += 7;
        } else if (digits < MANTISSA_DIGITS) {
            mantissa = mantissa * 10 + (uint64_t)(*at - '0');
            digits += mantissa != 0;
        } else {
            number->dropped++, number->truncated |= *at != '0';
        }
    }
    number->mantissa = mantissa, number->digits = digits, *position = at;
    return (int)(at - start);
}

/* The kind of thousands mark at `at`, and its length. A lone 0xA0 is Windows-1252's no-break space. */
static int group_mark(const uint8_t *at, const uint8_t *end, int *length) {
    *length = 1;
    if (*at == '.' || *at == ',') return *at == '.' ? BY_POINT : BY_COMMA;
    if (*at == ' ' || *at == 0xA0) return BY_SPACE;
    if (*at == '\'') return BY_APOSTROPHE;
    *length = 2;
    if (starts_with(at, end, "\xC2\xA0")) return BY_SPACE;
    *length = 3;
    if (starts_with(at, end, "\xE2\x80\xAF")) return BY_SPACE;
    return starts_with(at, end, "\xE2\x80\x99") ? BY_APOSTROPHE : 0;
}

/* Takes the groups after the first, and returns their mark, 0 if there are none, or TEXT. */
static int take_groups(const uint8_t **at, const uint8_t *end, int allowed, Number *number) {
    int length, kind = group_mark(*at, end, &length) & allowed, count = 3;
    while (kind && *at < end && group_mark(*at, end, &length) == kind) {
        *at += length;
        count = take_digits(at, end, number);
        if (count != 3 && !(count == 2 && kind == BY_COMMA)) return TEXT; /* As in India: 1,23,456. */
    }
    return count == 3 ? kind : TEXT;
}

static inline bool to_int64(const Number *number, int64_t *value) {
    uint64_t size = number->mantissa;
    if (number->truncated) return false;
    for (int power = number->exponent; power < 0 && size; power++, size /= 10) {
        if (size % 10) return false;
    }
    for (int power = number->exponent; power > 0 && size; power--, size *= 10) {
        if (size > UINT64_MAX / 10) return false;
    }
    if (size > (uint64_t)INT64_MAX + number->negative) return false;
    store64(value, number->negative ? 0 - size : size);
    return true;
}

static inline bool float32_changes(int64_t value) {
    uint64_t size = value < 0 ? 0 - (uint64_t)value : (uint64_t)value;
    return size > 1 << 24 && (uint64_t)(float)size != size;
}

/* With no decimal mark in its input, strtod does not depend on the locale. */
static double to_double_slowly(const Number *number) {
    char text[LONGEST_NUMBER + 8], *to = text;
    for (const uint8_t *at = number->first; at < number->last; at++) {
        if (is_digit(*at)) *to++ = (char)*at;
    }
    int power = number->exponent - number->dropped;
    *to++ = 'e', *to++ = power < 0 ? '-' : '+';
    for (int unit = 10000; unit; unit /= 10) *to++ = (char)('0' + abs(power) / unit % 10);
    *to = 0;
    return strtod(text, NULL);
}

/* The nearest double to the number's size. */
static inline double to_double(const Number *number) {
    static const double tens[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                  1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    int power = number->exponent;
    if (number->truncated || abs(power) > 22) return to_double_slowly(number);
    if (number->mantissa <= 1ULL << 53) { /* Both factors are exact, so there is one rounding. */
        double size = (double)(int64_t)number->mantissa;
        return power < 0 ? size / tens[-power] : size * tens[power];
    }
#if defined(__SIZEOF_INT128__) && !defined(SHARDWRIGHT_PORTABLE)
    if (power < 0) { /* Divide by the power of five to 62 bits, and let the last bit stand for the rest. */
        uint64_t fives = (uint64_t)(tens[-power] / (double)(1 << -power));
        int shift = 62 + __builtin_clzll(number->mantissa) - __builtin_clzll(fives);
        __uint128_t scaled = (__uint128_t)number->mantissa << shift;
        uint64_t quotient = (uint64_t)(scaled / fives), bits = (uint64_t)(1023 + power - shift) << 52;
        double scale;
        memcpy(&scale, &bits, sizeof scale);
        return (double)(int64_t)(quotient | ((__uint128_t)quotient * fives != scaled)) * scale;
    }
#endif
    return to_double_slowly(number);
}

/* FRACTION, with INEXACT where float32 would round away a unit or more, or give 0 or infinity. */
static inline int fraction_flags(const Number *number) {
    int magnitude = number->digits + number->exponent;
    if (magnitude > -44 && magnitude < 8) return FRACTION;
    double exact = to_double(number);
    float near = exact > FLT_MAX && exact < INFINITY ? FLT_MAX : (float)exact;
    return FRACTION | ((near >= 1 << 24 || near == 0) && near != exact ? INEXACT : 0);
}

/* The flags of a cell that has no spaces around it and is not empty. */
static int read_number(const uint8_t *start, const uint8_t *end, Marks marks, Number *number) {
    if (end - start > LONGEST_NUMBER) return TEXT;
    const uint8_t *at = start + (*start == '-' || *start == '+');
    if (starts_with(start, end, "\xE2\x88\x92")) at += 3;
    *number = (Number){.negative = at > start && *start != '+', .first = at};
    int whole_digits = take_digits(&at, end, number), fraction_digits = 0, flags = 0;
    if (whole_digits > 1 && *number->first == '0') flags = CODE;
    if (at < end && *at != marks.decimal && whole_digits >= 1 && whole_digits <= 3 && *number->first != '0') {
        if ((flags = take_groups(&at, end, marks.groups, number)) == TEXT) return TEXT;
    }
    bool has_mark = at < end && *at == marks.decimal;
    if (has_mark && flags & ~CODE) flags |= BOTH_MARKS;
    if (has_mark) at++, fraction_digits = take_digits(&at, end, number);
    if (whole_digits + fraction_digits == 0) return classify_word(start, number->first, end);
    number->last = at, number->exponent = number->dropped - fraction_digits;

    int64_t value;
    if (at == end) {
        if (!has_mark && *start == '+' && number->digits >= 7) flags |= CODE; /* A telephone number. */
        if (!to_int64(number, &value)) return flags | (has_mark ? fraction_flags(number) : INTEGER | CODE);
        return flags | (has_mark ? WHOLE : INTEGER) | (float32_changes(value) ? INEXACT : 0);
    }
    if ((*at++ | 32) != 'e' || at == end) return TEXT;
    bool has_sign = *at == '+' || *at == '-', down = *at == '-';
    if ((at += has_sign) == end) return TEXT;
    int power = 0;
    for (; at < end; at++) {
        if (!is_digit(*at)) return TEXT;
        if ((power = power * 10 + *at - '0') > LARGEST_EXPONENT) power = LARGEST_EXPONENT;
    }
    number->exponent += down ? -power : power;
    int magnitude = number->digits + number->exponent;
    if (number->mantissa && (magnitude > 309 || magnitude < -323)) flags |= CODE;
    if (!has_mark && !has_sign && (magnitude > 38 || !number->mantissa)) flags |= CODE;
    return flags | fraction_flags(number);
}
